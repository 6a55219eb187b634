//! Reads protobuf into a tree, which the caller then normalises. Unknown fields are skipped, as in Go.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value};

use super::wire::{Reader, Wire};
use crate::catalog::Repr;
use crate::time::{Moment, format_duration};
use crate::{Error, Field, MAX_DEPTH, Type, json};

/// Adds the fields of a message to `members`, an object that lies `depth` levels down.
pub(super) fn message(ty: Type<'_>, bytes: &[u8], members: &mut Map<String, Value>, depth: usize) -> Result<(), Error> {
    let mut reader = Reader(bytes);
    while let Some((number, wire)) = reader.field()? {
        let Some(field) = ty.field_numbered(number) else { continue };
        if field.is_inline() {
            message(field.ty(), wire.bytes()?, members, depth)?;
        } else if is_zero(field, wire) {
            members.remove(field.name());
        } else {
            let slot = members.entry(field.name()).or_insert(Value::Null);
            merge(field.ty(), wire, slot, depth + 1).map_err(|error| name_field(error, ty, field))?;
        }
    }
    Ok(())
}

/// Most of what Go writes is zeros, which need not be stored only to be pruned.
fn is_zero(field: Field<'_>, wire: Wire) -> bool {
    let zero = matches!(
        (field.ty().repr(), wire),
        (Repr::String, Wire::Delimited([])) | (Repr::Bool | Repr::Int32 | Repr::Int64, Wire::Varint(0))
    );
    zero && !field.is_pointer()
}

fn name_field(error: Error, owner: Type<'_>, field: Field<'_>) -> Error {
    const MARK: &str = " for field ";
    match error {
        Error::Protobuf(problem) if !problem.contains(MARK) => {
            Error::Protobuf(format!("{problem}{MARK}{}.{}", owner.name(), field.name()))
        }
        named => named,
    }
}

/// Reads one occurrence of a field into `slot`: collections grow, structs merge and scalars are replaced.
fn merge(ty: Type<'_>, wire: Wire, slot: &mut Value, depth: usize) -> Result<(), Error> {
    match ty.repr() {
        Repr::Struct => message(ty, wire.bytes()?, object(slot, depth)?, depth),
        Repr::List => append(ty.element(), wire, array(slot, depth)?, depth),
        Repr::Map => insert(ty.element(), wire, object(slot, depth)?, depth),
        Repr::WrappedList | Repr::SchemaOrBool | Repr::SchemaOrSchemas | Repr::SchemaOrStrings => {
            wrapper(ty, wire.bytes()?, slot, depth)
        }
        repr => scalar(repr, wire, depth).map(|value| *slot = value),
    }
}

fn append(element: Type<'_>, wire: Wire, items: &mut Vec<Value>, depth: usize) -> Result<(), Error> {
    if let (Repr::Bool | Repr::Int32 | Repr::Int64, Wire::Delimited(packed)) = (element.repr(), wire) {
        return append_packed(element.repr(), Reader(packed), items);
    }
    merge(element, wire, items.push_mut(Value::Null), depth + 1)
}

fn append_packed(repr: Repr, mut packed: Reader, items: &mut Vec<Value>) -> Result<(), Error> {
    while !packed.0.is_empty() {
        items.push(scalar(repr, Wire::Varint(packed.varint()?), 0)?);
    }
    Ok(())
}

fn insert(element: Type<'_>, entry: Wire, entries: &mut Map<String, Value>, depth: usize) -> Result<(), Error> {
    let [key, wire] = entry.fields()?;
    let slot = entries.entry(key.map_or(Ok(String::new()), Wire::string)?).or_insert(Value::Null);
    *slot = Value::Null;
    wire.map_or(Ok(()), |wire| merge(element, wire, slot, depth + 1))
}

