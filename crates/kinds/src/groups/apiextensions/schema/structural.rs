//! A schema is structural if it gives every value's type outside `allOf`, `anyOf`, `oneOf` and `not`.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::keywords::expect;
use super::{EMBEDDED, INT_OR_STRING, LIST_KEYS, LIST_TYPE, MAP_TYPE, PRESERVE, RULES, clauses, subschema};
use crate::Field;

/// The keywords that describe structure, which a clause may not have, and what each must be instead.
const STRUCTURE: [(&str, &str); 12] = [
    ("type", "empty"),
    ("title", "empty"),
    ("description", "empty"),
    ("default", "undefined"),
    ("nullable", "false"),
    (EMBEDDED, "false"),
    (INT_OR_STRING, "false"),
    (PRESERVE, "false"),
    (LIST_KEYS, "empty"),
    (LIST_TYPE, "undefined"),
    (MAP_TYPE, "undefined"),
    (RULES, "empty"),
];

pub fn validate(root: Field) {
    validate_node(root, "at the root");
    root.optional("type").must(root.str_at("type") == "object", "must be object at the root");
    root.optional("additionalProperties").forbidden("must not be used at the root");
    root.when(!root.bool_at(EMBEDDED)).check(validate_meta_types);
    let metadata = root.field("properties").key("metadata");
    let is_name = |(name, _): (&str, _)| matches!(name, "name" | "generateName");
    let is_implicit = metadata.entries_at("").all(|(keyword, value)| match keyword {
        "properties" => value.entries_at("").all(is_name),
        _ => matches!(keyword, "type" | "default"),
    });
    let rule = "must not specify anything other than name and generateName, but metadata is implicitly specified";
    metadata.when(!is_implicit).forbidden(rule);
    // Upstream asks this only of the clauses at the root.
    clauses(root).for_each(|clause| validate_declared(clause, root));
}

fn validate_node(node: Field, place: &str) {
    node.field("items")
        .when(node.str_at("type") == "array" && !node.at("items").is_object())
        .missing("must be specified");
    if node.bool_at(EMBEDDED) {
        expect(node.field("type"), "object", "if x-kubernetes-embedded-resource is true");
        node.optional("additionalProperties").forbidden("must not be used if x-kubernetes-embedded-resource is set");
        let rule =
            "must not be empty if x-kubernetes-embedded-resource is true without x-kubernetes-preserve-unknown-fields";
        node.field("properties").when(!node.bool_at(PRESERVE)).require(rule);
        validate_meta_types(node);
    } else if !node.has("type") && !node.bool_at(INT_OR_STRING) && !node.bool_at(PRESERVE) {
        node.field("type").missing(&format!("must not be empty {place}"));
    }
    if node.bool_at(INT_OR_STRING) {
        for extension in [PRESERVE, EMBEDDED] {
            node.optional(extension).invalid("must be false if x-kubernetes-int-or-string is true");
        }
    }
    validate_conditions(node, true, true);

    subschema(node, "items").into_iter().for_each(|items| validate_node(items, "for specified array items"));
    let properties = node.optional("properties").entries().map(|(_, property)| property);
    properties
        .chain(subschema(node, "additionalProperties"))
        .for_each(|it| validate_node(it, "for specified object fields"));
}

fn validate_meta_types(resource: Field) {
    for (name, wanted) in [("apiVersion", "string"), ("kind", "string"), ("metadata", "object")] {
        let property = resource.field("properties").key(name);
        property
            .field("type")
            .when(!property.is_null())
            .must(property.str_at("type") == wanted, &format!("must be {wanted}"));
    }
}

/// Checks the pattern and clauses of a node. The usual spelling of "integer or string" is excused from naming types,
/// as the node's own `anyOf` or as that of the first of its `allOf`.
fn validate_conditions(node: Field, excuse_own: bool, excuse_first: bool) {
    if let Some(text) = node.child("pattern")
        && let Err(fault) = keelson_custom::check_pattern(text.str())
    {
        text.invalid(&format!("must be a valid regular expression, but isn't: {fault}"));
    }
    let is_excused = |any_of: &Value| excuse_own && *any_of == json!([{"type": "integer"}, {"type": "string"}]);
    let any_of = node.child("anyOf").filter(|any_of| !is_excused(any_of.value)).into_iter().flat_map(Field::items);
    any_of.chain(node.each("oneOf")).chain(node.child("not")).for_each(|clause| validate_clause(clause, false));
    node.each("allOf").enumerate().for_each(|(index, clause)| validate_clause(clause, excuse_first && index == 0));
}

fn validate_clause(clause: Field, excuse_any_of: bool) {
    validate_conditions(clause, excuse_any_of, false);
    for (keyword, instead) in STRUCTURE.into_iter().filter(|(keyword, _)| clause.has(keyword)) {
        clause.field(keyword).forbidden(&format!("must be {instead} to be structural"));
    }
    let additional = clause.optional("additionalProperties");
    additional.when(*additional.value != false).forbidden("must be undefined to be structural");
    for (name, property) in clause.optional("properties").entries() {
        property.when(name == "metadata").forbidden("must not be specified in a nested context");
        validate_clause(property, false);
    }
    subschema(clause, "items").into_iter().for_each(|items| validate_clause(items, false));
}

/// Checks that every value that a clause mentions is part of the structure.
fn validate_declared(clause: Field, declared: Field) {
    if declared.is_null() {
        return declared.missing(&format!("because it is defined in {}", clause.path()));
    }
    clauses(clause).for_each(|inner| validate_declared(inner, declared));
    subschema(clause, "items").into_iter().for_each(|items| validate_declared(items, declared.field("items")));
    for (name, property) in clause.optional("properties").entries() {
        validate_declared(property, declared.field("properties").key(name));
    }
}
