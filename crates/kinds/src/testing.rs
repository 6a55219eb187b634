//! Runs objects through the steps of a write, for tests of rules.

use keelson_primitives::{FeatureGates, JsonExt, Status, time};
use keelson_schema::Catalog;
use serde_json::{Value, json};

use crate::{Context, Permission, Request, Resource};

/// A JSON pointer, the value to put there, and the faults expected, as `path Cause`.
pub type Case<'a> = (&'a str, Value, &'a [&'a str]);

/// A requester who may do anything, in a namespace without labels.
pub struct Administrator;

impl Request for Administrator {
    fn namespace_label(&self, _: &str) -> Option<String> {
        None
    }

    fn node(&self) -> Option<&str> {
        None
    }

    fn authorize(&self, _: Permission) -> Result<(), String> {
        Ok(())
    }
}

fn normalize(resource: &Resource, object: &mut Value) {
    let ty = Catalog::builtin().kind(resource.group, resource.version, resource.kind).unwrap();
    assert_eq!(keelson_schema::normalize(ty, object).unwrap().unknown, Vec::<String>::new());
}

fn write(resource: &Resource, mut object: Value, old: Option<&Value>, subresource: &str) -> Result<Value, Status> {
    let context = Context { gates: &FeatureGates::default(), subresource, request: &Administrator };
    normalize(resource, &mut object);
    resource.default(&mut object);
    match old {
        None => resource.prepare_create(&mut object, context),
        Some(old) => resource.prepare_update(&mut object, old, context),
    }
    old.map_or_else(
        || resource.validate_create(&object, context),
        |old| resource.validate_update(&object, old, context),
    )?;
    resource.canonicalize(&mut object);

    let mut again = object.clone();
    normalize(resource, &mut again);
    assert_eq!(again, object, "a strategy must leave normal form");
    Ok(object)
}

fn named(resource: &Resource, mut object: Value) -> Value {
    if !object.has("metadata.name") {
        object.set_at("metadata.name", "a");
    }
    if resource.namespaced {
        object.set_at("metadata.namespace", "default");
    }
    object
}

/// Creates a valid object, giving it a name and namespace.
pub fn create(resource: &Resource, object: Value) -> Value {
    write(resource, named(resource, object), None, "").unwrap()
}

/// Makes a valid change to a stored object.
pub fn update(resource: &Resource, old: &Value, subresource: &str, pointer: &str, value: Value) -> Value {
    write(resource, with(old, pointer, value), Some(old), subresource).unwrap()
}

/// A copy with the value at a JSON pointer replaced. `null` removes it.
pub fn with(object: &Value, pointer: &str, value: Value) -> Value {
    let mut object = object.clone();
    *pointer.split('/').skip(1).fold(&mut object, |parent, step| match (step.parse::<usize>(), parent) {
        (Ok(index), Value::Array(items)) => {
            items.resize(items.len().max(index + 1), json!({}));
            &mut items[index]
        }
        (_, parent) => &mut parent[step.replace("~1", "/")],
    }) = value;
    object
}

fn check(cases: &[Case], base: &Value, write: impl Fn(Value) -> Result<Value, Status>) {
    for (pointer, value, expected) in cases {
        let causes = write(with(base, pointer, value.clone())).err().and_then(|s| s.details).unwrap_or_default().causes;
        let mut found: Vec<_> =
            causes.iter().map(|c| format!("{} {}", c.field, c.reason.trim_start_matches("FieldValue"))).collect();
        found.sort();
        found.dedup();
        assert_eq!(found, *expected, "{pointer} = {value}");
    }
}

/// Checks the faults of creating each variation of a valid object.
pub fn check_creates(resource: &Resource, valid: Value, cases: &[Case]) {
    create(resource, valid.clone());
    check(cases, &named(resource, valid), |object| write(resource, object, None, ""));
}

/// Checks the faults of each change to a stored object.
pub fn check_updates(resource: &Resource, old: &Value, subresource: &str, cases: &[Case]) {
    check(cases, old, |object| write(resource, object, Some(old), subresource));
}

/// The warnings for creating an object.
pub fn warnings(resource: &Resource, object: Value) -> Vec<String> {
    resource.warnings(
        &create(resource, object),
        None,
        Context { gates: &FeatureGates::default(), subresource: "", request: &Administrator },
    )
}

/// The cells of an object's row, at five past midnight on 2026-01-01, joined by `|`.
pub fn row(resource: &Resource, object: &Value) -> String {
    let object = with(object, "/metadata/creationTimestamp", json!("2026-01-01T00:00:00Z"));
    let row = resource.table_row(&object, time::parse("2026-01-01T00:05:00Z").unwrap());
    crate::table::join(row.items_at("cells").iter().map(|c| c.as_str().map_or_else(|| c.to_string(), Into::into)), "|")
}
