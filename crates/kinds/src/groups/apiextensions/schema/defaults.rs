//! A default must be a value that its own schema would accept and keep whole.

use keelson_primitives::{JsonExt, names};
use keelson_schema::Catalog;
use serde_json::{Value, json};

use super::{EMBEDDED, META_FIELDS, PRESERVE, subschema, values};
use crate::Field;
use crate::validation::Walk;
use crate::validation::metadata::{self, validate_kind_name};

/// One step from a resource towards a value in it: a property, or any item of a list.
type Step<'a> = Option<&'a str>;

pub fn validate(root: Field) {
    visit(root, true, &[]);
}

/// `in_meta` leads from the nearest resource to this node, if that is in its type or metadata.
fn visit<'a>(node: Field<'a>, is_resource: bool, in_meta: &[Step<'a>]) {
    let in_meta = if is_resource { &[] } else { in_meta };
    if let Some(default) = node.child("default") {
        let is_well_formed = if in_meta.is_empty() {
            default.must(!has_unknown_fields(default.value, node.value, is_resource), "must not have unknown fields");
            default.passes(|default| validate_resources(default, node.value, is_resource))
        } else {
            default.passes(|default| validate_in_metadata(default, in_meta))
        };
        default.when(is_well_formed).check(|default| values::validate(default, node.value));
    }
    let descend = |child: Field<'a>, step: Step<'a>| {
        let is_meta = !in_meta.is_empty() || (is_resource && step.is_some_and(|name| META_FIELDS.contains(&name)));
        let steps = if is_meta { [in_meta, &[step]].concat() } else { Vec::new() };
        visit(child, child.bool_at(EMBEDDED), &steps);
    };
    subschema(node, "items").into_iter().for_each(|items| descend(items, None));
    node.optional("properties").entries().for_each(|(name, property)| descend(property, Some(name)));
}

/// Whether pruning would change the value.
fn has_unknown_fields(value: &Value, schema: &Value, is_resource: bool) -> bool {
    prunes(value, schema, is_resource, false)
}

/// `preserved` is whether the list around this value keeps unknown fields, which extends to its items.
fn prunes(value: &Value, schema: &Value, is_resource: bool, preserved: bool) -> bool {
    let preserved = preserved || schema.bool_at(PRESERVE);
    match value {
        Value::Array(items) => {
            items.iter().any(|item| prunes(item, schema.at("items"), schema.at("items").bool_at(EMBEDDED), preserved))
        }
        Value::Object(fields) => fields.iter().any(|(name, field)| match values::property(schema, name) {
            _ if is_resource && META_FIELDS.contains(&name.as_str()) => false,
            Value::Null => !preserved,
            inner => has_unknown_fields(field, inner, inner.bool_at(EMBEDDED)),
        }),
        _ => false,
    }
}

/// Checks the type and metadata of every resource that is embedded in a value.
fn validate_resources(value: Field, schema: &Value, is_resource: bool) {
    value.when(is_resource && value.is_object()).check(validate_resource);
    let descend = |child: Field, inner: &Value| {
        child.when(inner.is_object()).check(|child| validate_resources(child, inner, inner.bool_at(EMBEDDED)));
    };
    value.items().for_each(|item| descend(item, schema.at("items")));
    for (name, entry) in value.entries() {
        let is_named = schema.at("properties").get(name).is_some();
        descend(if is_named { value.member(name) } else { entry }, values::property(schema, name));
    }
}

fn validate_resource(resource: Field) {
    let api_version = resource.field("apiVersion").require_set("");
    api_version.must(!api_version.str().is_empty(), "must not be empty");
    api_version.must(api_version.str().matches('/').count() <= 1, "unexpected GroupVersion string");
    resource.field("kind").require_set("").check(validate_kind_name);

    let Some(meta) = resource.child("metadata") else { return };
    let object_meta = Catalog::builtin().kind("", "v1", "Namespace").and_then(|kind| kind.field("metadata"));
    let mut typed = meta.value.clone();
    match keelson_schema::normalize(object_meta.expect("every kind has metadata").ty(), &mut typed) {
        Err(error) => meta.invalid(&error.to_string()),
        Ok(_) => {
            // An embedded resource needs no name.
            if typed.str_at("name").is_empty() {
                typed.set_at("name", "unnamed");
            }
            metadata::validate(meta.holding(&typed), typed.has("namespace"), names::path_segment);
        }
    }
}

/// Checks a default for part of a resource's type or metadata by putting it into an otherwise valid resource.
fn validate_in_metadata(default: Field, steps: &[Step]) {
    let wrap = |inner: Value, step: &Step| match *step {
        Some(name) => json!({name: inner}),
        None => json!([inner]),
    };
    let mut resource = json!({"apiVersion": "v1", "kind": "Resource"});
    if let Value::Object(part) = steps.iter().rev().fold(default.value.clone(), wrap) {
        resource.ensure_object("").extend(part);
    }
    let errors = Walk::errors(&resource, validate_resource);
    default.must(errors.is_empty(), &format!("must result in valid metadata: {errors}"));
}
