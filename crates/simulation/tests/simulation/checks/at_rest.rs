//! The promises that hold some time after the faults and the user have stopped.

use std::collections::BTreeSet;

use keelson_e2e::has_condition;
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{Verdict, desired_healthy, free_millicores, gang_size, is_healthy, pods_of, require};
use crate::history::State;
use crate::workloads::{gang_of, is_finished, is_terminating, requested_millicores};

/// No component writes any more.
pub fn silence(writes: &[String]) -> Verdict {
    require(writes.is_empty(), || format!("{} writes were sent at rest, the first being {}", writes.len(), writes[0]))
}

/// No gang is half bound, and nothing waits that would fit.
pub fn placement(state: &State) -> Verdict {
    let is_bound = |pod: &&Value| pod.has("spec.nodeName");
    for pod in state.of_kind("Pod").filter(|pod| !is_bound(pod)) {
        let gang = gang_of(pod);
        let size = gang_size(state, gang);
        let bound = state.of_kind("Pod").filter(is_bound).filter(|other| gang_of(other) == gang).count() as i64;
        require(size.is_none_or(|size| bound == 0 || bound >= size), || format!("{gang} is half bound"))?;

        // The members of a gang are all alike.
        let each = requested_millicores(pod).max(1);
        let places: i64 = state.of_kind("Node").map(|node| free_millicores(state, node) / each).sum();
        require(places < size.unwrap_or(1), || format!("{} waits although there is room", pod.name()))?;
    }
    Ok(())
}

/// Every object is as its spec asks and says so in its status, and nothing that was deleted has left anything behind.
pub fn convergence(state: &State) -> Verdict {
    state.all().try_for_each(|object| {
        let fault = |why| format!("the {} {} {why}: {}", object.str_at("kind"), object.name(), object["status"]);
        has_converged(state, object).map_err(fault)
    })
}

fn has_converged(state: &State, object: &Value) -> Verdict {
    require(!is_terminating(object), || "is still terminating".into())?;
    for owner in object.items_at("metadata.ownerReferences") {
        let found = state.get(owner.str_at("kind"), owner.str_at("name"));
        require(found.is_some_and(|it| *it.at("metadata.uid") == owner["uid"]), || "outlives its owner".into())?;
    }
    let (replicas, generation) = (object.int_at("spec.replicas"), object.int_at("metadata.generation"));
    let reports = |fields: &[&str], wanted: i64| {
        let says =
            |field: &&str| require(object["status"].int_at(field) == wanted, || format!("lacks {field}={wanted}"));
        fields.iter().try_for_each(says)
    };
    let counts = ["replicas", "readyReplicas", "availableReplicas"];
    match object.str_at("kind") {
        "Deployment" | "StatefulSet" => {
            runs(state, object, replicas)?;
            reports(&counts, replicas)?;
            reports(&["updatedReplicas"], replicas)?;
        }
        "ReplicaSet" => reports(&counts, replicas)?,
        "DaemonSet" => {
            let nodes = state.of_kind("Node").count() as i64;
            runs(state, object, nodes)?;
            let used: BTreeSet<_> = pods_of(state, object.name()).map(|pod| pod.str_at("spec.nodeName")).collect();
            require(used.len() as i64 == nodes, || "is not on every node".into())?;
            reports(&["desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"], nodes)?;
        }
        "PodDisruptionBudget" => {
            let healthy = pods_of(state, object.name()).filter(|pod| is_healthy(pod)).count() as i64;
            reports(&["currentHealthy"], healthy)?;
            reports(&["disruptionsAllowed"], (healthy - desired_healthy(state, object)).max(0))?;
        }
        "Job" => return job_is_over(state, object),
        _ => return Ok(()),
    }
    reports(&["observedGeneration"], generation)
}

/// The workload has `count` pods, all healthy and made from its present template.
fn runs(state: &State, workload: &Value, count: i64) -> Verdict {
    let pods: Vec<_> = pods_of(state, workload.name()).collect();
    require(pods.len() as i64 == count, || format!("has {} pods, not {count}", pods.len()))?;
    pods.iter().try_for_each(|pod| {
        let is_current = pod.at("spec.containers") == workload.at("spec.template.spec.containers");
        require(is_healthy(pod) && is_current, || format!("has the unready or outdated pod {}", pod.name()))
    })
}

fn job_is_over(state: &State, job: &Value) -> Verdict {
    let is_complete =
        has_condition(job, "Complete") && job.int_at("status.succeeded") >= job.int_at("spec.completions");
    let has_failed = has_condition(job, "Failed") && job.int_at("status.failed") > job.int_at("spec.backoffLimit");
    let is_suspended = has_condition(job, "Suspended") && job.bool_at("spec.suspend");
    require(is_complete || has_failed || is_suspended, || "has not finished".into())?;
    pods_of(state, job.name()).try_for_each(|pod| {
        let is_counted = is_finished(pod) && pod.items_at("metadata.finalizers").is_empty();
        require(is_counted, || format!("has the uncounted pod {}", pod.name()))
    })
}
