//! Label selectors, from their text form or from a `metav1.LabelSelector`.

use std::fmt::{self, Display};
use std::iter::Peekable;
use std::str::FromStr;

use compact_str::CompactString;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::{JsonExt, LabelSource, Labels, names};

/// Why a label or field selector cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SelectorError(pub(crate) String);

/// How a [`Requirement`] compares a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    /// `key=value`
    Equals,
    /// `key!=value`, which an absent label satisfies.
    NotEquals,
    /// `key in (a,b)`
    In,
    /// `key notin (a,b)`, which an absent label satisfies.
    NotIn,
    /// `key`
    Exists,
    /// `!key`
    DoesNotExist,
    /// `key>1`
    GreaterThan,
    /// `key<1`
    LessThan,
}

/// One condition on one label.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    /// The label's key.
    pub key: CompactString,
    /// The comparison.
    pub operator: Operator,
    /// What the label is compared with.
    pub values: Vec<CompactString>,
}

impl Requirement {
    /// Whether `labels` satisfy this condition.
    pub fn matches(&self, labels: &(impl LabelSource + ?Sized)) -> bool {
        self.accepts(labels.lookup(&self.key))
    }

    /// Whether a label with this value, or none, satisfies this condition.
    pub fn accepts(&self, label: Option<&str>) -> bool {
        let listed = || label.is_some_and(|label| self.values.iter().any(|value| value == label));
        let order = || Some(label?.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match self.operator {
            Operator::Equals | Operator::In => listed(),
            Operator::NotEquals | Operator::NotIn => !listed(),
            Operator::Exists => label.is_some(),
            Operator::DoesNotExist => label.is_none(),
            Operator::GreaterThan => order().is_some_and(|order| order.is_gt()),
            Operator::LessThan => order().is_some_and(|order| order.is_lt()),
        }
    }

    fn check(&self) -> Result<(), SelectorError> {
        let invalid = |place: &str, value: &str, why: &str| {
            Err(SelectorError(format!("{place}: Invalid value: {value:?}: {why}")))
        };
        if !names::is_qualified_name(&self.key) {
            return invalid("key", &self.key, &names::qualified_name(&self.key).join("; "));
        }
        match (self.operator, self.values.first()) {
            (Operator::In | Operator::NotIn, None) => {
                return invalid("values", "", "for 'in', 'notin' operators, values set can't be empty");
            }
            (Operator::Exists | Operator::DoesNotExist, Some(value)) => {
                return invalid("values", value, "values set must be empty for exists and does not exist");
            }
            (Operator::GreaterThan | Operator::LessThan, Some(value)) if value.parse::<i64>().is_err() => {
                return invalid("values[0]", value, "for 'Gt', 'Lt' operators, the value must be an integer");
            }
            _ => {}
        }
        match self.values.iter().enumerate().find(|(_, value)| !names::is_label_value(value)) {
            Some((i, bad)) => invalid(&format!("values[{i}][{}]", self.key), bad, &names::label_value(bad).join("; ")),
            None => Ok(()),
        }
    }
}

impl Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, values) = (&self.key, self.values.join(","));
        match self.operator {
            Operator::Equals => write!(f, "{key}={values}"),
            Operator::NotEquals => write!(f, "{key}!={values}"),
            Operator::In => write!(f, "{key} in ({values})"),
            Operator::NotIn => write!(f, "{key} notin ({values})"),
            Operator::Exists => write!(f, "{key}"),
            Operator::DoesNotExist => write!(f, "!{key}"),
            Operator::GreaterThan => write!(f, "{key}>{values}"),
            Operator::LessThan => write!(f, "{key}<{values}"),
        }
    }
}

/// Conditions that labels must all satisfy. The default has none, and so matches everything.
///
/// It deserializes from a `metav1.LabelSelector`. One that is `null` or malformed matches nothing, so that a bad
/// selector in an old object does not make the whole object undecodable.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    requirements: Vec<Requirement>,
    matches_nothing: bool,
}

