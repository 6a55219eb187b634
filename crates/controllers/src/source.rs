//! Views that keep their object's JSON, so that a controller can write it back without losing unknown fields.

use std::ops::Deref;

use keelson_client::{Client, Reply, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Meta, View};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// The view `T`, and the JSON that it was read from. Too heavy for resources as numerous as pods.
#[derive(Debug)]
pub struct Sourced<T> {
    view: T,
    json: Box<RawValue>,
}

impl<T: View> Sourced<T> {
    /// A tree to edit and send as a replacement. Its resourceVersion makes that fail if the object has changed.
    pub fn for_update(&self) -> Result<Value> {
        for_update(&self.json, &T::RESOURCE)
    }

    /// Replaces the object's status, unless the object has changed.
    pub async fn replace_status(&self, client: &Client, status: Value) -> Result<Reply> {
        let (mut object, meta) = (self.for_update()?, self.view.meta());
        object.set_at("status", status);
        client.api(&T::RESOURCE, &meta.namespace).subresource("status").replace(&meta.name, &object).await
    }
}

fn for_update(json: &RawValue, resource: &Resource) -> Result<Value> {
    let mut object: Value = serde_json::from_str(json.get())?;
    // The items of a list do not name their type, and the server keeps managed fields that are left out.
    object.set_at("apiVersion", &*resource.api_version);
    object.set_at("kind", &*resource.kind);
    object.remove_at("metadata.managedFields");
    Ok(object)
}

impl<T> Deref for Sourced<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.view
    }
}

impl<T: View> View for Sourced<T> {
    const RESOURCE: Resource = T::RESOURCE;

    fn meta(&self) -> &Meta {
        self.view.meta()
    }
}

impl<'de, T: View> Deserialize<'de> for Sourced<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        Ok(Self { view: serde_json::from_str(json.get()).map_err(D::Error::custom)?, json })
    }
}
