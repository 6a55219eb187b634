//! The controllers, on kinds that are defined while they run.

use keelson_e2e::{Scene, becomes, find_condition, has_condition};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::definitions::{Defined, anything, version};
use crate::fixtures::{control_plane, pod, with};

fn owned_by(owner: &Value) -> Value {
    let reference = json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": true,
    });
    json!({"metadata": {"ownerReferences": [reference]}})
}

/// Creates a ConfigMap, and returns it with its path.
fn config_map(scene: &Scene, name: &str, fields: Value) -> (Value, String) {
    let created = scene.create(&scene.core("configmaps"), &with(json!({"metadata": {"name": name}}), &fields));
    (created, scene.core(&format!("configmaps/{name}")))
}

/// Returns once the collector has deleted an object whose owner went in the foreground.
fn collect_something(scene: &Scene) {
    let (owner, owner_path) = config_map(scene, "bystander", json!({}));
    let (_, path) = config_map(scene, "bystander-child", owned_by(&owner));
    scene.api.delete(&format!("{owner_path}?propagationPolicy=Foreground"));
    scene.api.wait_until_gone(&path);
    scene.api.wait_until_gone(&owner_path);
}

#[test]
fn custom_objects_own_and_are_owned_across_a_change_of_version() {
    let scene = control_plane();
    let versions = json!({"versions": [version("v1", anything()), version("v2", anything())]});
    let widgets = Defined::new(&scene, "Widget", versions.clone());
    let (root, root_path) = config_map(&scene, "root", json!({}));
    let widget = widgets.create("v2", "a", owned_by(&root));
    let (_, leaf) = config_map(&scene, "leaf", owned_by(&widget));

    let mut only_first = versions;
    only_first["versions"][1]["served"] = false.into();
    widgets.redefine(only_first);
    collect_something(&scene);
    assert!(scene.api.find(&leaf).is_some(), "its owner is still there, at another version");
    scene.api.delete(&root_path);
    scene.api.wait_until_gone(&widgets.path("v1", "/a"));
    scene.api.wait_until_gone(&leaf);
}

#[test]
fn a_quota_counts_a_kind_that_is_defined_after_it() {
    let scene = control_plane();
    let entry = format!("count/widgets.{}.example.com", scene.namespace);
    let quota = json!({"metadata": {"name": "few"}, "spec": {"hard": {&entry: "1"}}});
    scene.create(&scene.core("resourcequotas"), &quota);
    let used = || scene.api.get(&scene.core("resourcequotas/few"))["status"]["used"][&entry].clone();
    let widgets = Defined::widgets(&scene, anything());
    becomes(used, "0");
    widgets.create("v1", "a", json!({}));
    let second = widgets.object("v1", "b", json!({}));
    scene.api.call("POST", &widgets.path("v1", "")).json(&second).send().refused(403, "exceeded quota");
    scene.api.delete(&widgets.definition());
    becomes(used, "0");
}

#[test]
fn a_dead_conversion_webhook_holds_up_only_what_needs_it() {
    let scene = control_plane();
    let api = &scene.api;
    let widgets = Defined::widgets(&scene, anything());
    let (keeper, keeper_path) = config_map(&scene, "keeper", json!({}));
    let (_, dependent) = config_map(&scene, "dependent", owned_by(&widgets.create("v1", "owner", json!({}))));
    // The preferred version can now be read only through a webhook that does not exist.
    let service = json!({"service": {"namespace": scene.namespace, "name": "absent"}});
    widgets.redefine(json!({
        "versions": [version("v1", anything()), version("v2", anything())],
        "conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": service}},
    }));
    let doomed = scene.another_namespace();
    let elsewhere = widgets.path("v1", "").replace(&format!("/{}/", scene.namespace), &format!("/{doomed}/"));
    api.create(&elsewhere, &widgets.object("v1", "stuck", json!({})));
    let doomed = format!("/api/v1/namespaces/{doomed}");
    api.delete(&doomed);
    let blocked = api.wait_for(&doomed, |it| has_condition(it, "NamespaceDeletionContentFailure"));
    let message = find_condition(&blocked, "NamespaceDeletionContentFailure").unwrap().str_at("message");
    assert!(message.contains(&widgets.name()), "{message}");

    widgets.create("v1", "orphan", owned_by(&keeper));
    api.delete(&format!("{keeper_path}?propagationPolicy=Orphan"));
    api.wait_until_gone(&keeper_path);
    collect_something(&scene);
    assert!(api.find(&dependent).is_some(), "an owner that cannot be read is not gone");

    widgets.redefine(json!({"conversion": {"strategy": "None", "webhook": null}}));
    api.wait_until_gone(&doomed);
    becomes(|| api.get(&widgets.path("v1", "/orphan")).items_at("metadata.ownerReferences").len(), 0);
    api.delete(&widgets.path("v1", "/owner"));
    api.wait_until_gone(&dependent);
}

#[test]
fn budgets_and_autoscalers_use_a_custom_scale() {
    let scene = control_plane();
    let scale = json!({"specReplicasPath": ".spec.size", "statusReplicasPath": ".status.size"});
    let scalable = with(version("v1", anything()), &json!({"subresources": {"scale": scale}}));
    let widgets = Defined::new(&scene, "Widget", json!({"versions": [scalable]}));
    let widget = widgets.create("v1", "a", json!({"spec": {"size": 5}}));
    scene.create(&scene.core("pods"), &with(pod("member", json!({})), &owned_by(&widget)));
    let budget = json!({"metadata": {"name": "a"}, "spec": {"selector": {}, "maxUnavailable": 1}});
    scene.create(&scene.path("policy/v1", "poddisruptionbudgets"), &budget);
    becomes(|| scene.api.get(&scene.path("policy/v1", "poddisruptionbudgets/a")).int_at("status.expectedPods"), 5);

    // The version in the reference need not be served.
    let target = json!({"apiVersion": format!("{}/v1beta1", widgets.group), "kind": "Widget", "name": "a"});
    let autoscaler = json!({"metadata": {"name": "a"}, "spec": {"scaleTargetRef": target, "maxReplicas": 3}});
    scene.create(&scene.path("autoscaling/v2", "horizontalpodautoscalers"), &autoscaler);
    becomes(|| scene.api.get(&widgets.path("v1", "/a")).int_at("spec.size"), 3);
}
