//! Declarations from the structural schemas of custom resources.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::Declaration;
use crate::Type;

/// No value nests deeper than this, so nothing below it needs a type.
const MAX_DEPTH: usize = keelson_schema::MAX_DEPTH / 2;

impl Declaration {
    /// The type of the values of an OpenAPI schema, or `None` if expressions cannot see them, as when it has no `type`.
    ///
    /// A resource's root, like an embedded resource, always has `apiVersion`, `kind`, `metadata.name` and
    /// `metadata.generateName`.
    pub fn from_schema(schema: &Json, is_root: bool) -> Option<Declaration> {
        declare(schema, is_root, "selfType", 0)
    }
}

fn declare(schema: &Json, is_root: bool, name: &str, depth: usize) -> Option<Declaration> {
    if depth > MAX_DEPTH {
        return None;
    }
    if schema["x-kubernetes-int-or-string"] == true {
        return Some(Declaration::dynamic().at_most(max_string_bytes(schema)));
    }
    Some(match schema["type"].as_str()? {
        "boolean" => Declaration::bool(),
        "integer" => Declaration::int(),
        "number" => Declaration::double(),
        "string" => string(schema),
        "array" => {
            let list_type = schema["x-kubernetes-list-type"].as_str().unwrap_or_default();
            Declaration::list(child(&schema["items"], name, "@idx", depth)?)
                .identified_by(list_type, strings(&schema["x-kubernetes-list-map-keys"]))
                .at_most(limit(schema, "maxItems"))
        }
        "object" if schema["additionalProperties"].is_object() => {
            Declaration::map(child(&schema["additionalProperties"], name, "@elem", depth)?)
                .at_most(limit(schema, "maxProperties"))
        }
        "object" => object(schema, is_root || schema["x-kubernetes-embedded-resource"] == true, name, depth),
        _ => return None,
    })
}

/// Each object of a schema is a type of its own, named by its path.
fn child(schema: &Json, parent: &str, step: &str, depth: usize) -> Option<Declaration> {
    declare(schema, false, &format!("{parent}.{step}"), depth + 1)
}

fn string(schema: &Json) -> Declaration {
    match schema["format"].as_str() {
        Some("byte") => Declaration::of(Type::Bytes).at_most(limit(schema, "maxLength")),
        Some("duration") => Declaration::of(Type::Duration),
        Some("date-time") => Declaration::of(Type::Timestamp),
        Some("date") => Declaration::leaf(Type::Timestamp, 12, 12),
        _ => {
            let longest_choice = || strings(&schema["enum"]).map(|choice| choice.len() as u64).max();
            Declaration::string().at_most(max_string_bytes(schema).or_else(longest_choice))
        }
    }
}

fn object(schema: &Json, is_resource: bool, name: &str, depth: usize) -> Declaration {
    let declared = schema["properties"].as_object().into_iter().flatten();
    let mut properties: BTreeMap<&str, _> =
        declared.filter_map(|(key, schema)| Some((key.as_str(), child(schema, name, key, depth)?))).collect();
    if is_resource && !declares_identity(schema) {
        let text = |key| (key, Declaration::string());
        let metadata = Declaration::object(&format!("{name}.metadata"), ["name", "generateName"].map(text));
        properties.extend([text("apiVersion"), text("kind"), ("metadata", metadata)]);
    }
    let mut required: Vec<_> = strings(&schema["required"]).collect();
    required.sort_unstable();
    required.dedup();
    // A property with a default can be left out of the request. Four bytes are its quotes, colon and comma.
    let always_sent = required.into_iter().filter(|key| schema["properties"][key]["default"].is_null());
    let members: u64 =
        always_sent.filter_map(|key| Some(key.len() as u64 + properties.get(key)?.min_json_bytes + 4)).sum();
    Declaration { min_json_bytes: 2 + members, ..Declaration::object(name, properties) }
}

/// A schema that declares all four fields keeps its own bounds on them.
fn declares_identity(schema: &Json) -> bool {
    let (top, metadata) = (&schema["properties"], &schema["properties"]["metadata"]["properties"]);
    let fields = [&top["apiVersion"], &top["kind"], &metadata["name"], &metadata["generateName"]];
    fields.iter().all(|field| field["type"] == "string")
}

/// `maxLength` counts characters, of up to four bytes each.
fn max_string_bytes(schema: &Json) -> Option<u64> {
    limit(schema, "maxLength").map(|characters| characters.saturating_mul(4))
}

fn limit(schema: &Json, keyword: &str) -> Option<u64> {
    schema[keyword].as_u64().or_else(|| schema[keyword].as_f64().map(|limit| limit as u64))
}

fn strings(list: &Json) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Json::as_str)
}

impl Declaration {
    /// Bounds the bytes, items or entries, if a bound is given.
    pub fn at_most(self, max_size: Option<u64>) -> Declaration {
        Declaration { max_size: max_size.unwrap_or(self.max_size), ..self }
    }
}
