//! Field management for every write but an apply: the writer takes over whatever it changed.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Context;
use super::diff::Diff;
use super::entries::{Entries, Entry, MANAGED_FIELDS, Operation, managed_fields, take_managed_fields};
use crate::tree::Members;

/// Records in `new` that the manager wrote what differs from `live`, which is `None` for a create. Both are in normal
/// form, defaulted and in the request's version.
///
/// Outside a subresource, valid `managedFields` in `new` replace the live ones, and `[{}]` or `[]` clears them. An
/// object without any stays untracked until it is applied.
pub fn update(context: &Context<'_>, live: Option<&Value>, new: &mut Value) {
    let sent = take_managed_fields(new);
    let stored = live.map_or(&Value::Null, managed_fields);
    let mut entries = if sent == *stored {
        Entries::stored(sent)
    } else {
        let rewritten = if context.subresource.is_empty() { rewritten_by_client(sent) } else { None };
        rewritten.unwrap_or_else(|| Entries::stored(stored.clone()))
    };
    match live {
        Some(_) if entries.0.is_empty() => return,
        Some(live) => record(context, live, new, &mut entries),
        None => record(context, &context.zero_object(), new, &mut entries),
    }
    entries.write_to(new);
}

fn rewritten_by_client(sent: Value) -> Option<Entries> {
    match sent.as_array()?.as_slice() {
        [only] if only.as_object().is_some_and(Members::is_empty) => Some(Entries::default()),
        _ => Entries::parse(sent),
    }
}

/// Moves the fields that differ between `old` and `new` to the writer of `context`.
pub(super) fn record(context: &Context<'_>, old: &Value, new: &Value, entries: &mut Entries) {
    let diffs = Diffs::new(context, old, new, entries);
    // Upstream cannot compare such objects, and lets the write through at the cost of every entry.
    if diffs.own.changed.has_keyless_item() {
        return entries.0.clear();
    }
    diffs.take_from(entries);
    let mut changed = diffs.own.changed;
    changed.remove_unmanaged();
    if !changed.is_empty() {
        entries.absorb(Entry { time: context.now.to_owned(), ..Entry::new(context, Operation::Update, changed) });
    }
    entries.cap_updaters();
}

/// One write, as seen in each version that its object's managers use.
pub(super) struct Diffs {
    own: Diff,
    /// `None` for a version that no longer exists.
    other_versions: BTreeMap<String, Option<Diff>>,
}

impl Diffs {
    pub fn new(context: &Context<'_>, old: &Value, new: &Value, entries: &Entries) -> Self {
        let mut other_versions = BTreeMap::new();
        for Entry { api_version, .. } in &entries.0 {
            let Some(versions) = context.converter_for(api_version) else { continue };
            other_versions.entry(api_version.clone()).or_insert_with(|| {
                let ((ty, old), (_, new)) = (versions.convert(old, api_version)?, versions.convert(new, api_version)?);
                Some(Diff::between(ty, &old, &new, context.reset_fields))
            });
        }
        Self { own: Diff::between(context.ty, old, new, context.reset_fields), other_versions }
    }

    pub fn seen_by(&self, entry: &Entry) -> Option<&Diff> {
        self.other_versions.get(&entry.api_version).map_or(Some(&self.own), Option::as_ref)
    }

    /// Takes the touched fields from all entries, and drops those that are left empty or whose version is gone.
    pub fn take_from(&self, entries: &mut Entries) {
        entries.0.retain_mut(|entry| self.seen_by(entry).map(|diff| diff.take_from(&mut entry.fields)).is_some());
        entries.drop_empty();
    }
}

/// Gives `new` the live `managedFields` back if nothing but their times differs, so that the write changes nothing.
/// That happens when defaults or admission undo what a client sent. Call it last, just before the commit.
pub fn keep_times_if_unchanged(live: &Value, new: &mut Value) {
    let (Some(before), Some(after)) = (managed_fields(live).as_array(), managed_fields(new).as_array()) else { return };
    let is_unchanged = before.len() == after.len()
        && same_but_for(live, new, &["metadata"])
        && same_but_for(&live["metadata"], &new["metadata"], &[MANAGED_FIELDS, "resourceVersion"])
        && after.iter().all(|entry| before.iter().any(|earlier| same_but_for(earlier, entry, &["time"])));
    if is_unchanged && before != after {
        new["metadata"][MANAGED_FIELDS] = before.clone().into();
    }
}

fn same_but_for(a: &Value, b: &Value, ignored: &[&str]) -> bool {
    let [a, b] = [a, b].map(|object| object.as_object().into_iter().flatten());
    let counts = |(name, _): &(&String, &Value)| !ignored.contains(&name.as_str());
    a.filter(counts).eq(b.filter(counts))
}
