//! Copies a node's zone and region to the pods that are placed on it, for the downward API.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

const COPIED: [&str; 2] = ["topology.kubernetes.io/region", "topology.kubernetes.io/zone"];

pub struct PodTopologyLabels;

#[async_trait]
impl Plugin for PodTopologyLabels {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.operation == Operation::Create
            && matches!((request.resource, request.subresource), ("pods", "" | "binding") | ("bindings", ""))
    }

    // A Binding passes its labels on to its pod.
    async fn mutate(&self, request: &Request<'_>, object: &mut Value) -> Result<Mutation, Status> {
        let name = object.str_at(if request.is(Operation::Create, "pods") { "spec.nodeName" } else { "target.name" });
        let labels = COPIED.map(|key| Some((key.to_owned(), request.cluster.label("nodes", name, key)?.into())));
        if labels.iter().all(Option::is_none) {
            return Ok(Mutation::Unchanged);
        }
        object.ensure_object("metadata.labels").extend(labels.into_iter().flatten());
        Ok(Mutation::Changed)
    }
}
