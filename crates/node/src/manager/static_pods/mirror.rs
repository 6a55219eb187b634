//! Keeps one mirror pod in the API for each static pod, and no other.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::{DeleteOptions, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Backoff, Cache, Meta, OwnerReference};
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};

use super::StaticPods;
use crate::context::Context;
use crate::pod::{MIRROR_ANNOTATION, Pod};
use crate::worker::Message;

const RETRY: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };
const LASTING_FAILURE: u32 = 5;

/// `pods` are those that the API has on this node.
pub async fn keep_mirrors(context: &Context, pods: &Cache<Pod>, mut running: watch::Receiver<StaticPods>) {
    let record = context.record.wait().await;
    pods.synced().await;
    let changed = Arc::new(Notify::new());
    let notify = changed.clone();
    pods.subscribe(move |old, new| {
        if old.into_iter().chain(new).any(|pod| mirrored_uid(pod).is_some()) {
            notify.notify_one();
        }
    });
    let mut failures = 0;
    loop {
        let static_pods = running.borrow_and_update().clone();
        let mut results = Vec::new();
        for mirror in pods.all().iter().filter(|pod| mirrored_uid(pod).is_some()) {
            if !static_pods.iter().any(|pod| shows(mirror, pod)) {
                results.push((mirror.metadata.key(), delete(context, &mirror.metadata).await));
            }
        }
        let node = record.get("", &context.config.name);
        for pod in &static_pods {
            let mirror = pods.get(&pod.metadata.namespace, &pod.metadata.name).filter(|mirror| shows(mirror, pod));
            if mirror.is_none() {
                results.push((pod.metadata.key(), create(context, pod, node.as_ref().map(|it| &it.metadata)).await));
            }
            context.tell(&pod.metadata.uid, Message::Mirrored(mirror));
        }
        let failure = results.into_iter().find_map(|(key, result)| Some((key, result.err()?)));
        failures = if failure.is_some() { failures + 1 } else { 0 };
        if let Some((key, error)) = failure.filter(|_| failures == LASTING_FAILURE) {
            tracing::warn!("cannot update the mirror pod {key}, still trying: {error}");
        }
        tokio::select! {
            () = changed.notified() => {}
            Ok(()) = running.changed() => {}
            () = tokio::time::sleep(RETRY.delay(failures)), if failures > 0 => {}
        }
    }
}

fn mirrored_uid(pod: &Pod) -> Option<&str> {
    pod.annotations.get(MIRROR_ANNOTATION)
}

/// Deleting a mirror does nothing to its pod, so one that is being deleted is replaced.
fn shows(mirror: &Pod, pod: &Pod) -> bool {
    mirror.metadata.key() == pod.metadata.key()
        && mirrored_uid(mirror) == Some(&pod.metadata.uid)
        && !mirror.is_deleted()
}

async fn create(context: &Context, pod: &Pod, node: Option<&Meta>) -> Result<()> {
    let mut mirror: Value = serde_json::from_str(&pod.json).unwrap_or_default();
    mirror.remove_at("metadata.uid");
    mirror.ensure_object("metadata.annotations").insert(MIRROR_ANNOTATION.into(), json!(pod.metadata.uid));
    if let Some(node) = node {
        // A node may not block the deletion of its owner.
        let mut owner = json!(OwnerReference::controller(&Resource::NODES, node));
        owner.remove_at("blockOwnerDeletion");
        mirror.set_at("metadata.ownerReferences", json!([owner]));
    }
    context.client.api(&Resource::PODS, &pod.metadata.namespace).create(&mirror).await.map(drop)
}

async fn delete(context: &Context, mirror: &Meta) -> Result<()> {
    let options = DeleteOptions { grace_period_seconds: Some(0), ..DeleteOptions::with_uid(&mirror.uid) };
    match context.client.api(&Resource::PODS, &mirror.namespace).delete(&mirror.name, &options).await {
        Err(error) if error.is_not_found() => Ok(()),
        result => result.map(drop),
    }
}
