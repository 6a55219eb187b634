//! Reading and writing the objects of a CustomResourceDefinition.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::definitions::{DEFINITIONS, WIDGETS, definition, version, widget};
use crate::support::{Api, JSON, MERGE, PROTOBUF, names};

pub const APPLY: &str = "application/apply-patch+yaml";
const A: &str = "/apis/a.test/v1/namespaces/default/widgets/a";

async fn start() -> Api {
    let port = json!({"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}});
    let properties = json!({
        "size": {"type": "integer", "maximum": 9},
        "hue": {"type": "string", "default": "red"},
        "ports": {"type": "array", "items": port, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    });
    let mut v1 = version("v1", properties);
    let scale = json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size", "labelSelectorPath": ".status.pods"});
    v1.set_at("subresources", json!({"status": {}, "scale": scale}));
    v1.set_at("selectableFields", json!([{"jsonPath": ".spec.hue"}]));
    let column = |name, kind, path| json!({"name": name, "type": kind, "jsonPath": path});
    let columns = [column("Size", "integer", ".spec.size"), column("Port", "string", ".spec.ports[*].name")];
    v1.set_at("additionalPrinterColumns", json!(columns));
    let api = Api::start().await;
    api.create(DEFINITIONS, definition(&[v1])).await;
    api
}

#[tokio::test]
async fn spec_status_and_scale_are_written_apart() {
    let api = start().await;
    let mut sent = widget("a", json!({"size": 1, "unknown": 1}));
    sent.set_at("status.size", 5);
    let created = api.create(WIDGETS, sent).await;
    assert_eq!((created.at("spec"), created.has("status")), (&json!({"size": 1, "hue": "red"}), false));

    let summary = |it: Value| ["metadata.generation", "spec.size", "status.size"].map(|path| it.int_at(path));
    let both = |size| json!({"spec": {"size": size}, "status": {"size": size, "pods": "a=b"}});
    assert_eq!(summary(api.patch(&format!("{A}/status"), MERGE, both(2)).await.expect(200)), [1, 1, 2]);
    assert_eq!(summary(api.patch(A, MERGE, both(3)).await.expect(200)), [2, 3, 2]);
    assert_eq!(summary(api.patch(A, MERGE, json!({"metadata": {"labels": {"a": "b"}}})).await.expect(200)), [2, 3, 2]);

    let scale = |replicas| json!({"metadata": {"name": "a"}, "spec": {"replicas": replicas}});
    let scaled = api.send("PUT", &format!("{A}/scale"), &scale(4)).await.expect(200);
    assert_eq!(scaled.at("status"), &json!({"replicas": 2, "selector": "a=b"}));
    assert_eq!(summary(api.get(A).await.expect(200)), [3, 4, 2]);
    api.send("PUT", &format!("{A}/scale"), &scale(10)).await.expect(422);

    let table = api.get_as(&format!("{A}/scale"), "application/json;as=Table;g=meta.k8s.io;v=v1").await.expect(200);
    assert_eq!(table["columnDefinitions"][3]["name"], "Age");
    assert!(table["rows"][0]["cells"][3].is_string());
}

#[tokio::test]
async fn unknown_fields_are_reported_sorted_after_those_of_the_metadata() {
    let api = start().await;
    let body = r#"{"apiVersion":"a.test/v1","kind":"Widget","spec":{"x":1},"b":1,"metadata":{"name":"a","z":1}}"#;
    let answer = api.raw("POST", &format!("{WIDGETS}?fieldValidation=Strict"), &[("content-type", JSON)], body).await;
    let status = answer.expect(400);
    let faults = r#"unknown field "metadata.z", unknown field "b", unknown field "spec.x""#;
    assert!(status.str_at("message").ends_with(faults), "{status}");
}

#[tokio::test]
async fn what_needs_a_compiled_in_type_is_refused() {
    let api = start().await;
    api.create(WIDGETS, widget("a", json!({}))).await;
    api.patch(A, "application/strategic-merge-patch+json", json!({})).await.expect(415);
    api.raw("POST", WIDGETS, &[("content-type", PROTOBUF)], "k8s\0").await.expect(415);
    assert_eq!(api.get_as(A, PROTOBUF).await.code, 406);
    api.get_as(A, &format!("{PROTOBUF},{JSON}")).await.expect(200);
    let metadata = format!("{PROTOBUF};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1");
    assert_eq!(api.get_as(WIDGETS, &metadata).await.code, 200);

    api.send("PUT", A, &widget("a", json!({}))).await.expect(422);
    api.send("POST", &format!("{WIDGETS}?fieldValidation=Strict"), &widget("b", json!({"x": 1}))).await.expect(400);
    for (key, value, code) in [("kind", "", 400), ("kind", "Other", 422), ("apiVersion", "a.test/v9", 400)] {
        let mut mistyped = widget("b", json!({}));
        mistyped.set_at(key, value);
        api.send("POST", WIDGETS, &mistyped).await.expect(code);
    }
}

#[tokio::test]
async fn appliers_share_a_keyed_list_and_tables_show_the_columns() {
    let api = start().await;
    let applied = |port, size| widget("a", json!({"size": size, "ports": [{"name": port}]}));
    api.patch(&format!("{A}?fieldManager=one"), APPLY, applied("x", 1)).await.expect(201);
    api.patch(&format!("{A}?fieldManager=two"), APPLY, applied("y", 2)).await.expect(409);
    let merged = api.patch(&format!("{A}?fieldManager=two"), APPLY, applied("y", 1)).await.expect(200);
    assert_eq!(merged.at("spec.ports"), &json!([{"name": "x"}, {"name": "y"}]));

    let table = api.get_as(WIDGETS, "application/json;as=Table;g=meta.k8s.io;v=v1").await.expect(200);
    assert_eq!(
        (&table["columnDefinitions"][2]["name"], &table["rows"][0]["cells"]),
        (&json!("Port"), &json!(["a", 1, "x"]))
    );
}

#[tokio::test]
async fn declared_fields_select_in_lists_and_watches() {
    let api = start().await;
    let mut red = api.watch(WIDGETS, "fieldSelector=spec.hue=red", JSON).await;
    for (name, hue) in [("a", "blue"), ("b", "red"), ("c", "blue"), ("d", "red")] {
        api.create(WIDGETS, widget(name, json!({"hue": hue}))).await;
    }
    let first = api.get(&format!("{WIDGETS}?fieldSelector=spec.hue=red&limit=1")).await.expect(200);
    let rest = format!("{WIDGETS}?fieldSelector=spec.hue=red&continue={}", first.str_at("metadata.continue"));
    assert_eq!([names(&first), names(&api.get(&rest).await.expect(200))], [["b"], ["d"]]);
    api.get(&format!("{WIDGETS}?fieldSelector=spec.size=1")).await.expect(400);

    for spec in [json!({"hue": null}), json!({"size": 1}), json!({"hue": "green"})] {
        api.patch(A, MERGE, json!({"spec": spec})).await.expect(200);
    }
    assert_eq!(red.take(5).await, ["ADDED b", "ADDED d", "ADDED a", "MODIFIED a", "DELETED a"]);
    api.delete(&format!("{WIDGETS}?fieldSelector=spec.hue=red")).await.expect(200);
    assert_eq!(names(&api.get(WIDGETS).await.expect(200)), ["a", "c"]);
}

#[tokio::test]
async fn a_json_answer_ends_with_one_newline() {
    let api = start().await;
    api.create(WIDGETS, widget("a", json!({}))).await;
    for path in [A, WIDGETS, "/api/v1/namespaces/default", "/api/v1/namespaces/missing"] {
        assert!(api.get(path).await.bytes.ends_with(b"}\n"), "{path}");
    }
}
