//! Custom resources: watches, defaults, field validation, discovery and OpenAPI.

use keelson_e2e::{Answer, becomes, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::definitions::{Defined, anything, object_of, version};
use crate::fixtures::{api_server, assert_holds};

/// Covers: watch on custom resource definition objects
#[test]
fn a_watch_follows_one_custom_object() {
    let scene = api_server();
    let (api, widgets) = (&scene.api, Defined::widgets(&scene, anything()));
    let names = ["a", "b"];
    let watches = names.map(|name| {
        api.call("GET", &widgets.path("v1", &format!("?watch=true&fieldSelector=metadata.name%3D{name}"))).events()
    });
    for (name, mut watch) in names.into_iter().zip(watches) {
        let path = widgets.path("v1", &format!("/{name}"));
        let created = widgets.create("v1", name, json!({"size": 1}));
        assert_eq!(watch.next(), Some(json!({"type": "ADDED", "object": created})));
        let patched = api.patch(&path, &json!({"size": 2}));
        assert_eq!(watch.next(), Some(json!({"type": "MODIFIED", "object": patched})));
        api.delete(&path);
        assert_holds(&watch.next().unwrap(), &json!({"type": "DELETED", "object": {"metadata": {"name": name}}}));
    }
}

/// Covers: custom resource defaulting for requests and from storage works
#[test]
fn defaults_fill_requests_and_stored_objects() {
    let scene = api_server();
    let schema = |a: Value, b: Value| {
        object_of(json!({"a": {"type": "string", "default": a}, "b": {"type": "string", "default": b}}))
    };
    let widgets = Defined::widgets(&scene, schema(Value::Null, Value::Null));
    let set_defaults = |a, b| widgets.redefine(json!({"versions": [version("v1", schema(a, b))]}));
    let read = |name: &str| {
        let object = scene.api.get(&widgets.path("v1", &format!("/{name}")));
        json!([object["a"], object["b"]])
    };
    widgets.create("v1", "before", json!({}));
    set_defaults(json!("A"), Value::Null);
    becomes(|| read("before"), json!(["A", null]));
    assert_eq!(widgets.create("v1", "after", json!({}))["a"], "A");

    set_defaults(Value::Null, json!("B"));
    becomes(|| read("after"), json!(["A", "B"]));
    assert_eq!(read("before"), json!([null, "B"]), "a default that was only read is not stored");
}

/// Applies YAML with strict validation. `rest` follows the name within `metadata`, on line 5.
fn apply(widgets: &Defined, rest: &str) -> Answer {
    let body = format!("apiVersion: {}/v1\nkind: Widget\nmetadata:\n  name: sample\n{rest}\n", widgets.group);
    let path = widgets.path("v1", "/sample?fieldManager=test&fieldValidation=Strict");
    widgets.scene.api.call("PATCH", &path).body("application/apply-patch+yaml", body).send()
}

/// Covers: should create/apply a valid CR for CRD with validation schema
/// Covers: should create/apply an invalid CR with extra properties for CRD with validation schema
/// Covers: should detect unknown metadata fields in both the root and embedded object of a CR
#[test]
fn strict_validation_holds_an_object_to_its_schema() {
    let scene = api_server();
    let template = json!({
        "type": "object", "x-kubernetes-embedded-resource": true,
        "properties": {"metadata": object_of(json!({"name": {"type": "string"}})), "spec": {"type": "object"}},
    });
    let ports = json!({
        "type": "array", "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["port"],
        "items": {"type": "object", "required": ["port"], "properties": {"port": {"type": "integer"}}},
    });
    let spec = object_of(json!({"ports": ports, "template": template}));
    let widgets = Defined::widgets(&scene, object_of(json!({"spec": spec})));
    let undeclared = |rest: &str, field: &str| {
        let answer = apply(&widgets, rest);
        // Upstream reports this as a fault of its own, with a 500.
        let is_refused =
            answer.code >= 400 && answer.text().contains(&format!("{field}: field not declared in schema"));
        assert!(is_refused, "{}", answer.text());
    };
    undeclared("odd: 1", ".odd");
    undeclared("  odd: 1", ".metadata.odd");
    undeclared("spec: {template: {apiVersion: a/v1, kind: A, metadata: {odd: 1}}}", ".spec.template.metadata.odd");
    assert_eq!(apply(&widgets, "spec: {ports: [{port: 80}]}").ok()["spec"], json!({"ports": [{"port": 80}]}));
}

/// Covers: should create/apply a CR with unknown fields for CRD with no validation schema
/// Covers: should detect duplicates in a CR when preserving unknown fields
#[test]
fn strict_validation_keeps_unknown_fields_but_not_duplicates() {
    let scene = api_server();
    let widgets = Defined::widgets(&scene, anything());
    apply(&widgets, "spec:\n  odd: 1\n  odd: 2").refused(400, r#"line 7: key "odd" already set in map"#);
    assert_eq!(apply(&widgets, "spec: {odd: 1}").ok()["spec"], json!({"odd": 1}));
}

/// Covers: should support raw aggregated discovery request for CRDs
/// Covers: should support aggregated discovery interface for CRDs
#[test]
fn aggregated_discovery_follows_a_definition() {
    const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let scene = api_server();
    let widgets = Defined::widgets(&scene, anything());
    let group = |accept: &str| {
        let document = scene.api.call("GET", "/apis").header("accept", accept).send().ok();
        document.items_at("items").iter().find(|group| group.name() == widgets.group).cloned()
    };
    let kind = json!({"group": widgets.group, "version": "v1", "kind": "Widget"});
    let resource = json!({"resource": "widgets", "responseKind": kind, "scope": "Namespaced", "verbs": ["watch"]});
    for accept in [AGGREGATED, &format!("{AGGREGATED},application/json")] {
        let versions = json!([{"version": "v1", "freshness": "Current", "resources": [resource]}]);
        assert_holds(&until("the group", || group(accept))["versions"], &versions);
    }
    scene.api.delete(&widgets.definition());
    becomes(|| group(AGGREGATED), None);
}

/// A schema that its description tells from others.
fn described(text: &str) -> Value {
    object_of(json!({"spec": {"type": "string", "description": text}}))
}

/// Waits until OpenAPI v2 has `schema` for a version, or for `None`, nothing.
#[track_caller]
fn assert_published(defined: &Defined, version: &str, schema: Option<Value>) {
    let name = format!("{}.{version}.{}", Vec::from_iter(defined.group.rsplit('.')).join("."), defined.kind);
    let published = || {
        let document = defined.scene.api.get("/openapi/v2");
        document["definitions"].get(&name).map(|definition| definition["properties"]["spec"].clone())
    };
    becomes(published, schema.map(|schema| schema["properties"]["spec"].clone()));
}

/// Covers: works for multiple CRDs of different groups
/// Covers: works for multiple CRDs of same group but different versions
/// Covers: works for multiple CRDs of same group and version but different kinds
#[test]
fn every_group_version_and_kind_is_published() {
    let scene = api_server();
    let versions = [version("v1", described("one")), version("v2", described("two"))];
    let widgets = Defined::new(&scene, "Widget", json!({"versions": versions}));
    let versions = [version("v1", described("kind")), version("v3", described("three"))];
    let gadgets = Defined::new(&scene, "Gadget", json!({"versions": versions}));
    let spec = json!({"group": format!("other.{}", widgets.group), "versions": [version("v1", described("group"))]});
    let others = Defined::new(&scene, "Widget", spec);
    #[rustfmt::skip]
    let expected = [
        (&widgets, "v1", "one"), (&widgets, "v2", "two"), (&gadgets, "v1", "kind"), (&gadgets, "v3", "three"),
        (&others, "v1", "group"),
    ];
    for (defined, version, text) in expected {
        assert_published(defined, version, Some(described(text)));
    }
}

/// Covers: updates the published spec when one version gets renamed
/// Covers: removes definition from spec when one version gets changed to not be served
#[test]
fn a_version_is_published_only_while_it_is_served() {
    let scene = api_server();
    let (first, second) = (described("first"), described("second"));
    let versions = |name| json!({"versions": [version("v1", first.clone()), version(name, second.clone())]});
    let widgets = Defined::new(&scene, "Widget", versions("v2"));
    assert_published(&widgets, "v2", Some(second.clone()));

    widgets.redefine(versions("v3"));
    assert_published(&widgets, "v3", Some(second.clone()));
    assert_published(&widgets, "v2", None);

    let mut unserved = versions("v3");
    unserved["versions"][1]["served"] = false.into();
    widgets.redefine(unserved);
    assert_published(&widgets, "v3", None);
    assert_published(&widgets, "v1", Some(first));
}
