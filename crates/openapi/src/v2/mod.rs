//! The single OpenAPI v2 document, derived from the v3 ones. kubectl needs it for a `List`, and helm for every chart.

pub(crate) mod protobuf;

use keelson_primitives::{GIT_VERSION, JsonExt};
use serde_json::{Map, Value, json};

use crate::models::set;

const KINDS: &str = "x-kubernetes-group-version-kind";

/// Joins the v3 documents of all group versions.
pub(crate) fn merge(documents: impl Iterator<Item = Value>) -> Value {
    let (mut paths, mut definitions) = (Map::new(), Map::new());
    let mut merged = json!({ "swagger": "2.0", "info": { "title": "Kubernetes", "version": GIT_VERSION } });
    for mut document in documents {
        merged["securityDefinitions"] = document["components"]["securitySchemes"].take();
        paths.extend(entries(document["paths"].take()).map(|(path, item)| (path, path_item(item))));
        for (name, model) in entries(document["components"]["schemas"].take()) {
            let Some(known) = definitions.get_mut(&name) else {
                definitions.insert(name, schema(model));
                continue;
            };
            // DeleteOptions and WatchEvent are kinds of every group.
            for kind in model.items_at(KINDS) {
                if !known.items_at(KINDS).contains(kind) {
                    known.ensure_array(KINDS).push(kind.clone());
                }
            }
        }
    }
    merged["paths"] = paths.into();
    merged["definitions"] = definitions.into();
    merged
}

fn entries(object: Value) -> impl Iterator<Item = (String, Value)> {
    match object {
        Value::Object(entries) => entries.into_iter(),
        _ => Map::new().into_iter(),
    }
}

fn schema(v3: Value) -> Value {
    let mut v2 = json!({});
    for (key, value) in entries(v3) {
        match key.as_str() {
            "default" => {}
            "$ref" => v2[key] = reference(&value),
            "allOf" => v2["$ref"] = reference(&value[0]["$ref"]),
            // Version 2 has no unions. Clients accept a number where it says string.
            "oneOf" => v2["type"] = "string".into(),
            "items" | "additionalProperties" if value.is_object() => v2[key] = schema(value),
            "properties" => v2[key] = entries(value).map(|(name, property)| (name, schema(property))).collect(),
            _ => v2[key] = value,
        }
    }
    v2
}

fn reference(v3: &Value) -> Value {
    v3.as_str().unwrap_or_default().replace("#/components/schemas/", "#/definitions/").into()
}

fn path_item(mut item: Value) -> Value {
    flatten_parameters(&mut item);
    let operations = item.as_object_mut().into_iter().flatten().filter(|(key, _)| *key != "parameters");
    operations.for_each(|(_, v3)| operation(v3));
    item
}

/// In version 2 a parameter has its type beside its name.
fn flatten_parameters(owner: &mut Value) {
    for parameter in owner.items_at_mut("parameters") {
        let schema = parameter.remove_at("schema").unwrap_or_default();
        parameter.ensure_object("").extend(entries(schema));
    }
}

fn operation(operation: &mut Value) {
    flatten_parameters(operation);
    if let Some(mut body) = operation.remove_at("requestBody") {
        operation["consumes"] = unwrap_content(&mut body).into();
        body["name"] = "body".into();
        body["in"] = "body".into();
        operation.ensure_array("parameters").push(body);
    }
    let mut produces = None;
    for response in operation.ensure_object("responses").values_mut() {
        produces = unwrap_content(response).or(produces);
    }
    set(operation, "produces", produces);
}

/// Replaces the `content` of a body or response by its one schema, and returns its media types.
fn unwrap_content(owner: &mut Value) -> Option<Vec<String>> {
    let (media_types, mut contents): (Vec<_>, Vec<_>) = entries(owner.remove_at("content")?).unzip();
    owner["schema"] = schema(contents.pop()?["schema"].take());
    Some(media_types)
}
