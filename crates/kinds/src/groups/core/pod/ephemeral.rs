//! The `ephemeralcontainers` subresource, through which containers for debugging are added to a pod.

use std::collections::HashMap;

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{annotations, prepare, spec};
use crate::{Context, Field};

const LIST: &str = "spec.ephemeralContainers";

/// Undoes every other change.
pub fn prepare(pod: &mut Value, old: &Value) {
    let mut sent = Value::Null;
    sent.set_at("spec", pod.ensure("spec").take());
    pod.copy_from(old, "spec");
    pod.copy_from(&sent, LIST);
    prepare::keep_metadata_and_status(pod, old);
}

/// Checks that containers were only added.
pub fn validate(pod: Field, old: &Value, context: Context) {
    if annotations::is_mirror(old) {
        return pod.key("").forbidden("static pods do not support ephemeral containers");
    }
    spec::validate_pod(pod, context);
    let list = pod.field(LIST);
    // A patch does not keep the order.
    let by_name: HashMap<_, _> = list.items_at("").iter().map(|now| (now.str_at("name"), now)).collect();
    for before in old.items_at(LIST) {
        let name = before.str_at("name");
        let change = match by_name.get(name) {
            Some(&now) if now == before => continue,
            Some(_) => "changed",
            None => "removed",
        };
        list.forbidden(&format!("existing ephemeral containers {name:?} may not be {change}"));
    }
}