/// Reads a message that JSON shows as only one of its fields.
fn wrapper(ty: Type<'_>, bytes: &[u8], slot: &mut Value, depth: usize) -> Result<(), Error> {
    if ty.repr() == Repr::SchemaOrBool && slot.is_null() {
        *slot = Value::Bool(false);
    }
    let mut reader = Reader(bytes);
    while let Some((number, wire)) = reader.field()? {
        match (ty.repr(), number) {
            (Repr::WrappedList, 1) | (Repr::SchemaOrSchemas, 2) => {
                append(ty.element(), wire, array(slot, depth)?, depth)?;
            }
            (Repr::SchemaOrStrings, 2) => array(slot, depth)?.push(wire.string()?.into()),
            (Repr::SchemaOrBool, 1) if !slot.is_object() => *slot = Value::Bool(wire.varint()? != 0),
            (Repr::SchemaOrBool, 2) | (Repr::SchemaOrSchemas | Repr::SchemaOrStrings, 1) if !slot.is_array() => {
                merge(ty.element(), wire, slot, depth)?;
            }
            _ => {}
        }
    }
    if ty.repr() == Repr::SchemaOrSchemas && slot.is_null() {
        *slot = Value::Array(Vec::new());
    }
    Ok(())
}

fn object(slot: &mut Value, depth: usize) -> Result<&mut Map<String, Value>, Error> {
    if !slot.is_object() {
        *slot = Value::Object(Map::new());
    }
    slot.as_object_mut().filter(|_| depth < MAX_DEPTH).ok_or_else(too_deep)
}

fn array(slot: &mut Value, depth: usize) -> Result<&mut Vec<Value>, Error> {
    if !slot.is_array() {
        *slot = Value::Array(Vec::new());
    }
    slot.as_array_mut().filter(|_| depth < MAX_DEPTH).ok_or_else(too_deep)
}

fn too_deep() -> Error {
    Error::Protobuf(format!("exceeded max depth of {MAX_DEPTH}"))
}

fn scalar(repr: Repr, wire: Wire, depth: usize) -> Result<Value, Error> {
    let invalid = |problem: &str| Error::Protobuf(problem.to_owned());
    let int = |wire: Option<Wire>| wire.map_or(Ok(0), |wire| wire.varint().map(|value| value as i64));
    Ok(match repr {
        Repr::String => wire.string()?.into(),
        Repr::Bool => (wire.varint()? != 0).into(),
        Repr::Int32 => (wire.varint()? as i32).into(),
        Repr::Int64 => (wire.varint()? as i64).into(),
        Repr::Float => json::float(wire.double()?).ok_or_else(|| invalid("number is not finite"))?,
        Repr::Bytes => STANDARD.encode(wire.bytes()?).into(),
        Repr::Time | Repr::MicroTime if wire.bytes()?.is_empty() => Value::Null,
        Repr::Time | Repr::MicroTime => {
            let [seconds, nanos] = wire.fields()?;
            let nanos = if repr == Repr::MicroTime { int(nanos)? as i32 } else { 0 };
            let seconds = int(seconds)?.saturating_add(nanos.div_euclid(1_000_000_000).into());
            let moment = Moment { seconds, micros: nanos.rem_euclid(1_000_000_000) as u32 / 1_000 };
            moment.format(repr).ok_or_else(|| invalid("year outside of range [0,9999]"))?.into()
        }
        _ => match (repr, wire.fields::<3>()?) {
            (Repr::Duration, [nanos, ..]) => format_duration(int(nanos)?).into(),
            (Repr::IntOrString, [which, number, text]) => match int(which)? {
                0 => (int(number)? as i32).into(),
                1 => text.map_or(Ok(String::new()), Wire::string)?.into(),
                _ => return Err(invalid("impossible IntOrString.Type")),
            },
            (Repr::Quantity, [Some(text), ..]) => text.string()?.into(),
            (Repr::Raw, [Some(raw), ..]) => embedded(raw.bytes()?, depth)?,
            _ => Value::Null,
        },
    })
}

/// An embedded object is JSON, or an envelope of its own.
fn embedded(bytes: &[u8], depth: usize) -> Result<Value, Error> {
    /// An envelope costs more stack than a level of JSON, so it is charged as several.
    const LEVELS_PER_ENVELOPE: usize = 100;
    match bytes {
        [] => Ok(Value::Null),
        _ if !bytes.starts_with(super::MAGIC) => json::parse_at(bytes, depth),
        _ if depth + LEVELS_PER_ENVELOPE >= MAX_DEPTH => Err(too_deep()),
        _ => super::decode_envelope(bytes, None, depth + LEVELS_PER_ENVELOPE),
    }
}
