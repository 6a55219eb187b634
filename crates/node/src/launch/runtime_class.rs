//! Finds the handler that a pod's RuntimeClass names.

use keelson_client::Resource;
use serde::Deserialize;

use crate::context::Context;
use crate::pod::Pod;

const CLASSES: Resource = Resource::cluster("node.k8s.io/v1", "runtimeclasses", "RuntimeClass");

#[derive(Deserialize)]
struct RuntimeClass {
    handler: String,
}

/// Empty for the runtime's default. Few pods have a class, so it is read when needed rather than watched.
pub async fn handler(context: &Context, pod: &Pod) -> Result<String, String> {
    let name = &pod.spec.runtime_class_name;
    if name.is_empty() {
        return Ok(String::new());
    }
    let reply = context.client.api(&CLASSES, "").get(name).await;
    match reply.and_then(|reply| reply.json::<RuntimeClass>()) {
        Ok(class) => Ok(class.handler),
        Err(error) => Err(format!("cannot read RuntimeClass {name:?}: {error}")),
    }
}
