//! Turns manifest files into objects, by the API's rules and a few more: nothing in them may depend on the cluster.

use std::collections::BTreeMap;

use keelson_kinds::{Context, Permission, Resource};
use keelson_primitives::{FeatureGates, JsonExt};
use keelson_schema::json::Decoded;
use keelson_schema::{normalize, yaml};
use serde_json::Value;

use super::folder::Files;
use super::{GROUP, Plugin, SUFFIX};
use crate::wire::encode::builtin_type;

/// All the objects in `files` by name, or the first fault.
pub fn parse(plugin: Plugin, files: &Files, gates: &FeatureGates) -> Result<Vec<Value>, String> {
    let mut resources = keelson_kinds::served(gates);
    resources.retain(|resource| plugin.kinds().contains(&resource.kind));
    let mut found = BTreeMap::new();
    for (path, bytes) in &files.0 {
        let at = |fault: String| format!("{}: {fault}", path.display());
        for mut object in objects_in(bytes).map_err(at)? {
            let resource = resources
                .iter()
                .find(|it| object.str_at("kind") == it.kind && object.str_at("apiVersion") == it.api_version());
            let Some(resource) = resource else {
                let (given, kinds) =
                    ([object.str_at("apiVersion"), object.str_at("kind")], plugin.kinds().join(" or "));
                return Err(at(format!("expected a {kinds} of {GROUP}/v1, not {given:?}")));
            };
            prepare(resource, &mut object, gates).map_err(at)?;
            let (name, kind) = (object.name().to_owned(), resource.kind.to_string());
            if let Some((first, _)) = found.insert((name.clone(), kind.clone()), (path, object)) {
                return Err(at(format!("duplicate {kind} {name:?}, which is also in {}", first.display())));
            }
        }
    }
    for ((name, kind), (path, binding)) in &found {
        let Some(policy_kind) = kind.strip_suffix("Binding") else { continue };
        let policy = binding.str_at("spec.policyName");
        if !found.contains_key(&(policy.to_owned(), policy_kind.to_owned())) {
            let path = path.display();
            return Err(format!(
                "{path}: {kind} {name:?}: spec.policyName: there is no policy {policy:?} in the folder"
            ));
        }
    }
    Ok(found.into_values().map(|(_, object)| object).collect())
}

/// The documents of a file, with the items of a list in its place.
fn objects_in(bytes: &[u8]) -> Result<Vec<Value>, String> {
    let mut objects = Vec::new();
    for Decoded { value, duplicates } in yaml::decode_all(bytes).map_err(|error| error.to_string())? {
        if let Some(field) = duplicates.first() {
            return Err(format!("duplicate field {field:?}"));
        }
        let Some(item_kind) = value.str_at("kind").strip_suffix("List") else {
            objects.extend(Some(value).filter(|value| !value.is_null()));
            continue;
        };
        // A misspelt `items` would otherwise enforce nothing.
        let mut keys = value.as_object().into_iter().flat_map(|members| members.keys());
        if let Some(key) = keys.find(|key| !["apiVersion", "kind", "metadata", "items"].contains(&key.as_str())) {
            return Err(format!("unknown field {key:?}"));
        } else if !value.at("items").is_array() && !value.at("items").is_null() {
            return Err("items must be a list".into());
        }
        for mut item in value.items_at("items").iter().cloned() {
            if !item_kind.is_empty() && item.is_object() && !item.has("kind") {
                item.set_at("kind", item_kind);
                item.set_at("apiVersion", value.str_at("apiVersion"));
            }
            objects.push(item);
        }
    }
    Ok(objects)
}

/// Does to `object` what a strict create does.
fn prepare(resource: &Resource, object: &mut Value, gates: &FeatureGates) -> Result<(), String> {
    let subject = format!("{} {:?}", resource.kind, object.name());
    let ty = builtin_type(&resource.api_version(), resource.kind).map_err(|status| status.message)?;
    let dropped = normalize(ty, object).map_err(|error| format!("{subject}: {error}"))?.strict_errors(&[]);
    if !dropped.is_empty() {
        return Err(format!("{subject}: strict decoding error: {}", dropped.join(", ")));
    }
    resource.default(object);
    if let Some(fault) = breach_of_isolation(object) {
        return Err(format!("{subject}: {fault}"));
    }
    let context = Context { gates, subresource: "", request: &NoRequest };
    resource.prepare_create(object, context);
    resource.validate_create(object, context).map_err(|status| status.message)
}

fn breach_of_isolation(object: &Value) -> Option<String> {
    if !object.name().ends_with(SUFFIX) {
        return Some(format!("metadata.name must end with {SUFFIX:?}"));
    }
    if let Some(path) = ["spec.paramKind", "spec.paramRef"].into_iter().find(|path| object.opt_at(path).is_some()) {
        return Some(format!("{path} is not supported in static manifests"));
    }
    let at = object.items_at("webhooks").iter().position(|hook| hook.opt_at("clientConfig.service").is_some())?;
    Some(format!("webhooks[{at}].clientConfig.service is not supported in static manifests; use clientConfig.url"))
}

/// Whoever can write the folder needs no permission.
struct NoRequest;

impl keelson_kinds::Request for NoRequest {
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
