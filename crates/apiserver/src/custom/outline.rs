//! A stored definition without its schemas, which are nearly all of its size and which only its objects need.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

#[derive(Deserialize, Serialize)]
struct Outline {
    spec: Spec,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize, Serialize)]
struct Spec {
    versions: Vec<Version>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize, Serialize)]
struct Version {
    #[serde(rename = "schema", default, skip_serializing)]
    _schema: IgnoredAny,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// `None` if `definition` does not have the form that validation demands.
pub fn parse(definition: &[u8]) -> Option<Value> {
    serde_json::from_slice(definition).ok().map(|outline: Outline| json!(outline))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_schemas_are_left_out() {
        let definition = |version: Value| {
            let spec = json!({"group": "a.test", "versions": [version, {"name": "v2", "served": false}]});
            json!({"metadata": {"generation": 2}, "spec": spec, "status": {"storedVersions": ["v1"]}})
        };
        let whole = definition(json!({"name": "v1", "schema": {"openAPIV3Schema": {"type": "object"}}}));
        assert_eq!(parse(whole.to_string().as_bytes()), Some(definition(json!({"name": "v1"}))));
    }
}
