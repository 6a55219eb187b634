//! Tests of CustomResourceDefinition.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::Resource;
use crate::testing::{check_creates, check_updates, create, update, warnings, with};

const RESOURCE: &Resource = &super::RESOURCES[0];
const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

fn definition() -> Value {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string"}}});
    json!({"metadata": {"name": "things.a.io"}, "spec": {
        "group": "a.io", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
    }})
}

#[test]
fn rules() {
    let other = json!({"name": "v2", "schema": {"openAPIV3Schema": {}}});
    #[rustfmt::skip]
    check_creates(RESOURCE, definition(), &[
        ("/spec/group",               json!("a.k8s.io"), &["metadata.annotations[api-approved.kubernetes.io] Required", "metadata.name Invalid"]),
        ("/spec/names/listKind",      json!("Thing"),    &["spec.names.listKind Invalid"]),
        ("/spec/versions/0/storage",  json!(false),      &["spec.versions Invalid", "status.storedVersions Invalid"]),
        ("/spec/versions/1",          other,             &["spec.versions[1].schema.openAPIV3Schema.type Required"]),
        (SCHEMA,                      json!({}),         &["spec.validation.openAPIV3Schema.type Required"]),
        ("/spec/conversion/strategy", json!("Webhook"),  &["spec.conversion.conversionReviewVersions Required", "spec.conversion.webhookClientConfig Required"]),
        ("/spec/versions/0/selectableFields",         json!([{"jsonPath": ".a"}, {"jsonPath": ".b"}]), &["spec.selectableFields[1].jsonPath Invalid"]),
        ("/spec/versions/0/additionalPrinterColumns", json!([{"name": "A", "type": "date"}]),          &["spec.additionalPrinterColumns[0].JSONPath Required"]),
    ]);
}

#[test]
fn schema_rules() {
    let keyed = json!({"type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["k"],
        "items": {"type": "object", "properties": {"k": {"type": "string"}}}});
    let ruled = |rule: &str| json!({"type": "string", "x-kubernetes-validations": [{"rule": rule}]});
    let embedded =
        json!({"type": "object", "x-kubernetes-embedded-resource": true, "x-kubernetes-preserve-unknown-fields": true});
    #[rustfmt::skip]
    let cases = [
        (json!({"type": "array"}),                                         "items Required"),
        (json!({"type": "array", "items": "text"}),                        "items Required"),
        (json!({"type": "string", "pattern": "("}),                        "pattern Invalid"),
        (json!({"$ref": "#/b"}),                                           "$ref Forbidden"),
        (json!({"type": "string", "oneOf": [{"type": "string"}]}),         "oneOf[0].type Forbidden"),
        (json!({"x-kubernetes-int-or-string": true, "anyOf": [{"type": "integer"}, {"type": "string"}], "default": 1}), ""),
        (json!({"type": "string", "default": 1}),                          "default TypeInvalid"),
        (json!({"type": "string", "default": "a", "enum": ["b"]}),         "default NotSupported"),
        (json!({"type": "number", "default": 0.3, "multipleOf": 0.1}),     ""),
        (json!({"type": "integer", "default": 1, "maximum": 1, "exclusiveMaximum": true}), "default Invalid"),
        (json!({"type": "object", "default": {"b": 1}}),                   "default Invalid"),
        (json!({"type": "object", "default": {}, "required": ["b"]}),      "default.b Required"),
        (with(&embedded, "/default", json!({"apiVersion": "v1"})),         "default.kind Required"),
        (with(&embedded, "/properties/kind", json!({"type": "string", "default": "-"})), "properties[kind].default Invalid"),
        (ruled("self.size() < 9"),                                         ""),
        (ruled("self.other"),                                              "x-kubernetes-validations[0].rule Invalid"),
        (with(&ruled("self == 'a'"), "/default", json!("b")),              "default Invalid"),
        (with(&ruled("self.other"), "/uniqueItems", json!(true)),          "uniqueItems Forbidden"),
        (keyed,                                                            "items.properties[k].default Required"),
        (json!({"type": "string", "x-kubernetes-validations": [{"rule": "a", "fieldPath": ".b"}]}), "x-kubernetes-validations[0].fieldPath Invalid"),
    ];
    for (property, fault) in cases {
        let expected = format!("spec.validation.openAPIV3Schema.properties[a].{fault}");
        let expected: Vec<_> = (!fault.is_empty()).then_some(expected.as_str()).into_iter().collect();
        check_creates(RESOURCE, definition(), &[(&format!("{SCHEMA}/properties/a"), property, &expected)]);
    }
}

#[test]
fn stored_versions_and_established_names_stay() {
    let stored = create(RESOURCE, definition());
    assert_eq!(
        (stored.str_at("spec.names.listKind"), stored.at("status.storedVersions")),
        ("ThingList", &json!(["v1"]))
    );
    #[rustfmt::skip]
    check_updates(RESOURCE, &stored, "", &[
        ("/spec/versions/0/name", json!("v2"),         &["status.storedVersions[0] Invalid"]),
        ("/spec/scope",           json!("Namespaced"), &["spec.scope Invalid"]),
    ]);
    let conditions = json!([{"type": "Established", "status": "False"}]);
    let refused = update(RESOURCE, &stored, "status", "/status/conditions", conditions);
    check_updates(RESOURCE, &refused, "", &[("/spec/scope", json!("Namespaced"), &[])]);
}

#[test]
fn warns_of_unknown_formats() {
    let found = warnings(RESOURCE, with(&definition(), &format!("{SCHEMA}/properties/a/format"), json!("int32")));
    assert_eq!(found, [r#"unrecognized format "int32""#]);
}
