//! Checks a value against the OpenAPI keywords of its schema.

mod constraints;
mod formats;
mod numbers;

use std::fmt::Arguments;

use keelson_primitives::FieldErrorKind;
use serde_json::{Map, Value};

pub(crate) use constraints::Constraints;
use constraints::{Bounds, Clauses};
pub use formats::is_known_format;
pub(crate) use numbers::MAX_EXACT_FLOAT;

use crate::correlation::Pair;
use crate::node::{Additional, Kind, Node};
use crate::place::{Faults, Place};

/// The faults of `value`, but for those in parts that are the same as in `old`.
pub(crate) fn validate(node: &Node, value: &Value, old: Option<&Value>, place: &Place) -> Faults {
    let mut validator = Validator::new(place);
    validator.visit(node, value, old.map(|old| Pair::new(node, value, old)), place);
    validator.faults
}

struct Validator<'a> {
    /// Where the walk began. Upstream reports broken clauses there, and names their place only in the message.
    start: &'a Place<'a>,
    faults: Faults,
    /// How many checks applied. Of alternatives that all fail, the one that got furthest is reported.
    progress: usize,
}

impl<'a> Validator<'a> {
    fn new(start: &'a Place<'a>) -> Validator<'a> {
        Validator { start, faults: Faults::default(), progress: 0 }
    }

    fn visit<'v>(&mut self, node: &'v Node, value: &'v Value, pair: Option<Pair<'v>>, place: &Place) {
        let before = self.faults.0.len();
        self.check_type(node, value, place);
        if let Some(clauses) = node.constraints.clauses.as_ref().filter(|_| !value.is_null()) {
            self.clauses(clauses, value, place);
        }
        // The weights are upstream's, so that the same alternative is chosen.
        self.progress += match value {
            Value::Null => 0,
            Value::Bool(_) => 4,
            Value::String(_) => 5 + usize::from(node.constraints.string_format.is_some()),
            Value::Object(_) => 5,
            Value::Number(_) | Value::Array(_) => 6,
        };
        match value {
            Value::Null | Value::Bool(_) => {}
            Value::Number(number) => node.constraints.limits.iter().for_each(|it| self.number(it, number, place)),
            Value::String(text) => self.string(&node.constraints, value, text, place),
            Value::Array(items) => self.array(node, items, pair.as_ref(), place),
            Value::Object(members) => self.object(node, members, pair.as_ref(), place),
        }
        self.choice(&node.constraints.choices, value, place);
        if self.faults.0.len() > before && pair.is_some_and(|pair| pair.is_unchanged()) {
            self.faults.0.truncate(before);
        }
    }

    fn check_type(&mut self, node: &Node, value: &Value, place: &Place) {
        let (wanted, has_format) = (node.kind, node.constraints.string_format.is_some());
        let found = match value {
            Value::Null => None,
            Value::Bool(_) => Some(Kind::Boolean),
            Value::Number(number) if number.is_i64() => Some(Kind::Integer),
            Value::Number(_) => Some(Kind::Number),
            Value::String(_) => Some(Kind::String),
            Value::Array(_) => Some(Kind::Array),
            Value::Object(_) => Some(Kind::Object),
        };
        let fits = match (wanted, found) {
            (_, None) => node.nullable || wanted == Kind::Any,
            (Kind::Any, _) if !has_format => return,
            // Upstream leaves these to the format, which then looks only at strings.
            (Kind::Any | Kind::String, Some(Kind::String | Kind::Array)) if has_format => true,
            (Kind::IntOrString, Some(Kind::Integer | Kind::String)) | (Kind::Number, Some(Kind::Integer)) => true,
            (Kind::Integer | Kind::IntOrString, Some(Kind::Number)) => {
                value.as_f64().is_some_and(numbers::is_nearly_whole)
            }
            (wanted, Some(found)) => wanted == found,
        };
        self.progress += usize::from(fits) + usize::from(found.is_some());
        if !fits {
            let wanted = if wanted == Kind::Any { &node.constraints.format_name } else { wanted.name() };
            self.wrong_type(place, wanted, found.map_or("null", Kind::name));
        }
    }

    fn choice(&mut self, choices: &[Value], value: &Value, place: &Place) {
        // Upstream converts a number to the type of each choice. Null is never a choice.
        let is_same = |choice: &Value| match (choice.as_i64(), value) {
            (Some(choice), Value::Number(number)) if number.is_f64() => {
                number.as_f64().map(|it| it as i64) == Some(choice)
            }
            _ => choice == value && !value.is_null(),
        };
        if choices.is_empty() || choices.iter().any(is_same) {
            return;
        }
        self.faults.add(place, FieldErrorKind::NotSupported, || {
            let quoted =
                |choice: &Value| format!("{:?}", choice.as_str().map_or_else(|| choice.to_string(), Into::into));
            let choices: Vec<_> = choices.iter().map(quoted).collect();
            (Some(value.clone()), format!("supported values: {}", choices.join(", ")))
        });
    }

    fn string(&mut self, constraints: &Constraints, value: &Value, text: &str, place: &Place) {
        let (length, Bounds { min, max }) = (text.chars().count() as i64, constraints.length);
        if length > max {
            let unit = if max == 1 { "byte" } else { "bytes" };
            self.faults.add(place, FieldErrorKind::TooLong, || (None, format!("may not be more than {max} {unit}")));
        } else if length < min {
            self.invalid(place, value, format_args!("should be at least {min} chars long"));
        } else if let Some(pattern) = &constraints.pattern {
            let source = &pattern.source;
            match pattern.compiled() {
                Ok(regex) if regex.is_match(text) => {}
                Ok(_) => self.invalid(place, value, format_args!("should match '{source}'")),
                Err(why) => {
                    self.invalid(place, value, format_args!("should match '{source}, but pattern is invalid: {why}'"));
                }
            }
        }
        if constraints.string_format.is_some_and(|test| !test(text)) {
            self.wrong_type(place, &constraints.format_name, text);
        }
    }

    fn array<'v>(&mut self, node: &'v Node, items: &'v [Value], pair: Option<&Pair<'v>>, place: &Place) {
        if let Some(inner) = &node.items {
            for (index, item) in items.iter().enumerate() {
                self.visit(inner, item, pair.and_then(|pair| pair.item(item)), &Place::Index(place, index));
            }
        }
        self.size(node.constraints.items, items.len(), "items", place);
    }

    fn object<'v>(&mut self, node: &'v Node, members: &'v Map<String, Value>, pair: Option<&Pair<'v>>, place: &Place) {
        self.size(node.constraints.properties, members.len(), "properties", place);
        for (name, member) in members {
            if let Some(inner) = node.member(name) {
                self.visit(inner, member, pair.and_then(|pair| pair.member(name)), &Place::Field(place, name));
            } else if matches!(node.additional, Additional::Forbidden) {
                self.faults.add(place, FieldErrorKind::Invalid, || {
                    (
                        Some(name.as_str().into()),
                        format!("{} in body is a forbidden property", place.path().field(name)),
                    )
                });
            }
        }
        for name in node.constraints.required.iter().filter(|name| !members.contains_key(*name)) {
            self.faults.add(&Place::Field(place, name), FieldErrorKind::Required, || (None, String::new()));
        }
    }

    fn size(&mut self, Bounds { min, max }: Bounds, size: usize, what: &str, place: &Place) {
        if (size as i64) < min {
            self.invalid(place, &size.into(), format_args!("should have at least {min} {what}"));
        }
        if size as i64 > max {
            let describe =
                || (Some(size.into()), format!("must have at most {max} item{}", ["s", ""][usize::from(max == 1)]));
            self.faults.add(place, FieldErrorKind::TooMany, describe);
        }
    }

    /// Nothing is forgiven inside a clause, unless the whole value is unchanged.
    fn clauses(&mut self, clauses: &Clauses, value: &Value, place: &Place) {
        let start = self.start;
        let attempt = |clause: &Node| {
            let mut validator = Validator::new(start);
            validator.visit(clause, value, None, place);
            validator
        };
        let (passed, best) = best_of(clauses.any_of.iter().map(attempt));
        if passed == 0 && best.is_some() {
            self.broken_clause(place, format_args!("must validate at least one schema (anyOf)"));
        }
        self.adopt(best);
        let (passed, best) = best_of(clauses.one_of.iter().map(attempt));
        if passed != 1 && best.is_some() {
            let found = if passed == 0 { "none valid".to_owned() } else { format!("{passed} valid alternatives") };
            self.broken_clause(place, format_args!("must validate one and only one schema (oneOf). Found {found}"));
        }
        self.adopt(best.filter(|_| passed <= 1));
        let mut passed = 0;
        for outcome in clauses.all_of.iter().map(attempt) {
            passed += usize::from(outcome.faults.is_empty());
            self.adopt(Some(outcome));
        }
        if passed < clauses.all_of.len() {
            let remark = if passed == 0 { ". None validated" } else { "" };
            self.broken_clause(place, format_args!("must validate all the schemas (allOf){remark}"));
        }
        if clauses.not.as_ref().is_some_and(|clause| attempt(clause).faults.is_empty()) {
            self.broken_clause(place, format_args!("must not validate the schema (not)"));
        }
    }

    fn adopt(&mut self, outcome: Option<Validator>) {
        if let Some(outcome) = outcome {
            self.progress += outcome.progress;
            self.faults.extend(outcome.faults.0);
        }
    }

    fn invalid(&mut self, place: &Place, value: &Value, rule: Arguments) {
        let describe = || (Some(value.clone()), format!("{} in body {rule}", place.path().as_str()));
        self.faults.add(place, FieldErrorKind::Invalid, describe);
    }

    fn wrong_type(&mut self, place: &Place, wanted: &str, found: &str) {
        self.faults.add(place, FieldErrorKind::TypeInvalid, || {
            (Some(found.into()), format!("{} in body must be of type {wanted}: {found:?}", place.path().as_str()))
        });
    }

    fn broken_clause(&mut self, place: &Place, rule: Arguments) {
        let describe = || (Some("".into()), format!("{:?} {rule}", place.path().as_str()));
        self.faults.add(self.start, FieldErrorKind::Invalid, describe);
    }
}

/// How many alternatives passed, and the first of them or else the one that got furthest.
fn best_of<'a>(outcomes: impl Iterator<Item = Validator<'a>>) -> (usize, Option<Validator<'a>>) {
    let mut passed = 0;
    let best = outcomes
        .inspect(|outcome| passed += usize::from(outcome.faults.is_empty()))
        .min_by_key(|outcome| (!outcome.faults.is_empty()).then_some(std::cmp::Reverse(outcome.progress)));
    (passed, best)
}
