//! Disruption budgets, and what is done about pods whose disruption does not finish.

use keelson_e2e::{FakeNodes, Scene, app_template, becomes, find_condition, running};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, TIME, control_plane, pod, try_edit, with};

/// Creates a budget for the pods of the app `web`, and returns its path.
fn budget(scene: &Scene, bound: Value) -> String {
    let budgets = scene.path("policy/v1", "poddisruptionbudgets");
    let spec = with(bound, &json!({"selector": {"matchLabels": {"app": "web"}}}));
    scene.create(&budgets, &json!({"metadata": {"name": "web", "labels": {"kept": "yes"}}, "spec": spec}));
    format!("{budgets}/web")
}

/// Waits for the numbers of pods that are expected, needed, healthy and spare.
#[track_caller]
fn comes_to(scene: &Scene, budget: &str, numbers: [i64; 4]) {
    let fields = ["expectedPods", "desiredHealthy", "currentHealthy", "disruptionsAllowed"];
    let read = |budget: Value| fields.map(|field| budget["status"].int_at(field));
    becomes(|| read(scene.api.get(budget)), numbers);
}

fn evict(scene: &Scene, pod: &Value) -> u16 {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
    scene.api.call("POST", &scene.core(&format!("pods/{}/eviction", pod.name()))).json(&eviction).send().code
}

/// Covers: should observe PodDisruptionBudget status updated
/// Covers: should block an eviction until the PDB is updated to allow it
#[test]
fn a_budget_blocks_evictions_until_it_has_pods_to_spare() {
    let scene = &control_plane();
    let (api, nodes) = (&scene.api, FakeNodes::start(scene, 1));
    let path = budget(scene, json!({"minAvailable": 3}));
    comes_to(scene, &path, [0, 3, 0, 0]);
    let spec = json!({"replicas": 3, "selector": {"matchLabels": {"app": "web"}}, "template": app_template("web", nodes.pod_spec(IMAGE))});
    scene.create(&scene.path("apps/v1", "deployments"), &json!({"metadata": {"name": "web"}, "spec": spec}));
    let pods = api.ready_pods(&scene.pods_of("web"), 3);
    comes_to(scene, &path, [3, 3, 3, 0]);
    assert_eq!(evict(scene, &pods[0]), 429);

    api.patch(&path, &json!({"spec": {"minAvailable": null, "maxUnavailable": "10%"}}));
    comes_to(scene, &path, [3, 2, 3, 1]);
    assert_eq!(api.wait_for_condition(&path, "DisruptionAllowed").label("kept"), Some("yes"));
    assert_eq!(evict(scene, &pods[0]), 201);
    api.wait_until_gone(&scene.core(&format!("pods/{}", pods[0].name())));
    comes_to(scene, &path, [3, 2, 3, 1]);
    assert!(!api.get(&path).has("status.disruptedPods"));
}

#[test]
fn a_budget_closes_when_a_controller_has_no_scale() {
    let scene = &control_plane();
    let member = |name: &str, owners: Value| {
        let metadata = json!({"metadata": {"labels": {"app": "web"}, "ownerReferences": owners}});
        scene.create(&scene.core("pods"), &with(pod(name, json!({})), &metadata));
        try_edit(&scene.api, &scene.core(&format!("pods/{name}/status")), &|pod| running(pod, true)).ok();
    };
    member("a", json!([]));
    let path = budget(scene, json!({"minAvailable": 0}));
    comes_to(scene, &path, [1, 0, 1, 1]);

    let owner = scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": "unscalable"}}));
    let uid = owner.at("metadata.uid");
    member(
        "b",
        json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "unscalable", "uid": uid, "controller": true}]),
    );
    scene.api.patch(&path, &json!({"spec": {"minAvailable": "0%"}}));
    let failed = scene.api.wait_for(&path, |it| it["status"]["conditions"][0]["reason"] == "SyncFailed");
    assert_eq!(failed.int_at("status.disruptionsAllowed"), 0);
    assert_eq!(failed["status"]["conditions"][0]["message"], "configmaps does not implement the scale subresource");
}

#[test]
fn a_disruption_that_never_came_is_withdrawn() {
    let scene = &control_plane();
    scene.create(&scene.core("pods"), &pod("spared", json!({})));
    let target = json!({"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "lastTransitionTime": TIME});
    scene.api.patch(&scene.core("pods/spared/status"), &json!({"status": {"conditions": [target]}}));
    let withdrawn = |pod: &Value| find_condition(pod, "DisruptionTarget").is_some_and(|it| it["status"] == "False");
    scene.api.wait_for(&scene.core("pods/spared"), withdrawn);
}

#[test]
fn terminating_pods_that_no_kubelet_will_end_are_collected() {
    let scene = &control_plane();
    let (api, held) = (&scene.api, scene.core("pods/held"));
    scene.create(
        &scene.core("pods"),
        &with(pod("held", json!({})), &json!({"metadata": {"finalizers": ["example.com/hold"]}})),
    );
    api.delete(&held);
    api.wait_for(&held, |pod| pod.str_at("status.phase") == "Failed");
    api.patch(&held, &json!({"metadata": {"finalizers": null}}));

    let node = json!({"metadata": {"name": scene.namespace}, "status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    scene.create("/api/v1/nodes", &node);
    scene.create(&scene.core("pods"), &pod("lost", json!({"nodeName": scene.namespace})));
    assert!(api.delete(&scene.core("pods/lost")).int_at("metadata.deletionGracePeriodSeconds") > 0);
    let taints = json!({"spec": {"taints": [{"key": "node.kubernetes.io/out-of-service", "effect": "NoSchedule"}]}});
    api.patch(&format!("/api/v1/nodes/{}", scene.namespace), &taints);
    api.wait_until_gone(&scene.core("pods/lost"));
}
