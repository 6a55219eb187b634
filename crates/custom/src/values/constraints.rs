//! The OpenAPI keywords that restrict a value.

use std::sync::OnceLock;

use keelson_expressions::library::re2;
use keelson_primitives::JsonExt;
use regex::Regex;
use serde_json::Value;

use super::formats::{self, Test};
use super::numbers::Limits;
use crate::node::{Kind, Node};
use crate::prune::whole_numbers;

pub(crate) struct Constraints {
    /// As written, whether or not it is known.
    pub format_name: String,
    pub(super) string_format: Option<Test>,
    pub(super) choices: Vec<Value>,
    pub(super) required: Vec<String>,
    pub(super) length: Bounds,
    pub(super) items: Bounds,
    pub(super) properties: Bounds,
    pub(super) limits: Option<Box<Limits>>,
    pub(super) pattern: Option<Box<Pattern>>,
    pub(super) clauses: Option<Box<Clauses>>,
}

/// The least and the most characters, items or properties.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub min: i64,
    pub max: i64,
}

pub(super) struct Pattern {
    pub source: String,
    compiled: OnceLock<Result<Regex, String>>,
}

/// Further schemas for the same value.
pub(super) struct Clauses {
    pub all_of: Vec<Node>,
    pub any_of: Vec<Node>,
    pub one_of: Vec<Node>,
    pub not: Option<Node>,
}

impl Constraints {
    pub fn new(schema: &Value, kind: Kind) -> Constraints {
        let format = schema.str_at("format");
        let is_text = matches!(kind, Kind::String | Kind::Any | Kind::IntOrString);
        let string_format = formats::test(format).filter(|_| is_text);
        let bounds = |min, max| Bounds { min: schema.int_at(min), max: schema.i64_at(max).unwrap_or(i64::MAX) };
        let pattern = Some(schema.str_at("pattern")).filter(|pattern| !pattern.is_empty());
        Constraints {
            format_name: format.to_owned(),
            string_format,
            choices: schema.items_at("enum").iter().map(whole_numbers).collect(),
            required: schema.strings_at("required").map(str::to_owned).collect(),
            length: bounds("minLength", "maxLength"),
            items: bounds("minItems", "maxItems"),
            properties: bounds("minProperties", "maxProperties"),
            limits: Limits::new(schema).map(Box::new),
            pattern: pattern.map(|source| Box::new(Pattern { source: source.to_owned(), compiled: OnceLock::new() })),
            clauses: Clauses::new(schema),
        }
    }

    pub fn has_fractional_limit(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.has_fraction())
    }

    /// The most items of a list or entries of a map, if there is a bound.
    pub fn max_elements(&self, kind: Kind) -> Option<u64> {
        let max = if kind == Kind::Array { self.items.max } else { self.properties.max };
        (max != i64::MAX).then(|| u64::try_from(max).unwrap_or_default())
    }
}

impl Pattern {
    pub fn compiled(&self) -> &Result<Regex, String> {
        self.compiled.get_or_init(|| re2::compile(&self.source))
    }
}

impl Clauses {
    fn new(schema: &Value) -> Option<Box<Clauses>> {
        let each = |keyword| schema.items_at(keyword).iter().map(Node::clause).collect();
        ["allOf", "anyOf", "oneOf", "not"].iter().any(|keyword| schema.has(keyword)).then(|| {
            let not = schema.opt_at("not").map(Node::clause);
            Box::new(Clauses { all_of: each("allOf"), any_of: each("anyOf"), one_of: each("oneOf"), not })
        })
    }
}