impl Selector {
    /// The selector that matches all labels.
    pub fn everything() -> Self {
        Self::default()
    }

    /// The selector that matches no labels.
    pub fn nothing() -> Self {
        Self { requirements: Vec::new(), matches_nothing: true }
    }

    /// A selector from conditions, which are not checked.
    pub fn new(mut requirements: Vec<Requirement>) -> Self {
        requirements.sort_by(|a, b| a.key.cmp(&b.key));
        for requirement in &mut requirements {
            requirement.values.sort();
        }
        Self { requirements, matches_nothing: false }
    }

    /// The selector that asks for each of these labels.
    pub fn from_map(labels: &Labels) -> Self {
        Self::new(labels.iter().map(|(key, value)| equals(key, value)).collect())
    }

    /// Reads a `metav1.LabelSelector`: `null` matches nothing and `{}` everything.
    pub fn from_json(selector: &Value) -> Result<Self, SelectorError> {
        if selector.is_null() {
            return Ok(Self::nothing());
        }
        let labels = selector.entries_at("matchLabels");
        let mut requirements: Vec<_> = labels.map(|(key, value)| equals(key, value.str_at(""))).collect();
        for expression in selector.items_at("matchExpressions") {
            let operator = match expression.str_at("operator") {
                "In" => Operator::In,
                "NotIn" => Operator::NotIn,
                "Exists" => Operator::Exists,
                "DoesNotExist" => Operator::DoesNotExist,
                other => return Err(SelectorError(format!("{other:?} is not a valid label selector operator"))),
            };
            let values = expression.strings_at("values").map(Into::into).collect();
            requirements.push(Requirement { key: expression.str_at("key").into(), operator, values });
        }
        requirements.iter().try_for_each(Requirement::check)?;
        Ok(Self::new(requirements))
    }

    /// Reads the text form, as in `app=web,tier in (a,b),!canary`.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        let mut tokens = Tokens(text).peekable();
        let mut requirements = Vec::new();
        while tokens.peek().is_some() || !requirements.is_empty() {
            let requirement = parse_requirement(&mut tokens)
                .and_then(|requirement| requirement.check().map(|()| requirement))
                .map_err(|error| SelectorError(format!("unable to parse requirement: {error}")))?;
            requirements.push(requirement);
            match tokens.next() {
                None => break,
                Some(",") => {}
                other => return Err(expected(other, "',' or 'end of string'")),
            }
        }
        Ok(Self::new(requirements))
    }

    /// Whether `labels` satisfy every condition.
    pub fn matches(&self, labels: &(impl LabelSource + ?Sized)) -> bool {
        !self.matches_nothing && self.requirements.iter().all(|requirement| requirement.matches(labels))
    }

    /// Whether this matches everything.
    pub fn is_empty(&self) -> bool {
        !self.matches_nothing && self.requirements.is_empty()
    }

    /// The conditions, in key order.
    pub fn requirements(&self) -> &[Requirement] {
        &self.requirements
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        Self::parse(text)
    }
}

impl Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.requirements.iter().enumerate().try_for_each(|(i, r)| write!(f, "{}{r}", if i > 0 { "," } else { "" }))
    }
}

impl<'de> Deserialize<'de> for Selector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_json(&Value::deserialize(deserializer)?).unwrap_or_else(|_| Self::nothing()))
    }
}

fn equals(key: &str, value: &str) -> Requirement {
    Requirement { key: key.into(), operator: Operator::Equals, values: vec![value.into()] }
}

const SYMBOLS: [char; 7] = ['=', '!', '(', ')', ',', '<', '>'];
const SPACES: [char; 4] = [' ', '\t', '\r', '\n'];

