//! Sets one condition of a pod, leaving the rest of its status to its node.

use futures_util::future::BoxFuture;
use keelson_client::{Client, Patch, Reply, Resource, Result};
use keelson_primitives::time;
use keelson_reconcile::views::PodView;
use serde_json::json;

/// Fails if another pod has taken the name.
pub fn set_condition(
    client: &Client,
    pod: &PodView,
    kind: &str,
    status: &str,
    reason: &str,
    message: &str,
) -> BoxFuture<'static, Result<Reply>> {
    let condition = json!({
        "type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": time::now(),
    });
    let patch = json!({"metadata": {"uid": pod.meta.uid}, "status": {"conditions": [condition]}});
    let api = client.api(&Resource::PODS, &pod.meta.namespace).subresource("status");
    api.patch(&pod.meta.name, Patch::Strategic, &patch)
}
