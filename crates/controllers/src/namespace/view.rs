//! What is read of a Namespace.

use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use serde::Deserialize;

use crate::condition::Conditions;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub finalizers: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub conditions: Conditions,
}

impl View for Namespace {
    const RESOURCE: Resource = Resource::NAMESPACES;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
