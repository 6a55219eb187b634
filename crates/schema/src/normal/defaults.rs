//! Applies the defaults that a catalog declares.

use serde_json::Value;

use super::is_empty;
use crate::{Shape, Type};

/// Sets each unset field that has a declared default. A tree in normal form stays so.
pub fn apply_defaults(ty: Type<'_>, value: &mut Value) {
    if !ty.holds_defaults() {
        return;
    }
    match (ty.shape(), value) {
        (Shape::List(element), Value::Array(items)) => items.iter_mut().for_each(|item| apply_defaults(element, item)),
        (Shape::Map(element), Value::Object(entries)) => {
            entries.values_mut().for_each(|value| apply_defaults(element, value));
        }
        (Shape::Struct, Value::Object(members)) => {
            for field in ty.fields().filter(|field| field.has_default()) {
                // Without a pointer, Go cannot tell a zero from an unset value.
                let is_set = |value: &Value| if field.is_pointer() { !value.is_null() } else { !is_empty(value) };
                if !members.get(field.name()).is_some_and(is_set)
                    && let Some(default) = field.default().filter(is_set)
                {
                    members.insert(field.name().to_owned(), default);
                }
            }
            for (name, value) in members.iter_mut().filter(|(_, value)| value.is_object() || value.is_array()) {
                if let Some(field) = ty.field(name) {
                    apply_defaults(field.ty(), value);
                }
            }
        }
        _ => {}
    }
}
