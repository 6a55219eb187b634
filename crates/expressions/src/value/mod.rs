//! Run-time values. Those that come from JSON borrow it, and are converted only where an expression looks.

mod compare;
mod json;
mod list;
mod map;

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

pub use json::schema_duration;
pub use list::List;
pub use map::Map;
pub(crate) use map::MapBuilder;

use crate::{Error, Type, work};

/// A value. Cloning one copies no string and no item.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String(Text<'a>),
    Bytes(Arc<[u8]>),
    /// Nanoseconds.
    Duration(i64),
    /// In UTC. A `jiff::Timestamp` does not reach the end of the year 9999.
    Timestamp(jiff::civil::DateTime),
    List(List<'a>),
    /// A map or an object.
    Map(Map<'a>),
    Optional(Option<Arc<Value<'a>>>),
    Type(Text<'a>),
    Opaque(Arc<dyn Opaque>),
}

/// A value of a library's own type.
pub trait Opaque: Any + fmt::Debug + Send + Sync {
    /// The name in its [`Type::Opaque`].
    fn type_name(&self) -> &'static str;

    fn equals(&self, other: &dyn Opaque) -> bool;

    /// Its size, for costs.
    fn size(&self) -> u64 {
        1
    }
}

impl<'a> Value<'a> {
    pub fn optional(value: Option<Value<'a>>) -> Value<'a> {
        Value::Optional(value.map(Arc::new))
    }

    pub fn opaque(value: impl Opaque) -> Value<'a> {
        Value::Opaque(Arc::new(value))
    }

    /// Fails if a key is not a bool, an integer or a string. The last of two equal keys wins.
    pub fn map(entries: impl IntoIterator<Item = (Value<'a>, Value<'a>)>) -> Result<Value<'a>, Error> {
        let mut map = MapBuilder::default();
        for (key, value) in entries {
            map.insert(key, value)?;
        }
        Ok(map.finish(None))
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Value::Bool(value) = self { Some(*value) } else { None }
    }

    pub fn as_int(&self) -> Option<i64> {
        if let Value::Int(value) = self { Some(*value) } else { None }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Value::String(text) = self { Some(text) } else { None }
    }

    pub fn as_list(&self) -> Option<&List<'a>> {
        if let Value::List(list) = self { Some(list) } else { None }
    }

    pub fn as_map(&self) -> Option<&Map<'a>> {
        if let Value::Map(map) = self { Some(map) } else { None }
    }

    pub fn as_opaque<T: Opaque>(&self) -> Option<&T> {
        if let Value::Opaque(value) = self { (&**value as &dyn Any).downcast_ref() } else { None }
    }

    /// The size that costs are computed from: characters, bytes, items or entries, and 1 for anything else.
    pub fn size(&self) -> u64 {
        match self {
            Value::String(text) => {
                // The evaluator notices an exhausted allowance when the call returns.
                let _ = work::spend(text.len() / work::SCAN_BYTES);
                text.chars().count() as u64
            }
            Value::Bytes(bytes) => bytes.len() as u64,
            Value::List(list) => list.len() as u64,
            Value::Map(map) => map.len() as u64,
            Value::Optional(Some(value)) => value.size(),
            Value::Opaque(value) => value.size(),
            _ => 1,
        }
    }

    pub fn type_name(&self) -> &'a str {
        match self {
            Value::Null => "null_type",
            Value::Bool(_) => "bool",
            Value::Int(_) => "int",
            Value::Uint(_) => "uint",
            Value::Double(_) => "double",
            Value::String(_) => "string",
            Value::Bytes(_) => "bytes",
            Value::Duration(_) => "google.protobuf.Duration",
            Value::Timestamp(_) => "google.protobuf.Timestamp",
            Value::List(_) => "list",
            Value::Map(map) => map.type_name(),
            Value::Optional(_) => "optional_type",
            Value::Type(_) => "type",
            Value::Opaque(value) => value.type_name(),
        }
    }

    /// What `type(x)` gives.
    pub fn type_value(&self) -> Value<'a> {
        Value::Type(self.type_name().into())
    }

    /// Whether the value is of `ty`, without looking inside it.
    pub(crate) fn is_a(&self, ty: &Type) -> bool {
        match (ty, self) {
            (Type::Opaque(name), Value::Opaque(value)) => *name == value.type_name(),
            (Type::Dyn | Type::Param(_), _)
            | (Type::Null, Value::Null)
            | (Type::Bool, Value::Bool(_))
            | (Type::Int, Value::Int(_))
            | (Type::Uint, Value::Uint(_))
            | (Type::Double, Value::Double(_))
            | (Type::String, Value::String(_))
            | (Type::Bytes, Value::Bytes(_))
            | (Type::Duration, Value::Duration(_))
            | (Type::Timestamp, Value::Timestamp(_))
            | (Type::List(_), Value::List(_))
            | (Type::Map(..) | Type::Object(_), Value::Map(_))
            | (Type::Optional(_), Value::Optional(_))
            | (Type::Type, Value::Type(_)) => true,
            _ => false,
        }
    }

    /// How many containers that an expression built lie one inside the other.
    pub(crate) fn depth(&self) -> usize {
        match self {
            Value::List(list) => list.depth(),
            Value::Map(map) => map.depth(),
            Value::Optional(Some(value)) => 1 + value.depth(),
            _ => 0,
        }
    }

    /// A key or an index, for a message.
    pub(crate) fn describe(&self) -> String {
        match self {
            Value::Bool(value) => value.to_string(),
            Value::Int(value) => value.to_string(),
            Value::Uint(value) => value.to_string(),
            Value::Double(value) => value.to_string(),
            Value::String(text) => text[..text.floor_char_boundary(1024)].to_owned(),
            other => other.type_name().to_owned(),
        }
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl<'a> From<$source> for Value<'a> {
            fn from(value: $source) -> Value<'a> {
                Value::$variant(value.into())
            }
        }
    )*};
}

value_from!(bool => Bool, i64 => Int, u64 => Uint, f64 => Double);
value_from!(&'a str => String, String => String, Vec<Value<'a>> => List);

/// A string that is part of the input, or that an expression made.
#[derive(Clone, Debug)]
pub enum Text<'a> {
    Borrowed(&'a str),
    Shared(Arc<str>),
}

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Text::Borrowed(text) => text,
            Text::Shared(text) => text,
        }
    }
}

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Text<'a> {
        Text::Borrowed(text)
    }
}

impl From<String> for Text<'_> {
    fn from(text: String) -> Self {
        Text::Shared(text.into())
    }
}

impl PartialEq for Text<'_> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Text<'_> {}

impl PartialOrd for Text<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Text<'_> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (**self).cmp(other)
    }
}
