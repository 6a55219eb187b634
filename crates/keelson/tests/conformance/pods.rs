//! What the API server alone does for pods and their templates.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{IMAGE, OTHER_IMAGE, api_server, assert_holds, condition, pod, pod_spec, template, update, with};
use crate::lifecycle::Kind;

/// Covers: Pods should be updated
/// Covers: Pods should delete a collection of pods
/// Covers: should run through the lifecycle of Pods and PodStatus
#[test]
fn pods() {
    let scene = api_server();
    let pods = Kind::new(&scene, "v1", "pods", json!({"spec": pod_spec(IMAGE)}));
    pods.lives().has_status(condition("Patched"), condition("Updated"));

    // A pod's containers are patched by name, since a new list would drop what admission added to them.
    let path = pods.create(5, "before");
    let change = json!({"metadata": {"labels": {"set": "after"}}, "spec": pod_spec(OTHER_IMAGE)});
    scene.api.call("PATCH", &path).body("application/strategic-merge-patch+json", change.to_string()).send().ok();
    let found = |set: &str| scene.api.list(&format!("{}{}", pods.collection, pods.selecting(&format!(",set={set}"))));
    assert_holds(&found("after")[0], &change);
    update(&scene.api, &path, &json!({"metadata": {"labels": {"set": "last"}}}));
    assert_eq!([found("before").len(), found("after").len(), found("last").len()], [0, 0, 1]);
}

/// Covers: should support CSIVolumeSource in Pod API
#[test]
fn pods_with_an_inline_csi_volume() {
    let volume =
        json!({"name": "inline", "csi": {"driver": "test.example.com", "volumeAttributes": {"size": "small"}}});
    let spec = with(pod_spec(IMAGE), &json!({"volumes": [volume]}));
    Kind::new(&api_server(), "v1", "pods", json!({"spec": spec})).lives();
}

/// Covers: should be set on Pods with matching resource requests and limits for memory and cpu
#[test]
fn equal_requests_and_limits_are_guaranteed() {
    let scene = api_server();
    let amounts = json!({"cpu": "100m", "memory": "100Mi"});
    let container = json!({"name": "main", "image": IMAGE, "resources": {"requests": amounts, "limits": amounts}});
    scene.create(&scene.core("pods"), &pod("sample", json!({"containers": [container]})));
    assert_eq!(scene.api.get(&scene.core("pods/sample")).str_at("status.qosClass"), "Guaranteed");
}

/// Covers: custom-set generation on new pods and graceful delete
#[test]
fn a_graceful_deletion_is_a_new_generation() {
    let scene = api_server();
    // Only a pod that has a node is given time to end.
    let mut pod = pod("sample", json!({"nodeName": scene.namespace}));
    pod.set_at("metadata.generation", 100);
    assert_eq!(scene.create(&scene.core("pods"), &pod).int_at("metadata.generation"), 1);
    scene.api.delete(&scene.core("pods/sample?gracePeriodSeconds=60"));
    let ending = json!({"metadata": {"generation": 2, "deletionGracePeriodSeconds": 60}});
    assert_holds(&scene.api.get(&scene.core("pods/sample")), &ending);
}

/// Covers: should reject invalid sysctls
#[test]
fn invalid_sysctls_are_refused() {
    let scene = api_server();
    let sysctls = ["foo-", "kernel.shmmax", "bar.."].map(|name| json!({"name": name, "value": "1"}));
    let pod = pod("sample", json!({"securityContext": {"sysctls": sysctls}}));
    let answer = scene.api.call("POST", &scene.core("pods")).json(&pod).send();
    answer.refused(422, r#"Invalid value: "foo-""#);
    answer.refused(422, r#"Invalid value: "bar..""#);
    assert!(!answer.text().contains("kernel.shmmax"), "{answer:?}");
    assert_eq!(scene.api.find(&scene.core("pods/sample")), None);
}

/// Covers: should run the lifecycle of PodTemplates
/// Covers: should replace a pod template
/// Covers: should delete a collection of pod templates
#[test]
fn pod_templates() {
    let of = |image: &str| json!({"template": template(image)});
    Kind::new(&api_server(), "v1", "podtemplates", of(IMAGE)).lives_with(of(OTHER_IMAGE), of(IMAGE));
}
