//! Writes a tree as protobuf. Like Go, it writes every field that is not a pointer, even when zero.

use serde_json::Value;

use super::wire::Writer;
use crate::catalog::Repr;
use crate::normal::decode_base64;
use crate::time::{Moment, parse_duration};
use crate::{Error, Type};

/// Writes the fields of a struct. `null` stands for its zero value, here and below.
pub(super) fn message(writer: &mut Writer, ty: Type<'_>, object: &Value) -> Result<(), Error> {
    for field in ty.declared_fields() {
        let Some(number) = field.number() else { continue };
        let member = if field.is_inline() { object } else { &object[field.name()] };
        if !(member.is_null() && field.is_pointer()) {
            value(writer, number, field.ty(), member)?;
        }
    }
    Ok(())
}

/// Writes `json` as the field `number`: many times for a list or map, and not at all for null bytes.
pub(super) fn value(writer: &mut Writer, number: u32, ty: Type<'_>, json: &Value) -> Result<(), Error> {
    match (ty.repr(), json) {
        (Repr::Struct, Value::Object(_) | Value::Null) => {
            let open = writer.open(number);
            message(writer, ty, json)?;
            writer.close(open);
            Ok(())
        }
        (Repr::List, Value::Array(items)) => repeated(writer, number, ty.element(), items),
        (Repr::Map, Value::Object(entries)) => entries.iter().try_for_each(|(key, json)| {
            let open = writer.open(number);
            writer.bytes(1, key.as_bytes());
            value(writer, 2, ty.element(), json)?;
            writer.close(open);
            Ok(())
        }),
        (Repr::WrappedList | Repr::SchemaOrBool | Repr::SchemaOrSchemas | Repr::SchemaOrStrings, _) => {
            wrapper(writer, number, ty, json)
        }
        _ => scalar(writer, number, ty, json).ok_or_else(|| mismatch(ty, json)),
    }
}

fn repeated(writer: &mut Writer, number: u32, element: Type<'_>, items: &[Value]) -> Result<(), Error> {
    items.iter().try_for_each(|item| value(writer, number, element, item))
}

/// Writes a message that JSON shows as only one of its fields.
fn wrapper(writer: &mut Writer, number: u32, ty: Type<'_>, json: &Value) -> Result<(), Error> {
    let open = writer.open(number);
    match (ty.repr(), json) {
        (_, Value::Null) => {}
        (Repr::WrappedList, Value::Array(items)) => repeated(writer, 1, ty.element(), items)?,
        (Repr::SchemaOrBool, Value::Bool(allows)) => writer.int(1, i64::from(*allows)),
        (Repr::SchemaOrBool, _) => {
            writer.int(1, 1);
            value(writer, 2, ty.element(), json)?;
        }
        (Repr::SchemaOrSchemas, Value::Array(items)) => repeated(writer, 2, ty.element(), items)?,
        (Repr::SchemaOrStrings, Value::Array(items)) => {
            items.iter().filter_map(Value::as_str).for_each(|item| writer.bytes(2, item.as_bytes()));
        }
        _ => value(writer, 1, ty.element(), json)?,
    }
    writer.close(open);
    Ok(())
}

/// `None` when the value does not fit the type.
fn scalar(writer: &mut Writer, number: u32, ty: Type<'_>, json: &Value) -> Option<()> {
    let unset = json.is_null();
    match ty.repr() {
        Repr::List | Repr::Map | Repr::Bytes if unset => {}
        Repr::String => writer.bytes(number, json.as_str().or(unset.then_some(""))?.as_bytes()),
        Repr::Bool => writer.int(number, json.as_bool().or(unset.then_some(false))?.into()),
        Repr::Int32 | Repr::Int64 => writer.int(number, json.as_i64().or(unset.then_some(0))?),
        Repr::Float => writer.double(number, json.as_f64().or(unset.then_some(0.0))?),
        Repr::Bytes => writer.bytes(number, &decode_base64(json.as_str()?).ok()?),
        _ => {
            let open = writer.open(number);
            scalar_message(writer, ty.repr(), json)?;
            writer.close(open);
        }
    }
    Some(())
}

/// Writes the fields of a type that is a scalar in JSON and a message in protobuf.
fn scalar_message(writer: &mut Writer, repr: Repr, json: &Value) -> Option<()> {
    match (repr, json) {
        (Repr::Time | Repr::MicroTime | Repr::Raw, Value::Null) => {}
        (Repr::Time | Repr::MicroTime, Value::String(text)) => {
            let moment = Moment::parse(text, repr)?;
            writer.int(1, moment.seconds);
            writer.int(2, i64::from(moment.micros) * 1_000);
        }
        (Repr::Raw, _) => {
            // Upstream's controllers compare these bytes with Go's encoding, which escapes what HTML would read.
            let text = json.to_string().replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026");
            writer.bytes(1, text.as_bytes());
        }
        (Repr::Quantity, Value::Null) => writer.bytes(1, b"0"),
        (Repr::Quantity, Value::String(text)) => writer.bytes(1, text.as_bytes()),
        (Repr::Duration, Value::Null) => writer.int(1, 0),
        (Repr::Duration, Value::String(text)) => writer.int(1, parse_duration(text)?),
        (Repr::IntOrString, Value::Null | Value::Number(_) | Value::String(_)) => {
            writer.int(1, json.is_string().into());
            writer.int(2, json.as_i64().unwrap_or(0));
            writer.bytes(3, json.as_str().unwrap_or_default().as_bytes());
        }
        _ => return None,
    }
    Some(())
}

fn mismatch(ty: Type<'_>, json: &Value) -> Error {
    Error::Protobuf(format!("cannot encode {:.80} as {ty:?}", json.to_string()))
}
