//! Reads an `AuthorizationConfiguration`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use keelson_primitives::names::is_dns_subdomain;
use serde::Deserialize;

use super::settings::{Entry, Mode, SettingsError};
use super::webhook::{LONGEST_TIMEOUT, WebhookSettings};

const VERSIONS: [&str; 3] =
    ["apiserver.config.k8s.io/v1", "apiserver.config.k8s.io/v1beta1", "apiserver.config.k8s.io/v1alpha1"];
const MAX_CONDITIONS: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Configuration {
    api_version: String,
    kind: String,
    authorizers: Vec<Authorizer>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Authorizer {
    r#type: String,
    name: String,
    webhook: Option<Webhook>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Webhook {
    timeout: Option<String>,
    #[serde(rename = "authorizedTTL")]
    authorized_ttl: Option<String>,
    #[serde(rename = "unauthorizedTTL")]
    unauthorized_ttl: Option<String>,
    cache_authorized_requests: Option<bool>,
    cache_unauthorized_requests: Option<bool>,
    subject_access_review_version: String,
    match_condition_subject_access_review_version: String,
    failure_policy: String,
    connection_info: Connection,
    match_conditions: Option<Vec<Condition>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Connection {
    r#type: String,
    kube_config_file: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Condition {
    expression: String,
}

pub fn parse(content: &[u8]) -> Result<Vec<Entry>, SettingsError> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    let decoded = keelson_schema::yaml::decode(content).map_err(|error| SettingsError(error.to_string()))?;
    if let Some(key) = decoded.duplicates.first() {
        return Err(SettingsError(format!("duplicate field {key}")));
    }
    let configuration = Configuration::deserialize(decoded.value).map_err(|error| SettingsError(error.to_string()))?;
    configuration.entries().map_err(SettingsError)
}

impl Configuration {
    fn entries(self) -> Result<Vec<Entry>, String> {
        one_of("apiVersion", &self.api_version, &VERSIONS)?;
        one_of("kind", &self.kind, &["AuthorizationConfiguration"])?;
        if self.authorizers.is_empty() {
            return Err("authorizers: Required value: at least one authorization mode must be defined".into());
        }
        let mut taken = HashSet::new();
        let entries = self.authorizers.into_iter().enumerate();
        entries.map(|(i, it)| it.entry(&mut taken).map_err(|fault| format!("authorizers[{i}].{fault}"))).collect()
    }
}

impl Authorizer {
    /// `taken` has the names and types of the authorizers before this one.
    fn entry(self, taken: &mut HashSet<(&'static str, String)>) -> Result<Entry, String> {
        let mode: Mode = self.r#type.parse().map_err(|error| format!("type: {error}"))?;
        if !is_dns_subdomain(&self.name) {
            return Err(format!(
                "name: Invalid value: {:?}: a name is required, and must be a DNS subdomain",
                self.name
            ));
        }
        let unique = [Some(("name", &self.name)), (mode != Mode::Webhook).then_some(("type", &self.r#type))];
        for (field, value) in unique.into_iter().flatten() {
            if !taken.insert((field, value.clone())) {
                return Err(format!("{field}: Duplicate value: {value:?}"));
            }
        }
        match (mode, self.webhook) {
            (Mode::Webhook, Some(webhook)) => {
                Ok((mode, Some(webhook.settings(self.name).map_err(|fault| format!("webhook.{fault}"))?)))
            }
            (Mode::Webhook, None) => Err("webhook: Required value: required when type=Webhook".into()),
            (_, Some(_)) => Err("webhook: Invalid value: may only be specified when type=Webhook".into()),
            (_, None) => Ok((mode, None)),
        }
    }
}

impl Webhook {
    fn settings(self, name: String) -> Result<WebhookSettings, String> {
        let timeout = duration("timeout", self.timeout)?.ok_or("timeout: Required value")?;
        if timeout > LONGEST_TIMEOUT {
            return Err(format!("timeout: Invalid value: must be > 0s and <= {LONGEST_TIMEOUT:?}"));
        }
        let version = self.subject_access_review_version.parse();
        let version = version.map_err(|error| format!("subjectAccessReviewVersion: {error}"))?;
        one_of("failurePolicy", &self.failure_policy, &["NoOpinion", "Deny"])?;
        one_of("connectionInfo.type", &self.connection_info.r#type, &["KubeConfigFile"])?;
        if !self.connection_info.kube_config_file.is_absolute() {
            return Err("connectionInfo.kubeConfigFile: Invalid value: must be an absolute path".into());
        }

        let conditions: Vec<_> = self.match_conditions.into_iter().flatten().map(|it| it.expression).collect();
        let conditions_version = &self.match_condition_subject_access_review_version;
        if !conditions.is_empty() || !conditions_version.is_empty() {
            one_of("matchConditionSubjectAccessReviewVersion", conditions_version, &["v1"])?;
        }
        if conditions.len() > MAX_CONDITIONS {
            return Err(format!("matchConditions: Too many: must have at most {MAX_CONDITIONS} items"));
        }
        if let Some(i) = (1..conditions.len()).find(|i| conditions[..*i].contains(&conditions[*i])) {
            return Err(format!("matchConditions[{i}].expression: Duplicate value: {:?}", conditions[i]));
        }

        let defaults = WebhookSettings::new(self.connection_info.kube_config_file);
        let lifetime = |field, text, is_cached: Option<bool>, default| {
            let lifetime = duration(field, text)?.unwrap_or(default);
            Ok::<_, String>(if is_cached == Some(false) { Duration::ZERO } else { lifetime })
        };
        let (approvals, refusals) = (self.cache_authorized_requests, self.cache_unauthorized_requests);
        Ok(WebhookSettings {
            name,
            version,
            timeout,
            authorized_ttl: lifetime("authorizedTTL", self.authorized_ttl, approvals, defaults.authorized_ttl)?,
            unauthorized_ttl: lifetime("unauthorizedTTL", self.unauthorized_ttl, refusals, defaults.unauthorized_ttl)?,
            denies_on_failure: self.failure_policy == "Deny",
            match_conditions: conditions,
            ..defaults
        })
    }
}

fn one_of(field: &str, value: &str, supported: &[&str]) -> Result<(), String> {
    match value {
        _ if supported.contains(&value) => Ok(()),
        "" => Err(format!("{field}: Required value")),
        _ => Err(format!("{field}: Unsupported value: {value:?}: supported values: {}", supported.join(", "))),
    }
}

/// Zero counts as absent, as upstream has it.
fn duration(field: &str, text: Option<String>) -> Result<Option<Duration>, String> {
    let Some(text) = text else { return Ok(None) };
    let nanos = keelson_schema::parse_duration(&text).and_then(|nanos| u64::try_from(nanos).ok());
    let nanos = nanos.ok_or_else(|| format!("{field}: Invalid value: {text:?}: must be a positive duration"))?;
    Ok((nanos > 0).then(|| Duration::from_nanos(nanos)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "\u{feff}apiVersion: apiserver.config.k8s.io/v1\r
kind: AuthorizationConfiguration\r
authorizers:
- type: Webhook
  name: guard
  webhook:
    timeout: 3s
    authorizedTTL: 0s
    cacheUnauthorizedRequests: false
    subjectAccessReviewVersion: v1
    failurePolicy: Deny
    connectionInfo: {type: KubeConfigFile, kubeConfigFile: /etc/guard}
- {type: RBAC, name: rbac}
";

    #[test]
    fn a_zero_lifetime_is_the_default_and_only_a_switch_turns_a_cache_off() {
        let entries = parse(FILE.as_bytes()).unwrap();
        let [(Mode::Webhook, Some(webhook)), (Mode::Rbac, None)] = &entries[..] else { panic!("wrong authorizers") };
        assert_eq!([webhook.authorized_ttl, webhook.unauthorized_ttl], [Duration::from_secs(300), Duration::ZERO]);
    }

    #[test]
    fn a_fault_is_named() {
        #[rustfmt::skip]
        let cases = [
            ("timeout: 3s",          "timeout: 31s",           "authorizers[0].webhook.timeout: Invalid value"),
            ("timeout: 3s",          "timeout: 0s",            "timeout: Required value"),
            ("timeout: 3s",          "timeOut: 3s",            "unknown field `timeOut`"),
            ("TTL: 0s",              "TTL: -1s",               "authorizedTTL: Invalid value"),
            ("Policy: Deny",         "Policy: Allow",          "failurePolicy: Unsupported value"),
            ("Version: v1",          "Version: v2",            "subjectAccessReviewVersion: Unsupported value"),
            ("type: KubeConfigFile", "type: InClusterConfig",  "connectionInfo.type: Unsupported value"),
            ("/etc/guard",           "guard",                  "must be an absolute path"),
            ("name: rbac",           "name: guard",            "authorizers[1].name: Duplicate value"),
            ("type: RBAC",           "type: ABAC",             "authorizers[1].type: Unsupported value"),
            ("type: RBAC",           "type: Webhook",          "required when type=Webhook"),
            ("authorizedTTL: 0s",    "matchConditions: [{expression: 'true'}]", "ReviewVersion: Required value"),
        ];
        for (right, wrong, expected) in cases {
            let error = parse(FILE.replace(right, wrong).as_bytes()).err().unwrap().to_string();
            assert!(error.contains(expected), "{wrong}: {error}");
        }
    }
}
