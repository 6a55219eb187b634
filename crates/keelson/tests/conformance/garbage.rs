//! The garbage collector: deletion in the background, in the foreground and with orphans, for any kind.

use keelson_e2e::{Scene, becomes, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, control_plane, names, pod, pod_spec, with};
use crate::replica_sets::app_workload;

const HOLD: &str = "example.com/hold";

fn delete(scene: &Scene, path: &str, policy: &str) {
    scene.api.call("DELETE", path).json(&json!({"propagationPolicy": policy})).send().ok();
}

fn reference_to(owner: &Value) -> Value {
    json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner["metadata"]["uid"],
        "blockOwnerDeletion": true,
    })
}

fn set_metadata(scene: &Scene, path: &str, field: &str, list: Value) {
    scene.api.patch(path, &json!({"metadata": {field: list}}));
}

fn pod_path(scene: &Scene, pod: &Value) -> String {
    scene.core(&format!("pods/{}", pod.name()))
}

fn pods(scene: &Scene, count: usize) -> Vec<Value> {
    until("the pods", || Some(scene.api.list(&scene.core("pods"))).filter(|pods| pods.len() == count))
}

/// Creates a ReplicationController, waits until it has seen its pods, and returns its path.
fn replication_controller(scene: &Scene, name: &str, replicas: u32) -> String {
    let mut controller = app_workload(name, replicas, pod_spec(IMAGE));
    controller["spec"]["selector"] = json!({"app": name});
    scene.create(&scene.core("replicationcontrollers"), &controller);
    let path = scene.core(&format!("replicationcontrollers/{name}"));
    scene.api.wait_for(&path, |controller| controller.int_at("status.replicas") == i64::from(replicas));
    path
}

/// The same for a Deployment of two pods.
fn deployment(scene: &Scene) -> String {
    scene.create(&scene.path("apps/v1", "deployments"), &app_workload("web", 2, pod_spec(IMAGE)));
    let path = scene.path("apps/v1", "deployments/web");
    scene.api.wait_for(&path, |deployment| deployment.int_at("status.replicas") == 2);
    path
}

/// Waits until the collector has dealt with a deletion that comes after all earlier ones.
fn let_the_collector_work(scene: &Scene) {
    let owner = scene.create(&scene.core("configmaps"), &json!({"metadata": {"generateName": "owner-"}}));
    let metadata = json!({"name": format!("of-{}", owner.name()), "ownerReferences": [reference_to(&owner)]});
    let dependent = scene.create(&scene.core("configmaps"), &json!({"metadata": metadata}));
    delete(scene, &scene.core(&format!("configmaps/{}", owner.name())), "Background");
    scene.api.wait_until_gone(&scene.core(&format!("configmaps/{}", dependent.name())));
}

#[track_caller]
fn assert_kept_with_owners(objects: &[Value], count: usize, owners: &[&str]) {
    assert_eq!(objects.len(), count);
    for object in objects {
        let names: Vec<_> = object.items_at("metadata.ownerReferences").iter().map(|it| it.str_at("name")).collect();
        assert!(names == owners && !object.has("metadata.deletionTimestamp"), "{object}");
    }
}

/// Covers: should delete pods created by rc when not orphaning
/// Covers: should delete RS created by deployment when not orphaning
#[test]
fn dependents_follow_their_owner_in_the_background() {
    let scene = control_plane();
    let owners = [replication_controller(&scene, "old", 2), deployment(&scene)];
    pods(&scene, 4);
    for owner in owners {
        delete(&scene, &owner, "Background");
        assert_eq!(scene.api.find(&owner), None);
    }
    pods(&scene, 0);
    becomes(|| names(&scene.api, &scene.path("apps/v1", "replicasets")).len(), 0);
}

/// Covers: should orphan pods created by rc if delete options say so
#[test]
fn orphaned_pods_stay() {
    let scene = control_plane();
    let owner = replication_controller(&scene, "old", 12);
    delete(&scene, &owner, "Orphan");
    scene.api.wait_until_gone(&owner);
    let_the_collector_work(&scene);
    assert_kept_with_owners(&scene.api.list(&scene.core("pods")), 12, &[]);
}

