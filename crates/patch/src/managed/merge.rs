//! The two edits of an apply: laying the configuration over the object, and pruning what its manager has let go.

use std::collections::HashMap;
use std::mem::take;

use keelson_schema::Type;
use serde_json::Value;

use super::diff::has_parts;
use super::fields::{FieldSet, Node};
use super::schema::{List, Schema};
use super::step;

/// Lays `config` over `live`. It removes nothing but what it replaces whole.
pub(super) fn overlay(schema: Schema<'_>, live: &mut Value, config: &Value) {
    if !has_parts(schema, live) {
        return config.clone_into(live);
    }
    match (live, config, schema.list()) {
        (_, Value::Null, _) => {}
        (Value::Object(members), Value::Object(config), _) => {
            for (name, config) in config {
                overlay(schema.member(name).0, members.entry(name).or_insert(Value::Null), config);
            }
        }
        (Value::Array(items), Value::Array(config), Some(list)) => overlay_items(&list, items, config),
        (live, ..) => config.clone_into(live),
    }
}

/// Configured items come in the configuration's order. Every other item stays behind those configured items that it
/// followed, as far as they are still in their live order.
fn overlay_items(list: &List<'_>, items: &mut Vec<Value>, config: &[Value]) {
    let places: HashMap<String, usize> = config.iter().enumerate().map(|(at, item)| (list.step(item), at)).collect();
    // For each configured item, its live counterparts, and the unconfigured items that go before it.
    let mut counterparts: Vec<Vec<Value>> = vec![Vec::new(); config.len()];
    let mut preceding: Vec<Vec<Value>> = vec![Vec::new(); config.len() + 1];

    let live: Vec<_> = take(items).into_iter().map(|item| (places.get(&list.step(&item)).copied(), item)).collect();
    let mut shared: Vec<usize> = live.iter().filter_map(|(place, _)| *place).collect();
    shared.sort_unstable();
    shared.dedup();
    let (mut shared, mut passed) = (shared.into_iter().peekable(), 0);
    for (place, item) in live {
        let Some(place) = place else {
            preceding[passed].push(item);
            continue;
        };
        counterparts[place].push(item);
        if shared.next_if_eq(&place).is_some() {
            passed = place + 1;
        }
    }

    for (place, (config, counterparts)) in config.iter().zip(counterparts).enumerate() {
        items.append(&mut preceding[place]);
        // Live items that share an identity are one value without parts, which is replaced.
        let [mut item] = counterparts.try_into().unwrap_or([Value::Null]);
        overlay(list.items, &mut item, config);
        items.push(item);
    }
    items.append(&mut preceding[config.len()]);
}

/// Removes from `object` the fields in `released` that are not in `kept`. A container that this empties becomes null.
pub(super) fn prune(ty: Type<'_>, object: &mut Value, released: &FieldSet, mut kept: FieldSet) {
    // Nobody manages the name, yet the metadata must not go with its last label.
    kept.add(FieldSet::of_path("metadata.name"));
    prune_parts(Schema::of(ty), object, released.root(), Some(kept.root()));
}

/// A declared field counts as in a set if anything below it is. A list item or a map's key must be in it itself.
fn prune_parts(schema: Schema<'_>, value: &mut Value, released: Node<'_>, kept: Option<Node<'_>>) {
    let stays = |step: &str, schema, is_declared: bool, part: &mut Value| {
        let Some(released) = released.child(step) else { return true };
        let kept = kept.and_then(|kept| kept.child(step));
        let counts = |node: Node<'_>| is_declared || node.is_member();
        let goes = counts(released) && !kept.is_some_and(counts);
        if !goes {
            prune_parts(schema, part, released, kept);
        }
        !goes
    };
    if !has_parts(schema, value) {
        return;
    }
    match (&mut *value, schema.list()) {
        (Value::Object(members), _) => members.retain(|name, member| {
            let (schema, is_declared) = schema.member(name);
            stays(&step::member(name), schema, is_declared, member)
        }),
        (Value::Array(items), Some(list)) => {
            items.retain_mut(|item| stays(&list.step(item), list.items, false, item) && !item.is_null());
        }
        _ => {}
    }
    if !has_parts(schema, value) {
        *value = Value::Null;
    }
}
