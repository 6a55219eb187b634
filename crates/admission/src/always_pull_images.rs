//! Makes every container pull its image, so that a pod cannot use a private image that another pod left on the node.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

const LISTS: [&str; 3] = ["spec.initContainers", "spec.containers", "spec.ephemeralContainers"];
const ALWAYS: &str = "Always";

pub struct AlwaysPullImages;

#[async_trait]
impl Plugin for AlwaysPullImages {
    fn handles(&self, request: &Request<'_>) -> bool {
        matches!(request.operation, Operation::Create | Operation::Update)
            && request.resource == "pods"
            && matches!(request.subresource, "" | "ephemeralcontainers")
    }

    async fn mutate(&self, request: &Request<'_>, pod: &mut Value) -> Result<Mutation, Status> {
        let lax = lax_policies(request, pod);
        for (list, index, field) in &lax {
            pod.items_at_mut(list)[*index].set_at(field, ALWAYS);
        }
        Ok(Mutation::when(!lax.is_empty()))
    }

    async fn validate(&self, request: &Request<'_>, pod: &Value) -> Result<(), Status> {
        let Some((list, index, field)) = lax_policies(request, pod).into_iter().next() else { return Ok(()) };
        let given = pod.items_at(list)[index].str_at(field);
        let why = format!("{list}[{index}].{field}: Unsupported value: {given:?}: supported values: {ALWAYS:?}");
        Err(request.forbid(pod, why))
    }
}

/// The pull policies that must become `Always`, each as a list, an index in it and a field.
fn lax_policies(request: &Request<'_>, pod: &Value) -> Vec<(&'static str, usize, &'static str)> {
    let is_debugging = !request.subresource.is_empty();
    let adds_no_image = |old| images(pod).all(|image| images(old).any(|known| known == image));
    if !is_debugging && request.old.is_some_and(adds_no_image) {
        return Vec::new();
    }
    let mut lax = Vec::new();
    for list in if is_debugging { &LISTS[2..] } else { &LISTS[..] } {
        // An ephemeral container cannot change once it is there.
        let fixed = request.old.filter(|_| is_debugging).map_or(&[][..], |old| old.items_at(list));
        for (index, container) in pod.items_at(list).iter().enumerate() {
            if container.str_at("imagePullPolicy") != ALWAYS && !fixed.contains(container) {
                lax.push((*list, index, "imagePullPolicy"));
            }
        }
    }
    for (index, volume) in pod.items_at("spec.volumes").iter().enumerate().filter(|_| !is_debugging) {
        if !volume.at("image").is_null() && volume.str_at("image.pullPolicy") != ALWAYS {
            lax.push(("spec.volumes", index, "image.pullPolicy"));
        }
    }
    lax
}

fn images(pod: &Value) -> impl Iterator<Item = &str> {
    LISTS.iter().flat_map(|list| pod.items_at(list)).map(|container| container.str_at("image"))
}
