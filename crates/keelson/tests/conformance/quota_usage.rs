//! What a ResourceQuota shows as used, as objects come and go.

use std::thread;

use keelson_e2e::{Scene, becomes};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, control_plane, pod, template, try_edit, with};

/// Creates a quota, and returns its path once it is in force.
pub fn quota(scene: &Scene, name: &str, spec: Value) -> String {
    let path = scene.core(&format!("resourcequotas/{name}"));
    scene.create(&scene.core("resourcequotas"), &json!({"metadata": {"name": name}, "spec": spec}));
    scene.api.wait_for(&path, |quota| quota.at("status.hard") == spec.at("hard"));
    path
}

#[track_caller]
fn comes_to_use(scene: &Scene, quota: &str, used: Value) {
    becomes(|| scene.api.get(quota).at("status.used").clone(), used);
}

fn sized(name: &str, resources: Value) -> Value {
    pod(name, json!({"containers": [{"name": "main", "image": IMAGE, "resources": resources}]}))
}

/// Creates `object` and deletes it again. Each entry of `amounts` is a name with its use before and between.
#[track_caller]
fn is_counted(scene: &Scene, collection: &str, object: Value, amounts: &[(&str, &str, &str)]) {
    let hard: Value = amounts.iter().map(|(name, ..)| (*name, "9")).collect();
    let before: Value = amounts.iter().map(|(name, before, _)| (*name, *before)).collect();
    let path = quota(scene, "counting", json!({"hard": hard}));
    comes_to_use(scene, &path, before.clone());
    scene.create(collection, &with(object, &json!({"metadata": {"name": "counted"}})));
    comes_to_use(scene, &path, amounts.iter().map(|(name, _, between)| (*name, *between)).collect());
    scene.api.delete(&format!("{collection}/counted"));
    comes_to_use(scene, &path, before);
    scene.api.delete(&path);
}

/// Covers: should create a ResourceQuota and ensure its status is promptly calculated
/// Covers: should create a ResourceQuota and capture the life of a configMap
/// Covers: should create a ResourceQuota and capture the life of a secret
/// Covers: should create a ResourceQuota and capture the life of a service
/// Covers: should create a ResourceQuota and capture the life of a replica set
/// Covers: should create a ResourceQuota and capture the life of a replication controller
#[test]
fn a_quota_counts_objects() {
    let scene = &control_plane();
    let itself = ("resourcequotas", "1", "1");
    scene.api.wait_for(&scene.core("configmaps/kube-root-ca.crt"), |_| true);
    is_counted(scene, &scene.core("configmaps"), json!({}), &[("configmaps", "1", "2"), itself]);
    is_counted(scene, &scene.core("secrets"), json!({}), &[("secrets", "0", "1"), itself]);
    let service = json!({"spec": {"type": "NodePort", "ports": [{"port": 80}]}});
    let amounts = [("services", "0", "1"), ("services.nodeports", "0", "1"), ("services.loadbalancers", "0", "0")];
    is_counted(scene, &scene.core("services"), service, &[&amounts[..], &[itself]].concat());
    let empty = json!({"spec": {"replicas": 0, "template": template(IMAGE)}});
    is_counted(scene, &scene.core("replicationcontrollers"), empty.clone(), &[("replicationcontrollers", "0", "1")]);
    let set = with(empty, &json!({"spec": {"selector": {"matchLabels": {"app": "sample"}}}}));
    is_counted(scene, &scene.path("apps/v1", "replicasets"), set, &[("count/replicasets.apps", "0", "1")]);
    let claim = json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5"}}}});
    is_counted(scene, &scene.core("persistentvolumeclaims"), claim, &[("requests.storage", "0", "5")]);
}

