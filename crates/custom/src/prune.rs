//! Removes what a schema does not keep: unknown members, and nulls where none is allowed.

use serde_json::{Number, Value};

use crate::node::{Additional, META_FIELDS, Node};
use crate::place::Place;
use crate::values::MAX_EXACT_FLOAT;

/// Upstream reports no more unknown fields of a built-in kind than this.
const MAX_REPORTS: usize = 100;

/// Removes unknown members, and returns their paths. A resource keeps its type and metadata.
pub(crate) fn unknown_members(node: &Node, value: &mut Value, is_resource: bool) -> Vec<String> {
    let mut unknown = Vec::new();
    prune(Some(node), value, &Place::ROOT, Keep { meta: is_resource, unknown: false }, &mut unknown);
    unknown.sort_unstable();
    unknown
}

/// What a value keeps because of where it is, whatever its own schema says.
#[derive(Clone, Copy, Default)]
struct Keep {
    meta: bool,
    unknown: bool,
}

fn prune(node: Option<&Node>, value: &mut Value, place: &Place, keep: Keep, unknown: &mut Vec<String>) {
    let keeps_unknown = keep.unknown || node.is_some_and(|node| node.preserves_unknown);
    match value {
        Value::Object(members) => {
            let is_resource = keep.meta || node.is_some_and(|node| node.is_embedded);
            let is_map = node.is_some_and(|node| !matches!(node.additional, Additional::Unset));
            members.retain(|name, member| {
                if is_resource && META_FIELDS.contains(&name.as_str()) {
                    return true;
                }
                let (place, inner) = (Place::Field(place, name), node.and_then(|node| node.member(name)));
                if inner.is_some() || is_map {
                    prune(inner, member, &place, Keep::default(), unknown);
                    return true;
                }
                if !keeps_unknown && unknown.len() < MAX_REPORTS {
                    unknown.push(place.path().to_string());
                }
                keeps_unknown
            });
        }
        Value::Array(items) => {
            let (inner, keep) = (node.and_then(|it| it.items.as_deref()), Keep { meta: false, unknown: keeps_unknown });
            for (index, item) in items.iter_mut().enumerate() {
                prune(inner, item, &Place::Index(place, index), keep, unknown);
            }
        }
        _ => {}
    }
}

/// What becomes of nulls that the schema does not allow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Nulls {
    Drop,
    Keep,
}

/// Removes the null members that are neither allowed nor about to be defaulted, and says whether there were any.
/// Numbers get the spelling that they have once Go has stored them.
pub(crate) fn settle(node: Option<&Node>, value: &mut Value, nulls: Nulls) -> bool {
    let mut changed = false;
    match value {
        Value::Object(members) => members.retain(|name, member| {
            let inner = node.and_then(|node| node.member(name));
            let is_dropped = member.is_null()
                && nulls == Nulls::Drop
                && inner.is_some_and(|it| !it.nullable && it.default.is_none());
            changed |= is_dropped || settle(inner, member, nulls);
            !is_dropped
        }),
        Value::Array(items) => {
            let inner = node.and_then(|node| node.items.as_deref());
            items.iter_mut().for_each(|item| changed |= settle(inner, item, nulls));
        }
        // Against a fractional limit, upstream judges `1.0` and `1` differently.
        Value::Number(_) if node.is_some_and(|node| node.constraints.has_fractional_limit()) => {}
        Value::Number(number) if !number.is_i64() => {
            let float = number.as_f64().unwrap_or_default();
            let is_whole = float.fract() == 0.0 && float.abs() <= MAX_EXACT_FLOAT;
            *number = if is_whole { Number::from(float as i64) } else { Number::from_f64(float).unwrap_or(0.into()) };
        }
        _ => {}
    }
    changed
}

/// A copy in which `1.0` is `1`, so that it compares with the values of objects.
pub(crate) fn whole_numbers(value: &Value) -> Value {
    let mut value = value.clone();
    settle(None, &mut value, Nulls::Keep);
    value
}
