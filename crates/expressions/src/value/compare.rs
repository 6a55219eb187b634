//! Equality and order.

use std::cmp::Ordering;

use super::Value;
use crate::{Error, work};

impl Value<'_> {
    /// Values of different types are unequal, except that numbers compare by value.
    pub fn equals(&self, other: &Value<'_>) -> bool {
        self.try_equals(other).unwrap_or(false)
    }

    /// Fails if a part does not fit its schema, or if the comparison takes too long.
    pub(crate) fn try_equals(&self, other: &Value<'_>) -> Result<bool, Error> {
        work::spend(work::VISIT)?;
        Ok(match (self, other) {
            (Value::String(a), Value::String(b)) | (Value::Type(a), Value::Type(b)) => {
                a.len() == b.len() && order_bytes(a.as_bytes(), b.as_bytes())?.is_eq()
            }
            (Value::Bytes(a), Value::Bytes(b)) => a.len() == b.len() && order_bytes(a, b)?.is_eq(),
            (Value::Null, Value::Null) | (Value::Optional(None), Value::Optional(None)) => true,
            (Value::Optional(Some(a)), Value::Optional(Some(b))) => a.try_equals(b)?,
            (Value::List(a), Value::List(b)) => a.equals(b)?,
            (Value::Map(a), Value::Map(b)) => a.equals(b)?,
            (Value::Opaque(a), Value::Opaque(b)) => a.equals(&**b),
            _ => order_scalars(self, other) == Some(Ordering::Equal),
        })
    }

    /// Orders two values of one ordered type, or two numbers of any type.
    pub fn compare(&self, other: &Value<'_>) -> Result<Ordering, Error> {
        let is_nan = |value: &Value<'_>| matches!(value, Value::Double(number) if number.is_nan());
        match (self, other) {
            (Value::String(a), Value::String(b)) => order_bytes(a.as_bytes(), b.as_bytes()),
            (Value::Bytes(a), Value::Bytes(b)) => order_bytes(a, b),
            _ if is_nan(self) || is_nan(other) => Err(Error::new("NaN values cannot be ordered")),
            _ => order_scalars(self, other).ok_or_else(Error::no_overload),
        }
    }
}

fn order_bytes(a: &[u8], b: &[u8]) -> Result<Ordering, Error> {
    work::spend(a.len().min(b.len()) / work::SCAN_BYTES)?;
    Ok(a.cmp(b))
}

fn order_scalars(a: &Value<'_>, b: &Value<'_>) -> Option<Ordering> {
    let double = |value: &Value<'_>| match *value {
        Value::Int(number) => Some(number as f64),
        Value::Uint(number) => Some(number as f64),
        Value::Double(number) => Some(number),
        _ => None,
    };
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Int(a), Value::Int(b)) | (Value::Duration(a), Value::Duration(b)) => Some(a.cmp(b)),
        (Value::Uint(a), Value::Uint(b)) => Some(a.cmp(b)),
        (Value::Int(a), Value::Uint(b)) => Some(i128::from(*a).cmp(&i128::from(*b))),
        (Value::Uint(a), Value::Int(b)) => Some(i128::from(*a).cmp(&i128::from(*b))),
        (Value::Timestamp(a), Value::Timestamp(b)) => Some(a.cmp(b)),
        _ => double(a)?.partial_cmp(&double(b)?),
    }
}
