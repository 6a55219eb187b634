//! Deletes, finalizers, grace periods and the end of a namespace.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::support::{Api, CONFIG_MAPS, JSON, MERGE, PODS, config_map, names, pod};

#[tokio::test]
async fn a_finalizer_holds_an_object_until_it_is_removed() {
    let api = Api::start().await;
    let created = api.create(CONFIG_MAPS, json!({"metadata": {"name": "a", "finalizers": ["a.b/c"]}})).await;
    let path = format!("{CONFIG_MAPS}/a");
    api.send("DELETE", &path, &json!({"preconditions": {"uid": "another"}})).await.expect(409);

    let marked = api.send("DELETE", &path, &json!({"preconditions": {"uid": created.at("metadata.uid")}})).await;
    assert!(marked.expect(200).has("metadata.deletionTimestamp"));
    assert_eq!(api.delete(&path).await.expect(200), marked.expect(200));
    api.patch(&path, MERGE, json!({"metadata": {"finalizers": ["a.b/c", "a.b/d"]}})).await.expect(422);
    api.patch(&path, MERGE, json!({"metadata": {"finalizers": null}})).await.expect(200);
    api.get(&path).await.expect(404);
}

#[tokio::test]
async fn a_running_pod_waits_for_its_node() {
    let api = Api::start().await;
    let mut events = api.watch(PODS, "", JSON).await;
    api.create(PODS, pod("a", Some("node"))).await;
    let marked = api.delete(&format!("{PODS}/a")).await.expect(200);
    assert_eq!(marked.int_at("metadata.deletionGracePeriodSeconds"), 30);
    api.delete(&format!("{PODS}/a?gracePeriodSeconds=0")).await.expect(200);
    assert_eq!(events.take(4).await, ["ADDED a", "MODIFIED a", "MODIFIED a", "DELETED a"]);
}

#[tokio::test]
async fn a_collection_is_deleted_by_selector() {
    let api = Api::start().await;
    for name in ["a", "b", "c"] {
        api.create(CONFIG_MAPS, config_map(name)).await;
    }
    let deleted = api.delete(&format!("{CONFIG_MAPS}?fieldSelector=metadata.name!%3Db")).await.expect(200);
    assert_eq!(names(&deleted), ["a", "c"]);
    assert_eq!(names(&api.get(CONFIG_MAPS).await.expect(200)), ["b"]);
    let status = api.delete(&format!("{CONFIG_MAPS}/b")).await.expect(200);
    assert_eq!((status.str_at("status"), status.str_at("details.kind")), ("Success", "configmaps"));
}

#[tokio::test]
async fn a_terminating_namespace_takes_nothing_new_and_goes_when_finalized() {
    let api = Api::start().await;
    let (path, content) = ("/api/v1/namespaces/team", "/api/v1/namespaces/team/configmaps");
    api.send("POST", content, &config_map("a")).await.expect(404);
    api.create("/api/v1/namespaces", json!({"metadata": {"name": "team"}})).await;

    let mut namespace = api.delete(path).await.expect(200);
    assert_eq!(namespace.str_at("status.phase"), "Terminating");
    let refusal = api.send("POST", content, &config_map("a")).await.expect(403);
    assert_eq!(refusal.items_at("details.causes")[0].str_at("reason"), "NamespaceTerminating");
    assert_eq!(api.delete(path).await.expect(200), namespace);

    namespace.remove_at("spec.finalizers");
    api.send("PUT", &format!("{path}/finalize"), &namespace).await.expect(200);
    api.get(path).await.expect(404);
    api.delete("/api/v1/namespaces/default").await.expect(403);
}

#[tokio::test]
async fn a_create_that_races_with_termination_never_lands_after_it() {
    let api = Api::start().await;
    for round in 0..20 {
        let path = format!("/api/v1/namespaces/n{round}");
        api.create("/api/v1/namespaces", json!({"metadata": {"name": format!("n{round}")}})).await;
        let (content, object) = (format!("{path}/configmaps"), config_map("a"));
        let (terminated, created) = tokio::join!(biased; api.delete(&path), api.send("POST", &content, &object));
        terminated.expect(200);
        created.expect(403);
    }
}
