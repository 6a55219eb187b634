//! Values that a tree cannot hold exactly: the spelling of embedded JSON, and numbers beyond their field's range.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::support::*;

const SENDS_JSON: &[(&str, &str)] = &[("content-type", JSON)];

#[tokio::test]
async fn embedded_json_is_compared_as_it_was_spelled() {
    let server = Api::start().await;
    let revisions = "/apis/apps/v1/namespaces/default/controllerrevisions";
    let label = || json!({"metadata": {"labels": {"a": "b"}}});
    let cases = [
        ("plain", r#"{"a":1,"b":"&"}"#, 200),
        ("go", r#"{"a":1,"b":"\u0026"}"#, 200),
        ("spaced", "{\"b\": \"&\",\n\"a\": 1}", 422),
    ];
    for (name, data, patched) in cases {
        let (path, body) =
            (format!("{revisions}/{name}"), format!(r#"{{"metadata":{{"name":"{name}"}},"data":{data}}}"#));
        let created = server.raw("POST", revisions, SENDS_JSON, body.clone()).await;
        assert_eq!(created.expect(201)["data"], json!({"a": 1, "b": "&"}));
        assert!(!created.bytes.trim_ascii().contains(&b'\n'));
        server.raw("PUT", &path, SENDS_JSON, body).await.expect(200);
        let nothing = json!({"apiVersion": "apps/v1", "kind": "ControllerRevision", "metadata": {"name": name}});
        server.patch(&format!("{path}?fieldManager=a"), "application/apply-patch+yaml", nothing).await.expect(200);
        // A patch encodes the whole object anew.
        server.patch(&path, MERGE, label()).await.expect(patched);
    }

    let classes = "/apis/resource.k8s.io/v1/deviceclasses";
    let class = r#"{"metadata":{"name":"a"},"spec":{"config":[{"opaque":{"driver":"a.b","parameters":{"a": 1}}}]}}"#;
    server.raw("POST", classes, SENDS_JSON, class).await.expect(201);
    for _ in 0..2 {
        let patched = server.patch(&format!("{classes}/a"), MERGE, label()).await.expect(200);
        assert_eq!(patched.int_at("metadata.generation"), 2);
    }
}

#[tokio::test]
async fn a_number_beyond_32_bits_is_never_stored_wrapped() {
    let server = Api::start().await;
    let leases = "/apis/coordination.k8s.io/v1/namespaces/default/leases";
    let (stored, path) = (server.create(leases, json!({"metadata": {"name": "a"}})).await, format!("{leases}/a"));
    for (number, field) in [(1_i64 << 31, "spec.leaseTransitions"), ((1 << 32) + 1, "patch")] {
        let patch = json!({"spec": {"leaseTransitions": number}});
        let refusal = server.patch(&path, "application/strategic-merge-patch+json", patch).await.expect(422);
        assert_eq!(refusal.items_at("details.causes")[0]["field"], field);
    }
    assert_eq!(server.get(&path).await.expect(200), stored);
}
