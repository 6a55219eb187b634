//! Field selectors, such as `spec.nodeName=a,status.phase!=Failed`.

use std::fmt::{self, Display};
use std::str::FromStr;

use crate::{LabelSource, SelectorError};

/// One condition on one field.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FieldRequirement {
    /// The field's label, such as `spec.nodeName`.
    pub field: String,
    /// What the field is compared with.
    pub value: String,
    /// Whether the field must differ from the value.
    pub negated: bool,
}

impl FieldRequirement {
    /// Whether a field with this value satisfies the condition.
    pub fn accepts(&self, value: &str) -> bool {
        (self.value == value) != self.negated
    }
}

/// Conditions that an object's fields must all satisfy. The default has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FieldSelector {
    /// The conditions.
    pub requirements: Vec<FieldRequirement>,
}

impl FieldSelector {
    /// The selector that asks for one field to have one value.
    pub fn equals(field: &str, value: &str) -> Self {
        Self { requirements: vec![FieldRequirement { field: field.into(), value: value.into(), negated: false }] }
    }

    /// Reads the text form. In a value, a backslash escapes `\`, `,` and `=`.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        let mut escaped = false;
        let is_separator = |c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        };
        let mut requirements = Vec::new();
        for term in text.split(is_separator).filter(|term| !term.is_empty()) {
            let (field, value) = term
                .split_once('=')
                .ok_or_else(|| SelectorError(format!("invalid selector: '{text}'; can't understand '{term}'")))?;
            let (field, value, negated) = match field.strip_suffix('!') {
                Some(field) => (field, value, true),
                None => (field, value.strip_prefix('=').unwrap_or(value), false),
            };
            requirements.push(FieldRequirement { field: field.into(), value: unescape(value)?, negated });
        }
        Ok(Self { requirements })
    }

    /// Whether `fields` satisfy every condition. An absent field counts as empty.
    pub fn matches(&self, fields: &(impl LabelSource + ?Sized)) -> bool {
        self.requirements.iter().all(|term| term.accepts(fields.lookup(&term.field).unwrap_or_default()))
    }

    /// The one value that `field` must have, if the selector fixes it.
    pub fn exact(&self, field: &str) -> Option<&str> {
        self.requirements.iter().find(|term| !term.negated && term.field == field).map(|term| term.value.as_str())
    }

    /// Whether this matches everything.
    pub fn is_empty(&self) -> bool {
        self.requirements.is_empty()
    }
}

fn unescape(value: &str) -> Result<String, SelectorError> {
    let mut plain = String::with_capacity(value.len());
    let mut chars = value.chars();
    while let Some(c) = chars.next() {
        plain.push(match c {
            '\\' => chars
                .next()
                .filter(|c| matches!(c, '\\' | ',' | '='))
                .ok_or_else(|| SelectorError(format!("invalid field selector: invalid escape sequence: {value}")))?,
            '=' => return Err(SelectorError("invalid field selector: unescaped character in value: =".into())),
            _ => c,
        });
    }
    Ok(plain)
}

impl FromStr for FieldSelector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        Self::parse(text)
    }
}

impl Display for FieldSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, term) in self.requirements.iter().enumerate() {
            let value = term.value.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let operator = if term.negated { "!=" } else { "=" };
            write!(f, "{}{}{operator}{value}", if i > 0 { "," } else { "" }, term.field)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn terms_are_split_unescaped_and_matched() {
        let selector = FieldSelector::parse(r"a==x\,y,,b!=z,c=").unwrap();
        assert_eq!(selector.to_string(), r"a=x\,y,b!=z,c=");
        assert_eq!((selector.exact("a"), selector.exact("b")), (Some("x,y"), None));
        assert!(selector.matches(&json!({"a": "x,y"})));
        assert!(!selector.matches(&json!({"a": "x,y", "b": "z"})));
        for text in ["a", "a=b=c", r"a=\b", r"a=b\"] {
            assert!(FieldSelector::parse(text).is_err(), "{text}");
        }
    }
}
