//! JSON merge patch (RFC 7386).

use keelson_primitives::Status;
use serde_json::Value;

use crate::tree::{drop_null_members, kind_of};

/// Applies a merge patch, which must be an object (400 otherwise).
pub fn merge_patch(object: &mut Value, patch: Value) -> Result<(), Status> {
    if !patch.is_object() {
        return Err(Status::bad_request(format!("error decoding patch: expected an object, got {}", kind_of(&patch))));
    }
    merge(object, patch);
    Ok(())
}

fn merge(target: &mut Value, patch: Value) {
    match (target, patch) {
        (Value::Object(members), Value::Object(patch)) => {
            for (name, patch) in patch {
                if patch.is_null() {
                    members.remove(&name);
                } else {
                    merge(members.entry(name).or_insert(Value::Null), patch);
                }
            }
        }
        // Unlike the RFC, upstream drops null members inside arrays too.
        (target, mut patch) => {
            drop_null_members(&mut patch);
            *target = patch;
        }
    }
}
