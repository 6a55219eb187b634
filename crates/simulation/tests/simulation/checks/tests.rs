//! Each check passes a good history and rejects a bad one that differs only in the fault.

use std::sync::Arc;

use keelson_e2e::{ready_node, running};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{Verdict, convergence, history, placement, silence};
use crate::history::{Change, State};
use crate::workloads::pod_spec;

const IMAGE: &str = "example.com/app:1";

fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    object.set_at(path, value);
    object
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": name, "uid": name, "labels": {"app": "app"}}, "spec": spec})
}

/// The node `a`, of four cores.
fn node() -> Value {
    with(ready_node("a"), "kind", "Node")
}

fn waiting(name: &str, millicores: u32) -> Value {
    object("Pod", name, pod_spec(IMAGE, millicores, "low"))
}

fn started(pod: Value) -> Value {
    running(with(pod, "spec.nodeName", "a"), true)
}

fn terminating(object: Value) -> Value {
    with(object, "metadata.deletionTimestamp", "2030-01-01T00:00:00Z")
}

fn changes(objects: &[&Value]) -> Vec<Change> {
    let node = node();
    [&node]
        .iter()
        .chain(objects)
        .map(|object| Change { object: Arc::new((*object).clone()), is_removal: false })
        .collect()
}

fn state(objects: &[&Value]) -> State {
    let mut state = State::default();
    changes(objects).iter().for_each(|change| drop(state.apply(change)));
    state
}

#[track_caller]
fn assert_rejected(verdict: Verdict, phrase: &str) {
    assert!(verdict.as_ref().is_err_and(|fault| fault.contains(phrase)), "{verdict:?} lacks {phrase:?}");
}

#[test]
fn an_overcommitted_node_is_found() {
    let (first, second) = (started(waiting("first", 3000)), started(waiting("second", 1500)));
    assert_eq!(history(&changes(&[&first, &with(first.clone(), "status.phase", "Failed"), &second])), Ok(()));
    assert_rejected(
        history(&changes(&[&first, &terminating(first.clone()), &second])),
        "overcommits the node a by 500m",
    );
}

#[test]
fn a_half_bound_gang_is_found() {
    let group = object("PodGroup", "gang", json!({"schedulingPolicy": {"gang": {"minCount": 2}}}));
    let member = |name, size| with(waiting(name, size), "spec.schedulingGroup.podGroupName", "gang");
    let (first, second) = (member("first", 3000), member("second", 3000));
    let bound = started(first.clone());
    assert_eq!(history(&changes(&[&group, &first, &second, &bound])), Ok(()));
    assert_rejected(history(&changes(&[&group, &first, &bound, &second])), "has only 1 members");
    assert_eq!(placement(&state(&[&group, &first, &second])), Ok(()));
    assert_rejected(placement(&state(&[&group, &bound, &second])), "half bound");
    assert_rejected(placement(&state(&[&group, &member("first", 2000), &member("second", 2000)])), "there is room");
}

#[test]
fn a_forgotten_pod_is_found() {
    assert_eq!(placement(&state(&[&waiting("large", 4001)])), Ok(()));
    assert_rejected(placement(&state(&[&waiting("small", 4000)])), "there is room");
}

#[test]
fn an_ordinal_that_runs_twice_is_found() {
    let mut old = started(waiting("app-0", 0));
    old["metadata"]["labels"]["apps.kubernetes.io/pod-index"] = json!("0");
    let new = with(old.clone(), "metadata.uid", "new");
    let replaced_as = |last: &Value| {
        let mut changes = changes(&[&old, last, &new]);
        changes[2].is_removal = true;
        history(&changes)
    };
    assert_eq!(replaced_as(&with(old.clone(), "status.phase", "Failed")), Ok(()));
    assert_rejected(replaced_as(&old), "ordinal 0 of app runs twice");
}

#[test]
fn a_broken_budget_is_found() {
    let workload = object("Deployment", "app", json!({"replicas": 2}));
    let (first, second) = (started(waiting("first", 0)), started(waiting("second", 0)));
    let evicted = |pod: &Value| {
        let mut pod = terminating(pod.clone());
        pod.ensure_array("status.conditions")
            .push(json!({"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}));
        pod
    };
    for limit in ["minAvailable", "maxUnavailable"] {
        let budget = object("PodDisruptionBudget", "app", json!({limit: 1}));
        let losing = |one: Value, other: Value| history(&changes(&[&workload, &budget, &first, &second, &one, &other]));
        assert_eq!(losing(evicted(&first), terminating(second.clone())), Ok(()));
        assert_rejected(losing(evicted(&first), evicted(&second)), "evicting second breaks its budget");
    }
}

#[test]
fn what_has_not_converged_is_found() {
    let pod = started(waiting("pod", 0));
    let template = json!({"spec": pod_spec(IMAGE, 0, "low")});
    let replicated = json!({"replicas": 1, "readyReplicas": 1, "availableReplicas": 1, "updatedReplicas": 1});
    let daemons = json!({"desiredNumberScheduled": 1, "updatedNumberScheduled": 1, "numberAvailable": 1});
    for (kind, status) in [("Deployment", &replicated), ("StatefulSet", &replicated), ("DaemonSet", &daemons)] {
        let workload =
            with(object(kind, "app", json!({"replicas": 1, "template": template})), "status", status.clone());
        assert_eq!(convergence(&state(&[&workload, &pod])), Ok(()));
        let faults = [
            (with(workload.clone(), "metadata.generation", 2), "observedGeneration=2"),
            (with(workload.clone(), "status", json!({})), "lacks"),
            (with(workload.clone(), "spec.template.spec", pod_spec("other", 0, "low")), "outdated pod"),
            (terminating(workload.clone()), "still terminating"),
        ];
        faults.iter().for_each(|(bad, phrase)| assert_rejected(convergence(&state(&[bad, &pod])), phrase));
        assert_rejected(convergence(&state(&[&workload])), "has 0 pods");
    }

    let budget = with(object("PodDisruptionBudget", "app", json!({"minAvailable": 1})), "status.currentHealthy", 1);
    assert_eq!(convergence(&state(&[&budget, &pod])), Ok(()));
    assert_rejected(convergence(&state(&[&budget])), "currentHealthy=0");

    let job = object("Job", "app", json!({"completions": 1}));
    let status = json!({"succeeded": 1, "conditions": [{"type": "Complete", "status": "True"}]});
    let complete = with(job.clone(), "status", status);
    assert_eq!(convergence(&state(&[&complete])), Ok(()));
    assert_rejected(convergence(&state(&[&job])), "has not finished");
    assert_rejected(convergence(&state(&[&complete, &pod])), "uncounted pod");

    let orphan = with(pod, "metadata.ownerReferences", json!([{"kind": "Node", "name": "a", "uid": "earlier"}]));
    assert_rejected(convergence(&state(&[&orphan])), "outlives its owner");
}

#[test]
fn a_write_at_rest_is_found() {
    assert_eq!(silence(&[]), Ok(()));
    assert_rejected(silence(&["PUT /status".to_owned()]), "PUT /status");
}
