//! API aggregation. The extension runs in the test, so the API server must share the test's loopback.

use keelson_e2e::{becomes, has_condition};
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::extension_server::{API_SERVICES, ExtensionServer, GROUP, ROOT};
use crate::fixtures::*;

/// Covers: Aggregator Should be able to support the 1.17 Sample API Server
#[test]
fn an_extension_with_only_legacy_discovery_serves_its_resources() {
    let scene = api_server();
    let (api, extension) = (&scene.api, ExtensionServer::start(&scene.api, &scene.namespace, "127.0.0.1"));
    scene.create(&scene.core("services"), &extension.service());
    let path =
        format!("{API_SERVICES}/{}", scene.create(API_SERVICES, &extension.api_service(GROUP, "v1alpha1")).name());
    api.wait_for_condition(&path, "Available");
    assert_eq!(api.get(&format!("/apis/{GROUP}")).str_at("preferredVersion.version"), "v1alpha1");
    assert_eq!(api.get(ROOT)["resources"][0]["name"], "flunders");

    let flunders = format!("{ROOT}/namespaces/{}/flunders", scene.namespace);
    for name in ["one", "two"] {
        api.create(&flunders, &json!({"kind": "Flunder", "metadata": {"name": name}}));
    }
    api.delete(&format!("{flunders}/one"));
    assert_eq!(api.list(&flunders).iter().map(JsonExt::name).collect::<Vec<_>>(), ["two"]);
    api.delete(&flunders);
    assert!(api.list(&flunders).is_empty());

    let labels = json!({"test": scene.namespace});
    api.patch(&path, &json!({"metadata": {"labels": labels}, "spec": {"versionPriority": 400}}));
    let status = format!("{path}/status");
    assert_eq!(api.get(&status).int_at("spec.versionPriority"), 400);
    api.patch(&status, &json!({"status": {"conditions": [{"type": "StatusPatched", "status": "True"}]}}));
    api.wait_for(&path, |it| has_condition(it, "StatusPatched") && has_condition(it, "Available"));

    let selected = format!("{API_SERVICES}?labelSelector=test%3D{}", scene.namespace);
    assert_eq!(api.list(&selected).len(), 1);
    api.delete(&selected);
    becomes(|| api.call("GET", ROOT).send().code, 404);
}
