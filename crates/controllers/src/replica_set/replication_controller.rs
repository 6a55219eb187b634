//! A ReplicationController, read as the ReplicaSet that it is in all but its selector's form.

use keelson_client::Resource;
use keelson_primitives::{Labels, Selector};
use keelson_reconcile::{Annotated, Meta, View};
use serde::Deserialize;

use super::Replicator;
use super::view::{ReplicaSet, Spec, Status};
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

#[derive(Deserialize)]
#[serde(from = "Fields")]
pub struct ReplicationController(ReplicaSet);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    metadata: Meta,
    spec: SpecFields,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecFields {
    replicas: i32,
    min_ready_seconds: i32,
    selector: Labels,
    template: Template,
}

impl From<Fields> for ReplicationController {
    fn from(Fields { metadata, spec, status }: Fields) -> Self {
        let SpecFields { replicas, min_ready_seconds, selector, template } = spec;
        Self(ReplicaSet {
            metadata: Annotated { meta: metadata, ..Annotated::default() },
            spec: Spec { replicas, min_ready_seconds, selector: Selector::from_map(&selector), template },
            status,
        })
    }
}

impl View for ReplicationController {
    const RESOURCE: Resource = Resource::namespaced("v1", "replicationcontrollers", "ReplicationController");

    fn meta(&self) -> &Meta {
        self.0.meta()
    }
}

impl Owner for Sourced<ReplicationController> {
    fn selector(&self) -> &Selector {
        &self.as_set().spec.selector
    }
}

impl Replicator for ReplicationController {
    const CONTROLLER: &'static str = "the ReplicationController controller";
    const QUEUE: &'static str = "replicationmanager";

    fn as_set(&self) -> &ReplicaSet {
        &self.0
    }
}
