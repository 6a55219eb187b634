//! Webhooks over custom resources and their definitions.

use serde_json::json;

use super::*;
use crate::fixtures::try_edit;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

fn group(bench: &Bench) -> String {
    format!("{}.example.com", bench.scene.namespace)
}

/// Widgets in v1 and v2, whose `data` may hold `keys`.
fn definition(bench: &Bench, keys: &[&str], stored: &str) -> Value {
    let keys: Value = keys.iter().map(|key| (*key, json!({"type": "string"}))).collect();
    let schema = json!({"type": "object", "properties": {"data": {"type": "object", "properties": keys}}});
    let versions = ["v1", "v2"].map(
        |name| json!({"name": name, "served": true, "storage": name == stored, "schema": {"openAPIV3Schema": schema}}),
    );
    let names = json!({"kind": "Widget", "plural": "widgets"});
    json!({
        "metadata": {"name": format!("widgets.{}", group(bench))},
        "spec": {"group": group(bench), "scope": "Namespaced", "names": names, "versions": versions},
    })
}

/// Returns the path of the widgets in v1.
fn define(bench: &Bench, definition: &Value) -> String {
    bench.scene.create(DEFINITIONS, definition);
    let widgets = bench.scene.path(&format!("{}/v1", group(bench)), "widgets");
    until("widgets to be served", || bench.scene.api.find(&widgets));
    widgets
}

fn widget(bench: &Bench, name: &str) -> Value {
    with(config_map(name), &json!({"apiVersion": format!("{}/v1", group(bench)), "kind": "Widget"}))
}

fn register_stages(bench: &Bench) {
    let rules = json!({"rules": rules(&["CREATE", "UPDATE"], &["widgets"])});
    bench.register(MUTATING, &["first", "second"].map(|name| bench.hook(name, &[], rules.clone())));
}

/// Covers: should deny crd creation
#[test]
fn a_webhook_refuses_a_definition() {
    let bench = Bench::new();
    let ours = json!({"objectSelector": {"matchLabels": {"verdict": bench.scene.namespace}}});
    bench.register(VALIDATING, &[bench.hook("deny", &["customresourcedefinitions"], ours)]);
    let definition = judged(definition(&bench, &["start"], "v1"), &bench.scene.namespace);
    bench.scene.api.call("POST", DEFINITIONS).json(&definition).send().refused(403, DENIED);
}

/// Covers: should be able to deny custom resource creation, update and deletion
#[test]
fn a_webhook_refuses_each_write_of_a_custom_resource() {
    let bench = Bench::new();
    let (api, widgets) = (&bench.scene.api, define(&bench, &definition(&bench, &["start"], "v1")));
    api.create(&widgets, &judged(widget(&bench, "a"), "bad"));
    bench.register(VALIDATING, &[bench.hook("judge", &["widgets"], json!({}))]);
    let path = format!("{widgets}/a");
    api.call("POST", &widgets).json(&judged(widget(&bench, "b"), "bad")).send().refused(403, DENIED);
    try_edit(api, &path, &|widget| with(widget, &json!({"data": {"start": "no"}}))).refused(403, DENIED);
    api.call("DELETE", &path).send().refused(403, DENIED);
    try_edit(api, &path, &|widget| judged(widget, "good")).ok();
    api.delete(&path);
}

/// Covers: should mutate custom resource [Conformance]
/// Covers: should mutate custom resource with different stored version
#[test]
fn a_custom_resource_is_mutated_whichever_version_is_stored() {
    let bench = Bench::new();
    let keys = ["start", "first", "second", "later"];
    let (api, widgets) = (&bench.scene.api, define(&bench, &definition(&bench, &keys, "v1")));
    register_stages(&bench);
    let mut data = json!({"start": "yes", "first": "yes", "second": "yes"});
    assert_eq!(api.create(&widgets, &widget(&bench, "a"))["data"], data);
    let changed = definition(&bench, &keys, "v2");
    api.patch(&format!("{DEFINITIONS}/{}", changed.name()), &changed);
    let in_v2 = bench.scene.path(&format!("{}/v2", group(&bench)), "widgets/a");
    data["later"] = "yes".into();
    assert_eq!(api.patch(&in_v2, &json!({"data": {"later": "yes", "first": null}}))["data"], data);
}

/// Covers: should mutate custom resource with pruning
#[test]
fn what_a_webhook_adds_is_pruned() {
    let bench = Bench::new();
    let widgets = define(&bench, &definition(&bench, &["start", "first"], "v1"));
    register_stages(&bench);
    assert_eq!(bench.scene.api.create(&widgets, &widget(&bench, "a"))["data"], json!({"start": "yes", "first": "yes"}));
}
