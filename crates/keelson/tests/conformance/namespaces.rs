//! Changes to a namespace and to its subresources, and its deletion.

use keelson_e2e::FakeNodes;
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{IMAGE, api_server, assert_holds, condition, control_plane, names, patch, pod, update, with};

/// Covers: should patch a Namespace
/// Covers: should apply an update to a Namespace
/// Covers: should apply changes to a namespace status
#[test]
fn a_namespace_and_its_status_change() {
    let scene = api_server();
    let (api, path) = (&scene.api, format!("/api/v1/namespaces/{}", scene.namespace));
    patch(api, &path, &json!({"metadata": {"labels": {"patched": "yes"}}}));
    update(api, &path, &json!({"metadata": {"labels": {"updated": "yes"}}}));
    let status = format!("{path}/status");
    assert_holds(&api.get(&status), &json!({"status": {"phase": "Active"}}));
    patch(api, &status, &condition("Patched"));
    update(api, &status, &condition("Updated"));
}

/// Covers: should apply a finalizer to a Namespace
#[test]
fn a_finalizer_comes_and_goes() {
    let scene = api_server();
    let path = format!("/api/v1/namespaces/{}", scene.namespace);
    for finalizers in [json!(["kubernetes", "example.com/test"]), json!(["kubernetes"])] {
        let mut namespace = scene.api.get(&path);
        namespace.set_at("spec.finalizers", finalizers.clone());
        assert_eq!(scene.api.replace(&format!("{path}/finalize"), &namespace).at("spec.finalizers"), &finalizers);
        assert_eq!(scene.api.get(&path).at("spec.finalizers"), &finalizers);
    }
}

/// Covers: should ensure that all pods are removed when a namespace is deleted
/// Covers: should ensure that all services are removed when a namespace is deleted
#[test]
fn a_namespace_that_is_made_again_is_empty() {
    let scene = control_plane();
    let (api, nodes) = (&scene.api, FakeNodes::start(&scene, 1));
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": "web"}, "spec": nodes.pod_spec(IMAGE)}));
    scene.create(&scene.core("services"), &json!({"metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}}));
    api.wait_for_condition(&scene.core("pods/web"), "Ready");

    let path = format!("/api/v1/namespaces/{}", scene.namespace);
    assert_holds(&api.delete(&path), &json!({"status": {"phase": "Terminating"}}));
    api.wait_until_gone(&path);
    api.create("/api/v1/namespaces", &json!({"metadata": {"name": scene.namespace}}));
    assert!(names(api, &scene.core("pods")).is_empty() && names(api, &scene.core("services")).is_empty());
}

/// Covers: namespace deletion should delete pod first
#[test]
fn other_content_outlasts_the_pods() {
    let scene = control_plane();
    let (api, path) = (&scene.api, format!("/api/v1/namespaces/{}", scene.namespace));
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    scene.create(&scene.core("pods"), &with(pod("held", json!({})), &held));
    scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": "settings"}}));
    api.delete(&path);

    // The conditions are written at the end of a pass.
    api.wait_for(&path, |namespace| !namespace.items_at("status.conditions").is_empty());
    assert!(api.get(&scene.core("pods/held")).has("metadata.deletionTimestamp"));
    assert!(!api.get(&scene.core("configmaps/settings")).has("metadata.deletionTimestamp"));
    api.patch(&scene.core("pods/held"), &json!({"metadata": {"finalizers": null}}));
    api.wait_until_gone(&path);
    assert_eq!(api.find(&scene.core("configmaps/settings")), None);
}
