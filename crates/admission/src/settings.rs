//! Which plugins run, and how they are configured.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{chain, pod_security};

/// Departures from the default chain.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(crate) switches: BTreeMap<&'static str, bool>,
    pub(crate) pod_security: pod_security::Configuration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    api_version: String,
    kind: String,
    plugins: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    path: Option<String>,
    configuration: Option<Value>,
}

impl Settings {
    /// Turns the plugin with upstream's `name` on or off.
    pub fn switch(&mut self, name: &str, is_on: bool) -> Result<(), String> {
        let Some(name) = chain::names().find(|known| *known == name) else {
            let known = chain::names().collect::<Vec<_>>().join(", ");
            return Err(format!("there is no admission plugin {name:?}; the plugins are {known}"));
        };
        match self.switches.insert(name, is_on) {
            Some(was_on) if was_on != is_on => Err(format!("{name} is both enabled and disabled")),
            _ => Ok(()),
        }
    }

    /// Applies an `AdmissionConfiguration`. `read` fetches a document that it refers to by path.
    pub fn configure(&mut self, document: &Value, read: impl Fn(&str) -> Result<Value, String>) -> Result<(), String> {
        let Document { api_version, kind, plugins } =
            Document::deserialize(document).map_err(|error| error.to_string())?;
        if kind != "AdmissionConfiguration"
            || !matches!(api_version.as_str(), "apiserver.config.k8s.io/v1" | "apiserver.k8s.io/v1alpha1")
        {
            return Err("it must be an AdmissionConfiguration of apiserver.config.k8s.io/v1".into());
        }
        for (i, Entry { name, path, configuration }) in plugins.into_iter().flatten().enumerate() {
            if name != "PodSecurity" {
                return Err(format!("plugins[{i}]: only PodSecurity takes a configuration, not {name:?}"));
            } else if i > 0 {
                return Err(format!("plugins[{i}]: PodSecurity is configured twice"));
            }
            let configuration = match (configuration, path.filter(|path| !path.is_empty())) {
                (Some(inline), _) => inline,
                (None, Some(path)) => read(&path)?,
                (None, None) => continue,
            };
            self.pod_security =
                pod_security::Configuration::parse(&configuration).map_err(|fault| format!("{name}: {fault}"))?;
        }
        Ok(())
    }
}