/// Covers: should create a ResourceQuota and capture the life of a pod
#[test]
fn a_quota_holds_what_a_pod_requests() {
    let scene = &control_plane();
    let (api, pods) = (&scene.api, scene.core("pods"));
    let amounts = |cpu, memory, disk, dongles| json!({"cpu": cpu, "memory": memory, "ephemeral-storage": disk, "requests.example.com/dongle": dongles});
    let path = quota(scene, "compute", json!({"hard": amounts("1", "500Mi", "50Gi", "3")}));
    let asking = |name, cpu| {
        let requests = json!({"cpu": cpu, "memory": "200Mi", "ephemeral-storage": "20Gi"});
        sized(name, json!({"requests": requests, "limits": {"example.com/dongle": "1"}}))
    };
    comes_to_use(scene, &path, amounts("0", "0", "0", "0"));
    scene.create(&pods, &asking("first", "500m"));
    comes_to_use(scene, &path, amounts("500m", "200Mi", "20Gi", "1"));
    api.call("POST", &pods).json(&asking("second", "600m")).send().refused(403, "exceeded quota: compute");
    let shrink = |mut pod: Value| {
        pod["spec"]["containers"][0].set_at("resources.requests.cpu", "100m");
        pod
    };
    assert_eq!(try_edit(api, &scene.core("pods/first"), &shrink).code, 422);
    api.delete(&scene.core("pods/first"));
    comes_to_use(scene, &path, amounts("0", "0", "0", "0"));
}

/// Each pod must count in the quota of its own scope alone. `entries` are what it adds there.
fn scopes_divide(scopes: [(&str, Value); 2], entries: Value) {
    let scene = &control_plane();
    let all = |amount: &str| -> Value { entries.as_object().unwrap().keys().map(|name| (name, amount)).collect() };
    let paths = (scopes.each_ref())
        .map(|(scope, _)| quota(scene, &scope.to_lowercase(), json!({"scopes": [scope], "hard": all("9G")})));
    for (own, (_, pod)) in scopes.iter().enumerate() {
        paths.iter().for_each(|path| comes_to_use(scene, path, all("0")));
        scene.create(&scene.core("pods"), pod);
        comes_to_use(scene, &paths[own], entries.clone());
        comes_to_use(scene, &paths[1 - own], all("0"));
        scene.api.delete(&scene.core(&format!("pods/{}", pod.name())));
        comes_to_use(scene, &paths[own], all("0"));
    }
}

fn bounded(name: &str) -> Value {
    sized(name, json!({"requests": {"cpu": "500m", "memory": "200Mi"}, "limits": {"cpu": "1", "memory": "400Mi"}}))
}

/// Covers: should verify ResourceQuota with best effort scope
#[test]
fn quotas_are_scoped_by_quality_of_service() {
    scopes_divide([("BestEffort", pod("a", json!({}))), ("NotBestEffort", bounded("b"))], json!({"pods": "1"}));
}

/// Covers: should verify ResourceQuota with terminating scopes
#[test]
fn quotas_are_scoped_by_deadline() {
    let brief = with(bounded("b"), &json!({"spec": {"activeDeadlineSeconds": 3600}}));
    let entries = json!({"pods": "1", "requests.cpu": "500m", "requests.memory": "200Mi", "limits.cpu": "1", "limits.memory": "400Mi"});
    scopes_divide([("NotTerminating", bounded("a")), ("Terminating", brief)], entries);
}

#[test]
fn a_kind_that_is_not_served_does_not_hold_up_the_others() {
    let scene = &control_plane();
    let path = quota(scene, "mixed", json!({"hard": {"count/things.example.com": "1", "count/jobs.batch": "1"}}));
    comes_to_use(scene, &path, json!({"count/jobs.batch": "0"}));
}

#[test]
fn recounting_amid_creations_lets_nothing_past_the_limit() {
    let scene = &control_plane();
    let (api, secrets) = (&scene.api, scene.core("secrets"));
    let path = quota(scene, "few", json!({"hard": {"secrets": "3"}}));
    comes_to_use(scene, &path, json!({"secrets": "0"}));
    let churn = || {
        for _ in 0..60 {
            let answer = api.call("POST", &secrets).json(&json!({"metadata": {"generateName": "s-"}})).send();
            if answer.code == 201 {
                assert!(api.list(&secrets).len() <= 3);
                api.delete(&format!("{secrets}/{}", answer.json().name()));
            }
        }
    };
    thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(churn))));
    comes_to_use(scene, &path, json!({"secrets": "0"}));
}