/// Covers: should orphan RS created by deployment when deleteOptions.PropagationPolicy is Orphan
#[test]
fn an_orphaned_replica_set_keeps_its_pods() {
    let scene = control_plane();
    let owner = deployment(&scene);
    delete(&scene, &owner, "Orphan");
    scene.api.wait_until_gone(&owner);
    let_the_collector_work(&scene);
    let sets = scene.api.list(&scene.path("apps/v1", "replicasets"));
    assert_kept_with_owners(&sets, 1, &[]);
    assert_kept_with_owners(&scene.api.list(&scene.core("pods")), 2, &[sets[0].name()]);
}

/// Covers: should keep the rc around until all its pods are deleted if the deleteOptions says so
#[test]
fn an_owner_in_the_foreground_outlasts_its_last_pod() {
    let scene = control_plane();
    let owner = replication_controller(&scene, "old", 12);
    let last = pod_path(&scene, &pods(&scene, 12)[0]);
    set_metadata(&scene, &last, "finalizers", json!([HOLD]));
    delete(&scene, &owner, "Foreground");
    pods(&scene, 1);
    let_the_collector_work(&scene);
    assert_eq!(scene.api.get(&owner)["metadata"]["finalizers"], json!(["foregroundDeletion"]));
    set_metadata(&scene, &last, "finalizers", json!([]));
    scene.api.wait_until_gone(&owner);
    assert_eq!(scene.api.find(&last), None);
}

/// Covers: should not delete dependents that have both valid owner and owner that's waiting for dependents
#[test]
fn a_pod_with_a_second_owner_stays() {
    let scene = control_plane();
    let first = replication_controller(&scene, "first", 12);
    let second = scene.api.get(&replication_controller(&scene, "second", 0));
    for pod in &pods(&scene, 12)[..6] {
        let owners = json!([pod["metadata"]["ownerReferences"][0], reference_to(&second)]);
        set_metadata(&scene, &pod_path(&scene, pod), "ownerReferences", owners);
    }
    delete(&scene, &first, "Foreground");
    scene.api.wait_until_gone(&first);
    assert_kept_with_owners(&scene.api.list(&scene.core("pods")), 6, &["second"]);
}

/// Covers: should not be blocked by dependency circle
#[test]
fn a_circle_of_owners_goes() {
    let scene = control_plane();
    let circle = ["a", "b", "c"].map(|name| scene.create(&scene.core("pods"), &pod(name, json!({}))));
    for (index, owner) in circle.iter().enumerate() {
        let dependent = pod_path(&scene, &circle[(index + 1) % circle.len()]);
        set_metadata(&scene, &dependent, "ownerReferences", json!([reference_to(owner)]));
    }
    delete(&scene, &pod_path(&scene, &circle[0]), "Foreground");
    pods(&scene, 0);
}

#[test]
fn every_policy_works_across_kinds_and_scopes() {
    let scene = control_plane();
    let roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
    for policy in ["Background", "Foreground", "Orphan"] {
        let named = json!({"metadata": {"name": format!("{}-{}", scene.namespace, policy.to_lowercase())}});
        let owner = scene.create(roles, &named);
        let owned = with(named, &json!({"metadata": {"ownerReferences": [reference_to(&owner)]}}));
        let dependent = scene.core(&format!("secrets/{}", scene.create(&scene.core("secrets"), &owned).name()));
        let_the_collector_work(&scene);

        let owner = format!("{roles}/{}", owner.name());
        delete(&scene, &owner, policy);
        scene.api.wait_until_gone(&owner);
        match policy {
            "Background" => scene.api.wait_until_gone(&dependent),
            "Foreground" => assert_eq!(scene.api.find(&dependent), None),
            _ => assert_kept_with_owners(&[scene.api.get(&dependent)], 1, &[]),
        }
    }
}
