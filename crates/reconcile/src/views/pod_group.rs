//! What the scheduler reads of a PodGroup. The resource is served only with the `GenericWorkload` gate.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde_json::Value;

use crate::{Meta, View};

/// A PodGroup.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "PodGroup")]
pub struct PodGroupView {
    pub meta: Meta,
    /// How many pods must fit before any is placed; zero unless it is a gang.
    pub min_count: usize,
    /// The label that all its pods' nodes must have one value of; empty if there is none.
    pub topology_key: CompactString,
    /// What counts in preemption, in place of its pods' own priorities.
    pub priority: Option<i32>,
    /// Whether preempting one of its pods means preempting all.
    pub disrupted_whole: bool,
    /// Its `status.conditions`.
    pub conditions: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodGroup {
    metadata: Meta,
    spec: Value,
    status: Value,
}

impl From<PodGroup> for PodGroupView {
    fn from(PodGroup { metadata, spec, status }: PodGroup) -> Self {
        let topology = spec.items_at("schedulingConstraints.topology").first();
        Self {
            meta: metadata,
            min_count: spec.int_at("schedulingPolicy.gang.minCount").try_into().unwrap_or_default(),
            topology_key: topology.map_or("", |constraint| constraint.str_at("key")).into(),
            priority: spec.i64_at("priority").and_then(|priority| priority.try_into().ok()),
            disrupted_whole: spec.str_at("disruptionMode") == "PodGroup",
            conditions: status.items_at("conditions").to_vec(),
        }
    }
}

impl View for PodGroupView {
    const RESOURCE: Resource = Resource::namespaced("scheduling.k8s.io/v1alpha2", "podgroups", "PodGroup");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
