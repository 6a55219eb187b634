//! Which plugins run, and how they are configured.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::{chain, pod_security};

/// Departures from the default chain.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(crate) switches: BTreeMap<&'static str, bool>,
    pub(crate) pod_security: pod_security::Configuration,
    files: BTreeMap<String, Files>,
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

    /// Whether the plugin with upstream's `name` runs.
    pub fn is_on(&self, name: &str) -> bool {
        self.switches.get(name).copied().unwrap_or(!chain::OFF_BY_DEFAULT.contains(&name))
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
        let mut seen = BTreeSet::new();
        for (i, Entry { name, path, configuration }) in plugins.into_iter().flatten().enumerate() {
            if name != "PodSecurity" && !chain::CONFIGURED.contains(&name.as_str()) {
                let others = chain::CONFIGURED.join(", ");
                return Err(format!("plugins[{i}]: only PodSecurity, {others} take a configuration, not {name:?}"));
            } else if !seen.insert(name.clone()) {
                return Err(format!("plugins[{i}]: {name} is configured twice"));
            }
            let configuration = match (configuration, path.filter(|path| !path.is_empty())) {
                (Some(inline), _) => inline,
                (None, Some(path)) => read(&path)?,
                (None, None) => continue,
            };
            let blame = |fault| format!("{name}: {fault}");
            if name == "PodSecurity" {
                self.pod_security = pod_security::Configuration::parse(&configuration).map_err(blame)?;
            } else {
                let files = Files::parse(&name, &configuration).map_err(blame)?;
                self.files.insert(name, files);
            }
        }
        Ok(())
    }

    /// The folder from which a plugin that is on loads policies or webhooks.
    pub fn static_manifests_dir(&self, plugin: &str) -> Option<&Path> {
        self.files.get(plugin).filter(|_| self.is_on(plugin)).and_then(|files| given(&files.static_manifests_dir))
    }

    /// The kubeconfig with the credentials that a webhook plugin shows.
    pub fn kubeconfig_file(&self, plugin: &str) -> Option<&Path> {
        given(&self.files.get(plugin)?.kube_config_file)
    }
}

/// The configuration of a policy or webhook plugin.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Files {
    api_version: String,
    kind: String,
    kube_config_file: Option<String>,
    static_manifests_dir: Option<String>,
}

fn given(path: &Option<String>) -> Option<&Path> {
    path.as_deref().filter(|path| !path.is_empty()).map(Path::new)
}

impl Files {
    fn parse(plugin: &str, configuration: &Value) -> Result<Self, String> {
        let files = Self::deserialize(configuration).map_err(|error| error.to_string())?;
        let is_for_webhooks = plugin.ends_with("Webhook");
        let kind = format!("{}Configuration", if is_for_webhooks { "WebhookAdmission" } else { plugin });
        let is_known = match files.api_version.as_str() {
            "apiserver.config.k8s.io/v1" => files.kind == kind,
            "apiserver.config.k8s.io/v1alpha1" => is_for_webhooks && files.kind == "WebhookAdmission",
            _ => false,
        };
        if !is_known {
            return Err(format!("it must be a {kind} of apiserver.config.k8s.io/v1"));
        } else if !is_for_webhooks && files.kube_config_file.is_some() {
            return Err("unknown field `kubeConfigFile`".into());
        }
        let paths = [("kubeConfigFile", &files.kube_config_file), ("staticManifestsDir", &files.static_manifests_dir)];
        if let Some((field, _)) = paths.iter().find(|(_, path)| given(path).is_some_and(Path::is_relative)) {
            return Err(format!("{field} must be an absolute file path"));
        }
        Ok(files)
    }
}
