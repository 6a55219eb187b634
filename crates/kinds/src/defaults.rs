//! Setting fields that a client left unset.

use keelson_primitives::{JsonExt, Quantity};
use keelson_schema::{Catalog, normalize};
use serde_json::{Value, json};

/// Defaulting on a tree in normal form.
pub trait Defaults {
    /// Sets a field that is absent. For Go pointers, where an explicit zero stays, and fields with `omitempty`.
    fn or_set(&mut self, path: &str, value: impl Into<Value>) -> &mut Self;

    /// Sets a string that is absent or empty.
    fn or_set_text(&mut self, path: &str, value: &str) -> &mut Self;

    /// Applies defaults to the value at `path`, if there is one.
    fn within(&mut self, path: &str, defaults: impl FnOnce(&mut Value)) -> &mut Self;

    /// Applies defaults to each item of the list at `path`.
    fn each(&mut self, path: &str, defaults: impl FnMut(&mut Value)) -> &mut Self;

    /// Rounds the quantities of the resource list at `path` up to thousandths.
    fn round_resources(&mut self, path: &str) -> &mut Self;
}

impl Defaults for Value {
    fn or_set(&mut self, path: &str, value: impl Into<Value>) -> &mut Self {
        if !self.has(path) {
            self.set_at(path, value);
        }
        self
    }

    fn or_set_text(&mut self, path: &str, value: &str) -> &mut Self {
        if self.str_at(path).is_empty() {
            self.set_at(path, value);
        }
        self
    }

    fn within(&mut self, path: &str, defaults: impl FnOnce(&mut Value)) -> &mut Self {
        if let Some(value) = self.at_mut(path) {
            defaults(value);
        }
        self
    }

    fn each(&mut self, path: &str, defaults: impl FnMut(&mut Value)) -> &mut Self {
        self.items_at_mut(path).iter_mut().for_each(defaults);
        self
    }

    fn round_resources(&mut self, path: &str) -> &mut Self {
        for (_, amount) in self.at_mut(path).and_then(Value::as_object_mut).into_iter().flatten() {
            if let Some(exact) = Quantity::from_json(amount).filter(|exact| exact.round_up_to_milli() != *exact) {
                *amount = exact.round_up_to_milli().into();
            }
        }
        self
    }
}

/// Reconciles a field with the list that later took its place. Where they disagree the single field wins, since
/// only a client that knows nothing of the list can cause that. `item_path` leads from an item to its value.
pub fn sync_with_list(object: &mut Value, single: &str, list: &str, item_path: &str) {
    let first = object.at(list)[0].str_at(item_path);
    match object.str_at(single) {
        same if same == first => {}
        "" => object.set_at(single, first.to_owned()),
        value => {
            let mut item = Value::Null;
            item.set_at(item_path, value);
            object.set_at(list, json!([item]));
        }
    }
}

/// Brings an object that was converted into the normal form of a built-in kind, and tells whether it fits.
pub fn conform((group, version): (&str, &str), kind: &str, object: &mut Value) -> bool {
    Catalog::builtin().kind(group, version, kind).is_some_and(|ty| normalize(ty, object).is_ok())
}
