//! The objects and checks that every area uses.

use keelson_e2e::{Answer, Api, Scene, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

pub const IMAGE: &str = "example.com/pause:1";
pub const OTHER_IMAGE: &str = "example.com/pause:2";
pub const TIME: &str = "2024-05-06T07:08:09Z";

/// A scene for a test that needs nothing but an API server.
#[track_caller]
pub fn api_server() -> Scene {
    Scene::new(env!("CARGO_BIN_EXE_keelson"), &["--components", "api"])
}

/// A scene with controllers and a scheduler. `FakeNodes` gives it nodes.
#[track_caller]
pub fn control_plane() -> Scene {
    Scene::new(env!("CARGO_BIN_EXE_keelson"), &["--components", "api,controllers,scheduler"])
}

/// A scene whose pods really run, or `None` after saying that the test is skipped.
#[track_caller]
pub fn whole_cluster() -> Option<Scene> {
    Scene::with_node(env!("CARGO_BIN_EXE_keelson"))
}

/// The spec of a pod that no scheduler picks up, so that it is the same in a cluster with nodes.
pub fn pod_spec(image: &str) -> Value {
    json!({"schedulerName": "nobody", "containers": [{"name": "main", "image": image}]})
}

pub fn pod(name: &str, spec: Value) -> Value {
    with(json!({"metadata": {"name": name}, "spec": pod_spec(IMAGE)}), &json!({"spec": spec}))
}

pub fn template(image: &str) -> Value {
    json!({"metadata": {"labels": {"app": "sample"}}, "spec": pod_spec(image)})
}

/// A `status` with one condition, which no controller knows.
pub fn condition(reason: &str) -> Value {
    json!({"status": {"conditions": [
        {"type": "Tested", "status": "True", "reason": reason, "message": "by a test", "lastTransitionTime": TIME},
    ]}})
}

/// `base` with the fields of `change` laid over it. Lists are replaced.
pub fn with(mut base: Value, change: &Value) -> Value {
    let Some(fields) = change.as_object() else { return change.clone() };
    for (name, field) in fields {
        base[name] = with(base[name].take(), field);
    }
    base
}

/// Whether `whole` has every field of `part`, and in each list every item.
fn holds(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(name, field)| holds(&whole[name], field)),
        (Value::Array(items), Value::Array(parts)) => parts.iter().all(|part| items.iter().any(|i| holds(i, part))),
        _ => whole == part,
    }
}

#[track_caller]
pub fn assert_holds(whole: &Value, part: &Value) {
    assert!(holds(whole, part), "{part} is not all in {whole}");
}

/// Reads, edits and replaces an object, starting over if somebody else wrote in between.
#[track_caller]
pub fn try_edit(api: &Api, path: &str, edit: &dyn Fn(Value) -> Value) -> Answer {
    until("an update without conflict", || {
        Some(api.call("PUT", path).json(&edit(api.get(path))).send()).filter(|answer| answer.code != 409)
    })
}

/// Replaces an object with itself and `change`. The answer and a later read must show the change.
#[track_caller]
pub fn update(api: &Api, path: &str, change: &Value) -> Value {
    let updated = try_edit(api, path, &|object| with(object, change)).ok();
    assert_holds(&updated, change);
    assert_holds(&api.get(path), change);
    updated
}

/// Sends `change` as a merge patch. The answer and a later read must show it.
#[track_caller]
pub fn patch(api: &Api, path: &str, change: &Value) -> Value {
    let patched = api.patch(path, change);
    assert_holds(&patched, change);
    assert_holds(&api.get(path), change);
    patched
}

/// The names in a list, sorted.
#[track_caller]
pub fn names(api: &Api, path: &str) -> Vec<String> {
    let mut names: Vec<_> = api.list(path).iter().map(|item| item.name().to_owned()).collect();
    names.sort();
    names
}
