//! A running pod, as its object shows it and as changes to its object affect it.

use std::net::IpAddr;

use keelson_e2e::{becomes, has_condition, server, until};

use super::*;
use crate::fixtures::{assert_holds, patch, try_edit};

fn serving() -> Value {
    json!({"containers": [server("ok")]})
}

fn strategic(scene: &Scene, path: &str, change: &Value) -> Value {
    scene.api.call("PATCH", path).body("application/strategic-merge-patch+json", change.to_string()).send().ok()
}

/// Covers: Pods should be submitted and removed
/// Covers: Pods should get a host IP
/// Covers: Pods should patch a pod status
/// Covers: Pods should support remote command execution over websockets
/// Covers: Pods should contain environment variables for services
#[test]
fn a_pod_is_seen_from_creation_to_removal() {
    let Some(scene) = whole_cluster() else { return };
    let spec = json!({"selector": {"app": "app"}, "ports": [{"port": 8765, "targetPort": 8080}]});
    let service = scene.create(&scene.core("services"), &json!({"metadata": {"name": "foo"}, "spec": spec}));
    let selected = scene.pods_of("app");
    let mut events = scene.api.call("GET", &format!("{selected}&watch=true")).events();
    let path = start(&scene, "app", serving());
    assert_eq!(events.next().unwrap()["type"], "ADDED");
    scene.api.list(&selected)[0].str_at("status.hostIP").parse::<IpAddr>().unwrap();

    assert_eq!(scene.api.run_tool(&path, &["echo", "remote"]), (0, "remote\n".to_owned()));
    let (address, (_, environment)) = (service.str_at("spec.clusterIP"), scene.api.run_tool(&path, &["env"]));
    let expected = format!(
        "SERVICE_HOST={address} SERVICE_PORT=8765 PORT=tcp://{address}:8765 PORT_8765_TCP=tcp://{address}:8765 \
         PORT_8765_TCP_PORT=8765 PORT_8765_TCP_PROTO=tcp PORT_8765_TCP_ADDR={address}"
    );
    for variable in expected.split(' ') {
        assert!(environment.lines().any(|line| line == format!("FOO_{variable}")), "{variable} in {environment}");
    }
    let note = json!({"status": {"reason": "Tested", "message": "by a test"}});
    assert_holds(&scene.api.patch(&format!("{path}/status"), &note), &note);

    scene.api.delete(&path);
    assert!(events.any(|event| event["type"] == "MODIFIED" && event.has("object.metadata.deletionTimestamp")));
    assert!(events.any(|event| event["type"] == "DELETED"));
    assert!(scene.api.list(&selected).is_empty());
}

/// Covers: pod generation should start at 1 and increment per update
/// Covers: issue 500 podspec updates and verify generation and observedGeneration eventually converge
/// Covers: Pods should allow activeDeadlineSeconds to be updated
#[test]
fn the_node_observes_each_generation() {
    let Some(scene) = whole_cluster() else { return };
    let path = start(&scene, "app", serving());
    let generations = || ["metadata.generation", "status.observedGeneration"].map(|at| scene.api.get(&path).int_at(at));
    let deadline = |seconds: i64| json!({"spec": {"activeDeadlineSeconds": seconds}});
    patch(&scene.api, &path, &json!({"metadata": {"annotations": {"note": "no new generation"}}}));
    assert_eq!(generations(), [1, 1]);
    scene.api.patch(&path, &deadline(5000));
    becomes(generations, [2, 2]);
    (3..=500).for_each(|generation| drop(scene.api.patch(&path, &deadline(5000 - generation))));
    becomes(generations, [500, 500]);

    scene.api.patch(&path, &deadline(1));
    assert_eq!(in_phase(&scene, &path, "Failed").str_at("status.reason"), "DeadlineExceeded");
}

/// Covers: will start an ephemeral container in an existing pod
/// Covers: should update the ephemeral containers in an existing pod
#[test]
fn ephemeral_containers_join_a_running_pod() {
    let Some(scene) = whole_cluster() else { return };
    let path = start(&scene, "app", serving());
    let list = format!("{path}/ephemeralcontainers");
    let first = running("first", "cat /proc/1/cmdline ; await-signal 15", json!({"targetContainerName": "web"}));
    strategic(&scene, &list, &json!({"spec": {"ephemeralContainers": [first]}}));
    let pod = scene.api.wait_for(&path, |pod| status(pod, "first").has("state.running"));
    assert_eq!(pod.items_at("spec.ephemeralContainers").len(), 1);
    let seen = until("its log", || Some(log(&scene, &path, "first")).filter(|log| log.contains("waiting")));
    assert!(seen.contains("serve\0--text\0ok"), "the target's process is the first: {seen:?}");

    let add = |mut pod: Value| {
        pod.ensure_array("spec.ephemeralContainers").push(running("second", "await-signal 15", json!({})));
        pod
    };
    try_edit(&scene.api, &list, &add).ok();
    let pod = scene.api.wait_for(&path, |pod| status(pod, "second").has("state.running"));
    assert_eq!(pod.items_at("status.ephemeralContainerStatuses").len(), 2);
}

/// Covers: should schedule a Pod requesting a RuntimeClass and initialize its Overhead
/// Covers: should schedule a Pod requesting a RuntimeClass without PodOverhead
#[test]
fn a_runtime_class_adds_its_overhead() {
    let Some(scene) = whole_cluster() else { return };
    for (name, overhead) in [("light", Value::Null), ("heavy", json!({"podFixed": {"cpu": "10m", "memory": "1Mi"}}))] {
        let class = format!("{}-{name}", scene.namespace);
        let object = json!({"metadata": {"name": class}, "handler": "not-installed", "overhead": overhead});
        scene.create("/apis/node.k8s.io/v1/runtimeclasses", &object);
        let path = launch(&scene, name, with(serving(), &json!({"runtimeClassName": class})));
        let pod = scene.api.wait_for(&path, |pod| has_condition(pod, "PodScheduled"));
        assert_eq!((pod.str_at("spec.runtimeClassName"), pod.at("spec.overhead")), (&*class, &overhead["podFixed"]));
        let events = scene.core(&format!("events?fieldSelector=involvedObject.name%3D{name}"));
        let names_handler = |event: &Value| event.str_at("message").contains("not-installed");
        until("the handler to be refused", || scene.api.list(&events).into_iter().find(names_handler));
    }
}
