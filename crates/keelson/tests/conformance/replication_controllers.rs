//! What a ReplicationController does with pods.

use std::net::UdpSocket;
use std::time::Duration;

use keelson_e2e::{Scene, app_template, becomes, fetch, find_condition, server, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, control_plane, pod, pod_spec, whole_cluster, with};
use crate::quota_usage::quota;

/// Creates the controller `web`, and returns its path.
fn replicate(scene: &Scene, replicas: u32, spec: Value) -> String {
    let spec = json!({"replicas": replicas, "selector": {"app": "web"}, "template": app_template("web", spec)});
    scene.create(&scene.core("replicationcontrollers"), &json!({"metadata": {"name": "web"}, "spec": spec}));
    scene.core("replicationcontrollers/web")
}

/// Covers: ReplicationController should adopt matching pods on creation
/// Covers: ReplicationController should release no longer matching pods
#[test]
fn pods_are_adopted_and_released_by_their_labels() {
    let scene = control_plane();
    let (api, stray) = (&scene.api, scene.core("pods/stray"));
    let labelled = |app: &str| json!({"metadata": {"labels": {"app": app}}});
    scene.create(&scene.core("pods"), &with(pod("stray", json!({})), &labelled("web")));
    let path = replicate(&scene, 1, pod_spec(IMAGE));
    let controller = api.wait_for(&path, |controller| controller.int_at("status.replicas") == 1);
    assert_eq!(api.get(&stray)["metadata"]["ownerReferences"][0]["uid"], controller["metadata"]["uid"]);
    assert_eq!(api.list(&scene.pods_of("web")).len(), 1);

    api.patch(&stray, &labelled("other"));
    api.wait_for(&stray, |pod| pod.items_at("metadata.ownerReferences").is_empty());
    becomes(|| api.list(&scene.pods_of("web")).len(), 1);
}

/// Covers: ReplicationController should surface a failure condition on a common issue like exceeded quota
#[test]
fn a_refused_pod_shows_as_a_condition() {
    let scene = control_plane();
    quota(&scene, "two", json!({"hard": {"pods": "2"}}));
    let path = replicate(&scene, 3, pod_spec(IMAGE));
    let failure = |controller: &Value| find_condition(controller, "ReplicaFailure").map(|it| it["reason"].clone());
    let short = scene.api.wait_for(&path, |it| it.int_at("status.replicas") == 2 && failure(it).is_some());
    assert_eq!(failure(&short), Some(json!("FailedCreate")));
    scene.api.patch(&path, &json!({"spec": {"replicas": 2}}));
    scene.api.wait_for(&path, |it| it.int_at("status.observedGeneration") == 2 && failure(it).is_none());
}

/// Covers: ReplicationController should serve a basic image on each replica with a public image
#[test]
fn each_replica_serves() {
    let Some(scene) = whole_cluster() else { return };
    let path = replicate(&scene, 2, json!({"containers": [server("replica")]}));
    for pod in scene.api.ready_pods(&scene.pods_of("web"), 2) {
        let address = format!("{}:8080", pod.str_at("status.podIP")).parse().unwrap();
        assert!(until("an answer", || fetch(address).ok()).contains(pod.name()));
        let (socket, mut datagram) = (UdpSocket::bind("0.0.0.0:0").unwrap(), [0; 200]);
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let length =
            until("a datagram", || socket.send_to(b"?", address).and_then(|_| socket.recv(&mut datagram)).ok());
        assert!(String::from_utf8_lossy(&datagram[..length]).contains(pod.name()));
    }
    scene.api.wait_for(&path, |controller| controller.int_at("status.availableReplicas") == 2);
}
