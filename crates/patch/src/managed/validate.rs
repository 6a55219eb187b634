//! Checks an applied configuration against its schema. Unlike other bodies it is partial, and is not normalised.

use std::collections::HashSet;

use keelson_schema::{Shape, Type};
use serde_json::Value;

use super::schema::{List, Schema};
use super::step;
use crate::tree::{Members, kind_of};

/// More would only make the answer larger than the request.
const MAX_FAULTS: usize = 100;

/// Returns a line for each fault, such as `.spec.replcas: field not declared in schema`.
pub(super) fn faults_in(ty: Type<'_>, config: &Value) -> Vec<String> {
    let mut checker = Checker::default();
    checker.check(Schema::of(ty), config);
    checker.faults
}

#[derive(Default)]
struct Checker {
    /// The steps to the value in hand.
    path: Vec<String>,
    faults: Vec<String>,
}

impl Checker {
    fn report(&mut self, fault: &str) {
        if self.faults.len() < MAX_FAULTS {
            let path: String = self.path.iter().map(|step| step::describe(step)).collect();
            self.faults.push(format!("{path}: {fault}"));
        }
    }

    fn descend(&mut self, step: String, visit: impl FnOnce(&mut Self)) {
        self.path.push(step);
        visit(self);
        self.path.pop();
    }

    fn check(&mut self, schema: Schema<'_>, value: &Value) {
        let Some(ty) = schema.ty.filter(|_| !value.is_null()) else { return };
        let (fits, expected) = match (ty.shape(), value) {
            (Shape::Struct | Shape::Map(_), Value::Object(members)) => return self.check_members(ty, members),
            (Shape::List(item), Value::Array(items)) => return self.check_items(schema.list(), item, items),
            (Shape::Struct | Shape::Map(_), _) => (false, "map"),
            (Shape::List(_), _) => (false, "list"),
            (Shape::String | Shape::Bytes | Shape::Duration, _) => (value.is_string(), "string"),
            (Shape::Bool, _) => (value.is_boolean(), "boolean"),
            (Shape::Int32 | Shape::Int64 | Shape::Float, _) => (value.is_number(), "numeric (int or float)"),
            (Shape::Quantity | Shape::IntOrString | Shape::Time | Shape::MicroTime | Shape::Any, _) => {
                (!value.is_array() && !value.is_object(), "any scalar")
            }
        };
        if !fits {
            self.report(&format!("expected {expected}, got {}", kind_of(value)));
        }
    }

    fn check_members(&mut self, ty: Type<'_>, members: &Members) {
        let is_open = ty.preserves_unknown() || ty.fields().len() == 0;
        for (name, member) in members {
            self.descend(step::member(name), |checker| match Schema::of(ty).member(name) {
                (_, false) if !is_open => checker.report("field not declared in schema"),
                (schema, _) => checker.check(schema, member),
            });
        }
    }

    fn check_items(&mut self, list: Option<List<'_>>, item_type: Type<'_>, items: &[Value]) {
        let mut seen = HashSet::new();
        for (at, item) in items.iter().enumerate() {
            if let Some(fault) = list.as_ref().and_then(|list| lacks_identity(list, item)) {
                self.report(&format!("element {at}: {fault}"));
                continue;
            }
            let step = list.as_ref().map_or_else(|| format!("i:{at}"), |list| list.step(item));
            if list.is_some() && !seen.insert(step.clone()) {
                self.report(&format!("duplicate entries for key {}", step::describe(&step)));
            }
            self.descend(step, |checker| checker.check(Schema::of(item_type), item));
        }
    }
}

fn lacks_identity(list: &List<'_>, item: &Value) -> Option<String> {
    let keys = &list.keys;
    match item {
        Value::Null => Some("associative list may not have a null element".into()),
        _ if keys.is_empty() => None,
        Value::Object(members) => {
            let has_key = keys.iter().any(|key| members.contains_key(*key) || list.default_of(key).is_some());
            (!has_key).then(|| format!("associative list with keys has an element that omits all key fields {keys:?}"))
        }
        _ => Some("associative list with keys may not have non-map elements".into()),
    }
}
