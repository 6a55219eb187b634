//! A value that is a number or a string: a port or its name, a count or a percentage.

use std::fmt::{self, Display};

use compact_str::CompactString;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A number or a string.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum IntOrString {
    /// A number.
    Int(i32),
    /// A name or a percentage.
    String(CompactString),
}

impl IntOrString {
    /// Reads a JSON number or string.
    pub fn from_json(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Some(Self::String(text.into())),
            _ => Some(Self::Int(value.as_i64()?.try_into().ok()?)),
        }
    }

    /// The number in a string such as `25%`.
    pub fn percent(&self) -> Option<i32> {
        match self {
            Self::Int(_) => None,
            Self::String(text) => text.strip_suffix('%')?.parse().ok(),
        }
    }

    /// The number itself, or the percentage of `total`. `None` for any other string.
    pub fn scaled(&self, total: i32, round_up: bool) -> Option<i32> {
        if let Self::Int(number) = self {
            return Some(*number);
        }
        let hundredths = i64::from(self.percent()?) * i64::from(total) + if round_up { 99 } else { 0 };
        Some(hundredths.div_euclid(100).clamp(i32::MIN.into(), i32::MAX.into()) as i32)
    }
}

impl Default for IntOrString {
    fn default() -> Self {
        Self::Int(0)
    }
}

impl From<i32> for IntOrString {
    fn from(number: i32) -> Self {
        Self::Int(number)
    }
}

impl From<&str> for IntOrString {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl Display for IntOrString {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => number.fmt(f),
            Self::String(text) => text.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentages_round_either_way() {
        let quarter = IntOrString::from("25%");
        assert_eq!((quarter.scaled(10, true), quarter.scaled(10, false)), (Some(3), Some(2)));
        assert_eq!(quarter.scaled(8, true), Some(2));
        assert_eq!(IntOrString::from(4).scaled(10, true), Some(4));
        assert_eq!(IntOrString::from("http").scaled(10, true), None);
    }
}
