//! Server-side apply: a manager states all the fields that it cares about, and the server works out the change.

use std::collections::BTreeMap;

use keelson_primitives::Status;
use serde_json::Value;

use super::conflict::{Conflict, refusal};
use super::diff::Diff;
use super::entries::{Entries, Entry, Operation, managed_fields, take_managed_fields};
use super::fields::FieldSet;
use super::merge::{overlay, prune};
use super::schema::Schema;
use super::update::{Diffs, record};
use super::{Context, Versions, client_side, validate};
use crate::tree::same;

/// Who is said to manage the fields of an object that was not tracked until its first apply.
const BEFORE_FIRST_APPLY: &str = "before-first-apply";

/// Applies `config`, exactly as the client sent it, to `live`, which is in normal form or `None` for a create.
/// The result has its `managedFields`, and is yet to be normalised and defaulted.
///
/// Fails with 400 if `config` does not fit the schema, and without `force` with 409 if it changes others' fields.
pub fn apply(context: &Context<'_>, live: Option<&Value>, config: Value, force: bool) -> Result<Value, Status> {
    check(context, &config)?;
    let schema = Schema::of(context.ty);
    let mut old = live.map_or_else(|| context.zero_object(), Value::clone);
    let mut others = Entries::stored(take_managed_fields(&mut old));
    if live.is_some() && others.0.is_empty() {
        record(&Context { manager: BEFORE_FIRST_APPLY, ..*context }, &context.zero_object(), &old, &mut others);
    }
    for entry in others.0.iter_mut().filter(|entry| context.converter_for(&entry.api_version).is_none()) {
        entry.fields.adapt_to(schema);
    }

    let mut own = Entry::new(context, Operation::Apply, FieldSet::stated_in(schema, &config));
    context.reset_fields.iter().for_each(|path| own.fields.remove_tree(path));
    let mut new = old.clone();
    overlay(schema, &mut new, &config);
    take_managed_fields(&mut new);
    if let Some(previous) = others.take(&own) {
        release(context, &mut new, &previous, others.0.iter().chain([&own]));
        own.time = previous.time;
    }

    let diffs = Diffs::new(context, &old, &new, &others);
    if !force {
        check_conflicts(context, &old, &diffs, &others)?;
    }
    diffs.take_from(&mut others);
    if !same(&old, &new) {
        context.now.clone_into(&mut own.time);
    }
    own.fields.remove_unmanaged();
    others.0.push(own);
    others.write_to(&mut new);
    client_side::refresh_annotation(context, &mut new, config);
    Ok(new)
}

fn check(context: &Context<'_>, config: &Value) -> Result<(), Status> {
    let [api_version, kind] = ["apiVersion", "kind"].map(|name| config[name].as_str().unwrap_or_default());
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let described = format!("{group}/{version}, Kind={kind}");
    // The type of a custom resource does not know its kind.
    let is_other_kind = kind.is_empty() || ![kind, ""].contains(&context.ty.name());
    if api_version != context.api_version || is_other_kind {
        return Err(Status::bad_request(format!("invalid object type: {described}")));
    }
    if !managed_fields(config).is_null() {
        return Err(Status::bad_request("metadata.managedFields must be nil"));
    }

    let faults = match &validate::faults_in(context.ty, config)[..] {
        [] => return Ok(()),
        [only] => only.clone(),
        several => format!("errors:\n  {}", several.join("\n  ")),
    };
    let [namespace, name] = ["namespace", "name"].map(|field| config["metadata"][field].as_str().unwrap_or_default());
    Err(Status::bad_request(format!("failed to create typed patch object ({namespace}/{name}; {described}): {faults}")))
}

/// Removes from `object` what `previous` held and none of `entries` does.
fn release<'a>(context: &Context<'_>, object: &mut Value, previous: &Entry, entries: impl Iterator<Item = &'a Entry>) {
    let mut kept: BTreeMap<&str, FieldSet> = BTreeMap::new();
    for entry in entries {
        let version = if context.versions.is_some() { &entry.api_version } else { context.api_version };
        kept.entry(version).or_default().add(entry.fields.clone());
    }
    match context.versions {
        Some(versions) if kept.len() > 1 || previous.api_version != context.api_version => {
            if let Some(pruned) = release_across(versions, object, previous, kept)
                && let Some((_, pruned)) = versions.convert(&pruned, context.api_version)
            {
                *object = pruned;
            }
        }
        _ => prune(context.ty, object, &previous.fields, kept.remove(context.api_version).unwrap_or_default()),
    }
}

/// Prunes in the version of `previous`, and then lets the managers of each other version keep what is theirs.
fn release_across(
    versions: &dyn Versions,
    object: &Value,
    previous: &Entry,
    mut kept: BTreeMap<&str, FieldSet>,
) -> Option<Value> {
    let (ty, mut pruned) = versions.convert(object, &previous.api_version)?;
    prune(ty, &mut pruned, &previous.fields, kept.remove(previous.api_version.as_str()).unwrap_or_default());
    for (version, kept) in kept {
        let Some((ty, mut whole)) = versions.convert(object, version) else { continue };
        let gone = Diff::between(ty, &whole, &versions.convert(&pruned, version)?.1, &[]).removed;
        prune(ty, &mut whole, &gone, kept);
        pruned = whole;
    }
    Some(pruned)
}

fn check_conflicts(context: &Context<'_>, old: &Value, diffs: &Diffs, others: &Entries) -> Result<(), Status> {
    let inherited = client_side::inherited_fields(context, old);
    let conflicts = others.0.iter().filter_map(|entry| {
        let mut contested = diffs.seen_by(entry)?.changed.clone();
        contested.subtract(inherited.root());
        let paths = entry.fields.shared_paths(&contested);
        (!paths.is_empty()).then_some(Conflict { entry, paths })
    });
    let conflicts: Vec<_> = conflicts.collect();
    if conflicts.is_empty() { Ok(()) } else { Err(refusal(conflicts)) }
}
