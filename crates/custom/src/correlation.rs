//! Pairs each value of an updated object with the one that it replaces.

use std::cell::OnceCell;
use std::collections::HashMap;

use keelson_primitives::JsonExt;
use keelson_schema::ListType;
use serde_json::Value;

use crate::lists::key_of;
use crate::node::Node;

/// A value and its predecessor.
pub(crate) struct Pair<'a> {
    node: &'a Node,
    new: &'a Value,
    pub old: &'a Value,
    old_items: OnceCell<HashMap<Vec<Option<&'a Value>>, &'a Value>>,
    is_unchanged: OnceCell<bool>,
}

impl<'a> Pair<'a> {
    pub fn new(node: &'a Node, new: &'a Value, old: &'a Value) -> Pair<'a> {
        Pair { node, new, old, old_items: OnceCell::new(), is_unchanged: OnceCell::new() }
    }

    /// A member has a predecessor only if it has a schema.
    pub fn member(&self, name: &str) -> Option<Pair<'a>> {
        Some(Pair::new(self.node.member(name)?, self.new.get(name)?, self.old.get(name)?))
    }

    /// An item has a predecessor only in a keyed list.
    pub fn item(&self, item: &'a Value) -> Option<Pair<'a>> {
        let node = self.node.items.as_deref().filter(|_| self.node.list_type == ListType::Map && item.is_object())?;
        let old_items = self.old_items.get_or_init(|| {
            // Of several items with one key, the first counts.
            let items = self.old.items_at("").iter().rev().filter(|old| old.is_object());
            items.map(|old| (key_of(self.node, old), old)).collect()
        });
        Some(Pair::new(node, item, old_items.get(&key_of(self.node, item))?))
    }

    /// Whether the value's faults are forgiven because the update did not make them. The order of a keyed list does
    /// not count. As upstream, an object with a member that has no schema always counts as changed.
    pub fn is_unchanged(&self) -> bool {
        let holds = |pair: Option<Pair>| pair.is_some_and(|pair| pair.is_unchanged());
        *self.is_unchanged.get_or_init(|| match (self.new, self.old) {
            (Value::Object(new), Value::Object(old)) => {
                new.len() == old.len() && new.keys().all(|name| holds(self.member(name)))
            }
            (Value::Array(new), Value::Array(old)) if self.node.list_type == ListType::Map => {
                new.len() == old.len() && new.iter().all(|item| holds(self.item(item)))
            }
            (new, old) => new == old,
        })
    }
}
