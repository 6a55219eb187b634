//! Validates an `AuthenticationConfiguration`, and turns it into issuers. They are of use only if there was no error.

mod mapping;

use std::collections::HashSet;
use std::sync::Arc;

use keelson_primitives::{FieldErrors, FieldPath, JsonExt};
use serde_json::Value;

use super::Algorithm;
use super::issuer::Issuer;
use super::jwt::Expectations;
use super::provider::{Location, Provider};
use crate::outbound::{Endpoint, SetupError};

const MAX_ISSUERS: usize = 64;
const MATCH_ANY: &str = "MatchAny";

pub fn configuration(
    document: &Value,
    algorithms: &[Algorithm],
    reserved: &[String],
    errors: &mut FieldErrors,
) -> Vec<Issuer> {
    let (entries, root) = (document.items_at("jwt"), FieldPath::new("jwt"));
    if entries.len() > MAX_ISSUERS {
        errors.too_many(root, entries.len(), MAX_ISSUERS);
        return Vec::new();
    }
    let (mut issuers, mut seen) = (Vec::new(), HashSet::new());
    for (index, entry) in entries.iter().enumerate() {
        let (issuer, path) = (&entry["issuer"], root.index(index).field("issuer"));
        for key in ["url", "discoveryURL"] {
            let url = issuer.str_at(key);
            if !url.is_empty() && !seen.insert((key, url)) {
                errors.duplicate(path.field(key), url);
            }
        }
        let provider = provider(issuer, reserved, &path, errors);
        let expected = Expectations { audiences: audiences(issuer, &path, errors), algorithms: algorithms.to_vec() };
        let mapping = mapping::compile(entry, &root.index(index), errors);
        issuers.extend(provider.zip(mapping).map(|(provider, mapping)| Issuer::new(provider, expected, mapping)));
    }
    let conditions = document.items_at("anonymous.conditions");
    if *document.at("anonymous.enabled") != true && !conditions.is_empty() {
        errors.invalid("anonymous.conditions", conditions, "enabled should be set to true when conditions are defined");
    }
    issuers
}

fn provider(issuer: &Value, reserved: &[String], path: &FieldPath, errors: &mut FieldErrors) -> Option<Arc<Provider>> {
    let [url, discovery, authority] = ["url", "discoveryURL", "certificateAuthority"].map(|key| issuer.str_at(key));
    if url.is_empty() {
        errors.required(path.field("url"), "");
    } else if reserved.iter().any(|reserved| reserved == url) {
        let rule = format!("URL must not overlap with disallowed issuers: [{}]", reserved.join(" "));
        errors.invalid(path.field("url"), url, rule);
    }
    if !discovery.is_empty() && discovery.trim_end_matches('/') == url.trim_end_matches('/') {
        errors.invalid(path.field("discoveryURL"), discovery, "discoveryURL must be different from URL");
    }
    for (key, url) in [("url", url), ("discoveryURL", discovery)] {
        if let Some(fault) = url_fault(url).filter(|_| !url.is_empty()) {
            errors.invalid(path.field(key), url, fault);
        }
    }
    if !issuer.str_at("egressSelectorType").is_empty() {
        errors.forbidden(path.field("egressSelectorType"), "egress selectors are not supported");
    }
    match Provider::new(Location::new(url, discovery, authority)) {
        Ok(provider) => return Some(provider),
        // Reported above, with its field.
        Err(SetupError::Url) => {}
        Err(error) => errors.invalid(path.field("certificateAuthority"), "<omitted>", error.to_string()),
    }
    None
}

fn url_fault(url: &str) -> Option<&'static str> {
    let Some(rest) = url.strip_prefix("https://") else { return Some("URL scheme must be https") };
    if rest.split(['/', '?', '#']).next().is_some_and(|authority| authority.contains('@')) {
        Some("URL must not contain a username or password")
    } else if rest.contains('?') {
        Some("URL must not contain a query")
    } else if rest.contains('#') {
        Some("URL must not contain a fragment")
    } else {
        Endpoint::new(url).err().map(|_| "URL must be well formed, with a host and a valid port")
    }
}

fn audiences(issuer: &Value, path: &FieldPath, errors: &mut FieldErrors) -> Vec<String> {
    let (policy, list) = (issuer.str_at("audienceMatchPolicy"), path.field("audiences"));
    let mut audiences = Vec::new();
    for (index, audience) in issuer.items_at("audiences").iter().enumerate() {
        let audience = audience.as_str().unwrap_or_default().to_owned();
        if audience.is_empty() {
            errors.required(list.index(index), "");
        } else if audiences.contains(&audience) {
            errors.duplicate(list.index(index), audience.as_str());
        }
        audiences.push(audience);
    }
    let policy_path = path.field("audienceMatchPolicy");
    match (audiences.len(), policy) {
        (0, _) => errors.required(&list, format!("at least one {list} is required")),
        (1, "") | (_, MATCH_ANY) => {}
        (1, _) => {
            errors.invalid(policy_path, policy, "audienceMatchPolicy must be empty or MatchAny for single audience")
        }
        _ => errors.invalid(policy_path, policy, "audienceMatchPolicy must be MatchAny for multiple audiences"),
    }
    audiences
}
