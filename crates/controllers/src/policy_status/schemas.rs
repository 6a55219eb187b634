//! Finds the type of a kind: in the catalog if it is built in, and otherwise in the server's OpenAPI.

use keelson_client::{Client, Result};
use keelson_expressions::Declaration;
use keelson_primitives::JsonExt;
use keelson_schema::Catalog;
use serde_json::Value;

use crate::writes::unless_gone;

/// Schemas may refer to themselves. What lies deeper is left without a type.
const MAX_REFERENCE_DEPTH: usize = 8;
const MAX_REFERENCES: usize = 10_000;

/// The kind of a resource, if it is served.
pub async fn kind_of(client: &Client, api_version: &str, plural: &str) -> Result<Option<String>> {
    let list = document(client, "", api_version).await?;
    let entry = list.items_at("resources").iter().find(|entry| entry.str_at("name") == plural);
    Ok(entry.map(|entry| entry.str_at("kind").to_owned()))
}

pub async fn declaration(client: &Client, api_version: &str, kind: &str) -> Result<Option<Declaration>> {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    if let Some(ty) = Catalog::builtin().kind(group, version, kind) {
        return Ok(Some(Declaration::from_catalog(ty)));
    }
    let document = document(client, "/openapi/v3", api_version).await?;
    let schemas = document.at("components.schemas");
    let is_wanted =
        |it: &Value| [it.str_at("group"), it.str_at("version"), it.str_at("kind")] == [group, version, kind];
    let mut all = schemas.as_object().into_iter().flat_map(|schemas| schemas.values());
    let found = all.find(|schema| schema.items_at("x-kubernetes-group-version-kind").iter().any(is_wanted));
    Ok(found.and_then(|schema| {
        let (mut schema, mut references_left) = (schema.clone(), MAX_REFERENCES);
        inline(&mut schema, schemas, 0, &mut references_left);
        Declaration::from_schema(&schema, true)
    }))
}

/// Puts the schema that each reference names in its place.
fn inline(schema: &mut Value, all: &Value, mut depth: usize, references_left: &mut usize) {
    let reference = schema.get("$ref").or_else(|| schema["allOf"][0].get("$ref")).and_then(Value::as_str);
    if let Some(name) = reference.and_then(|path| path.rsplit('/').next()) {
        if depth == MAX_REFERENCE_DEPTH || *references_left == 0 {
            return;
        }
        (*schema, depth, *references_left) = (all[name].clone(), depth + 1, *references_left - 1);
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(properties)) => {
                properties.values_mut().for_each(|property| inline(property, all, depth, references_left));
            }
            ("items" | "additionalProperties", part) => inline(part, all, depth, references_left),
            _ => {}
        }
    }
}

/// `null` if the version is not served. A rule's group and version can be any text.
async fn document(client: &Client, prefix: &str, api_version: &str) -> Result<Value> {
    if !api_version.split('/').all(|part| keelson_primitives::names::dns_subdomain(part).is_empty()) {
        return Ok(Value::Null);
    }
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let reply = unless_gone(client.get(&format!("{prefix}/{root}/{api_version}")).await)?;
    Ok(reply.map(|reply| reply.json()).transpose()?.unwrap_or_default())
}
