//! What a YAML scalar means to Go's YAML 1.1 library, once converted to JSON.

use serde_json::Value;

use crate::json;
use crate::normal::decode_base64;

/// A scalar's meaning.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scalar {
    Null,
    Bool(bool),
    Int(i128),
    Float(f64),
    /// Its own text.
    String,
}

impl Scalar {
    /// The meaning of text that has no quotes and no tag.
    pub fn of_plain(text: &str) -> Scalar {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Scalar::Null,
            "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => Scalar::Bool(true),
            "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => Scalar::Bool(false),
            ".nan" | ".NaN" | ".NAN" => Scalar::Float(f64::NAN),
            ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Scalar::Float(f64::INFINITY),
            "-.inf" | "-.Inf" | "-.INF" => Scalar::Float(f64::NEG_INFINITY),
            _ if text.starts_with('.') => float(text).map_or(Scalar::String, Scalar::Float),
            _ if text.starts_with(|c: char| c.is_ascii_digit() || matches!(c, '+' | '-')) => {
                let digits = text.replace('_', "");
                integer(&digits)
                    .map(Scalar::Int)
                    .or_else(|| float(&digits).map(Scalar::Float))
                    .unwrap_or(Scalar::String)
            }
            _ => Scalar::String,
        }
    }
}

/// The JSON for a scalar. `tag` is the part of a standard tag after `!!`.
pub(super) fn to_json(text: &str, plain: bool, tag: Option<&str>) -> Result<Value, String> {
    let scalar = match tag {
        None if plain => Scalar::of_plain(text),
        Some("binary") => {
            let bytes = decode_base64(text).map_err(|_| "!!binary value contains invalid base64 data")?;
            return Ok(String::from_utf8_lossy(&bytes).into());
        }
        Some(tag @ ("null" | "bool" | "int" | "float")) => match (tag, Scalar::of_plain(text)) {
            ("null", scalar @ Scalar::Null)
            | ("bool", scalar @ Scalar::Bool(_))
            | ("int" | "float", scalar @ Scalar::Int(_))
            | ("float", scalar @ Scalar::Float(_)) => scalar,
            _ => return Err(format!("cannot decode a value as a !!{tag}")),
        },
        _ => Scalar::String,
    };
    Ok(match scalar {
        Scalar::Null => Value::Null,
        Scalar::Bool(value) => value.into(),
        Scalar::Int(value) => i64::try_from(value).map_or_else(|_| (value as u64).into(), Value::from),
        Scalar::Float(value) => json::float(value).ok_or_else(|| format!("unsupported value: {text}"))?,
        Scalar::String => text.into(),
    })
}

/// The JSON key for a mapping's key.
pub(super) fn to_key(key: Value) -> Result<String, String> {
    match key {
        Value::String(text) => Ok(text),
        Value::Number(number) if number.is_f64() => Ok((number.as_f64().unwrap_or_default() as f32).to_string()),
        Value::Bool(_) | Value::Number(_) => Ok(key.to_string()),
        Value::Null => Err("unsupported map key: null".to_owned()),
        Value::Array(_) | Value::Object(_) => {
            Err("invalid map key: a mapping or sequence (is this an unexpanded template?)".to_owned())
        }
    }
}

/// Makes `1.0` read as `1` in a tree from the JSON parser, as it does in YAML.
pub(super) fn shorten_floats(value: &mut Value) {
    match value {
        Value::Number(number) if number.is_f64() => *value = number.as_f64().and_then(json::float).unwrap_or_default(),
        Value::Array(items) => items.iter_mut().for_each(shorten_floats),
        Value::Object(members) => members.values_mut().for_each(shorten_floats),
        _ => {}
    }
}

/// An integer literal of Go that fits 64 bits; a leading zero means octal.
fn integer(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?);
    if text.starts_with('-') { Some(-magnitude).filter(|value| *value >= i64::MIN.into()) } else { Some(magnitude) }
}

fn float(text: &str) -> Option<f64> {
    // Rust also reads `inf` and `nan`, and reads an overflow as infinite. To Go these are strings.
    text.parse::<f64>().ok().filter(|value| value.is_finite())
}
