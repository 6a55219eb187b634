//! The webhook configurations in force: those of a folder, then those of the API, each by name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use keelson_admission::Settings;
use keelson_primitives::JsonExt;
use keelson_store::Object;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;

use super::Phase;
use super::hook::Hook;
use crate::admission::Attributes;
use crate::registry::Registry;
use crate::static_admission::Plugin;

type Hooks = Vec<Arc<Hook>>;

/// Compiled by the first request that needs it, not by the store's writer.
struct Stored {
    object: Arc<Object>,
    hooks: OnceLock<Hooks>,
}

/// The webhooks of one phase.
pub struct Source {
    phase: Phase,
    stored: Arc<RwLock<BTreeMap<String, Arc<Stored>>>>,
    has_folder: bool,
    /// What the folder last held, and its webhooks.
    loaded: Mutex<(Arc<Vec<Value>>, Hooks)>,
    /// A kubeconfig whose users say who the server is to each webhook.
    pub credentials: Option<PathBuf>,
}

impl Source {
    pub fn new(phase: Phase, registry: &Registry, settings: &Settings) -> Self {
        let (plugin, resource) = match phase {
            Phase::Mutating => {
                ("MutatingAdmissionWebhook", "mutatingwebhookconfigurations.admissionregistration.k8s.io")
            }
            Phase::Validating => {
                ("ValidatingAdmissionWebhook", "validatingwebhookconfigurations.admissionregistration.k8s.io")
            }
        };
        let stored = Arc::new(RwLock::new(BTreeMap::new()));
        if settings.is_on(plugin) {
            let stored = stored.clone();
            registry.builtin(resource).collection.observe(move |old, new| match (old, new) {
                (_, Some(new)) => {
                    let entry = Stored { object: new.clone(), hooks: OnceLock::new() };
                    stored.write().insert(new.name().to_owned(), Arc::new(entry));
                }
                (old, None) => drop(old.map(|old| stored.write().remove(old.name()))),
            });
        }
        Self {
            phase,
            stored,
            has_folder: settings.static_manifests_dir(plugin).is_some(),
            loaded: Mutex::default(),
            credentials: settings.kubeconfig_file(plugin).map(PathBuf::from),
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.has_folder && self.stored.read().is_empty()
    }

    /// The webhooks that may judge a request, in order.
    pub fn hooks(&self, attributes: &Attributes<'_>) -> Hooks {
        let mut hooks = self.static_hooks(attributes);
        if !attributes.is_configuration() {
            let stored: Vec<_> = self.stored.read().values().cloned().collect();
            for Stored { object, hooks: own } in stored.iter().map(Arc::as_ref) {
                hooks.extend_from_slice(own.get_or_init(|| self.compile(&object.to_value())));
            }
        }
        hooks
    }

    fn static_hooks(&self, attributes: &Attributes<'_>) -> Hooks {
        let plugin = if self.phase == Phase::Mutating { Plugin::MutatingWebhooks } else { Plugin::ValidatingWebhooks };
        let Some(current) = attributes.call.server.static_admission.objects(plugin) else { return Hooks::new() };
        let mut loaded = self.loaded.lock();
        if !Arc::ptr_eq(&loaded.0, &current) {
            let hooks = current.iter().flat_map(|configuration| self.compile(configuration)).collect();
            *loaded = (current, hooks);
        }
        loaded.1.clone()
    }

    fn compile(&self, configuration: &Value) -> Hooks {
        let webhooks = configuration.items_at("webhooks").iter();
        webhooks.map(|webhook| Arc::new(Hook::new(self.phase, configuration.name(), webhook))).collect()
    }
}
