//! What the ReplicaSet controller does: running, scaling, adopting and releasing pods.

use keelson_e2e::{FakeNodes, Scene, app_template, server};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, assert_holds, control_plane, patch, update, whole_cluster, with};

/// A ReplicaSet or Deployment whose pods have the label `app: name`.
pub fn app_workload(name: &str, replicas: u32, pod_spec: Value) -> Value {
    let (labels, template) = (json!({"app": name}), app_template(name, pod_spec));
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    json!({"metadata": {"name": name, "labels": labels}, "spec": spec})
}

/// Reads, updates and patches the scale of a workload that has one pod. The pods must follow.
pub fn exercise_scale(scene: &Scene, path: &str, app: &str) {
    let (api, scale) = (&scene.api, format!("{path}/scale"));
    let has = |replicas: usize| {
        api.ready_pods(&scene.pods_of(app), replicas);
        let scale = api.wait_for(&scale, |scale| scale["status"]["replicas"] == replicas);
        assert_holds(&scale, &json!({"spec": {"replicas": replicas}, "status": {"selector": format!("app={app}")}}));
        assert_eq!(api.get(path)["spec"]["replicas"], replicas);
    };
    has(1);
    update(api, &scale, &json!({"spec": {"replicas": 2}}));
    has(2);
    patch(api, &scale, &json!({"spec": {"replicas": 4}}));
    has(4);
}

/// Creates the ReplicaSet `web`, and returns its path.
fn create(scene: &Scene, replicas: u32, pod_spec: Value) -> String {
    scene.create(&scene.path("apps/v1", "replicasets"), &app_workload("web", replicas, pod_spec));
    scene.path("apps/v1", "replicasets/web")
}

/// Covers: ReplicaSet should serve a basic image on each replica
#[test]
fn every_replica_serves() {
    let Some(scene) = whole_cluster() else { return };
    create(&scene, 2, json!({"containers": [server("hello")]}));
    for pod in scene.api.ready_pods(&scene.pods_of("web"), 2) {
        let address = format!("{}:8080", pod.str_at("status.podIP"));
        let answer = scene.api.run_tool(&scene.core(&format!("pods/{}", pod.name())), &["get", &address]);
        assert_eq!(answer, (0, format!("hello\npod: {}\n", pod.name())));
    }
}

/// Covers: Replicaset should have a working scale subresource
#[test]
fn the_scale_subresource_changes_the_number_of_pods() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    exercise_scale(&scene, &create(&scene, 1, nodes.pod_spec(IMAGE)), "web");
}

/// Covers: ReplicaSet Replace and Patch tests
#[test]
fn a_changed_template_applies_only_to_new_pods() {
    let scene = control_plane();
    let (api, nodes) = (&scene.api, FakeNodes::start(&scene, 1));
    let path = create(&scene, 1, nodes.pod_spec(IMAGE));
    api.ready_pods(&scene.pods_of("web"), 1);
    update(api, &path, &json!({"spec": {"replicas": 2}}));
    api.ready_pods(&scene.pods_of("web"), 2);
    patch(api, &path, &json!({"spec": {"replicas": 3, "template": app_template("web", nodes.pod_spec(OTHER_IMAGE))}}));
    let pods = api.ready_pods(&scene.pods_of("web"), 3);
    assert_eq!(pods.iter().filter(|pod| pod["spec"]["containers"][0]["image"] == OTHER_IMAGE).count(), 1);
    api.wait_for(&path, |set| set["status"]["availableReplicas"] == 3);
}

/// Covers: should adopt matching pods on creation and release no longer matching pods
#[test]
fn a_matching_pod_is_adopted_and_a_relabelled_one_released() {
    let scene = control_plane();
    let (api, nodes) = (&scene.api, FakeNodes::start(&scene, 1));
    let stray = with(app_template("web", nodes.pod_spec(IMAGE)), &json!({"metadata": {"name": "stray"}}));
    scene.create(&scene.core("pods"), &stray);
    let stray = scene.core("pods/stray");
    api.wait_for_condition(&stray, "Ready");
    let set = api.get(&create(&scene, 1, nodes.pod_spec(IMAGE)));
    let owned = json!({"metadata": {"ownerReferences": [{"uid": set["metadata"]["uid"], "controller": true}]}});
    assert_holds(&api.wait_for(&stray, |pod| pod.has("metadata.ownerReferences")), &owned);

    api.patch(&stray, &json!({"metadata": {"labels": {"app": "other"}}}));
    api.wait_for(&stray, |pod| pod.items_at("metadata.ownerReferences").is_empty());
    assert_holds(&api.ready_pods(&scene.pods_of("web"), 1)[0], &owned);
}
