//! Refuses a resize that the pod's node could never carry out.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use keelson_rules::{PodNeeds, Resources};
use serde::Deserialize;
use serde_json::Value;

use crate::{Operation, Plugin, Request};

pub struct PodResizeValidator;

#[async_trait]
impl Plugin for PodResizeValidator {
    fn handles(&self, request: &Request<'_>) -> bool {
        (request.operation, request.resource, request.subresource) == (Operation::Update, "pods", "resize")
    }

    async fn validate(&self, request: &Request<'_>, pod: &Value) -> Result<(), Status> {
        let name = pod.str_at("spec.nodeName");
        if name.is_empty() || request.old.is_some_and(|old| old.at("spec") == pod.at("spec")) {
            return Ok(());
        }
        let node = request.cluster.get("nodes", "", name);
        let node = node.ok_or_else(|| request.forbid(pod, format_args!("node {name:?} not found")))?;
        let refuse = |cause, why: String| Err(request.forbid(pod, why).with_cause(cause, "", ""));
        if let Some(system) = node.label("kubernetes.io/os").filter(|&system| system != "linux") {
            let why = format!("pod resize is only supported on linux nodes, node {name:?} is {system:?}");
            return refuse("UnsupportedPlatform", why);
        }
        let wanted = PodNeeds::deserialize(pod.at("spec")).map_err(Status::internal)?.requests;
        let room = Resources::deserialize(node.at("status.allocatable")).unwrap_or_default();
        let short: Vec<_> = (["cpu", "memory"].into_iter().filter(|it| wanted.get(it) > room.get(it)))
            .map(|it| format!("{it}, requested: {}, allocatable: {}", wanted.get(it), room.get(it)))
            .collect();
        if short.is_empty() {
            return Ok(());
        }
        refuse("NodeCapacity", format!("node didn't have enough allocatable resources: {}", short.join("; ")))
    }
}
