//! The policies in force. The first request after a change compiles what changed, so there is never a delay.

use std::collections::BTreeMap;
use std::sync::Arc;

use keelson_admission::Settings;
use keelson_primitives::JsonExt;
use keelson_store::{Collection, Revision};
use parking_lot::Mutex;
use serde_json::Value;

use super::compiled::{Binding, Policy};
use super::metrics::Checks;
use super::{GROUP, Phase};
use crate::registry::Registry;
use crate::server::Shared;
use crate::static_admission::Plugin;

/// A policy that has bindings.
pub struct Bound {
    pub policy: Arc<Policy>,
    pub bindings: Vec<Binding>,
    /// Whether it comes from a folder.
    pub is_static: bool,
}

/// Where the policies of one phase come from.
pub struct Source {
    /// `None` if the plugin is off.
    stored: Option<Stored>,
    plugin: Plugin,
    latest: Mutex<Latest>,
    pub checks: Checks,
}

struct Stored {
    policies: Collection,
    bindings: Collection,
}

#[derive(Default)]
struct Latest {
    revisions: Option<(Revision, Revision)>,
    from_folder: Option<Arc<Vec<Value>>>,
    bound: Arc<Vec<Bound>>,
}

impl Source {
    pub fn new(phase: Phase, registry: &Registry, settings: &Settings) -> Self {
        let (name, prefix, plugin) = match phase {
            Phase::Mutating => ("MutatingAdmissionPolicy", "mutatingadmission", Plugin::MutatingPolicies),
            Phase::Validating => ("ValidatingAdmissionPolicy", "validatingadmission", Plugin::ValidatingPolicies),
        };
        let collection = |rest| Some(registry.find(GROUP, "v1", &format!("{prefix}{rest}"))?.collection.clone());
        let collections = collection("policies").zip(collection("policybindings")).filter(|_| settings.is_on(name));
        let stored = collections.map(|(policies, bindings)| Stored { policies, bindings });
        Self { stored, plugin, latest: Mutex::default(), checks: Checks::default() }
    }

    pub fn is_idle(&self, server: &Shared) -> bool {
        self.stored.as_ref().is_none_or(|stored| stored.bindings.count() == 0)
            && server.static_admission.objects(self.plugin).is_none()
    }

    /// Those from a folder first, and otherwise by name.
    pub fn current(&self, server: &Shared) -> Arc<Vec<Bound>> {
        let mut latest = self.latest.lock();
        // Read before the objects, so that a change in between is picked up next time.
        let revisions = self.stored.as_ref().map(|stored| (stored.policies.revision(), stored.bindings.revision()));
        let from_folder = server.static_admission.objects(self.plugin);
        let address = |objects: &Option<Arc<Vec<Value>>>| objects.as_ref().map(Arc::as_ptr);
        if revisions != latest.revisions || address(&from_folder) != address(&latest.from_folder) {
            let in_api = self.stored.iter().flat_map(|stored| [&stored.policies, &stored.bindings]);
            let in_api: Vec<_> = in_api.flat_map(read_all).collect();
            let mut bound = bind(from_folder.as_deref().map_or(&[], Vec::as_slice), true, &latest.bound);
            bound.extend(bind(&in_api, false, &latest.bound));
            self.checks.retain(|name| bound.iter().flat_map(|it| &it.bindings).any(|binding| binding.name == name));
            *latest = Latest { revisions, from_folder, bound: Arc::new(bound) };
        }
        latest.bound.clone()
    }
}

fn read_all(collection: &Collection) -> Vec<Value> {
    collection.snapshot().iter().map(|object| object.to_value()).collect()
}

/// Joins the policies among `objects` to the bindings among them, and to no others.
fn bind(objects: &[Value], is_static: bool, previous: &[Bound]) -> Vec<Bound> {
    let (bindings, policies): (Vec<_>, Vec<_>) = objects.iter().partition(|it| it.str_at("kind").ends_with("Binding"));
    let mut by_policy: BTreeMap<&str, Vec<Binding>> = BTreeMap::new();
    for binding in bindings {
        by_policy.entry(binding.str_at("spec.policyName")).or_default().push(Binding::new(binding));
    }
    let join = |object: &Value| {
        let bindings = by_policy.remove(object.name())?;
        let unchanged = previous.iter().find(|known| known.policy.is_compiled_from(object));
        let policy = unchanged.map_or_else(|| Arc::new(Policy::compile(object)), |known| known.policy.clone());
        Some(Bound { policy, bindings, is_static })
    };
    policies.into_iter().filter_map(join).collect()
}
