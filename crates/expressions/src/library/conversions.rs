//! `int(x)`, `string(x)` and the other conversions between CEL's own types.

use super::numbers::{format_double, parse_double};
use super::time::{format_duration, format_timestamp, from_unix, parse_duration, read_timestamp, to_unix};
use crate::function::{Estimate, Overload, Prepared, Range, Refusal, Run, TRAVERSAL};
use crate::{Error, Type, Value, work};

pub fn overloads() -> Vec<Overload> {
    use Type::{Bool, Bytes, Double, Duration, Int, String, Timestamp, Uint};
    #[rustfmt::skip]
    let conversions: [(&str, Type, &[Type], Run); 6] = [
        ("bool",   Bool,   &[Bool, String],                                        |args| to_bool(&args[0])),
        ("bytes",  Bytes,  &[Bytes],                                               |args| to_bytes(&args[0])),
        ("double", Double, &[Double, Int, String, Uint],                           |args| to_double(&args[0])),
        ("int",    Int,    &[Int, Double, Duration, String, Timestamp, Uint],      |args| to_int(&args[0])),
        ("string", String, &[String, Bool, Double, Duration, Int, Timestamp, Uint], |args| to_string(&args[0])),
        ("uint",   Uint,   &[Uint, Double, Int, String],                           |args| to_uint(&args[0])),
    ];
    let mut overloads = vec![
        Overload::global("dyn", [Type::Param(0)], Type::Dyn, |args| Ok(args[0].clone())),
        Overload::global("type", [Type::Param(0)], Type::Type, |args| Ok(args[0].type_value())),
        Overload::global("bytes", [String], Bytes, |args| to_bytes(&args[0])).reads_text().estimate(|operands| {
            Estimate::sized(operands[0].size.scaled(TRAVERSAL), operands[0].size * Range::new(1, 4))
        }),
        Overload::global("string", [Bytes], String, |args| to_string(&args[0])).reads_text().estimate(|operands| {
            let size = operands[0].size;
            Estimate::sized(size.scaled(TRAVERSAL), Range::new(size.min / 4, size.max))
        }),
    ];
    for (name, result, sources, run) in conversions {
        overloads.extend(sources.iter().map(|source| Overload::global(name, [source.clone()], result.clone(), run)));
    }
    // Upstream declares `duration(int)`, though it always fails.
    overloads.extend([Duration, Int, String].map(|source| {
        Overload::global("duration", [source], Duration, |args| to_duration(&args[0]))
            .prepare(|args| check_literal(args[0].map(to_duration), "duration"))
    }));
    overloads.extend([Timestamp, Int, String].map(|source| {
        Overload::global("timestamp", [source], Timestamp, |args| to_timestamp(&args[0]))
            .prepare(|args| check_literal(args[0].map(to_timestamp), "timestamp"))
    }));
    overloads
}

fn check_literal(converted: Option<Result<Value<'_>, Error>>, name: &str) -> Result<Option<Prepared>, Refusal> {
    match converted {
        Some(Err(_)) => Err(Refusal::Argument(0, format!("invalid {name} argument"))),
        _ => Ok(None),
    }
}

/// A string to be parsed, which is work that a conversion's cost of 1 leaves out.
fn text<'v>(value: &'v Value<'_>) -> Result<Option<&'v str>, Error> {
    value.as_str().map(|text| work::spend(text.len()).map(|()| text)).transpose()
}

fn refusal(value: &Value<'_>, wanted: &Type) -> Error {
    Error::new(format!("type conversion error from '{}' to '{}'", value.type_name(), wanted.name()))
}

fn to_bool<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    match (value, text(value)?) {
        (Value::Bool(_), _) => Ok(value.clone()),
        (_, Some("1" | "t" | "T" | "true" | "TRUE" | "True")) => Ok(true.into()),
        (_, Some("0" | "f" | "F" | "false" | "FALSE" | "False")) => Ok(false.into()),
        _ => Err(refusal(value, &Type::Bool)),
    }
}

fn to_bytes<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    match value {
        Value::Bytes(_) => Ok(value.clone()),
        Value::String(text) => Ok(Value::Bytes(text.as_bytes().into())),
        _ => Err(refusal(value, &Type::Bytes)),
    }
}

