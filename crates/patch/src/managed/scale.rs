//! Carries the managers of the replica count between an object and its `scale` subresource.

use serde_json::Value;

use super::entries::{Entries, Entry, managed_fields, take_managed_fields};
use super::fields::FieldSet;

const SCALE_VERSION: &str = "autoscaling/v1";
const SCALE_REPLICAS: &str = "spec.replicas";

/// The `managedFields` for the live Scale of `parent`, whose count is at the dotted `replicas_path`. Null if nobody
/// manages it.
pub fn to_scale(parent: &Value, replicas_path: &str) -> Value {
    let holders = entries_of(parent).filter(|entry| entry.fields.has_path(replicas_path));
    let mut entries = Entries::default();
    for entry in holders {
        entries.absorb(Entry { api_version: SCALE_VERSION.into(), fields: FieldSet::of_path(SCALE_REPLICAS), ..entry });
    }
    entries.into_value()
}

/// Makes the managers of `scale`, after a write to it, the managers of the count in `parent`.
pub fn to_parent(parent: &mut Value, scale: &Value, replicas_path: &str) {
    let replicas = FieldSet::of_path(replicas_path);
    let mut newcomers: Vec<_> = entries_of(scale).filter(|entry| entry.fields.has_path(SCALE_REPLICAS)).collect();
    let mut entries = Entries::stored(take_managed_fields(parent));
    for entry in entries.0.iter_mut().filter(|entry| entry.fields.has_path(replicas_path)) {
        let is_same = |other: &Entry| {
            (&other.manager, other.operation, &other.subresource)
                == (&entry.manager, entry.operation, &entry.subresource)
        };
        match newcomers.iter().position(is_same) {
            Some(at) => drop(newcomers.remove(at)),
            None => entry.fields.subtract(replicas.root()),
        }
    }
    let api_version = parent["apiVersion"].as_str().unwrap_or_default();
    for entry in newcomers {
        // Upstream gives such an entry no time.
        entries.absorb(Entry {
            api_version: api_version.into(),
            time: String::new(),
            fields: replicas.clone(),
            ..entry
        });
    }
    entries.write_to(parent);
}

fn entries_of(object: &Value) -> impl Iterator<Item = Entry> {
    Entries::stored(managed_fields(object).clone()).0.into_iter()
}
