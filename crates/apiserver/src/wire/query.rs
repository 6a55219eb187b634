//! The parameters in a request's URL.

use std::borrow::Cow;

use keelson_primitives::Status;

/// Decoded query parameters, in order.
#[derive(Debug, Default)]
pub struct Query<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Query<'a> {
    pub fn parse(query: &'a str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).collect())
    }

    /// Every value of a parameter that may repeat.
    pub fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_ref())
    }

    pub fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    /// The value, or the empty string, which the API treats like an absent parameter.
    pub fn text(&self, name: &'static str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// As upstream, anything but `0` and `false` is true, the empty string included.
    pub fn optional_flag(&self, name: &'static str) -> Option<bool> {
        self.get(name).map(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn flag(&self, name: &'static str) -> bool {
        self.optional_flag(name).unwrap_or(false)
    }

    pub fn integer(&self, name: &'static str) -> Result<Option<i64>, Status> {
        let malformed =
            |value| Status::bad_request(format!("{name}: parsing {value:?}: invalid syntax for an integer"));
        self.get(name).map(|value| value.parse().map_err(|_| malformed(value))).transpose()
    }
}
