//! The scheduler's filters: resources, node selectors and host ports.

use keelson_e2e::{FakeNodes, Scene, find_condition};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::control_plane;

const IMAGE: &str = "example.com/app:1";

fn submit(scene: &Scene, name: &str, spec: &Value) -> String {
    scene.api.create(&scene.core("pods"), &json!({"metadata": {"name": name}, "spec": spec}));
    scene.core(&format!("pods/{name}"))
}

#[track_caller]
fn node_of(scene: &Scene, path: &str) -> String {
    scene.api.wait_for_condition(path, "PodScheduled").str_at("spec.nodeName").to_owned()
}

/// Waits until the pod's condition and an event both give `reason` for its having no node.
#[track_caller]
fn wait_until_refused(scene: &Scene, path: &str, reason: &str) {
    let gives_reason = |object: &Value| object.str_at("message").contains(reason);
    let pod = scene.api.wait_for(path, |pod| find_condition(pod, "PodScheduled").is_some_and(gives_reason));
    assert_eq!((pod.str_at("spec.nodeName"), pod.str_at("status.phase")), ("", "Pending"));
    let events = format!("events?fieldSelector=reason%3DFailedScheduling,involvedObject.name%3D{}", pod.name());
    scene.api.wait_for(&scene.core(&events), |list| list.items_at("items").iter().any(gives_reason));
}

/// Covers: validates resource limits of pods that are allowed to run
#[test]
fn a_pod_waits_while_no_node_has_room() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 2);
    let mut spec = nodes.pod_spec(IMAGE);
    spec["containers"][0]["resources"] = json!({"requests": {"cpu": "3"}});
    let fillers = ["first", "second"].map(|name| submit(&scene, name, &spec));
    let [freed, other] = fillers.each_ref().map(|path| node_of(&scene, path));
    assert_ne!(freed, other);

    let third = submit(&scene, "third", &spec);
    wait_until_refused(&scene, &third, "2 Insufficient cpu");
    scene.api.delete(&fillers[0]);
    assert_eq!(node_of(&scene, &third), freed);
}

/// Covers: validates that NodeSelector is respected if not matching
/// Covers: validates that NodeSelector is respected if matching
#[test]
fn a_node_selector_needs_the_label() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 3);
    let mut spec = nodes.pod_spec(IMAGE);
    spec["nodeSelector"]["disk"] = json!("ssd");
    let early = submit(&scene, "early", &spec);
    wait_until_refused(&scene, &early, "didn't match Pod's node affinity/selector");

    let labelled = &nodes.names[1];
    scene.api.patch(&format!("/api/v1/nodes/{labelled}"), &json!({"metadata": {"labels": {"disk": "ssd"}}}));
    assert_eq!(node_of(&scene, &early), *labelled);
    assert_eq!(node_of(&scene, &submit(&scene, "late", &spec)), *labelled);
}

/// Covers: same hostPort and protocol but one using 0.0.0.0 hostIP
#[test]
fn a_host_port_on_all_addresses_excludes_each_one() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let listener = |name: &str, address: &str, protocol: &str| {
        let mut spec = nodes.pod_spec(IMAGE);
        let port = json!({"containerPort": 80, "hostPort": 54322, "hostIP": address, "protocol": protocol});
        spec["containers"][0]["ports"] = json!([port]);
        submit(&scene, name, &spec)
    };
    assert_eq!(node_of(&scene, &listener("all", "0.0.0.0", "TCP")), nodes.names[0]);
    wait_until_refused(&scene, &listener("one", "127.0.0.1", "TCP"), "didn't have free ports");
    assert_eq!(node_of(&scene, &listener("udp", "127.0.0.1", "UDP")), nodes.names[0]);
}
