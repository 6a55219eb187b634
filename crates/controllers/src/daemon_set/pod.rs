//! What a daemon's pod has beyond its template: revision labels, tolerations and its tie to a node.

use keelson_client::Result;
use keelson_primitives::JsonExt;
use keelson_reconcile::views::PodView;
use keelson_reconcile::{OwnerReference, View};
use serde_json::{Value, json};

use super::view::DaemonSet;
use crate::history::{REVISION_LABEL, Revision};

/// The label that holds the set's template generation.
pub const GENERATION_LABEL: &str = "pod-template-generation";

/// A daemon may be what mends a node, so it stays on one that is unwell or cordoned.
const TOLERATED: [(&str, &str); 6] = [
    ("not-ready", "NoExecute"),
    ("unreachable", "NoExecute"),
    ("disk-pressure", "NoSchedule"),
    ("memory-pressure", "NoSchedule"),
    ("pid-pressure", "NoSchedule"),
    ("unschedulable", "NoSchedule"),
];

/// What the pods of a revision are labelled with.
pub fn hash_of(revision: &Revision) -> &str {
    revision.meta.labels.get(REVISION_LABEL).unwrap_or(&revision.meta.name)
}

/// The pod of the set's template, for any node.
pub fn prototype(set: &DaemonSet, hash: &str) -> Result<Value> {
    let mut pod = set.spec.template.pod(&OwnerReference::controller(&DaemonSet::RESOURCE, set.meta()))?;
    let labels = pod.ensure_object("metadata.labels");
    labels.insert(REVISION_LABEL.to_owned(), hash.into());
    labels.extend(set.template_generation().map(|generation| (GENERATION_LABEL.to_owned(), generation.into())));

    let without_network = pod.bool_at("spec.hostNetwork").then_some(("network-unavailable", "NoSchedule"));
    let tolerations = pod.ensure_array("spec.tolerations");
    for (name, effect) in TOLERATED.into_iter().chain(without_network) {
        let added = json!({"key": format!("node.kubernetes.io/{name}"), "operator": "Exists", "effect": effect});
        let is_twin = |own: &&mut Value| ["key", "operator", "effect"].iter().all(|field| own[field] == added[field]);
        match tolerations.iter_mut().find(is_twin) {
            Some(own) => *own = added,
            None => tolerations.push(added),
        }
    }
    Ok(pod)
}

/// The pod for one node. The scheduler binds it, so that it can wait for room or preempt.
pub fn for_node(prototype: &Value, node: &str) -> Value {
    let mut pod = prototype.clone();
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let required = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
    pod.set_at(required, json!({"nodeSelectorTerms": [term]}));
    pod
}

/// The node that a pod is on, or is meant for.
pub fn node_of(pod: &PodView) -> Option<&str> {
    if pod.node_name.is_empty() { pod.needs.node_affinity.as_ref()?.pinned_node() } else { Some(&pod.node_name) }
}
