//! Checks a value against compiled tags.

use std::collections::{HashMap, HashSet};

use keelson_primitives::{FeatureGates, JsonExt};
use keelson_schema::Shape;
use serde_json::Value;

use super::Node;
use super::syntax::{Rule, Tag, Target};
use crate::Field;
use crate::validation::means_the_same;

/// What decides which tags apply.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub gates: &'a FeatureGates,
    pub with_shadows: bool,
}

impl Pass<'_> {
    /// Checks a place and all below it. `old` is `None` if nothing corresponds to it, and `case` is the value of the
    /// discriminator beside it.
    pub fn visit(self, node: &Node, place: Field, old: Option<&Value>, case: &str) {
        if old.is_some_and(|old| means_the_same(old, place.value)) {
            return;
        }
        let tags = self.tags(node, case);
        let own = tags.clone().filter(|tag| tag.target == Target::Itself).map(|tag| tag.rule);
        let is_set = node.is_set(place);
        let is_omitted = place.is_null() || !is_set && own.clone().any(|rule| matches!(rule, Rule::Optional));
        if !own.clone().all(|rule| admits(rule, place, old, is_set)) || is_omitted {
            return;
        }
        own.clone().for_each(|rule| check_value(rule, node, place));
        for tag in tags.clone() {
            match (tag.target, tag.rule) {
                (Target::Subfield(name), rule) => {
                    let before = old.map_or(&Value::Null, |old| old.at(name));
                    check_value(rule, node, place.optional(name).if_changed(before));
                }
                (Target::EachKey, Rule::Format(format)) => {
                    place.entries_at("").for_each(|(key, _)| _ = place.text_format(key, format));
                }
                _ => {}
            }
        }
        let old = old.filter(|old| !old.is_null());
        match (node.ty.shape(), &node.element) {
            (Shape::List(_), _) => {
                check_exclusive_items(place, tags);
                self.visit_items(node, place, old, own);
            }
            (_, Some(element)) => {
                place.entries().for_each(|(key, entry)| self.visit(element, entry, old.and_then(|o| o.get(key)), ""));
            }
            _ => self.visit_members(node, place, old),
        }
    }

    fn tags(self, node: &Node, case: &str) -> impl Iterator<Item = Tag> + Clone {
        node.tags.iter().copied().filter(move |tag| {
            (self.with_shadows || !tag.is_shadow)
                && tag.gate.is_none_or(|(gate, state)| self.gates.enabled(gate) == state)
                && tag.case.is_none_or(|wanted| wanted == case)
        })
    }

    fn visit_members(self, node: &Node, place: Field, old: Option<&Value>) {
        let marked = |wanted: fn(Rule) -> bool| {
            node.members.iter().filter(move |(_, member)| self.tags(member, "").any(|tag| wanted(tag.rule)))
        };
        let union = marked(|rule| matches!(rule, Rule::ExactlyOne));
        if union.clone().any(|(name, _)| old.is_none_or(|old| old.has(name) != place.has(name))) {
            let count = union.clone().filter(|(name, member)| member.is_set(place.field(name))).count();
            if count != 1 {
                let names: Vec<_> = union.map(|(name, _)| format!("`{name}`")).collect();
                let amount = if count == 0 { "one" } else { "exactly one" };
                place.invalid_value("", &format!("must specify {amount} of: {}", names.join(", ")));
            }
        }
        let discriminator = marked(|rule| matches!(rule, Rule::Discriminator)).next().map(|(name, _)| *name);
        let case = discriminator.map_or("", |name| place.str_at(name));
        // In another case other rules apply, so even an unchanged member is new to them.
        let old = old.filter(|old| discriminator.is_none_or(|name| old.str_at(name) == case));
        for (name, member) in &node.members {
            self.visit(member, place.field(name), old.map(|old| old.at(name)), case);
        }
    }

    fn visit_items(self, node: &Node, list: Field, old: Option<&Value>, rules: impl Iterator<Item = Rule> + Clone) {
        let keys: Vec<_> =
            rules.clone().filter_map(|rule| if let Rule::ListKey(key) = rule { Some(key) } else { None }).collect();
        let unique = rules.clone().any(|rule| matches!(rule, Rule::Unique))
            && !rules.clone().any(|rule| matches!(rule, Rule::CustomUnique));
        if !unique && node.element.is_none() {
            return;
        }
        let before: HashMap<_, _> =
            old.into_iter().flat_map(|old| old.items_at("")).map(|item| (identity(item, &keys), item)).collect();
        let mut seen = HashSet::new();
        for item in list.items() {
            let identity = identity(item.value, &keys);
            if let Some(element) = &node.element {
                self.visit(element, item, before.get(&identity).copied(), "");
            }
            item.when(unique && !seen.insert(identity)).duplicate();
        }
    }
}

impl Node {
    fn is_set(&self, place: Field) -> bool {
        if self.is_pointer || self.ty.shape() == Shape::Struct { !place.is_null() } else { !place.is_empty() }
    }
}

/// What tells an item from the others: its keys, or else all of it.
fn identity<'a>(item: &'a Value, keys: &[&str]) -> Vec<&'a Value> {
    if keys.is_empty() { vec![item] } else { keys.iter().map(|key| item.at(key)).collect() }
}

/// Applies a rule after whose failure nothing more is said of the value, and tells whether to go on.
fn admits(rule: Rule, place: Field, old: Option<&Value>, is_set: bool) -> bool {
    match rule {
        Rule::Required if !is_set => place.missing(""),
        Rule::Forbidden => place.when(is_set).forbidden(""),
        Rule::Immutable if old.is_some() => place.invalid("field is immutable"),
        Rule::NoModify if is_set && old.is_some_and(|old| !old.is_null()) => {
            place.invalid("field cannot be modified once set");
        }
        Rule::MaxItems(max) if place.len() > max => place.too_many(max),
        _ => return true,
    }
    false
}

fn check_value(rule: Rule, node: &Node, place: Field) {
    match rule {
        Rule::Minimum(min) if place.int() < min => place.invalid(&format!("must be greater than or equal to {min}")),
        Rule::Maximum(max) if place.int() > max => place.invalid(&format!("must be less than or equal to {max}")),
        Rule::MaxBytes(max) => _ = place.max_bytes(max),
        Rule::MaxLength(max) if place.str().chars().count() > max => place.too_long(max),
        Rule::Format(format) => _ = place.format(format),
        Rule::Enum => _ = place.one_of(&node.ty.enum_values().collect::<Vec<_>>()),
        _ => {}
    }
}

fn check_exclusive_items(list: Field, tags: impl Iterator<Item = Tag>) {
    let present = tags.filter_map(|tag| match (tag.target, tag.rule) {
        (Target::Item(key, value), Rule::AtMostOne) => {
            list.items_at("").iter().any(|item| item.str_at(key) == value).then_some(value)
        }
        _ => None,
    });
    let present: Vec<_> = present.collect();
    if present.len() > 1 {
        list.invalid_value("", &format!("must specify at most one of: {}", present.join(", ")));
    }
}
