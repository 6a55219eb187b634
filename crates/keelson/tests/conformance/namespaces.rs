//! Changes to a namespace and to its subresources.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{api_server, assert_holds, condition, patch, update};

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
