//! The normal form of values that have no declared members, and the errors for values of the wrong type.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use keelson_primitives::{Quantity, QuantityError};
use serde_json::Value;

use crate::catalog::Repr;
use crate::path::Path;
use crate::time::{Moment, format_duration, parse_duration, parse_problem};
use crate::{Error, Type, json};

/// Normalises anything but a struct, list or map that was given an object or array, as it should be.
pub(super) fn normalize(ty: Type<'_>, value: &mut Value, path: &Path) -> Result<(), Error> {
    let bad = |problem: String| Error::BadValue { path: path.to_string(), problem };
    let normal = match (ty.repr(), &*value) {
        (Repr::String | Repr::IntOrString, Value::String(_)) | (Repr::Bool, Value::Bool(_)) | (Repr::Raw, _) => None,
        (_, Value::Null) => Some(super::zero(ty)),
        (Repr::Int64, Value::Number(number)) if number.is_i64() => None,
        (Repr::Int32 | Repr::IntOrString, Value::Number(number))
            if number.as_i64().is_some_and(|number| i32::try_from(number).is_ok()) =>
        {
            None
        }
        (Repr::Float, Value::Number(number)) => number.as_f64().and_then(json::float),
        (Repr::Quantity, _) => quantity(value).map_err(|error| bad(error.to_string()))?,
        (Repr::Time | Repr::MicroTime, Value::String(text)) => time(text, ty.repr()).map_err(bad)?,
        (Repr::Duration, Value::String(text)) => {
            let nanos = parse_duration(text).ok_or_else(|| bad(format!("time: invalid duration {text:?}")))?;
            Some(format_duration(nanos).into())
        }
        // The strict decoder accepts only the canonical spelling.
        (Repr::Bytes, Value::String(text)) if STANDARD.decode(text).is_ok() => None,
        (Repr::Bytes, Value::String(text)) => Some(STANDARD.encode(decode_base64(text).map_err(bad)?).into()),
        (Repr::Bytes, Value::Array(items)) => {
            let byte = |item: &Value| {
                let number = if item.is_null() { Some(0) } else { item.as_u64() };
                number.and_then(|number| u8::try_from(number).ok()).ok_or_else(|| wrong_type("uint8", item, path))
            };
            Some(STANDARD.encode(items.iter().map(byte).collect::<Result<Vec<_>, _>>()?).into())
        }
        _ => return Err(wrong_type(&go_name(ty), value, path)),
    };
    if let Some(normal) = normal {
        *value = normal;
    }
    Ok(())
}

/// Normalises a schema union that holds no schema.
pub(super) fn normalize_union(ty: Type<'_>, value: &mut Value, path: &Path) -> Result<(), Error> {
    match (ty.repr(), &mut *value) {
        (Repr::SchemaOrBool, Value::Bool(_)) => {}
        (Repr::SchemaOrBool, _) => {
            let problem = "boolean or JSON schema expected".to_owned();
            return Err(Error::BadValue { path: path.to_string(), problem });
        }
        (Repr::SchemaOrStrings, Value::Array(items)) if !items.is_empty() => {
            for item in items {
                match item {
                    Value::String(_) => {}
                    Value::Null => *item = "".into(),
                    _ => return Err(wrong_type("string", item, path)),
                }
            }
        }
        // Present, but with no schema in it: validation tells that from absent.
        (Repr::SchemaOrSchemas, _) => *value = Value::Array(Vec::new()),
        _ => *value = Value::Null,
    }
    Ok(())
}

/// Decodes base64 as Go does, skipping line breaks and ignoring the spare bits of the last digit.
pub(crate) fn decode_base64(text: &str) -> Result<Vec<u8>, String> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    let is_break = |byte: &u8| matches!(byte, b'\r' | b'\n');
    let digits: Vec<u8> = text.bytes().filter(|byte| !is_break(byte)).collect();
    LENIENT.decode(&digits).map_err(|error| {
        let foreign = text.bytes().position(|byte| !(byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte)));
        let offset = foreign.unwrap_or(match error {
            base64::DecodeError::InvalidByte(offset, _) => offset,
            _ => text.len() - digits.len() % 4,
        });
        format!("illegal base64 data at input byte {offset}")
    })
}

/// The canonical spelling, if `value` does not have it already.
fn quantity(value: &Value) -> Result<Option<Value>, QuantityError> {
    let text = match value {
        Value::String(text) => Cow::Borrowed(text.trim()),
        Value::Number(number) => Cow::Owned(number.to_string()),
        _ => return Err(QuantityError::Format),
    };
    let canonical = Quantity::canonical_text(&text)?;
    Ok((value.as_str() != Some(&canonical)).then(|| canonical.into()))
}

/// The canonical spelling, if `text` does not have it already.
fn time(text: &str, repr: Repr) -> Result<Option<Value>, String> {
    let problem = || parse_problem(text, repr);
    let moment = Moment::parse(text, repr).ok_or_else(problem)?;
    if moment == Moment::ZERO {
        return Ok(Some(Value::Null));
    }
    let canonical = if repr == Repr::MicroTime { "2006-01-02T15:04:05.000000Z" } else { "2006-01-02T15:04:05Z" };
    if text.len() == canonical.len() && !text.contains(',') {
        return Ok(None);
    }
    Ok(Some(moment.format(repr).ok_or_else(problem)?.into()))
}

fn wrong_type(expected: &str, found: &Value, path: &Path) -> Error {
    let found = match found {
        Value::Number(number) if expected.contains("int") && !expected.contains(['.', '[']) => {
            format!("number {number}")
        }
        Value::Number(_) => "number".to_owned(),
        Value::Null => "null".to_owned(),
        Value::Bool(_) => "bool".to_owned(),
        Value::String(_) => "string".to_owned(),
        Value::Array(_) => "array".to_owned(),
        Value::Object(_) => "object".to_owned(),
    };
    Error::WrongType { found, place: path.go_place(), expected: expected.to_owned() }
}

/// The Go type that the decoder was filling.
fn go_name(ty: Type<'_>) -> String {
    match (ty.repr(), ty.model_name()) {
        (Repr::Int32 | Repr::IntOrString, _) => "int32".to_owned(),
        (Repr::Time | Repr::MicroTime | Repr::Duration, _) => "string".to_owned(),
        (_, Some(model)) => format!("{}.{}", model.rsplit('.').nth(1).unwrap_or_default(), ty.name()),
        (Repr::List, _) => format!("[]{}", go_name(ty.element())),
        (Repr::Map, _) => {
            format!("map[{}]{}", ty.key_type().map_or_else(|| "string".to_owned(), go_name), go_name(ty.element()))
        }
        (Repr::Bytes, _) => "[]uint8".to_owned(),
        (Repr::Float, _) => "float64".to_owned(),
        (other, _) => format!("{other:?}").to_lowercase(),
    }
}