/// Splits a selector's text into words and symbols.
struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start_matches(SPACES);
        let length = match text.find(|c| SYMBOLS.contains(&c) || SPACES.contains(&c)) {
            Some(0) if text.starts_with("==") || text.starts_with("!=") => 2,
            Some(end) => end.max(1),
            None => text.len(),
        };
        let (token, rest) = text.split_at(length);
        self.0 = rest;
        Some(token).filter(|token| !token.is_empty())
    }
}

fn is_word(token: &&str) -> bool {
    !token.starts_with(SYMBOLS)
}

fn expected(found: Option<&str>, wanted: &str) -> SelectorError {
    SelectorError(format!("found '{}', expected: {wanted}", found.unwrap_or_default()))
}

fn parse_requirement(tokens: &mut Peekable<Tokens<'_>>) -> Result<Requirement, SelectorError> {
    let negated = tokens.next_if_eq(&"!").is_some();
    let key = tokens.next_if(is_word).ok_or_else(|| expected(tokens.peek().copied(), "identifier"))?;
    let operator = match tokens.next_if(|&token| !negated && token != ",") {
        None if negated => Operator::DoesNotExist,
        None => Operator::Exists,
        Some("=" | "==") => Operator::Equals,
        Some("!=") => Operator::NotEquals,
        Some("in") => Operator::In,
        Some("notin") => Operator::NotIn,
        Some(">") => Operator::GreaterThan,
        Some("<") => Operator::LessThan,
        other => return Err(expected(other, "in, notin, =, ==, !=, gt, lt")),
    };
    let values = match operator {
        Operator::Exists | Operator::DoesNotExist => Vec::new(),
        Operator::In | Operator::NotIn => parse_set(tokens)?,
        _ => match tokens.next_if(|&token| token != ",") {
            Some(symbol) if !is_word(&symbol) => return Err(expected(Some(symbol), "identifier")),
            value => vec![value.unwrap_or_default().into()],
        },
    };
    Ok(Requirement { key: key.into(), operator, values })
}

/// Reads `(a,b)`. A missing word stands for the empty value.
fn parse_set(tokens: &mut Peekable<Tokens<'_>>) -> Result<Vec<CompactString>, SelectorError> {
    tokens.next_if_eq(&"(").ok_or_else(|| expected(tokens.peek().copied(), "'('"))?;
    let mut values = std::collections::BTreeSet::new();
    loop {
        values.insert(tokens.next_if(is_word).unwrap_or_default());
        match tokens.next() {
            Some(",") => {}
            Some(")") => return Ok(values.into_iter().map(Into::into).collect()),
            other => return Err(expected(other, "',' or ')'")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn text_is_parsed_printed_and_matched() {
        let labels: Labels = [("app", "web"), ("n", "5")].into_iter().collect();
        #[rustfmt::skip]
        let cases = [
            ("",                      "",                    true),
            ("n , app == web",        "app=web,n",           true),
            ("app in (web, db),!x",   "app in (db,web),!x",  true),
            ("x notin (a),x!=b",      "x notin (a),x!=b",    true),
            ("app=",                  "app=",                false),
            ("app in ()",             "app in ()",           false),
            ("n>4,n<5",               "n>4,n<5",             false),
            ("in in (in)",            "in in (in)",          false),
        ];
        for (text, printed, matches) in cases {
            let selector = Selector::parse(text).unwrap();
            assert_eq!((selector.to_string().as_str(), selector.matches(&labels)), (printed, matches), "{text}");
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in ["a,", ",a", "a b", "a in b", "a in (b", "!a=b", "a===b", "a>b", "-a", "a=b/c", "!", "é=1"] {
            assert!(Selector::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn null_selects_nothing_and_empty_everything() {
        assert!(!Selector::from_json(&Value::Null).unwrap().matches(&Labels::default()));
        assert!(Selector::from_json(&json!({})).unwrap().matches(&Labels::default()));
        assert!(Selector::from_json(&json!({"matchExpressions": [{"key": "a", "operator": "In"}]})).is_err());
    }
}
