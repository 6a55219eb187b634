//! Eviction by `NoExecute` taints, and the taints of a node that fails.

use std::time::{Duration, Instant};

use keelson_e2e::{FakeNodes, Scene, becomes, has_condition, is_ready, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, assert_holds, control_plane, try_edit};

const KEY: &str = "example.com/evict";

/// Starts a pod on the first node that tolerates the taint `key` for `seconds`, and returns its path.
fn start_pod(scene: &Scene, nodes: &FakeNodes<'_>, name: &str, key: &str, seconds: Option<u64>) -> String {
    let mut pod = json!({"metadata": {"name": name}, "spec": nodes.pod_spec(IMAGE)});
    let toleration = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
    pod.ensure_array("spec.tolerations").push(toleration);
    pod["spec"]["nodeName"] = json!(nodes.names[0]);
    scene.api.create(&scene.core("pods"), &pod);
    let path = scene.core(&format!("pods/{name}"));
    scene.api.wait_for_condition(&path, "Ready");
    path
}

fn set_tainted(scene: &Scene, node: &str, is_tainted: bool) {
    let edit = |mut node: Value| {
        let taints = node.ensure_array("spec.taints");
        taints.retain(|taint| taint["key"] != KEY);
        taints.extend(is_tainted.then(|| json!({"key": KEY, "effect": "NoExecute"})));
        node
    };
    try_edit(&scene.api, &format!("/api/v1/nodes/{node}"), &edit).ok();
}

fn is_untouched(scene: &Scene, pod: &str) -> bool {
    scene.api.find(pod).is_some_and(|pod| !pod.has("metadata.deletionTimestamp"))
}

/// Covers: evicts pods with minTolerationSeconds
#[test]
fn pods_are_evicted_when_their_toleration_runs_out() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let [brief, longer, patient] = [("brief", Some(1)), ("longer", Some(3)), ("patient", None)]
        .map(|(name, seconds)| start_pod(&scene, &nodes, name, KEY, seconds));
    let mut changes = scene.api.call("GET", &scene.core("pods?watch=true&fieldSelector=metadata.name=brief")).events();
    let began = Instant::now();
    set_tainted(&scene, &nodes.names[0], true);
    for (pod, seconds) in [(brief, 1), (longer, 3)] {
        scene.api.wait_until_gone(&pod);
        assert!(began.elapsed() >= Duration::from_secs(seconds), "{pod} went early");
    }
    assert!(is_untouched(&scene, &patient));
    let deleting = changes.find(|change| change.has("object.metadata.deletionTimestamp")).expect("a deletion");
    let reason = json!({"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"});
    assert_holds(deleting.at("object.status.conditions"), &json!([reason]));
}

/// Covers: removing taint cancels eviction
#[test]
fn removing_a_taint_cancels_the_eviction() {
    let scene = control_plane();
    let mut nodes = FakeNodes::start(&scene, 1);
    let spared = start_pod(&scene, &nodes, "spared", KEY, Some(8));
    // Its eviction shows that the controller has seen the taint.
    let intolerant = start_pod(&scene, &nodes, "intolerant", "example.com/other", None);
    // And this one's, on a node that stays tainted, that the other's time has passed.
    nodes.add(|_| ());
    nodes.names.reverse();
    let witness = start_pod(&scene, &nodes, "witness", KEY, Some(9));
    nodes.names.iter().rev().for_each(|node| set_tainted(&scene, node, true));
    until("an eviction", || (!is_untouched(&scene, &intolerant)).then_some(()));
    set_tainted(&scene, &nodes.names[1], false);
    scene.api.wait_until_gone(&witness);
    assert!(is_untouched(&scene, &spared));
    assert!(!has_condition(&scene.api.get(&spared), "DisruptionTarget"));
}

#[test]
fn a_node_that_is_not_ready_loses_its_pods_and_can_recover() {
    const NOT_READY: &str = "node.kubernetes.io/not-ready";
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 2);
    let [hasty, patient] = [("hasty", Some(0)), ("patient", None)]
        .map(|(name, seconds)| start_pod(&scene, &nodes, name, NOT_READY, seconds));
    let node = format!("/api/v1/nodes/{}", nodes.names[0]);
    let report = |status: &str| {
        let conditions = json!([{"type": "Ready", "status": status}]);
        scene.api.patch(&format!("{node}/status"), &json!({"status": {"conditions": conditions}}));
    };
    let taints = || scene.api.get(&node).items_at("spec.taints").iter().filter(|it| it["key"] == NOT_READY).count();
    report("False");
    becomes(taints, 2);
    scene.api.wait_until_gone(&hasty);
    scene.api.wait_for(&patient, |pod| !is_ready(pod));
    report("True");
    becomes(taints, 0);
}
