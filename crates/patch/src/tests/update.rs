//! How ordinary writes change `managedFields`.

use super::*;
use crate::managed::{keep_times_if_unchanged, manager_from_user_agent, scale};

fn label(key: &str, value: Value) -> Value {
    json!({"metadata": {"labels": {key: value}}})
}

fn container_fields<'a>(object: &'a Value, manager: &str) -> &'a Value {
    &fields_of(object, manager)["f:spec"]["f:template"]["f:spec"]["f:containers"]
}

#[test]
fn a_create_manages_what_a_zero_object_lacks() {
    let mut object = with_containers(json!([{"name": "c", "args": ["x"], "ports": [{"containerPort": 80}]}]));
    object["metadata"]["finalizers"] = json!(["a<b"]);
    object["spec"]["selector"] = json!({"matchLabels": {"a": "b"}});
    object["status"] = json!({"replicas": 1});
    let fields = json!({
        "f:metadata": {"f:finalizers": {".": {}, r#"v:"a\u003cb""#: {}}},
        "f:spec": {"f:selector": {}, "f:template": {"f:spec": {"f:containers": {r#"k:{"name":"c"}"#: {
            ".": {}, "f:name": {}, "f:args": {}, "f:resources": {},
            "f:ports": {".": {}, r#"k:{"containerPort":80,"protocol":"TCP"}"#: {".": {}, "f:containerPort": {}}},
        }}}}},
    });
    let entry = json!({
        "manager": "m", "operation": "Update", "apiVersion": "apps/v1", "time": EARLY,
        "fieldsType": "FieldsV1", "fieldsV1": fields,
    });
    assert_eq!(entries(&create(&by("m"), object)), [entry]);
}

#[test]
fn a_writer_takes_what_it_changes_and_nobody_keeps_what_it_removes() {
    let live = create(&by("z"), deployment(json!({"metadata": {"labels": {"a": "1", "b": "1", "c": "1"}}})));
    let patch = json!({"metadata": {"labels": {"a": "1", "b": "2", "c": null}}});
    let object = edit(&Context { now: LATE, ..by("m") }, &live, patch);
    assert_eq!(managers(&object), ["z", "m"], "older entries come first");
    assert_eq!(*fields_of(&object, "z"), json!({"f:metadata": {"f:labels": {".": {}, "f:a": {}}}}));
    assert_eq!(*fields_of(&object, "m"), json!({"f:metadata": {"f:labels": {"f:b": {}}}}));
    assert_eq!(managers(&edit(&by("m"), &object, label("b", Value::Null))), ["z"]);
}

#[test]
fn a_subresource_has_an_entry_of_its_own_and_cannot_rewrite_entries() {
    let live = create(&by("m"), deployment(label("a", "1".into())));
    let status = Context { subresource: "status", reset_fields: &["spec"], ..by("m") };
    let patch = json!({"metadata": {"managedFields": [{}]}, "spec": {"replicas": 1}, "status": {"replicas": 1}});
    let object = edit(&status, &live, patch);
    assert_eq!(entries(&object)[0], entries(&live)[0]);
    assert_eq!(entries(&object)[1]["subresource"], "status");
    assert_eq!(entries(&object)[1]["fieldsV1"], json!({"f:status": {"f:replicas": {}}}));
}

#[test]
fn a_write_that_adds_an_item_without_keys_is_not_recorded() {
    let ty = Catalog::builtin().kind("", "v1", "ServiceAccount").unwrap();
    let account = create(&Context { ty, api_version: "v1", ..by("m") }, json!({"metadata": {}, "secrets": [{}]}));
    assert!(entries(&account).is_empty());
}

#[test]
fn a_client_may_clear_or_rewrite_entries_but_not_spoil_them() {
    let live = create(&by("m"), deployment(label("a", "1".into())));
    let send = |entries: Value| edit(&by("n"), &live, json!({"metadata": {"managedFields": entries}}));
    let entry = |step: &str| {
        let fields = json!({"f:x": {step: {}}});
        json!([{"manager": "x", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields}])
    };
    assert_eq!(*fields_of(&send(entry(r#"k:{"b": 1, "a": 2}"#)), "x"), json!({"f:x": {r#"k:{"a":2,"b":1}"#: {}}}));
    for ignored in [Value::Null, entry("k:nonsense"), json!([{"manager": "x"}])] {
        assert_eq!(send(ignored), live);
    }
    let cleared = send(json!([{}]));
    assert!(entries(&cleared).is_empty());
    assert!(entries(&edit(&by("n"), &cleared, label("b", "1".into()))).is_empty(), "it stays untracked");
}

#[test]
fn items_that_share_a_key_are_one_value() {
    let env = |values: &[&str]| {
        let env: Value = values.iter().map(|value| json!({"name": "A", "value": value})).collect();
        with_containers(json!([{"name": "c", "env": env}]))
    };
    let managed = |object: &Value, manager| container_fields(object, manager)[r#"k:{"name":"c"}"#]["f:env"].clone();
    let twice = edit(&by("n"), &create(&by("m"), env(&["1"])), env(&["1", "2"]));
    assert_eq!((managed(&twice, "m"), managed(&twice, "n")), (json!({}), json!({r#"k:{"name":"A"}"#: {}})));
    let once = edit(&by("m"), &twice, env(&["1"]));
    assert_eq!(managers(&once), ["m"]);
    assert_eq!(managed(&once, "m")[r#"k:{"name":"A"}"#], json!({".": {}, "f:name": {}, "f:value": {}}));
}

#[test]
fn the_oldest_of_too_many_updaters_are_merged() {
    let mut object = create(&by("m00"), deployment(label("m00", "1".into())));
    for i in 1..12 {
        let (manager, now) = (format!("m{i:02}"), format!("2026-01-01T00:00:{i:02}Z"));
        object = edit(&Context { now: &now, ..by(&manager) }, &object, label(&manager, "1".into()));
    }
    assert_eq!((entries(&object).len(), &managers(&object)[..2]), (10, &["ancient-changes", "m03"][..]));
    let labels = &fields_of(&object, "ancient-changes")["f:metadata"]["f:labels"];
    assert_eq!(*labels, json!({".": {}, "f:m00": {}, "f:m01": {}, "f:m02": {}}));
}

#[test]
fn a_change_that_is_undone_does_not_move_the_time() {
    let live = create(&by("m"), deployment(label("a", "1".into())));
    let mut object = edit(&Context { now: LATE, ..by("m") }, &live, label("a", "2".into()));
    keep_times_if_unchanged(&live, &mut object);
    assert_eq!(entry_of(&object, "m")["time"], LATE);
    object["metadata"]["labels"]["a"] = "1".into();
    keep_times_if_unchanged(&live, &mut object);
    assert_eq!(object, live);
}

#[test]
fn scaling_moves_the_replica_count_to_the_scaler() {
    let live = applied(&by("m"), None, deployment(json!({"spec": {"replicas": 1, "paused": true}})));
    let ty = Catalog::builtin().kind("autoscaling", "v1", "Scale").unwrap();
    let context = Context { ty, api_version: "autoscaling/v1", subresource: "scale", ..by("hpa") };
    let holders = scale::to_scale(&live, "spec.replicas");
    let before = normal(&context, json!({"metadata": {"managedFields": holders}, "spec": {"replicas": 1}}));
    let scaled = |replicas: i32| {
        let mut parent = live.clone();
        scale::to_parent(
            &mut parent,
            &edit(&context, &before, json!({"spec": {"replicas": replicas}})),
            "spec.replicas",
        );
        parent
    };
    assert_eq!(scaled(1), live);
    assert_eq!(*fields_of(&scaled(2), "m"), json!({"f:spec": {"f:paused": {}}}));
    let entry = json!({
        "manager": "hpa", "operation": "Update", "apiVersion": "apps/v1", "subresource": "scale",
        "fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {"f:replicas": {}}},
    });
    assert_eq!(*entry_of(&scaled(2), "hpa"), entry);
}

#[test]
fn a_user_agent_names_the_manager() {
    assert_eq!(manager_from_user_agent("kubectl/v1.36.0 (linux/amd64)"), "kubectl");
    assert_eq!(manager_from_user_agent(&format!("\ta{}", "é".repeat(100))), format!("a{}", "é".repeat(63)));
}
