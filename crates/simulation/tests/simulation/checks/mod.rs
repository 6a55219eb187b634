//! What must hold at every revision, and what must hold once the cluster is at rest. None of it uses the code under test.

mod at_rest;
mod safety;
mod tests;

pub use at_rest::{convergence, placement, silence};
pub use safety::history;

use keelson_e2e::is_ready;
use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::history::State;
use crate::workloads::{is_finished, is_terminating, millicores, requested_millicores};

/// An error says which promise was broken, and by what.
pub type Verdict = Result<(), String>;

pub fn require(holds: bool, fault: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(fault()) }
}

/// A terminating pod still takes its room.
fn free_millicores(state: &State, node: &Value) -> i64 {
    let pods = state.of_kind("Pod").filter(|pod| pod.str_at("spec.nodeName") == node.name() && !is_finished(pod));
    millicores(node.at("status.allocatable.cpu")) - pods.map(requested_millicores).sum::<i64>()
}

fn is_healthy(pod: &Value) -> bool {
    is_ready(pod) && !is_terminating(pod)
}

fn pods_of<'a>(state: &'a State, app: &'a str) -> impl Iterator<Item = &'a Value> {
    state.of_kind("Pod").filter(move |pod| pod.label("app") == Some(app))
}

fn gang_size(state: &State, gang: &str) -> Option<i64> {
    state.get("PodGroup", gang)?.i64_at("spec.schedulingPolicy.gang.minCount")
}

/// How many healthy pods a budget asks for. It is named after its workload.
fn desired_healthy(state: &State, budget: &Value) -> i64 {
    let workload = ["Deployment", "StatefulSet"].iter().find_map(|kind| state.get(kind, budget.name()));
    let replicas = workload.map_or(0, |workload| workload.int_at("spec.replicas"));
    budget.i64_at("spec.minAvailable").unwrap_or(replicas - budget.int_at("spec.maxUnavailable"))
}
