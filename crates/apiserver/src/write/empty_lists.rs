//! Lists that a client sent empty, where normal form has `null`.
//!
//! Storage does not tell the two apart, but field management does: the client comes to manage such a list.

use keelson_primitives::JsonExt;
use serde_json::Value;

/// An autoscaler's lists of policies get a default when they are absent, and are refused when they are empty.
const DEFAULTED: [(&str, &str); 2] = [
    ("/spec/behavior/scaleUp/policies", "spec.behavior.scaleUp.policies"),
    ("/spec/behavior/scaleDown/policies", "spec.behavior.scaleDown.policies"),
];

/// The JSON pointers to the empty lists of an object. Those inside other lists make no difference, and are left out.
pub fn find(object: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for (name, member) in object.as_object().into_iter().flatten().filter(|(name, _)| *name != "metadata") {
        match member {
            Value::Array(items) if items.is_empty() => found.push(format!("/{name}")),
            Value::Object(_) => found.extend(find(member).iter().map(|below| format!("/{name}{below}"))),
            _ => {}
        }
    }
    found
}

/// Puts back those of the lists that have become `null`.
pub fn restore(object: &mut Value, pointers: &[String]) {
    for pointer in pointers {
        if let Some(list) = object.pointer_mut(pointer).filter(|list| list.is_null()) {
            *list = Value::Array(Vec::new());
        }
    }
    restore_for_validation(object, pointers);
}

/// Puts back those of the lists that validation must see, before a default can take their place.
pub fn restore_for_validation(object: &mut Value, pointers: &[String]) {
    for (pointer, path) in DEFAULTED {
        if pointers.iter().any(|sent| sent == pointer) && object.str_at("apiVersion") == "autoscaling/v2" {
            object.ensure_array(path);
        }
    }
}
