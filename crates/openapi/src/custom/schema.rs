//! The published form of a definition's schema.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::Dialect;
use crate::models::{Models, set, set_list};
use crate::paths::meta;

const PRESERVE: &str = "x-kubernetes-preserve-unknown-fields";

pub fn of_kind(models: &mut Models, root: &Value, keeps_unknown_fields: bool, dialect: Dialect) -> Value {
    // Clients of version 2 refuse a field that an object with `properties` does not list.
    if !root.is_object() || dialect == Dialect::V2 && (keeps_unknown_fields || root.bool_at(PRESERVE)) {
        return json!({ "type": "object" });
    }
    let mut model = root.clone();
    let implicit = implicit_properties(models, "ObjectMeta", "The standard metadata of an object.");
    rewrite(&mut model, &implicit, dialect);
    model.ensure_object("properties").extend(implicit);
    model
}

pub fn of_list(models: &mut Models, kind: &str, plural: &str, item: &Value) -> Value {
    let mut model = json!({
        "type": "object",
        "description": format!("A list of {kind} objects."),
        "required": ["items"],
        "properties": { "items": { "type": "array", "description": format!("The {plural}."), "items": item } },
    });
    model.ensure_object("properties").extend(implicit_properties(
        models,
        "ListMeta",
        "The standard metadata of a list.",
    ));
    model
}

/// `apiVersion`, `kind` and `metadata`, which every resource has whatever its schema says.
fn implicit_properties(models: &mut Models, metadata_type: &str, description: &str) -> [(String, Value); 3] {
    let metadata = json!({ "description": description, "allOf": [models.schema(meta(metadata_type))] });
    let text = |name: &str| {
        let mut property = json!({ "type": "string" });
        set(&mut property, "description", models.describe(meta("Status"), name));
        (name.to_owned(), property)
    };
    [text("apiVersion"), text("kind"), ("metadata".to_owned(), metadata)]
}

fn rewrite(node: &mut Value, implicit: &[(String, Value)], dialect: Dialect) {
    if !node.is_object() {
        return;
    }
    remove(node, &["example", "externalDocs"]);
    match dialect {
        Dialect::V2 => loosen(node),
        Dialect::V3 => spell_out_int_or_string(node),
    }
    let properties = node.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flatten().for_each(|(_, property)| rewrite(property, implicit, dialect));
    for keyword in ["items", "additionalProperties"] {
        node.get_mut(keyword).into_iter().for_each(|child| rewrite(child, implicit, dialect));
    }
    if node.bool_at("x-kubernetes-embedded-resource") && (dialect == Dialect::V3 || node.has("type")) {
        node.ensure_object("properties").extend(implicit.iter().cloned());
        let required = node.ensure_array("required");
        for name in ["kind", "apiVersion"].map(Value::from) {
            if !required.contains(&name) {
                required.push(name);
            }
        }
    }
}

/// Drops what version 2 cannot say, so that a client never refuses what the server would accept.
fn loosen(node: &mut Value) {
    if node.bool_at("nullable") || node.bool_at(PRESERVE) {
        remove(node, &["type", "items", "properties"]);
    }
    remove(node, &["allOf", "anyOf", "oneOf", "not", "nullable"]);
    let required = node.remove_at("required").unwrap_or_default();
    let may_be_null =
        |name: &str| node["properties"][name].bool_at("nullable") || node.bool_at("additionalProperties.nullable");
    let required: Vec<_> = required.strings_at("").filter(|name| !may_be_null(name)).collect();
    set_list(node, "required", required.into_iter());
}

fn spell_out_int_or_string(node: &mut Value) {
    let either = json!([{ "type": "integer" }, { "type": "string" }]);
    if !node.bool_at("x-kubernetes-int-or-string") || node["anyOf"] == either || node["allOf"][0]["anyOf"] == either {
        return;
    }
    if node.has("anyOf") {
        node.ensure_array("allOf").insert(0, json!({ "anyOf": either }));
    } else {
        node["anyOf"] = either;
    }
}

fn remove(node: &mut Value, keywords: &[&str]) {
    keywords.iter().for_each(|keyword| _ = node.remove_at(keyword));
}
