//! Calls a conversion webhook, and checks its answer.

use std::sync::OnceLock;

use keelson_primitives::{JsonExt, Status};
use keelson_schema::json;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::outbound::{Backoff, Client, Services};
use crate::server::Shared;

const KIND: &str = "ConversionReview";
/// Many times the size of a batch, since objects may grow.
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub struct Webhook {
    services: Services,
    config: Value,
    client: OnceLock<Result<Client, String>>,
}

impl Webhook {
    /// The webhook in a definition's `spec.conversion`, if it has one.
    pub fn of(server: &Shared, conversion: &Value) -> Option<Self> {
        (conversion.str_at("strategy") == "Webhook").then(|| Self {
            services: Services::new(&server.registry),
            config: conversion.at("webhook").clone(),
            client: OnceLock::new(),
        })
    }

    pub async fn convert(&self, objects: Vec<Value>, api_version: &str) -> Result<Vec<Value>, Status> {
        let Some(first) = objects.first() else { return Ok(objects) };
        let source = format!("{}, Kind={}", first.str_at("apiVersion"), first.str_at("kind"));
        let outcome = self.exchange(objects, api_version).await;
        outcome.map_err(|fault| Status::from_code(500, format!("conversion webhook for {source} failed: {fault}")))
    }

    async fn exchange(&self, objects: Vec<Value>, api_version: &str) -> Result<Vec<Value>, String> {
        let version = self.config.strings_at("conversionReviewVersions").find(|it| matches!(*it, "v1" | "v1beta1"));
        let version = version.ok_or("no supported conversion review versions")?;
        let request = json!({"uid": Uuid::new_v4().to_string(), "desiredAPIVersion": api_version});
        let mut review =
            json!({"kind": KIND, "apiVersion": format!("apiextensions.k8s.io/{version}"), "request": request});
        review.set_at("request.objects", objects);
        let answer = crate::flow::unseated(self.client()?.post_json(review.to_string().into(), Backoff::NONE)).await;
        let answer = json::parse(&answer.map_err(|error| error.to_string())?);
        converted_objects(&review, answer.map_err(|error| format!("its answer is not JSON: {error}"))?)
    }

    fn client(&self) -> Result<&Client, String> {
        let new = || {
            let mut endpoint = self.services.endpoint(self.config.at("clientConfig"))?;
            endpoint.max_response_bytes = MAX_ANSWER_BYTES;
            Client::new(endpoint)
        };
        self.client.get_or_init(|| new().map_err(|error| error.to_string())).as_ref().map_err(Clone::clone)
    }
}

fn converted_objects(review: &Value, mut answer: Value) -> Result<Vec<Value>, String> {
    if !answer.has("response") {
        return Err("no response provided".into());
    }
    // The older version never required these.
    if review.str_at("apiVersion") == "apiextensions.k8s.io/v1" {
        for (path, wanted) in [("apiVersion", "apiVersion"), ("kind", "kind"), ("response.uid", "request.uid")] {
            if answer.at(path) != review.at(wanted) {
                return Err(format!("expected {path}={}, got {:?}", review.at(wanted), answer.str_at(path)));
            }
        }
    }
    match (answer.str_at("response.result.status"), answer.str_at("response.result.message")) {
        ("Success", _) => {}
        (status, "") => return Err(format!("response.result.status was '{status}', not 'Success'")),
        (_, message) => return Err(message.to_owned()),
    }
    let (sent, mut objects) =
        (review.items_at("request.objects"), std::mem::take(answer.ensure_array("response.convertedObjects")));
    if objects.len() != sent.len() {
        return Err(format!("returned {} objects, expected {}", objects.len(), sent.len()));
    }
    for (index, (object, original)) in objects.iter_mut().zip(sent).enumerate() {
        adopt(object, original, review.str_at("request.desiredAPIVersion"))
            .map_err(|fault| format!("returned invalid converted object at index {index}: {fault}"))?;
    }
    Ok(objects)
}

/// Checks that `object` is still the original, and undoes any change to its metadata but for labels and annotations.
fn adopt(object: &mut Value, original: &Value, api_version: &str) -> Result<(), String> {
    for (what, path, wanted) in [("groupVersion", "apiVersion", api_version), ("kind", "kind", original.str_at("kind"))]
    {
        if object.str_at(path) != wanted {
            return Err(format!("invalid {what} (expected {wanted}, received {})", object.str_at(path)));
        }
    }
    let (given, mut metadata) = (object.at("metadata"), original.at("metadata").clone());
    if !given.is_object() {
        return Err("missing metadata in converted object".into());
    }
    if let Some(key) = ["name", "namespace", "uid"].into_iter().find(|key| given.str_at(key) != metadata.str_at(key)) {
        return Err(format!("must have the same {key}: {} != {}", metadata.str_at(key), given.str_at(key)));
    }
    for key in ["labels", "annotations"] {
        let map = given.at(key);
        if map == metadata.at(key) {
            continue;
        }
        if !(map.is_null() || map.as_object().is_some_and(|map| map.values().all(Value::is_string))) {
            return Err(format!("invalid metadata.{key}: must be a map of strings"));
        }
        let errors = keelson_kinds::validation::metadata::validate_embedded(&json!({"name": "a", key: map}));
        errors.into_result().map_err(|errors| format!("invalid metadata: {errors}"))?;
        metadata.copy_from(given, key);
    }
    object.set_at("metadata", metadata);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_faulty_answer_is_refused() {
        let object = |version| json!({"apiVersion": version, "kind": "A", "metadata": {"name": "a", "uid": "1"}});
        let mut review = json!({"kind": KIND, "apiVersion": "apiextensions.k8s.io/v1"});
        let mut good = review.clone();
        review.set_at("request", json!({"uid": "u", "desiredAPIVersion": "a.b/v2", "objects": [object("a.b/v1")]}));
        let objects = [object("a.b/v2")];
        good.set_at("response", json!({"uid": "u", "result": {"status": "Success"}, "convertedObjects": objects}));
        #[rustfmt::skip]
        let cases = [
            ("uid",              json!("other"),               "expected response.uid"),
            ("result",           json!({"message": "broken"}), "broken"),
            ("result",           json!({}),                    "not 'Success'"),
            ("convertedObjects", json!([]),                    "returned 0 objects"),
            ("convertedObjects", json!([7]),                   "invalid groupVersion"),
            (".kind",            json!("B"),                   "invalid kind"),
            (".metadata",        json!(null),                  "missing metadata"),
            (".metadata.uid",    json!("2"),                   "same uid"),
            (".metadata.labels", json!({"a": 1}),              "map of strings"),
            (".metadata.labels", json!({"a": "?"}),            "invalid metadata"),
        ];
        for (path, value, fault) in cases {
            let mut answer = good.clone();
            match path.strip_prefix('.') {
                Some(path) => answer["response"]["convertedObjects"][0].set_at(path, value),
                None => answer["response"].set_at(path, value),
            }
            assert!(converted_objects(&review, answer).unwrap_err().contains(fault), "{fault}");
        }

        good["response"]["convertedObjects"][0].set_at("metadata.finalizers", json!(["a.b/c"]));
        assert_eq!(converted_objects(&review, good).unwrap(), objects);
    }
}
