//! The items of a set, and the keys of a keyed list, must be unique.

use std::collections::HashMap;

use keelson_primitives::FieldErrorKind;
use keelson_schema::ListType;
use serde_json::Value;

use crate::node::Node;
use crate::place::{Faults, Place};

/// What tells an item of a keyed list from the others.
pub(crate) fn key_of<'a>(list: &Node, item: &'a Value) -> Vec<Option<&'a Value>> {
    list.list_keys.iter().map(|key| item.get(key)).collect()
}

pub(crate) fn validate(root: &Node, object: &Value) -> Faults {
    let mut faults = Faults::default();
    root.walk(object, &Place::ROOT, |holds| holds.keyed_lists, &mut |node, value, place| {
        let Value::Array(items) = value else { return };
        match node.list_type {
            ListType::Atomic => {}
            ListType::Set => {
                for index in first_repeats(items.iter()) {
                    let describe = || (Some(items[index].clone()), String::new());
                    faults.add(&Place::Index(place, index), FieldErrorKind::Duplicate, describe);
                }
            }
            ListType::Map => validate_keys(node, items, place, &mut faults),
        }
    });
    faults
}

fn validate_keys(list: &Node, items: &[Value], place: &Place, faults: &mut Faults) {
    if let Some(index) = items.iter().position(|item| !item.is_object() && !item.is_null()) {
        let rule = "must be an object for an array of list-type map";
        return faults.invalid(&Place::Index(place, index), &items[index], rule);
    }
    for index in first_repeats(items.iter().map(|item| key_of(list, item))) {
        let keys = list.list_keys.iter().filter_map(|key| Some((key.clone(), items[index].get(key)?.clone())));
        let describe = || (Some(Value::Object(keys.collect())), String::new());
        faults.add(&Place::Index(place, index), FieldErrorKind::Duplicate, describe);
    }
}

/// The positions at which a value occurs for the second time.
fn first_repeats<T: Eq + std::hash::Hash>(values: impl Iterator<Item = T>) -> impl Iterator<Item = usize> {
    let mut counts = HashMap::new();
    values.enumerate().filter_map(move |(index, value)| {
        (*counts.entry(value).and_modify(|count| *count += 1).or_insert(1_usize) == 2).then_some(index)
    })
}
