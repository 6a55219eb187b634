//! The rules for the OpenAPI schema of a version.

mod keywords;
mod structural;

use keelson_primitives::{FieldPath, JsonExt};
use serde_json::Value;

use crate::Field;
use crate::validation::{Ratchet, metadata};

const EMBEDDED: &str = "x-kubernetes-embedded-resource";
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
const LIST_KEYS: &str = "x-kubernetes-list-map-keys";
const LIST_TYPE: &str = "x-kubernetes-list-type";
const MAP_TYPE: &str = "x-kubernetes-map-type";
const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";
const RULES: &str = "x-kubernetes-validations";

/// The keywords that hold a list of further conditions on the same value.
const JUNCTIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// The properties that every resource has, whatever its schema says.
const META_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];
/// The keywords of JSON Schema that Kubernetes does not have.
const UNSUPPORTED: [&str; 6] = ["id", "$ref", "additionalItems", "definitions", "dependencies", "patternProperties"];
/// The keywords that leave the status free to be validated apart from the rest of an object.
const ROOT_KEYWORDS: &str = "description example exclusiveMaximum exclusiveMinimum externalDocs format items \
    maxItems maxLength maximum minItems minLength minimum multipleOf pattern properties required title type \
    uniqueItems x-kubernetes-preserve-unknown-fields x-kubernetes-validations";

/// Checks a whole schema.
pub fn validate(root: Field, has_status: bool) {
    let obstacle = nodes(root.value).find_map(foreign_keyword);
    let is_otherwise_valid = root.passes(|root| {
        root.when(has_status).check(validate_root_with_status);
        root.optional("nullable").forbidden("nullable cannot be true at the root");
        // Each of these steps relies on the one before.
        let is_typed = obstacle.is_none() && root.passes(structural::validate) && root.passes(validate_defaults);
        let faults = root.faulty_paths(keywords::validate);
        root.when(is_typed).check(|root| validate_rules(root, &faults));
    });
    if let Some(keyword) = obstacle.filter(|_| is_otherwise_valid) {
        root.invalid_value("", &format!("OpenAPIV3Schema '{keyword}' is not supported"));
    }
}

fn validate_defaults(root: Field) {
    root.adopt(keelson_custom::check_defaults(root.value, &root.path(), metadata::validate_embedded));
}

/// Compiles the CEL rules. Those of a node with `faults` in or below it are not judged, since its type is in doubt.
fn validate_rules(root: Field, faults: &[FieldPath]) {
    let is_in_doubt = |rule: &FieldPath| {
        let node = rule.as_str().rfind(RULES).map(|end| &rule.as_str()[..end]);
        node.is_some_and(|node| faults.iter().any(|fault| fault.as_str().starts_with(node)))
    };
    let errors = keelson_custom::check_rules(root.value, &root.path());
    root.ratcheted(Ratchet::Expression).adopt(errors.into_iter().filter(|error| !is_in_doubt(&error.path)));
}

/// The format of a node, if it means nothing for the node's type.
pub fn unrecognized_format(node: &Value) -> Option<&str> {
    let format = node.at("format").as_str()?;
    let is_known = match node.str_at("type") {
        "" | "string" => keelson_custom::is_known_format(format),
        "integer" => matches!(format, "int32" | "int64"),
        "number" => matches!(format, "float" | "double"),
        _ => false,
    };
    (!is_known).then_some(format)
}

/// A schema and every schema inside it.
pub fn nodes(root: &Value) -> impl Iterator<Item = &Value> {
    let mut pending = vec![root];
    std::iter::from_fn(move || {
        let node = pending.pop()?;
        pending.extend(node.entries_at("properties").map(|(_, property)| property));
        pending.extend(
            ["items", "additionalProperties", "not"].map(|name| node.at(name)).into_iter().filter(|it| it.is_object()),
        );
        pending.extend(JUNCTIONS.into_iter().chain(["items"]).flat_map(|name| node.items_at(name)));
        Some(node)
    })
}

/// The schema under a keyword that may also hold a list or a boolean.
fn subschema<'a>(node: Field<'a>, keyword: &'static str) -> Option<Field<'a>> {
    node.child(keyword).filter(|child| child.is_object())
}

/// The schemas that put further conditions on the same value.
fn clauses(node: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    JUNCTIONS.into_iter().flat_map(move |name| node.each(name)).chain(node.child("not"))
}

/// A keyword of this node that leaves the schema with no structure to check.
fn foreign_keyword(node: &Value) -> Option<&'static str> {
    let unsupported = UNSUPPORTED.into_iter().chain(["$schema"]).find(|keyword| node.has(keyword));
    let has_item_list = !node.items_at("items").is_empty();
    unsupported.or(has_item_list.then_some("items")).or((node.at(PRESERVE) == false).then_some(PRESERVE))
}

fn validate_root_with_status(root: Field) {
    let condition = "at the root of the schema if the status subresource is enabled";
    let is_allowed = |keyword| ROOT_KEYWORDS.split(' ').any(|allowed| allowed == keyword);
    if !matches!(root.str_at("type"), "" | "object") {
        root.field("type").invalid(&format!("only \"object\" is allowed as the type {condition}"));
    } else if let Some((keyword, _)) = root.entries_at("").find(|(keyword, _)| !is_allowed(*keyword)) {
        root.invalid_value(keyword, &format!("only [{ROOT_KEYWORDS}] fields are allowed {condition}"));
    }
}
