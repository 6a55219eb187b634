//! The keywords that each node of a schema may have, and how Kubernetes' extensions combine.

use keelson_primitives::JsonExt;

use super::{EMBEDDED, LIST_KEYS, LIST_TYPE, MAP_TYPE, META_FIELDS, PRESERVE, RULES, UNSUPPORTED, subschema};
use crate::Field;
use crate::validation::Seen;
use crate::validation::expression::{has_line_break, is_blank, validate_message};

const TYPES: &[&str] = &["array", "boolean", "integer", "number", "object", "string"];
const REASONS: &[&str] = &["FieldValueDuplicate", "FieldValueForbidden", "FieldValueInvalid", "FieldValueRequired"];

/// What the nodes above impose on a node.
#[derive(Clone, Copy, Default)]
struct Scope {
    is_below_root: bool,
    is_in_metadata: bool,
    /// Where the node is, if that is somewhere that cannot have defaults.
    without_defaults: Option<&'static str>,
}

pub fn validate(root: Field) {
    validate_node(root, Scope::default());
}

fn validate_node(node: Field, scope: Scope) {
    node.optional("type").one_of(TYPES);
    node.field("type")
        .when(node.str_at("type") == "null")
        .forbidden("type cannot be set to null, use nullable as an alternative");
    for (keyword, field) in UNSUPPORTED.into_iter().filter_map(|keyword| Some((keyword, node.child(keyword)?))) {
        field.forbidden(&format!("{keyword} is not supported"));
    }
    if let Some(place) = scope.without_defaults {
        node.optional("default").forbidden(&format!("must not be set {place}"));
    }
    node.optional("items")
        .when(!node.value.items_at("items").is_empty())
        .forbidden("items must be a schema object and not an array");
    node.optional(EMBEDDED).when(scope.is_in_metadata).forbidden("must not be used inside of resource meta");
    node.optional("uniqueItems")
        .forbidden("uniqueItems cannot be set to true since the runtime complexity becomes quadratic");
    let additional = node.optional("additionalProperties").when(node.has("properties"));
    additional.when(*additional.value != true).forbidden("additionalProperties and properties are mutual exclusive");
    node.optional(PRESERVE).must(node.bool_at(PRESERVE), "must be true or undefined");
    if let Some(map_type) = node.child(MAP_TYPE) {
        map_type.one_of(&["atomic", "granular"]);
        expect(node.field("type"), "object", "if x-kubernetes-map-type is specified");
    }
    validate_list(node);
    node.each(RULES).for_each(|rule| validate_rule(rule, node));
    validate_children(node, scope);
}

fn validate_children(node: Field, scope: Scope) {
    let is_root = !scope.is_below_root;
    let scope = Scope { is_below_root: true, ..scope };
    for (name, property) in node.optional("properties").entries() {
        let is_meta = META_FIELDS.contains(&name) && (is_root || node.bool_at(EMBEDDED));
        let without_defaults = (is_meta && is_root).then_some("in top-level apiVersion, kind or metadata");
        validate_node(
            property,
            Scope {
                is_in_metadata: scope.is_in_metadata || is_meta,
                without_defaults: without_defaults.or(scope.without_defaults),
                ..scope
            },
        );
    }
    if let Some(values) = subschema(node, "additionalProperties") {
        let place = scope.is_in_metadata.then_some("inside additionalProperties applying to object metadata");
        validate_node(values, Scope { without_defaults: place.or(scope.without_defaults), ..scope });
    }
    let named = ["definitions", "dependencies"].into_iter().flat_map(|keyword| node.optional(keyword).entries());
    let others = super::clauses(node).chain(subschema(node, "items")).chain(node.each("items"));
    others.chain(named.map(|(_, child)| child)).for_each(|child| validate_node(child, scope));
}

/// The keyword must have the value `wanted`.
pub fn expect(keyword: Field, wanted: &str, condition: &str) {
    if keyword.str() != wanted {
        let rule = format!("must be {wanted} {condition}");
        keyword.require_set(&rule).invalid(&rule);
    }
}

fn validate_list(node: Field) {
    if node.has(LIST_KEYS) {
        expect(node.field(LIST_TYPE), "map", "if x-kubernetes-list-map-keys is non-empty");
    }
    let Some(list_type) = node.child(LIST_TYPE) else { return };
    list_type.one_of(&["atomic", "set", "map"]);
    expect(node.field("type"), "array", "if x-kubernetes-list-type is specified");
    let items = node.field("items");
    match list_type.str() {
        "set" if node.str_at("type") == "array" => {
            let rule = "must be atomic as item of a list with x-kubernetes-list-type=set";
            match items.str_at("type") {
                "array" => _ = items.optional(LIST_TYPE).must(items.str_at(LIST_TYPE) == "atomic", rule),
                "object" => _ = items.field(MAP_TYPE).must(items.str_at(MAP_TYPE) == "atomic", rule),
                _ => {}
            }
        }
        "set" => {}
        "map" => validate_keyed_list(node, items),
        _ => return,
    }
    items
        .optional("nullable")
        .forbidden(&format!("cannot be nullable when x-kubernetes-list-type is {}", list_type.str()));
}

fn validate_keyed_list(node: Field, items: Field) {
    let keys = node.field(LIST_KEYS).require("must not be empty if x-kubernetes-list-type is map");
    let items = items.require_set("must have a schema if x-kubernetes-list-type is map");
    if !items.is_object() {
        return items.invalid("must only have a single schema if x-kubernetes-list-type is map");
    }
    let is_object = items.str_at("type") == "object";
    items.field("type").must(is_object, "must be object if parent array's x-kubernetes-list-type is map");
    let required: Seen<_> = items.value.strings_at("required").collect();
    let mut seen = Seen::new();
    for key in keys.items().map(Field::str) {
        let property = items.field("properties").key(key);
        keys.when(is_object)
            .must(!property.is_null(), "entries must all be names of item properties")
            .must(seen.insert(key), "must not contain duplicate entries");
        let property = property.when(!property.is_null());
        let is_scalar = !matches!(property.str_at("type"), "array" | "object");
        property
            .field("type")
            .when(is_object)
            .must(is_scalar, "must be a scalar type if parent array's x-kubernetes-list-type is map");
        let because = "this property is in x-kubernetes-list-map-keys, so it";
        property
            .field("default")
            .when(!required.contains(key))
            .require_set(&format!("{because} must have a default or be a required property"));
        property.optional("nullable").forbidden(&format!("{because} cannot be nullable"));
    }
}

fn validate_rule(rule: Field, node: Field) {
    let (expression, message) = (rule.field("rule"), rule.field("message"));
    if is_blank(expression) {
        expression.missing("rule is not specified");
    } else {
        validate_message(message);
        message
            .when(has_line_break(expression.str().trim()))
            .require("message must be specified if rule contains line breaks");
    }
    let computed = rule.optional("messageExpression");
    computed.when(is_blank(computed)).missing("messageExpression must be non-empty if specified");
    rule.optional("reason").one_of(REASONS);
    let path = rule.optional("fieldPath");
    path.must(!has_line_break(path.str()), "must not contain line breaks");
    path.must(keelson_custom::resolve_path(node.value, path.str(), true).is_ok(), "must be a valid path");
}
