//! Numbers too large for a 32-bit field, in an apply or a strategic patch.
//!
//! Upstream wraps them around without a word, and its validation then reports the field. We give the same report, and
//! refuse a number that would have passed, since storing another one than was sent helps nobody.

use keelson_schema::{Shape, Type};
use serde_json::Value;

/// Wraps each such number in `value`, and says whether there was one.
pub fn wrap(ty: Type<'_>, value: &mut Value) -> bool {
    let mut any = false;
    match (ty.shape(), &mut *value) {
        (Shape::Struct, Value::Object(members)) => {
            for (name, member) in members {
                any |= ty.field(name).is_some_and(|field| wrap(field.ty(), member));
            }
        }
        (Shape::Map(element), Value::Object(members)) => {
            members.values_mut().for_each(|item| any |= wrap(element, item))
        }
        (Shape::List(element), Value::Array(items)) => items.iter_mut().for_each(|item| any |= wrap(element, item)),
        (Shape::Int32, Value::Number(number)) => {
            if let Some(large) = number.as_i64().filter(|number| i32::try_from(*number).is_err()) {
                (*value, any) = ((large as i32).into(), true);
            }
        }
        _ => {}
    }
    any
}
