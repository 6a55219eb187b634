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
        let Some(node) = request.cluster.get("nodes", "", name) else { return Ok(Mutation::Unchanged) };
        let mut outcome = Mutation::Unchanged;
        for (key, value) in COPIED.into_iter().filter_map(|key| Some((key, node.label(key)?))) {
            object.ensure_object("metadata.labels").insert(key.to_owned(), value.into());
            outcome = Mutation::Changed;
        }
        Ok(outcome)
    }
}
