//! The taints and labels that follow from a node's state.

use jiff::Timestamp;
use keelson_primitives::time;
use keelson_rules::{Taint, TaintEffect};
use serde_json::{Value, json};

use super::view::NodeState;

pub const NOT_READY: &str = "node.kubernetes.io/not-ready";
pub const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

/// Whether a node should have a taint.
type Cause = fn(&NodeState) -> bool;

/// The first two also come as `NoExecute`.
const TAINTS: [(&str, Cause); 7] = [
    (NOT_READY, |node| node.condition("Ready") == Some("False")),
    (UNREACHABLE, |node| node.condition("Ready") == Some("Unknown")),
    ("node.kubernetes.io/memory-pressure", |node| node.condition("MemoryPressure") == Some("True")),
    ("node.kubernetes.io/disk-pressure", |node| node.condition("DiskPressure") == Some("True")),
    ("node.kubernetes.io/pid-pressure", |node| node.condition("PIDPressure") == Some("True")),
    ("node.kubernetes.io/network-unavailable", |node| node.condition("NetworkUnavailable") == Some("True")),
    ("node.kubernetes.io/unschedulable", |node| node.spec.unschedulable),
];

/// Labels, and the older names under which some workloads still select them.
const ALIASES: [(&str, &str); 2] =
    [("kubernetes.io/os", "beta.kubernetes.io/os"), ("kubernetes.io/arch", "beta.kubernetes.io/arch")];

#[derive(Debug, Default, PartialEq)]
pub struct Plan<'a> {
    /// Positions in `spec.taints`, the last first.
    pub remove: Vec<usize>,
    pub add: Vec<(&'static str, TaintEffect)>,
    pub labels: Vec<(&'static str, &'a str)>,
}

/// Whether a taint is one by which this controller evicts.
pub fn is_evicting(taint: &Taint) -> bool {
    taint.effect == TaintEffect::NoExecute && [NOT_READY, UNREACHABLE].contains(&taint.key.as_str())
}

/// `evict` says whether a node that is down is to lose its pods.
pub fn plan(node: &NodeState, evict: bool) -> Option<Plan<'_>> {
    let repelling = TAINTS.iter().map(|&(key, cause)| (key, TaintEffect::NoSchedule, cause(node)));
    let evicting = TAINTS[..2].iter().map(|&(key, cause)| (key, TaintEffect::NoExecute, evict && cause(node)));
    let mut plan = Plan::default();
    for (key, effect, wanted) in repelling.chain(evicting) {
        match node.spec.taints.iter().position(|taint| taint.key == key && taint.effect == effect) {
            Some(position) if !wanted => plan.remove.push(position),
            None if wanted => plan.add.push((key, effect)),
            _ => {}
        }
    }
    plan.remove.sort_by(|a, b| b.cmp(a));
    let labels = &node.meta.labels;
    let aliases = ALIASES.iter().filter_map(|&(label, alias)| Some((alias, labels.get(label)?)));
    plan.labels = aliases.filter(|&(alias, value)| labels.get(alias) != Some(value)).collect();
    (plan != Plan::default()).then_some(plan)
}

/// A JSON patch, which leaves other taints as they are, and conflicts if the node has changed.
pub fn patch(node: &NodeState, plan: &Plan<'_>, now: Timestamp) -> Vec<Value> {
    let add = |path: &str, value: Value| json!({"op": "add", "path": path, "value": value});
    let version = node.meta.resource_version.to_string();
    let mut steps = vec![json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version})];
    if node.spec.taints.is_empty() {
        steps.push(add("/spec/taints", json!([])));
    }
    steps.extend(plan.remove.iter().map(|i| json!({"op": "remove", "path": format!("/spec/taints/{i}")})));
    for &(key, effect) in &plan.add {
        let effect = if effect == TaintEffect::NoExecute { "NoExecute" } else { "NoSchedule" };
        steps.push(add("/spec/taints/-", json!({"key": key, "effect": effect, "timeAdded": time::format(now)})));
    }
    for (label, value) in &plan.labels {
        steps.push(add(&format!("/metadata/labels/{}", label.replace('/', "~1")), json!(value)));
    }
    steps
}
