//! What a node does for a pod over its life.

mod containers;
mod hooks;
mod pods;
mod probes;

use keelson_e2e::{Scene, is_ready, tool};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{whole_cluster, with};

/// A scene in which a test can afford to watch several restarts.
fn with_short_back_off() -> Option<Scene> {
    if !rustix::process::geteuid().is_root() {
        return whole_cluster();
    }
    Some(Scene::new(env!("CARGO_BIN_EXE_keelson"), &["--max-container-restart-period", "1s"]))
}

/// A container that runs the steps of `script`, with further `fields`.
fn running(name: &str, script: &str, fields: Value) -> Value {
    let words: Vec<_> = ["steps"].into_iter().chain(script.split(' ')).collect();
    with(tool(name, &words), &fields)
}

/// A handler that runs one step.
fn exec(step: &str) -> Value {
    let command: Vec<_> = ["/keelson", "tool"].into_iter().chain(step.split(' ')).collect();
    json!({"exec": {"command": command}})
}

/// Creates a pod and returns its path.
fn launch(scene: &Scene, name: &str, spec: Value) -> String {
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": name, "labels": {"app": name}}, "spec": spec}));
    scene.core(&format!("pods/{name}"))
}

/// The same, once it is ready.
fn start(scene: &Scene, name: &str, spec: Value) -> String {
    let path = launch(scene, name, spec);
    scene.api.wait_for(&path, is_ready);
    path
}

fn in_phase(scene: &Scene, path: &str, phase: &str) -> Value {
    scene.api.wait_for(path, |pod| pod.str_at("status.phase") == phase)
}

/// The status of a container of any kind, or null.
fn status<'a>(pod: &'a Value, name: &str) -> &'a Value {
    let lists = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];
    let mut statuses = lists.into_iter().flat_map(|list| pod["status"].items_at(list));
    statuses.find(|status| status["name"] == name).unwrap_or(&Value::Null)
}

fn log(scene: &Scene, path: &str, container: &str) -> String {
    scene.api.call("GET", &format!("{path}/log?container={container}")).send().text()
}
