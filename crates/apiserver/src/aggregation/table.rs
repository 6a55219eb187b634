//! The extensions that are registered, kept exactly as current as the store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use keelson_primitives::JsonExt;
use keelson_store::Object;
use parking_lot::RwLock;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::availability::{SERVICE_LABEL, SLICES, Standing};
use super::extension::Extension;
use super::{API_SERVICES, monitor};
use crate::{ApiServer, local_apis};

#[derive(Default)]
pub struct Table {
    extensions: RwLock<Vec<Arc<Extension>>>,
    /// Spares every request the lock in a cluster without extensions.
    is_used: AtomicBool,
    generation: AtomicU64,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        !self.is_used.load(Acquire)
    }

    pub fn find(&self, group: &str, version: &str) -> Option<Arc<Extension>> {
        if self.is_empty() {
            return None;
        }
        self.extensions.read().iter().find(|it| it.group == group && it.version == version).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Extension>> {
        self.extensions.read().clone()
    }

    /// Grows after each change to what discovery says of the extensions.
    pub fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    pub fn note_change(&self) {
        self.generation.fetch_add(1, AcqRel);
    }

    /// Takes in the APIService `name`, which is `None` if it is gone or local. Returns the extension if it is new.
    fn record(&self, name: &str, remote: Option<&Value>, stopping: &CancellationToken) -> Option<Arc<Extension>> {
        let mut extensions = self.extensions.write();
        let at = extensions.iter().position(|it| it.name() == name);
        if let (Some(known), Some(remote)) = (at.map(|at| &extensions[at]), remote)
            && (known.uid.as_str(), &known.spec) == (remote.str_at("metadata.uid"), &remote["spec"])
        {
            known.standing.send_replace(Standing::of(remote));
            self.note_change();
            return None;
        }
        let new = remote.map(|remote| Arc::new(Extension::new(remote, stopping.child_token())));
        if let Some(old) = at.map(|at| extensions.remove(at)) {
            old.retired.cancel();
            // A rotated caBundle must not take the group out of discovery for a moment.
            if let Some(new) = new.as_ref().filter(|new| new.service() == old.service()) {
                *new.description.lock() = old.description.lock().clone();
            }
        }
        extensions.extend(new.clone());
        self.is_used.store(!extensions.is_empty(), Release);
        self.note_change();
        new
    }

    fn note_service(&self, namespace: &str, name: &str) {
        for extension in self.extensions.read().iter() {
            if matches!(extension.service(), (own_namespace, own, _) if (own_namespace, own) == (namespace, name)) {
                extension.in_doubt.notify_one();
            }
        }
    }
}

/// Fills the table, and gives each extension that enters it a monitor.
pub fn follow(server: &ApiServer) {
    let (registry, table) = (&server.0.registry, &server.0.aggregator.table);
    let own_name: fn(&Object) -> Option<&str> = |object| Some(object.name());
    let label: fn(&Object) -> Option<&str> = |slice| slice.labels().get(SERVICE_LABEL);
    for (resource, service_of) in [("services", own_name), ("endpoints", own_name), (SLICES, label)] {
        let table = table.clone();
        registry.builtin(resource).collection.observe(move |old, new| {
            for object in old.into_iter().chain(new).filter(|_| !table.is_empty()) {
                table.note_service(object.namespace(), service_of(object).unwrap_or_default());
            }
        });
    }

    let reserved: BTreeSet<_> = local_apis::reserved_names(registry).collect();
    let (table, stopping, weak) = (table.clone(), server.0.stopping.clone(), Arc::downgrade(&server.0));
    let runtime = tokio::runtime::Handle::current();
    registry.builtin(API_SERVICES).collection.observe(move |old, new| {
        let Some(name) = new.or(old).map(|it| it.name()).filter(|name| !reserved.contains(*name)) else { return };
        let remote = new.map(|new| new.to_value()).filter(|new| new.has("spec.service"));
        if let Some(extension) = table.record(name, remote.as_ref(), &stopping) {
            runtime.spawn(extension.retired.clone().run_until_cancelled_owned(monitor::run(weak.clone(), extension)));
        }
    });
}
