//! Checks what is published for a definition.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{Document, OpenApi};

const MODEL: &str = "io.a.v1.Thing";

fn definition(group: &str, generation: i64, spec: &Value) -> Arc<Value> {
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    Arc::new(json!({"metadata": {"name": format!("things.{group}"), "generation": generation}, "spec": {
        "group": group, "scope": "Namespaced", "names": {"plural": "things", "kind": "Thing", "listKind": "Things"},
        "versions": [
            {"name": "v1", "served": true, "schema": schema, "subresources": {"scale": {}}},
            {"name": "v2", "served": false, "schema": schema},
        ],
    }}))
}

fn published(spec: &Value) -> OpenApi {
    OpenApi::new(Vec::new()).with_definitions([definition("a.io", 1, spec)])
}

fn parse(document: &Document) -> Value {
    serde_json::from_slice(&document.bytes).unwrap()
}

#[test]
fn served_versions_have_paths_and_models() {
    let openapi = published(&json!({"type": "string"}));
    assert!(openapi.document("apis/a.io/v2").is_none());
    let document = parse(openapi.document("apis/a.io/v1").unwrap());
    let paths: Vec<_> = document["paths"].as_object().unwrap().keys().map(|path| &path[13..]).collect();
    let item = "/namespaces/{namespace}/things/{name}";
    assert_eq!(paths, ["/namespaces/{namespace}/things", item, &format!("{item}/scale"), "/things"]);
    let patch = &document["paths"][format!("/apis/a.io/v1{item}")]["patch"];
    assert_eq!(patch["operationId"], "patchAIoV1NamespacedThing");
    assert!(patch["parameters"].to_string().contains("fieldValidation"));
    assert!(!patch.to_string().contains("strategic"), "kubectl would send such patches");
    let models = &document["components"]["schemas"];
    assert_eq!(models[MODEL]["x-kubernetes-group-version-kind"][0], patch["x-kubernetes-group-version-kind"]);
    assert_eq!(
        models["io.a.v1.Things"]["properties"]["items"]["items"]["$ref"],
        format!("#/components/schemas/{MODEL}")
    );
    assert!(models["io.k8s.api.autoscaling.v1.Scale"].is_object());
}

#[test]
fn version_2_drops_what_it_cannot_say() {
    let (text, nullable) = (json!({"type": "string"}), json!({"type": "string", "nullable": true}));
    #[rustfmt::skip]
    let cases = [
        (json!({"type": "string", "default": "a", "oneOf": [{}], "allOf": [{}]}), text.clone()),
        (json!({"type": "object", "required": ["a"], "properties": {"a": nullable}}), json!({"type": "object", "properties": {"a": {}}})),
        (json!({"type": "array", "items": text, "x-kubernetes-preserve-unknown-fields": true}), json!({"x-kubernetes-preserve-unknown-fields": true})),
        (json!({"type": "object", "additionalProperties": true}), json!({"type": "object", "additionalProperties": true})),
    ];
    for (given, expected) in cases {
        let openapi = published(&given);
        assert_eq!(parse(openapi.v2_json())["definitions"][MODEL]["properties"]["spec"], expected);
        let v3 = parse(openapi.document("apis/a.io/v1").unwrap());
        assert_eq!(v3["components"]["schemas"][MODEL]["properties"]["spec"], given);
    }
}

#[test]
fn a_change_replaces_only_its_own_group_version() {
    let text = json!({"type": "string"});
    let both = |generation| [definition("a.io", 1, &text), definition("b.io", generation, &text)];
    let before = OpenApi::new(Vec::new()).with_definitions(both(1));
    let after = before.with_definitions(both(2));
    assert!(std::ptr::eq(before.document("apis/a.io/v1").unwrap(), after.document("apis/a.io/v1").unwrap()));
    let hash = &after.document("apis/b.io/v1").unwrap().hash;
    assert_ne!(&before.document("apis/b.io/v1").unwrap().hash, hash);
    assert!(parse(after.index())["paths"]["apis/b.io/v1"].to_string().contains(hash));
    assert!(after.with_definitions([]).document("apis/a.io/v1").is_none());
}
