//! Conversion from and to JSON.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use serde_json::Value as Json;

use super::{List, Map, Value};
use crate::declaration::Declaration;
use crate::{Error, Type, library, work};

impl<'a> Value<'a> {
    /// Views `json` as its declaration says. Nothing inside a list or an object is looked at yet.
    pub fn from_json(json: &'a Json, declaration: &'a Declaration) -> Result<Value<'a>, Error> {
        let value = match (json, declaration.ty()) {
            (_, Type::Optional(_)) => Some(Value::optional(Some(Value::from_json(json, declaration.element())?))),
            (Json::Null, _) => Some(Value::Null),
            (Json::String(text), Type::String | Type::Dyn) => Some(text.as_str().into()),
            (Json::String(text), ty) => return formatted(text, ty),
            (Json::Bool(value), Type::Bool | Type::Dyn) => Some(Value::Bool(*value)),
            (Json::Number(number), Type::Dyn) => {
                number.as_i64().map(Value::Int).or_else(|| number.as_f64().map(Value::Double))
            }
            (Json::Number(number), Type::Int) => {
                let whole = || number.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < i64::MAX as f64);
                number.as_i64().or_else(|| whole().map(|n| n as i64)).map(Value::Int)
            }
            (Json::Number(number), Type::Uint) => number.as_u64().map(Value::Uint),
            (Json::Number(number), Type::Double) => number.as_f64().map(Value::Double),
            (Json::Array(items), Type::List(_) | Type::Dyn) => Some(Value::List(List::json(items, declaration))),
            (Json::Object(members), Type::Map(..) | Type::Object(_) | Type::Dyn) => {
                Some(Value::Map(Map::json(members, declaration)))
            }
            _ => None,
        };
        value.ok_or_else(|| misfit(declaration.ty()))
    }

    /// Bytes become base64, and times their usual text. Fails for what JSON cannot hold, and for a huge result.
    pub fn to_json(&self) -> Result<Json, Error> {
        // A list that holds another twice, and so on, is small until it is written out.
        let _allowance = work::Allowance::grant(work::PER_EXPRESSION);
        self.write_json()
    }

    fn write_json(&self) -> Result<Json, Error> {
        work::spend(work::STORE)?;
        let unfit = || Error::new(format!("a value of type {} cannot be converted to JSON", self.type_name()));
        Ok(match self {
            Value::Null | Value::Optional(None) => Json::Null,
            Value::Optional(Some(value)) => value.write_json()?,
            Value::Bool(value) => Json::from(*value),
            Value::Int(number) => Json::from(*number),
            Value::Uint(number) => Json::from(*number),
            Value::Double(number) => Json::Number(serde_json::Number::from_f64(*number).ok_or_else(unfit)?),
            Value::String(text) => work::spend(text.len()).map(|()| Json::from(&**text))?,
            Value::Bytes(bytes) => work::spend(bytes.len()).map(|()| Json::from(STANDARD.encode(bytes)))?,
            Value::Duration(nanos) => Json::from(library::format_duration(*nanos)),
            Value::Timestamp(time) => Json::from(library::format_timestamp(*time)),
            Value::List(list) => Json::Array(match list.source() {
                Some(items) => items.iter().map(copy).collect::<Result<_, _>>()?,
                None => list.iter().map(|item| item?.write_json()).collect::<Result<_, _>>()?,
            }),
            Value::Map(map) => match map.source() {
                Some(members) => copy_members(members)?,
                None => Json::Object(map.iter().map(|entry| write_member(entry?)).collect::<Result<_, _>>()?),
            },
            Value::Type(_) | Value::Opaque(_) => return Err(unfit()),
        })
    }
}

fn write_member((key, value): (Value<'_>, Value<'_>)) -> Result<(String, Json), Error> {
    let key = key.as_str().ok_or_else(|| Error::new(format!("map key {} is not a string", key.describe())))?;
    work::spend(4 * work::STORE + key.len())?;
    Ok((key.to_owned(), value.write_json()?))
}

/// A clone that counts its work.
fn copy(json: &Json) -> Result<Json, Error> {
    work::spend(work::STORE + json.as_str().map_or(0, str::len))?;
    match json {
        Json::Array(items) => items.iter().map(copy).collect(),
        Json::Object(members) => copy_members(members),
        scalar => Ok(scalar.clone()),
    }
}

fn copy_members(members: &serde_json::Map<String, Json>) -> Result<Json, Error> {
    let member = |(key, value): (&String, &Json)| {
        work::spend(work::STORE + key.len())?;
        Ok((key.clone(), copy(value)?))
    };
    members.iter().map(member).collect::<Result<_, _>>().map(Json::Object)
}

pub(super) fn equal(a: &Json, b: &Json, declaration: &Declaration) -> Result<bool, Error> {
    Value::from_json(a, declaration)?.try_equals(&Value::from_json(b, declaration)?)
}

/// The message leaves the value out, since it may be a secret.
fn misfit(ty: &Type) -> Error {
    Error::new(format!("invalid data, expected {ty}"))
}

/// Reads a string whose schema has the format `byte`, `duration`, `date` or `date-time`.
fn formatted(text: &str, ty: &Type) -> Result<Value<'static>, Error> {
    work::spend(text.len())?;
    let value = match ty {
        Type::Bytes => STANDARD.decode(text).or_else(|_| URL_SAFE.decode(text)).ok().map(|b| Value::Bytes(b.into())),
        Type::Duration => schema_duration(text).map(Value::Duration),
        Type::Timestamp => library::parse_timestamp(text).or_else(|| loose_timestamp(text)).map(Value::Timestamp),
        _ => None,
    };
    value.ok_or_else(|| misfit(ty))
}

/// A date, or a time without a zone, is in UTC.
fn loose_timestamp(text: &str) -> Option<jiff::civil::DateTime> {
    text.parse().map(|time| jiff::tz::Offset::UTC.to_datetime(time)).or_else(|_| text.parse()).ok()
}

/// The nanoseconds of a string that has OpenAPI's format `duration`.
pub fn schema_duration(text: &str) -> Option<i64> {
    library::parse_duration(text).or_else(|| spelled_duration(text))
}

/// OpenAPI's durations may also be written as `3d` or `1 week 2 hours`.
fn spelled_duration(text: &str) -> Option<i64> {
    const SECOND: i64 = 1_000_000_000;
    const UNITS: [(&[&str], &str, i64); 8] = [
        (&["ns"], "nano", 1),
        (&["us", "µs"], "micro", 1_000),
        (&["ms"], "milli", 1_000_000),
        (&["s"], "sec", SECOND),
        (&["m"], "min", 60 * SECOND),
        (&["h", "hr"], "hour", 3_600 * SECOND),
        (&["d"], "day", 86_400 * SECOND),
        (&["w", "wk"], "week", 604_800 * SECOND),
    ];
    let text = text.to_lowercase();
    let mut rest = text.as_str();
    let mut total = None;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let after = rest[start..].trim_start_matches(|c: char| c.is_ascii_digit());
        let count: i64 = rest[start..rest.len() - after.len()].parse().ok()?;
        let after = after.trim_start();
        rest = after.trim_start_matches(char::is_alphabetic);
        let word = &after[..after.len() - rest.len()];
        if let Some((.., nanos)) = UNITS.iter().find(|(short, stem, _)| short.contains(&word) || word.starts_with(stem))
        {
            total = Some(count.checked_mul(*nanos)?.checked_add(total.unwrap_or(0))?);
        }
    }
    total
}