fn to_double<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    let converted = match value {
        Value::Double(number) => Some(*number),
        Value::Int(number) => Some(*number as f64),
        Value::Uint(number) => Some(*number as f64),
        _ => text(value)?.and_then(parse_double),
    };
    converted.map(Value::Double).ok_or_else(|| refusal(value, &Type::Double))
}

fn to_int<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    let converted = match value {
        Value::Int(number) | Value::Duration(number) => Some(*number),
        Value::Uint(number) => i64::try_from(*number).ok(),
        Value::Double(number) => (number.abs() < i64::MAX as f64).then_some(*number as i64),
        Value::Timestamp(time) => Some(to_unix(*time)),
        _ => Some(text(value)?.and_then(|text| text.parse().ok()).ok_or_else(|| refusal(value, &Type::Int))?),
    };
    converted.map(Value::Int).ok_or_else(|| Error::new("integer overflow"))
}

fn to_uint<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    let converted = match value {
        Value::Uint(number) => Some(*number),
        Value::Int(number) => u64::try_from(*number).ok(),
        Value::Double(number) => (0.0..u64::MAX as f64).contains(number).then_some(*number as u64),
        _ => {
            let digits = text(value)?.filter(|text| !text.starts_with('+'));
            Some(digits.and_then(|text| text.parse().ok()).ok_or_else(|| refusal(value, &Type::Uint))?)
        }
    };
    converted.map(Value::Uint).ok_or_else(|| Error::new("unsigned integer overflow"))
}

pub fn to_string<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    let text = match value {
        Value::String(_) => return Ok(value.clone()),
        Value::Bool(truth) => truth.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Uint(number) => number.to_string(),
        Value::Double(number) => format_double(*number),
        Value::Duration(nanos) => format_duration(*nanos),
        Value::Timestamp(time) => format_timestamp(*time),
        Value::Bytes(bytes) => String::from_utf8(bytes.to_vec())
            .map_err(|_| Error::new("invalid UTF-8 in bytes, cannot convert to string"))?,
        _ => return Err(refusal(value, &Type::String)),
    };
    Ok(text.into())
}

fn to_duration<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    match value {
        Value::Duration(_) => Ok(value.clone()),
        _ => text(value)?.and_then(parse_duration).map(Value::Duration).ok_or_else(|| refusal(value, &Type::Duration)),
    }
}

fn to_timestamp<'a>(value: &Value<'a>) -> Result<Value<'a>, Error> {
    let (seconds, nanos) = match value {
        Value::Timestamp(_) => return Ok(value.clone()),
        Value::Int(seconds) => (*seconds, 0),
        _ => text(value)?.and_then(read_timestamp).ok_or_else(|| refusal(value, &Type::Timestamp))?,
    };
    from_unix(seconds, nanos).map(Value::Timestamp).ok_or_else(|| Error::new("timestamp overflow"))
}

#[cfg(test)]
mod tests {
    use crate::library::testing::{fail, hold};

    #[test]
    fn values_convert() {
        hold(&[
            "int('+5') == 5 && int(-1.9) == -1 && int(5u) == 5 && int(duration('1s')) == 1000000000",
            "uint('5') == 5u && uint(1.9) == 1u",
            "double('1e3') == 1000.0 && double(2) == 2.0",
            "bool('T') && !bool('0')",
            "string(1.5) == '1.5' && string(2u) == '2' && string(true) == 'true' && string(b'a') == 'a'",
            "string(duration('1m1.5s')) == '61.5s'",
            "int(timestamp(-1)) == -1 && string(timestamp(0)) == '1970-01-01T00:00:00Z'",
            "type(1) == int && type(dyn('a')) == string",
        ]);
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        fail(&[
            ("int(9223372036854775807.0)", "integer overflow"),
            ("int(double('NaN'))", "integer overflow"),
            ("uint(-1)", "unsigned integer overflow"),
            ("uint('+5')", "type conversion error from 'string' to 'uint'"),
            ("bool('yes')", "type conversion error from 'string' to 'bool'"),
            (r"string(b'\xff')", "invalid UTF-8"),
            ("duration('1d')", "invalid duration argument"),
            ("duration('1d' + blank)", "to 'google.protobuf.Duration'"),
            ("timestamp('x')", "invalid timestamp argument"),
            ("timestamp('0000-01-01T00:00:00Z' + blank)", "timestamp overflow"),
            ("timestamp(9223372036854775807 + size(blank))", "timestamp overflow"),
        ]);
    }
}
