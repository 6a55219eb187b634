//! What is read of a ReplicaSet.

use std::collections::BTreeMap;

use keelson_client::Resource;
use keelson_primitives::Selector;
use keelson_reconcile::{Annotated, Meta, View};
use serde::{Deserialize, Serialize};

use crate::condition::Conditions;
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

/// The condition of a ReplicaSet that cannot create or delete pods. Its Deployment repeats it.
pub const REPLICA_FAILURE: &str = "ReplicaFailure";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ReplicaSet {
    pub metadata: Annotated<BTreeMap<String, String>>,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: i32,
    pub min_ready_seconds: i32,
    pub selector: Selector,
    pub template: Template,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub replicas: i32,
    pub fully_labeled_replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminating_replicas: Option<i32>,
    pub conditions: Conditions,
}

impl View for ReplicaSet {
    const RESOURCE: Resource = Resource::REPLICA_SETS;

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Owner for Sourced<ReplicaSet> {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}
