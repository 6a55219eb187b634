//! The parts of the extension and device kinds that need the server.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::support::{Api, names};

#[tokio::test]
async fn every_group_version_has_a_local_api_service() {
    let api = Api::start().await;
    let groups = api.get("/apis").await.expect(200);
    let versions = groups.items_at("groups").iter().flat_map(|group| group.items_at("versions"));
    let mut wanted: Vec<_> = versions
        .filter_map(|version| version.str_at("groupVersion").split_once('/'))
        .filter(|(group, _)| *group != "apiregistration.k8s.io")
        .chain([("", "v1")])
        .map(|(group, version)| format!("{version}.{group}"))
        .collect();
    wanted.sort();
    let services = api.get("/apis/apiregistration.k8s.io/v1/apiservices").await.expect(200);
    assert_eq!(names(&services), wanted);
    assert!(services.items_at("items").iter().all(|it| it["status"]["conditions"][0]["status"] == "True"));
}

#[tokio::test]
async fn admin_access_to_devices_needs_a_labelled_namespace() {
    let api = Api::start().await;
    let labels = json!({"resource.kubernetes.io/admin-access": "true"});
    api.create("/api/v1/namespaces", json!({"metadata": {"name": "admins", "labels": labels}})).await;
    let request = json!({"name": "a", "exactly": {"deviceClassName": "gpu", "adminAccess": true}});
    let claim = json!({"metadata": {"name": "a"}, "spec": {"devices": {"requests": [request]}}});
    for (namespace, code) in [("default", 422), ("admins", 201)] {
        let path = format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims");
        api.send("POST", &path, &claim).await.expect(code);
    }
}
