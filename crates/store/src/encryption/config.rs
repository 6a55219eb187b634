//! Reads upstream's EncryptionConfiguration. No complaint quotes a value that could be a key.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::cipher::{Key, Provider};
use super::{Encryption, Pattern, Rule};

pub const API_VERSION: &str = "apiserver.config.k8s.io/v1";
pub const KIND: &str = "EncryptionConfiguration";
/// What upstream stores without serving it.
const UNSERVED: [&str; 3] = ["apiserveripinfo", "serviceipallocations", "servicenodeportallocations"];

/// A fault in an EncryptionConfiguration.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {problem}")]
pub struct ConfigError {
    path: String,
    problem: String,
}

fn fault<T>(path: impl Into<String>, problem: impl Into<String>) -> Result<T, ConfigError> {
    Err(ConfigError { path: path.into(), problem: problem.into() })
}

impl Encryption {
    /// Reads an EncryptionConfiguration, strictly.
    pub fn parse(document: &Value) -> Result<Self, ConfigError> {
        only_fields(document, "the document", &["apiVersion", "kind", "resources"])?;
        // The type's first name, which upstream still reads.
        if (document.str_at("apiVersion"), document.str_at("kind")) != ("v1", "EncryptionConfig") {
            for (field, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
                if document[field] != expected {
                    return fault(field, format!("must be {expected}"));
                }
            }
        }
        let mut encryption = Self::default();
        for (path, entry) in items(&document["resources"], "resources", "resource")? {
            only_fields(entry, &path, &["resources", "providers"])?;
            let patterns = patterns(&entry["resources"], &format!("{path}.resources"), &encryption.rules)?;
            let providers = items(&entry["providers"], &format!("{path}.providers"), "provider")?;
            let keys = providers.iter().map(|(path, it)| provider(it, path)).collect::<Result<Vec<_>, _>>()?;
            encryption.rules.push(Rule { patterns, writer: keys[0].first().cloned() });
            encryption.readers.extend(keys.into_iter().flatten());
        }
        Ok(encryption)
    }
}

fn only_fields(value: &Value, path: &str, known: &[&str]) -> Result<(), ConfigError> {
    let Some(fields) = value.as_object() else { return fault(path, "must be a map") };
    match fields.keys().find(|field| !known.contains(&field.as_str())) {
        // A missing space after `secret:` makes the key part of a field's name.
        Some(field) => {
            let name: String = field.chars().take_while(|c| *c != ':').take(16).collect();
            fault(path, format!("unknown field {name:?}; the fields are {}", known.join(", ")))
        }
        None => Ok(()),
    }
}

fn items<'a>(list: &'a Value, path: &str, what: &str) -> Result<Vec<(String, &'a Value)>, ConfigError> {
    match list.as_array().filter(|items| !items.is_empty()) {
        Some(items) => Ok(items.iter().enumerate().map(|(at, item)| (format!("{path}[{at}]"), item)).collect()),
        None => fault(path, format!("a list of at least one {what} is required")),
    }
}

fn patterns(list: &Value, path: &str, earlier: &[Rule]) -> Result<Vec<Pattern>, ConfigError> {
    let mut patterns = Vec::<Pattern>::new();
    for (path, item) in items(list, path, "resource")? {
        let text = item.as_str().unwrap_or_default();
        let (plural, group) = text.split_once('.').unwrap_or((text, ""));
        let pattern = Pattern { group: group.to_owned(), plural: plural.to_owned() };
        let overlaps = |other: &Pattern| other.covers(group, plural) || pattern.covers(&other.group, &other.plural);
        let masks = |other: &Pattern| other.plural == "*" && other.covers(group, plural);
        let problem = match (plural, group) {
            ("", _) => "must name a resource",
            _ if text == "*" => "use '*.' for all resources of the core group, or '*.*' for all resources",
            _ if text.chars().any(char::is_uppercase) => "resource name should not contain capital letters",
            _ if UNSERVED.contains(&text) => "resources which do not have REST API/s cannot be encrypted",
            (_, "events.k8s.io") => "the events.k8s.io group is stored as 'events'; use that instead",
            (_, "extensions") => "the 'extensions' group has been removed",
            (_, "*") if plural != "*" => "encrypting the same resource across groups is not supported",
            _ if patterns.contains(&pattern) => "the same resource is listed twice",
            _ if patterns.iter().any(overlaps) => "overlapping resources in one list would mask each other",
            _ if earlier.iter().flat_map(|rule| &rule.patterns).any(masks) => "is masked by an earlier rule",
            _ => "",
        };
        if !problem.is_empty() {
            return fault(format!("{path} ({text:?})"), problem);
        }
        patterns.push(pattern);
    }
    Ok(patterns)
}

/// A provider's keys. `identity` has none.
fn provider(entry: &Value, path: &str) -> Result<Vec<Key>, ConfigError> {
    only_fields(entry, path, &["identity", "aescbc", "aesgcm", "secretbox", "kms"])?;
    let named: Vec<_> = entry.as_object().into_iter().flatten().filter(|(_, settings)| !settings.is_null()).collect();
    let (name, settings) = match named[..] {
        [only] => only,
        [] => return fault(path, "names no provider; one without settings is written `identity: {}`"),
        _ => return fault(path, "more than one provider in a single element; give each its own"),
    };
    let path = format!("{path}.{name}");
    let Some(provider) = Provider::ALL.into_iter().find(|provider| provider.name() == name) else {
        return match name.as_str() {
            "kms" => fault(path, "the kms provider is not supported; use aesgcm, secretbox or aescbc"),
            _ => only_fields(settings, &path, &[]).map(|()| Vec::new()),
        };
    };
    only_fields(settings, &path, &["keys"])?;
    items(&settings["keys"], &format!("{path}.keys"), "key")?.iter().map(|(path, it)| key(provider, it, path)).collect()
}

fn key(provider: Provider, entry: &Value, path: &str) -> Result<Key, ConfigError> {
    only_fields(entry, path, &["name", "secret"])?;
    if let Some(field) = ["name", "secret"].into_iter().find(|field| entry.str_at(field).is_empty()) {
        return fault(
            format!("{path}.{field}"),
            format!("{field} is a mandatory field for a key, and must be a string"),
        );
    }
    let (path, sizes) = (format!("{path}.secret"), provider.key_sizes());
    match BASE64_STANDARD.decode(entry.str_at("secret").replace(['\r', '\n'], "")) {
        Ok(secret) if sizes.contains(&secret.len()) => Ok(Key::new(provider, entry.str_at("name"), secret)),
        Ok(secret) => fault(
            path,
            format!("secret is not of the expected length, got {}, expected one of {sizes:?}", secret.len()),
        ),
        Err(_) => fault(path, "secrets must be base64 encoded"),
    }
}
