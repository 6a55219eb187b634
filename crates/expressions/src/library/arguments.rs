//! Typed access to the arguments of a call.

use std::any::Any;
use std::ops::Range;

use crate::{Error, List, Opaque, Text, Value, work};

/// Each accessor fails as a call with no overload does. Taking a string counts as one scan of it.
pub trait Arguments<'a> {
    fn text(&self, index: usize) -> Result<&Text<'a>, Error>;
    fn int(&self, index: usize) -> Result<i64, Error>;
    fn list(&self, index: usize) -> Result<&List<'a>, Error>;
    fn opaque<T: Opaque>(&self, index: usize) -> Result<&T, Error>;

    fn str<'s>(&'s self, index: usize) -> Result<&'s str, Error>
    where
        'a: 's,
    {
        self.text(index).map(|text| &**text)
    }

    /// A trailing count, which is unlimited if it is negative or left out.
    fn limit(&self, index: usize) -> usize {
        self.int(index).ok().and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX)
    }
}

impl<'a> Arguments<'a> for [Value<'a>] {
    fn text(&self, index: usize) -> Result<&Text<'a>, Error> {
        match self.get(index) {
            Some(Value::String(text)) => work::spend(text.len() / work::SCAN_BYTES).map(|()| text),
            _ => Err(Error::no_overload()),
        }
    }

    fn int(&self, index: usize) -> Result<i64, Error> {
        self.get(index).and_then(Value::as_int).ok_or_else(Error::no_overload)
    }

    fn list(&self, index: usize) -> Result<&List<'a>, Error> {
        self.get(index).and_then(Value::as_list).ok_or_else(Error::no_overload)
    }

    fn opaque<T: Opaque>(&self, index: usize) -> Result<&T, Error> {
        self.get(index).and_then(Value::as_opaque::<T>).ok_or_else(Error::no_overload)
    }
}

/// A part of a string, which is not copied if the string is borrowed.
pub fn slice<'a>(text: &Text<'a>, bytes: Range<usize>) -> Value<'a> {
    match text {
        Text::Borrowed(text) => Value::from(&text[bytes]),
        Text::Shared(text) => Value::from(text[bytes].to_owned()),
    }
}

/// [`Opaque::equals`] for a type that has an equality of its own.
pub fn same<T: PartialEq + Any>(this: &T, other: &dyn Opaque) -> bool {
    (other as &dyn Any).downcast_ref() == Some(this)
}

/// The start of an input, quoted for an error message.
pub fn excerpt(text: &str) -> String {
    let start = &text[..text.floor_char_boundary(256)];
    format!("{start:?}{}", if start.len() < text.len() { "..." } else { "" })
}
