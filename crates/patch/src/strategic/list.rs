//! Lists in a strategic merge patch: which items merge, and in what order the result comes.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use keelson_primitives::Status;
use serde_json::Value;

use super::{PATCH, Rules, merge_object, strip_directives, unknown_directive};
use crate::tree::{Members, kind_of};

/// What identifies an item: the value of its merge key, or the item itself in a list without one.
fn identity<'a>(item: &'a Value, key: Option<&str>) -> &'a Value {
    key.map_or(item, |key| &item[key])
}

fn require_key(item: &Value, key: Option<&str>) -> Result<(), Status> {
    match key {
        Some(key) if item.get(key).is_none() => {
            Err(Status::bad_request(format!("map: {item} does not contain declared merge key: {key}")))
        }
        _ => Ok(()),
    }
}

/// Where each identity first occurs in a list.
struct Positions<'a> {
    key: Option<&'a str>,
    first: HashMap<Value, usize>,
}

impl<'a> Positions<'a> {
    fn new(items: &[Value], key: Option<&'a str>) -> Self {
        let first = items.iter().enumerate().rev().map(|(at, item)| (identity(item, key).clone(), at)).collect();
        Self { key, first }
    }

    fn of(&self, item: &Value) -> Option<usize> {
        self.first.get(identity(item, self.key)).copied()
    }
}

/// Merges `patch` into a list, or replaces the list if it is not of the kind that merges.
pub(super) fn merge(rules: Rules<'_>, items: &mut Vec<Value>, mut patch: Vec<Value>) -> Result<(), Status> {
    if !rules.has_strategy("merge") {
        *items = patch;
        return Ok(());
    }
    follow_directives(rules, items, &mut patch)?;
    let (wanted, live) = (Positions::new(&patch, rules.merge_key()), Positions::new(items, rules.merge_key()));
    merge_items(rules, items, patch)?;
    arrange(items, &wanted, &live);
    Ok(())
}

/// Merges the list `name` as [`merge`] does, and puts it in the order that `$setElementOrder` gives.
pub(super) fn merge_in_order(
    rules: Rules<'_>,
    object: &mut Members,
    name: &str,
    patch: Option<Value>,
    order: &Value,
) -> Result<(), Status> {
    let malformed = |why: String| Status::bad_request(format!("invalid patch format of setElementOrder/{name}: {why}"));
    let not_an_array = |found: &Value| malformed(format!("expected an array, got {}", kind_of(found)));
    let (order, key) = (order.as_array().ok_or_else(|| not_an_array(order))?, rules.merge_key());
    order.iter().try_for_each(|item| require_key(item, key))?;
    let mut patch = match patch {
        Some(Value::Array(patch)) => Some(patch),
        Some(other) => return Err(not_an_array(&other)),
        None => None,
    };
    let mut rest = order.iter();
    let mut content = patch.iter().flatten().filter(|item| item.get(PATCH).is_none());
    if !order.is_empty() && !content.all(|item| rest.any(|listed| identity(listed, key) == identity(item, key))) {
        return Err(malformed("the order in the patch's list does not match it".into()));
    }

    if !object.get(name).is_some_and(Value::is_array) {
        let Some(patch) = &mut patch else { return Ok(()) };
        patch.retain_mut(strip_directives);
        object.insert(name.to_owned(), Value::Array(Vec::new()));
    }
    let Some(Value::Array(items)) = object.get_mut(name) else { return Ok(()) };
    let (count, mut live) = (items.len(), Positions::new(items, key));
    match patch {
        Some(mut patch) if rules.has_strategy("merge") => {
            follow_directives(rules, items, &mut patch)?;
            merge_items(rules, items, patch)?;
            // Upstream counts a new item that fills the room of a deleted one as the last of the live list.
            live = Positions::new(&items[..count.min(items.len())], key);
        }
        Some(patch) => *items = patch,
        None => {}
    }
    arrange(items, &Positions::new(order, key), &live);
    Ok(())
}

/// Carries out `$deleteFromPrimitiveList`.
pub(super) fn delete_scalars(items: &mut Vec<Value>, unwanted: &Value) -> Result<(), Status> {
    let malformed = || Status::bad_request("invalid patch format of primitive list: expected an array");
    let unwanted: HashSet<&Value> = unwanted.as_array().ok_or_else(malformed)?.iter().collect();
    items.retain(|item| !unwanted.contains(item));
    Ok(())
}

/// Checks the items of `patch`, carries out those that are directives, and leaves the others in it.
fn follow_directives(rules: Rules<'_>, items: &mut Vec<Value>, patch: &mut Vec<Value>) -> Result<(), Status> {
    let key = rules.merge_key();
    let (mut deleted, mut replaces) = (HashSet::new(), false);
    for item in patch.iter() {
        if item.is_array() {
            return Err(Status::from_code(422, "lists of lists are not supported"));
        }
        if item.is_null() || item.is_object() != key.is_some() {
            return Err(Status::bad_request(format!("list element types are not identical: got {}", kind_of(item))));
        }
        match item.get(PATCH) {
            None => require_key(item, key)?,
            Some(directive) if directive == "replace" => replaces = true,
            Some(directive) if directive == "delete" => {
                require_key(item, key)?;
                deleted.insert(identity(item, key));
            }
            Some(directive) => return Err(unknown_directive(directive)),
        }
    }
    items.retain(|item| !deleted.contains(identity(item, key)));
    patch.retain(|item| item.get(PATCH).is_none());
    if replaces {
        *items = take(patch);
    }
    Ok(())
}

/// Merges each item of `patch` into the first with its identity, or else appends it as it is, directives and all.
fn merge_items(rules: Rules<'_>, items: &mut Vec<Value>, patch: Vec<Value>) -> Result<(), Status> {
    let key = rules.merge_key();
    if key.is_none() {
        let mut seen = HashSet::new();
        items.extend(patch);
        items.retain(|item| seen.insert(item.clone()));
        return Ok(());
    }
    let mut positions = Positions::new(items, key);
    for item in patch {
        if let Some(at) = positions.of(&item) {
            if let (Value::Object(members), Value::Object(patch)) = (&mut items[at], item) {
                merge_object(rules.item_type(), members, patch)?;
            }
        } else {
            positions.first.insert(identity(&item, key).clone(), items.len());
            items.push(item);
        }
    }
    Ok(())
}

/// Items that the patch names come in its order, and the others in their live order. Between the two sequences, an
/// unnamed item goes first only if it was ahead of the named one in the live list, so a new item goes as early as it can.
fn arrange(items: &mut Vec<Value>, wanted: &Positions<'_>, live: &Positions<'_>) {
    let (mut named, mut unnamed): (Vec<_>, Vec<_>) =
        take(items).into_iter().partition(|item| wanted.of(item).is_some());
    named.sort_by_cached_key(|item| wanted.of(item));
    unnamed.sort_by_cached_key(|item| live.of(item).unwrap_or(usize::MAX));

    let mut unnamed = unnamed.into_iter().peekable();
    for item in named {
        if let Some(place) = live.of(&item) {
            items.extend(std::iter::from_fn(|| unnamed.next_if(|other| live.of(other).is_some_and(|at| at < place))));
        }
        items.push(item);
    }
    items.extend(unnamed);
}
