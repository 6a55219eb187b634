//! Create, update, patch and subresources.

use futures_util::future::join_all;
use keelson_primitives::JsonExt;
use keelson_schema::protobuf;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, JSON, MERGE, PODS, PROTOBUF, config_map, pod};

const APPLY: &str = "application/apply-patch+yaml";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";

fn version(object: &Value) -> &str {
    object.str_at("metadata.resourceVersion")
}

#[tokio::test]
async fn a_create_sets_what_the_server_owns() {
    let api = Api::start().await;
    let sent = json!({"metadata": {"generateName": "a-", "uid": "mine", "deletionTimestamp": "2020-01-01T00:00:00Z"}, "data": {"a": "1"}});
    let created = api.create(CONFIG_MAPS, sent).await;
    assert_eq!((created.str_at("kind"), created.namespace(), created.name().len()), ("ConfigMap", "default", 7));
    assert_eq!(created.str_at("metadata.uid").len(), 36);
    assert!(created.has("metadata.creationTimestamp") && !created.has("metadata.deletionTimestamp"));
    assert_eq!(created.items_at("metadata.managedFields")[0].str_at("manager"), "test");
    assert_eq!(api.get(&format!("{CONFIG_MAPS}/{}", created.name())).await.expect(200), created);
}

#[tokio::test]
async fn bad_requests_are_refused_and_change_nothing() {
    let api = Api::start().await;
    api.create(CONFIG_MAPS, config_map("a")).await;
    let revision = api.store.revision();
    let (new, huge) = (r#"{"metadata":{"name":"new"}}"#, " ".repeat(3 << 20) + "{}");
    let deep = "[".repeat(100_000);
    #[rustfmt::skip]
    let cases = [
        ("POST",  "",                        JSON,  r#"{"metadata":{"name":"a"}}"#,                    409, "already exists"),
        ("POST",  "",                        JSON,  r#"{"metadata":{"name":"A"}}"#,                    422, "metadata.name"),
        ("POST",  "",                        JSON,  r#"{"metadata":{"name":"b","namespace":"x"}}"#,    400, "namespace"),
        ("POST",  "",                        JSON,  r#"{"metadata":{"resourceVersion":"5"}}"#,         400, "resourceVersion"),
        ("POST",  "",                        JSON,  r#"{"kind":"Secret"}"#,                            400, "Secret"),
        ("POST",  "",                        JSON,  r#"{"data":1}"#,                                   400, "data"),
        ("POST",  "",                        JSON,  "[]",                                              400, "not an object"),
        ("POST",  "",                        JSON,  &deep,                                             400, ""),
        ("POST",  "",                        JSON,  &huge,                                             413, "too large"),
        ("POST",  "",                 "text/plain", new,                                               415, "unknown format"),
        ("POST",  "",                     PROTOBUF, "k8s\0",                                           400, "empty body"),
        ("POST",  "?dryRun=Some",            JSON,  new,                                               422, "dryRun"),
        ("POST",  "?fieldValidation=Strict", JSON,  r#"{"metadata":{"name":"b"},"x":1}"#,              400, "unknown field"),
        ("POST",  "/a",                      JSON,  new,                                               405, "method"),
        ("PUT",   "/a",                      JSON,  new,                                               400, "does not match"),
        ("PUT",   "/new",                    JSON,  new,                                               404, "not found"),
        ("PUT",   "/a",                      JSON,  r#"{"metadata":{"name":"a","uid":"x"}}"#,          409, "UID"),
        ("PUT",   "/a/status",               JSON,  new,                                               404, "could not find"),
        ("PATCH", "/a",                      JSON,  "{}",                                              415, "merge-patch"),
        ("PATCH", "/a",                      MERGE, "{",                                               400, "decoding patch"),
        ("PATCH", "/a",                      MERGE, r#"{"data":1}"#,                                   422, "patch"),
        ("PATCH", "/a",                      MERGE, r#"{"metadata":{"uid":"x"}}"#,                     422, "immutable"),
        ("PATCH", "/a",                      MERGE, r#"{"metadata":{"resourceVersion":"1"}}"#,         409, "modified"),
        ("PATCH", "/a?force=true",           MERGE, "{}",                                              422, "force"),
        ("PATCH", "/a",                      APPLY, "{}",                                              422, "fieldManager"),
        ("PATCH", "/a?fieldManager=m",       APPLY, "{kind: ConfigMap, apiVersion: v1, colour: red}",  400, "colour"),
    ];
    for (method, suffix, media_type, body, code, phrase) in cases {
        let path = format!("{CONFIG_MAPS}{suffix}");
        let status = api.raw(method, &path, &[("content-type", media_type)], body.to_owned()).await.expect(code);
        assert!(status.str_at("message").contains(phrase), "{method} {suffix}: {status}");
    }
    assert_eq!(api.store.revision(), revision);
}

#[tokio::test]
async fn dry_runs_and_unchanged_writes_commit_nothing() {
    let api = Api::start().await;
    let created = api.create(CONFIG_MAPS, config_map("a")).await;
    let (path, revision) = (format!("{CONFIG_MAPS}/a"), api.store.revision());

    assert_eq!(api.send("PUT", &path, &created).await.expect(200), created);
    assert_eq!(api.send("PUT", &path, &config_map("a")).await.expect(200), created);
    assert_eq!(version(&api.create(&format!("{CONFIG_MAPS}?dryRun=All"), config_map("b")).await), "");
    let preview = api.patch(&format!("{path}?dryRun=All"), MERGE, json!({"data": {"a": "2"}})).await.expect(200);
    assert_eq!((preview.str_at("data.a"), version(&preview)), ("2", version(&created)));
    api.delete(&format!("{path}?dryRun=All")).await.expect(200);
    assert_eq!(api.store.revision(), revision);
}

#[tokio::test]
async fn dropped_fields_draw_warnings() {
    let api = Api::start().await;
    let reply = api.raw("POST", CONFIG_MAPS, &[], r#"{"metadata":{"name":"a","name":"b"},"colour":1}"#).await;
    assert!(!reply.expect(201).has("colour"));
    let mut warnings: Vec<_> = reply.headers.get_all("warning").iter().collect();
    warnings.sort();
    assert_eq!(warnings, [r#"299 - "duplicate field \"metadata.name\"""#, r#"299 - "unknown field \"colour\"""#]);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_patches_all_land() {
    let api = Api::start().await;
    api.create(CONFIG_MAPS, config_map("a")).await;
    let path = format!("{CONFIG_MAPS}/a");
    let patches = (0..20).map(|i| api.patch(&path, MERGE, json!({"data": {format!("key{i}"): "x"}})));
    assert!(join_all(patches).await.iter().all(|reply| reply.code == 200));
    assert_eq!(api.get(&path).await.expect(200).entries_at("data").count(), 21);
}

#[tokio::test]
async fn each_kind_of_patch_applies() {
    let api = Api::start().await;
    let path = format!("{CONFIG_MAPS}/a");
    let applied =
        |value| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"a": value}});
    api.patch(&format!("{path}?fieldManager=one"), APPLY, applied("1")).await.expect(201);
    api.patch(&format!("{path}?fieldManager=two"), APPLY, applied("2")).await.expect(409);
    api.patch(&format!("{path}?fieldManager=two&force=true"), APPLY, applied("2")).await.expect(200);
    api.patch(&path, "application/json-patch+json", json!([{"op": "add", "path": "/data/b", "value": "3"}])).await;
    api.patch(&path, "application/strategic-merge-patch+json", json!({"data": {"c": "4"}})).await;
    let cleared = api.patch(&path, MERGE, json!({"metadata": {"managedFields": []}})).await.expect(200);
    assert_eq!(cleared["data"], json!({"a": "2", "b": "3", "c": "4"}));
    assert_eq!(cleared["metadata"].get("managedFields"), None);
}

#[tokio::test]
async fn yaml_and_protobuf_go_both_ways() {
    let api = Api::start().await;
    let yaml = [("content-type", "application/yaml"), ("accept", "application/yaml")];
    let created = api.raw("POST", CONFIG_MAPS, &yaml, "metadata: {name: a}\ndata:\n  key: value\n").await;
    assert!(String::from_utf8_lossy(&created.bytes).contains("data:\n  key: value\n"));

    let path = format!("{CONFIG_MAPS}/a");
    let encoded = api.get_as(&path, PROTOBUF).await.bytes;
    let stored = api.get(&path).await.expect(200);
    assert_eq!(protobuf::decode(&encoded).unwrap(), stored);
    assert_eq!(api.raw("PUT", &path, &[("content-type", PROTOBUF)], encoded).await.expect(200), stored);
    let missing = api.get_as(&format!("{CONFIG_MAPS}/none"), PROTOBUF).await;
    assert_eq!(protobuf::decode(&missing.bytes).unwrap().str_at("reason"), "NotFound");
}

#[tokio::test]
async fn spec_status_and_scale_each_have_their_own_path() {
    let api = Api::start().await;
    let labels = json!({"app": "a"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", None)["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    api.create(DEPLOYMENTS, json!({"metadata": {"name": "a"}, "spec": spec})).await;
    let (path, both) = (format!("{DEPLOYMENTS}/a"), |n| json!({"spec": {"replicas": n}, "status": {"replicas": n}}));
    let counts = |it: Value| ["spec.replicas", "status.replicas", "metadata.generation"].map(|path| it.int_at(path));

    assert_eq!(counts(api.patch(&path, MERGE, both(2)).await.expect(200)), [2, 0, 2]);
    assert_eq!(counts(api.patch(&format!("{path}/status"), MERGE, both(3)).await.expect(200)), [2, 3, 2]);
    let mut scale = api.patch(&format!("{path}/scale"), MERGE, both(4)).await.expect(200);
    assert_eq!((scale.str_at("kind"), scale.str_at("status.selector")), ("Scale", "app=a"));
    assert_eq!(counts(api.get(&path).await.expect(200)), [4, 3, 3]);
    let table = api.get_as(&format!("{path}/scale"), "application/json;as=Table;v=v1;g=meta.k8s.io").await;
    assert_eq!(table.expect(200)["rows"][0]["cells"], json!(["a", 4, 3]));

    scale.set_at("spec.replicas", 0);
    api.send("PUT", &format!("{path}/scale"), &scale).await.expect(200);
    api.send("PUT", &format!("{path}/scale"), &scale).await.expect(409);
    assert_eq!(api.get(&path).await.expect(200).i64_at("spec.replicas"), Some(0));
}

#[tokio::test]
async fn a_pod_is_bound_once() {
    let api = Api::start().await;
    api.create(PODS, pod("a", None)).await;
    let binding = |uid: &str| json!({"metadata": {"name": "a", "uid": uid}, "target": {"name": "node"}});
    api.send("POST", &format!("{PODS}/a/binding"), &binding("another")).await.expect(409);
    api.create(&format!("{PODS}/a/binding"), binding("")).await;
    assert_eq!(api.get(&format!("{PODS}/a")).await.expect(200).str_at("spec.nodeName"), "node");
    api.send("POST", &format!("{PODS}/a/binding"), &binding("")).await.expect(409);
}

#[tokio::test]
async fn a_list_sent_empty_is_managed_though_stored_as_null() {
    let api = Api::start().await;
    let roles = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/roles";
    let role = api.create(roles, json!({"metadata": {"name": "a"}, "rules": []})).await;
    assert_eq!(role.get("rules"), Some(&Value::Null));
    assert_eq!(role.items_at("metadata.managedFields")[0].at("fieldsV1"), &json!({"f:rules": {}}));
}
