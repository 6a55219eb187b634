//! The standards that a namespace chooses with its labels, and what the cluster's configuration adds to that.

use keelson_primitives::{FieldErrors, FieldPath, names};
use keelson_rules::pod_security::{Level, Standard, Version};
use serde::Deserialize;
use serde_json::{Map, Value};

pub const PREFIX: &str = "pod-security.kubernetes.io/";

/// The labels for each mode's level and version.
pub const LABELS: [[&str; 2]; 3] = [
    ["pod-security.kubernetes.io/enforce", "pod-security.kubernetes.io/enforce-version"],
    ["pod-security.kubernetes.io/audit", "pod-security.kubernetes.io/audit-version"],
    ["pod-security.kubernetes.io/warn", "pod-security.kubernetes.io/warn-version"],
];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Policy {
    pub enforce: Standard,
    pub audit: Standard,
    pub warn: Standard,
}

/// A label that is set to nonsense.
#[derive(PartialEq)]
pub struct Fault {
    label: &'static str,
    value: String,
    rule: &'static str,
}

pub fn field_errors(faults: Vec<Fault>) -> FieldErrors {
    let mut errors = FieldErrors::new();
    for Fault { label, value, rule } in faults {
        errors.invalid(FieldPath::new("metadata.labels").key(label), value, rule);
    }
    errors
}

impl Policy {
    pub fn modes(self) -> [Standard; 3] {
        [self.enforce, self.audit, self.warn]
    }

    /// These defaults, overridden by a namespace's labels. A level that cannot be read enforces the most and
    /// reports the least.
    fn overridden(self, label: impl Fn(&str) -> Option<String>) -> (Self, Vec<Fault>) {
        let (mut modes, mut faults) = (self.modes(), Vec::new());
        let fallbacks = [Level::Restricted, Level::Privileged, Level::Privileged];
        for ((mode, [level, version]), fallback) in modes.iter_mut().zip(LABELS).zip(fallbacks) {
            if let Some(value) = label(level) {
                let parsed = value.parse();
                mode.level = parsed.unwrap_or(fallback);
                faults.extend(parsed.err().map(|rule| Fault { label: level, value, rule }));
            }
            if let Some(value) = label(version) {
                let parsed = value.parse();
                mode.version = parsed.unwrap_or(Version::Latest);
                faults.extend(parsed.err().map(|rule| Fault { label: version, value, rule }));
            }
        }
        let [enforce, audit, warn] = modes;
        (Self { enforce, audit, warn }, faults)
    }

    /// The policy of a namespace with these labels, where `self` is the default.
    pub fn for_labels(self, label: impl Fn(&str) -> Option<String>) -> (Self, Vec<Fault>) {
        let (mut policy, faults) = self.overridden(&label);
        let [[enforce, _], _, [warn, warn_version]] = LABELS;
        // Only pods are refused, so without this nothing would tell the author of a Deployment why it has none.
        if policy.enforce.level > policy.warn.level
            && label(warn).is_none()
            && label(enforce).is_some_and(|level| level.parse::<Level>().is_ok())
        {
            policy.warn.level = policy.enforce.level;
            if label(warn_version).is_none() {
                policy.warn.version = policy.enforce.version;
            }
        }
        (policy, faults)
    }
}

/// A `PodSecurityConfiguration`.
#[derive(Clone, Debug, Default)]
pub struct Configuration {
    pub defaults: Policy,
    pub exemptions: Exemptions,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Exemptions {
    #[serde(deserialize_with = "keelson_rules::null_as_default")]
    pub usernames: Vec<String>,
    #[serde(deserialize_with = "keelson_rules::null_as_default")]
    pub namespaces: Vec<String>,
    #[serde(deserialize_with = "keelson_rules::null_as_default")]
    pub runtime_classes: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    api_version: String,
    kind: String,
    defaults: Option<Map<String, Value>>,
    exemptions: Option<Exemptions>,
}

impl Configuration {
    pub fn parse(document: &Value) -> Result<Self, String> {
        let Document { api_version, kind, defaults, exemptions } =
            Document::deserialize(document).map_err(|error| error.to_string())?;
        let version = api_version.strip_prefix("pod-security.admission.config.k8s.io/");
        if kind != "PodSecurityConfiguration" || !matches!(version, Some("v1" | "v1beta1" | "v1alpha1")) {
            return Err("it must be a PodSecurityConfiguration of pod-security.admission.config.k8s.io/v1".into());
        }
        let (defaults, exemptions) = (defaults.unwrap_or_default(), exemptions.unwrap_or_default());
        let is_known = |key: &str| LABELS.as_flattened().iter().any(|label| &label[PREFIX.len()..] == key);
        if let Some(key) = defaults.keys().find(|key| !is_known(key)) {
            return Err(format!("unknown field `defaults.{key}`"));
        }
        let (defaults, faults) = Policy::default().overridden(|label| match defaults.get(&label[PREFIX.len()..])? {
            Value::Null => None,
            Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
            other => Some(other.to_string()),
        });
        if let Some(Fault { label, value, rule }) = faults.first() {
            return Err(format!("defaults.{} is {value:?}, but {rule}", &label[PREFIX.len()..]));
        }
        check_names("usernames", &exemptions.usernames, |name| !name.is_empty())?;
        check_names("namespaces", &exemptions.namespaces, names::is_dns_label)?;
        check_names("runtimeClasses", &exemptions.runtime_classes, names::is_dns_subdomain)?;
        Ok(Self { defaults, exemptions })
    }
}

fn check_names(list: &str, names: &[String], is_valid: fn(&str) -> bool) -> Result<(), String> {
    match names.iter().enumerate().find(|(i, name)| !is_valid(name) || names[..*i].contains(name)) {
        Some((i, name)) => Err(format!("exemptions.{list}[{i}]: {name:?} is not a valid name, or is listed twice")),
        None => Ok(()),
    }
}
