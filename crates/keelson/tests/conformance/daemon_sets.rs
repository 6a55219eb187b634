//! What the DaemonSet controller does.

use keelson_e2e::{FakeNodes, Scene, UNREADY_IMAGE, app_template, becomes, is_ready, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, control_plane, with};
use crate::revisions::Workload;

fn create<'a>(scene: &'a Scene, pod: Value, spec: Value) -> Workload<'a> {
    Workload::create(scene, "daemonsets", "agent", with(spec, &json!({"template": app_template("agent", pod)})))
}

/// Waits until exactly these nodes have a pod, which is ready and up to date.
#[track_caller]
fn covers(set: &Workload, nodes: &[String]) {
    let ready_on = || {
        let node = |pod: &Value| if is_ready(pod) { pod.str_at("spec.nodeName").to_owned() } else { String::new() };
        let mut nodes: Vec<_> = set.pods().iter().map(node).collect();
        nodes.sort();
        nodes
    };
    let counts = ["desiredNumberScheduled", "currentNumberScheduled", "updatedNumberScheduled", "numberAvailable"];
    set.reaches(counts.into_iter().map(|field| (field, nodes.len())).collect());
    becomes(ready_on, nodes);
}

/// Applies `harm` to the path of one pod, and waits until another has taken its place.
#[track_caller]
fn replaces(scene: &Scene, set: &Workload, nodes: &FakeNodes, harm: impl FnOnce(&str) -> Value) {
    covers(set, &nodes.names);
    let path = scene.core(&format!("pods/{}", set.pods()[0].name()));
    harm(&path);
    scene.api.wait_until_gone(&path);
    covers(set, &nodes.names);
}

/// Covers: should run and stop simple daemon
#[test]
fn every_node_has_a_pod_and_a_deleted_one_returns() {
    let scene = control_plane();
    let mut nodes = FakeNodes::start(&scene, 2);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({}));
    replaces(&scene, &set, &nodes, |pod| scene.api.delete(pod));
    nodes.add(|node| node["spec"]["unschedulable"] = json!(true));
    covers(&set, &nodes.names);
    scene.api.delete(&set.path);
    becomes(|| set.pods().len(), 0);
}

/// Covers: should retry creating failed daemon pods
#[test]
fn a_failed_pod_is_replaced() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({}));
    let failed = json!({"status": {"phase": "Failed"}});
    replaces(&scene, &set, &nodes, |pod| scene.api.patch(&format!("{pod}/status"), &failed));
}

/// Covers: should run and stop complex daemon
#[test]
fn pods_follow_the_node_selector() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 2);
    let selecting = |colour: &str| json!({"nodeSelector": {"colour": colour}});
    let set = create(&scene, with(nodes.pod_spec(IMAGE), &selecting("blue")), json!({}));
    let node = format!("/api/v1/nodes/{}", nodes.names[0]);
    covers(&set, &[]);
    for (colour, count) in [("blue", 1), ("green", 0)] {
        scene.api.patch(&node, &json!({"metadata": {"labels": {"colour": colour}}}));
        covers(&set, &nodes.names[..count]);
    }
    set.change(json!({"template": {"spec": selecting("green")}}));
    covers(&set, &nodes.names[..1]);
}

/// Covers: should update pod when spec was updated and update strategy is RollingUpdate
#[test]
fn an_update_reaches_every_node() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 3);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({}));
    covers(&set, &nodes.names);
    set.set_image(OTHER_IMAGE);
    covers(&set, &nodes.names);
    assert_eq!(set.images(), [OTHER_IMAGE; 3]);
    assert_eq!(set.revision_numbers(), [1, 2]);
}

/// Rolls out a broken image until one pod has it, and rolls back. Returns how many of the first pods were spared.
fn spared_by_a_rollback(rolling_update: Value) -> usize {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 3);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({"updateStrategy": {"rollingUpdate": rolling_update}}));
    covers(&set, &nodes.names);
    let before = set.uids();
    set.set_image(UNREADY_IMAGE);
    let is_broken = |pod: &Value| pod["spec"]["containers"][0]["image"] == UNREADY_IMAGE;
    until("a broken pod", || set.pods().into_iter().find(|pod| is_broken(pod) && pod["status"]["phase"] == "Running"));
    set.set_image(IMAGE);
    covers(&set, &nodes.names);
    assert_eq!(set.images(), [IMAGE; 3]);
    set.uids().iter().filter(|uid| before.contains(uid)).count()
}

/// Covers: should rollback without unnecessary restarts
#[test]
fn a_rollback_spares_the_pods_that_were_not_updated() {
    assert_eq!(spared_by_a_rollback(json!({"maxUnavailable": 1})), 2);
}

#[test]
fn a_surge_that_fails_costs_no_pod() {
    assert_eq!(spared_by_a_rollback(json!({"maxUnavailable": 0, "maxSurge": 1})), 3);
}
