//! Keeps Secret values and tokens out of events, whatever the policy's level.
//!
//! For a Secret this lists what may stay rather than what must go, since a patch can carry a value under any key.

use http::Uri;
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::event::ObjectRef;

const REDACTED: &str = "[redacted]";
const PUBLIC_METADATA: [&str; 16] = [
    "continue",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "labels",
    "managedFields",
    "name",
    "namespace",
    "ownerReferences",
    "remainingItemCount",
    "resourceVersion",
    "shardInfo",
    "uid",
];

/// What the bodies of a request may hold that must not be recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sensitivity {
    None,
    Secret,
    Token,
}

impl Sensitivity {
    pub fn of(object: &ObjectRef) -> Self {
        match (&*object.api_group, &*object.resource, &*object.subresource) {
            ("", "secrets", _) => Self::Secret,
            ("", "serviceaccounts", "token") | ("authentication.k8s.io", "tokenreviews", _) => Self::Token,
            _ => Self::None,
        }
    }

    /// Redacts an object, a list, a table or a patch.
    pub fn body(self, body: &mut Value) {
        // The kind counts too, for a Secret that is applied to the wrong URL.
        if self == Self::Secret || body.str_at("kind") == "Secret" {
            match body {
                Value::Array(operations) => operations.iter_mut().for_each(patch_operation),
                _ => secret(body),
            }
        } else if self == Self::Token {
            for path in ["spec.token", "status.token", "metadata.annotations"] {
                body.at_mut(path).into_iter().filter(|value| **value != "").for_each(conceal);
            }
        }
    }

    /// Redacts the messages of a failure that may quote the request's body.
    pub fn status(self, status: &mut Value) {
        if self != Self::None && matches!(status.int_at("code"), 400 | 422 | 500) {
            status.at_mut("message").into_iter().for_each(conceal);
            status.items_at_mut("details.causes").iter_mut().filter_map(|it| it.at_mut("message")).for_each(conceal);
        }
    }
}

/// Keeps the keys, which tell what was touched, and the nulls, which tell what was removed.
fn conceal(value: &mut Value) {
    match value {
        Value::Null => {}
        Value::Object(fields) => fields.values_mut().for_each(conceal),
        _ => *value = REDACTED.into(),
    }
}

fn secret(body: &mut Value) {
    let is_table = body.str_at("kind") == "Table";
    let Value::Object(fields) = body else { return conceal(body) };
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("apiVersion" | "kind" | "type" | "immutable", Value::String(_) | Value::Bool(_)) => {}
            ("metadata", value) => metadata(value),
            ("items", Value::Array(items)) => items.iter_mut().for_each(secret),
            ("columnDefinitions", _) if is_table => {}
            ("rows", Value::Array(rows)) if is_table => {
                rows.iter_mut().filter_map(|row| row.at_mut("object")).for_each(secret);
            }
            (_, value) => conceal(value),
        }
    }
}

/// Annotations go because kubectl is not the only tool that keeps a copy of the object in one.
fn metadata(metadata: &mut Value) {
    let Value::Object(fields) = metadata else { return conceal(metadata) };
    for (key, value) in fields.iter_mut().filter(|(key, _)| !PUBLIC_METADATA.contains(&key.as_str())) {
        match value {
            Value::Object(annotations) if key == "annotations" => {
                let private =
                    annotations.iter_mut().filter(|(key, _)| !key.starts_with("kubernetes.io/service-account."));
                private.for_each(|(_, value)| conceal(value));
            }
            _ => conceal(value),
        }
    }
}

fn patch_operation(operation: &mut Value) {
    let field = operation.str_at("path").strip_prefix("/metadata/").and_then(|rest| rest.split('/').next());
    let is_public = field.is_some_and(|field| PUBLIC_METADATA.contains(&field));
    let Value::Object(fields) = operation else { return conceal(operation) };
    for (key, value) in fields {
        if !(matches!(key.as_str(), "op" | "path" | "from") || (key == "value" && is_public)) {
            conceal(value);
        }
    }
}

/// The path and query. The server takes no token from there, but clients and proxied services put them there.
pub fn url(url: &Uri) -> String {
    let Some(query) = url.query() else { return url.path().to_owned() };
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        Some((key @ ("token" | "access_token" | "id_token"), _)) => format!("{key}=redacted"),
        _ => pair.to_owned(),
    });
    format!("{}?{}", url.path(), pairs.collect::<Vec<_>>().join("&"))
}
