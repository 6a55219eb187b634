//! The parts of a pod's life that conformance does not ask for.

mod allocation;
mod order;
mod shutdown;
mod static_pods;

use keelson_e2e::{Api, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

/// A container that runs the steps of `script` with the volume `shared` at `/shared`, and further `fields`.
fn sharing(name: &str, script: &str, fields: Value) -> Value {
    let words: Vec<_> = ["steps"].into_iter().chain(script.split(' ')).collect();
    let mounts = json!({"volumeMounts": [{"name": "shared", "mountPath": "/shared"}]});
    with(with(tool(name, &words), mounts), fields)
}

/// Waits until a container's log has `text`.
fn await_log(api: &Api, path: &str, container: &str, text: &str) -> String {
    let log = || api.call("GET", &format!("{path}/log?container={container}")).send();
    until(text, || Some(log()).filter(|answer| answer.code == 200).map(|it| it.text()).filter(|log| log.contains(text)))
}
