//! Policies and webhooks that come from folders. They hold from the first request, and the API cannot touch them.

mod folder;
mod manifests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use keelson_admission::Settings;
use keelson_metrics::Page;
use keelson_primitives::{FeatureGates, FieldErrors, JsonExt, Status};
use parking_lot::RwLock;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use self::folder::Files;
use crate::call::Call;
use crate::file_changes::FileChanges;

const SUFFIX: &str = ".static.k8s.io";
const GROUP: &str = "admissionregistration.k8s.io";
const GATE: &str = "ManifestBasedAdmissionControlConfig";
/// How soon to look again while a folder cannot be watched.
const RETRY: Duration = Duration::from_secs(5);

/// An admission plugin that can have a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plugin {
    MutatingPolicies,
    MutatingWebhooks,
    ValidatingPolicies,
    ValidatingWebhooks,
}

impl Plugin {
    const ALL: [Self; 4] =
        [Self::MutatingPolicies, Self::MutatingWebhooks, Self::ValidatingPolicies, Self::ValidatingWebhooks];

    fn name(self) -> &'static str {
        match self {
            Self::MutatingPolicies => "MutatingAdmissionPolicy",
            Self::MutatingWebhooks => "MutatingAdmissionWebhook",
            Self::ValidatingPolicies => "ValidatingAdmissionPolicy",
            Self::ValidatingWebhooks => "ValidatingAdmissionWebhook",
        }
    }

    fn kinds(self) -> &'static [&'static str] {
        match self {
            Self::MutatingPolicies => &["MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"],
            Self::MutatingWebhooks => &["MutatingWebhookConfiguration"],
            Self::ValidatingPolicies => &["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"],
            Self::ValidatingWebhooks => &["ValidatingWebhookConfiguration"],
        }
    }
}

/// Why a folder cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("the staticManifestsDir of {plugin}: {fault}")]
pub struct LoadError {
    plugin: &'static str,
    fault: String,
}

/// The configured folders.
pub struct StaticAdmission(Vec<Arc<Source>>);

struct Source {
    plugin: Plugin,
    folder: PathBuf,
    state: RwLock<State>,
}

struct State {
    objects: Arc<Vec<Value>>,
    hash: String,
    /// By outcome, how many reloads there were and the Unix time of the last.
    reloads: BTreeMap<&'static str, (u64, i64)>,
}

impl StaticAdmission {
    /// Loads every folder, and follows it until `stopping`.
    pub fn load(settings: &Settings, gates: &FeatureGates, stopping: &CancellationToken) -> Result<Self, LoadError> {
        let mut sources = Vec::new();
        for plugin in Plugin::ALL {
            let Some(folder) = settings.static_manifests_dir(plugin.name()) else { continue };
            let failed = |fault| LoadError { plugin: plugin.name(), fault };
            let files = Files::read(folder).map_err(failed)?;
            let objects = Arc::new(manifests::parse(plugin, &files, gates).map_err(failed)?);
            let state = RwLock::new(State { objects, hash: files.hash(), reloads: BTreeMap::new() });
            sources.push(Arc::new(Source { plugin, folder: folder.to_owned(), state }));
        }
        for source in &sources {
            tokio::spawn(stopping.clone().run_until_cancelled_owned(source.clone().follow(gates.clone())));
        }
        Ok(Self(sources))
    }

    /// The valid, defaulted objects of a plugin's folder, by name. Each reload gives a new `Arc`.
    pub fn objects(&self, plugin: Plugin) -> Option<Arc<Vec<Value>>> {
        self.0.iter().find(|source| source.plugin == plugin).map(|source| source.state.read().objects.clone())
    }

    pub fn write_metrics(&self, page: &mut Page) {
        if self.0.is_empty() {
            return;
        }
        let reloads = |page: &mut Page, pick: fn((u64, i64)) -> String| {
            for source in &self.0 {
                for (status, tally) in &source.state.read().reloads {
                    page.sample(&[("plugin", source.plugin.name()), ("status", status)], pick(*tally));
                }
            }
        };
        let name = "apiserver_manifest_admission_config_controller_automatic_reloads_total";
        page.family(name, "counter", "Reloads of a folder of admission manifests.");
        reloads(page, |(count, _)| count.to_string());
        let name = "apiserver_manifest_admission_config_controller_automatic_reload_last_timestamp_seconds";
        page.family(name, "gauge", "When a folder of admission manifests was last reloaded.");
        reloads(page, |(_, time)| time.to_string());
        let name = "apiserver_manifest_admission_config_controller_last_config_info";
        page.family(name, "gauge", "Always 1; the hash is that of the manifests in force.");
        for source in &self.0 {
            page.sample(&[("hash", &source.state.read().hash), ("plugin", source.plugin.name())], 1);
        }
    }
}

impl Source {
    async fn follow(self: Arc<Self>, gates: FeatureGates) {
        // What the last look found, so that one fault is reported once.
        let mut seen = Ok(self.state.read().hash.clone());
        loop {
            // Before reading, so that no change falls in between. A file may be a link to another folder.
            let mut paths = folder::manifest_paths(&self.folder).unwrap_or_default();
            paths.push(self.folder.clone());
            let changes = FileChanges::watch(&paths);
            let files = Files::read(&self.folder);
            let found = files.as_ref().map(Files::hash).map_err(String::clone);
            if found != seen {
                seen = found;
                self.reload(files, &gates);
            }
            if async { changes?.next().await }.await.is_err() {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    fn reload(&self, files: Result<Files, String>, gates: &FeatureGates) {
        let loaded = files.and_then(|files| Ok((manifests::parse(self.plugin, &files, gates)?, files.hash())));
        let mut state = self.state.write();
        let status = match loaded {
            Ok((objects, hash)) => {
                tracing::info!("reloaded the admission manifests in {}", self.folder.display());
                (state.objects, state.hash) = (Arc::new(objects), hash);
                "success"
            }
            Err(fault) => {
                tracing::warn!("keeping the previous manifests of {}: {fault}", self.plugin.name());
                "failure"
            }
        };
        let tally = state.reloads.entry(status).or_default();
        *tally = (tally.0 + 1, jiff::Timestamp::now().as_second());
    }
}

/// Keeps the API from making an object that passes for one from a folder. Where neither a folder nor the feature gate
/// is set it only warns, and an object that has such a name already can be changed and removed.
pub fn check_name(call: &Call<'_>, object: &Value, old: Option<&Value>) -> Result<(), Status> {
    let (resource, server) = (&call.served.resource, call.server);
    if &*resource.group != GROUP || !object.name().ends_with(SUFFIX) {
        return Ok(());
    }
    let rule = format!(
        "names ending with {SUFFIX:?} are reserved for static manifest-based configurations and cannot be managed via the API"
    );
    if old.is_some() || (server.static_admission.0.is_empty() && !server.config.feature_gates.enabled(GATE)) {
        call.warn(vec![format!("metadata.name: {rule}")]);
        return Ok(());
    }
    let mut errors = FieldErrors::new();
    errors.invalid("metadata.name", object.name(), rule);
    Err(Status::invalid(&resource.qualified_kind(), object.name(), errors))
}
