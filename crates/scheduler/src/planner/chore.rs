//! The writes of preemption and of groups, which concern objects other than a waiting pod.

use std::sync::Arc;

use keelson_client::{Client, DeleteOptions, Patch, Resource, Result};
use keelson_primitives::{JsonExt, time};
use keelson_reconcile::views::{PodGroupView, PodView};
use keelson_reconcile::{ObjectRef, Recorder, View};
use serde_json::json;

use super::groups::SCHEDULED;
use super::preemption::Seat;

const DISRUPTION: &str = "DisruptionTarget";
const PREEMPTION: &str = "PreemptionByScheduler";

/// A condition of a PodGroup.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupCondition {
    pub kind: &'static str,
    pub holds: bool,
    reason: &'static str,
    message: String,
}

impl GroupCondition {
    pub fn scheduled(holds: bool, message: &str) -> Self {
        let reason = if holds { "Scheduled" } else { "Unschedulable" };
        Self { kind: SCHEDULED, holds, reason, message: message.into() }
    }

    pub fn preempted(by: &PodView) -> Self {
        Self { kind: DISRUPTION, holds: true, reason: PREEMPTION, message: why_preempted(by) }
    }
}

#[derive(Clone)]
pub enum Task {
    /// Deletes a pod to make room.
    Evict(Seat),
    Report(Arc<PodGroupView>, GroupCondition),
}

/// A task that is done on behalf of a pod, and repeated until it succeeds or has lost its point.
#[derive(Clone)]
pub struct Chore {
    pub pod: Arc<PodView>,
    pub task: Task,
    pub failures: u32,
}

impl Chore {
    pub async fn perform(&self, client: &Client, recorder: Option<&Recorder>) -> Result<()> {
        let outcome = match &self.task {
            Task::Evict(victim) => evict(client, recorder, victim, &self.pod).await,
            Task::Report(group, condition) => report(client, group, condition).await,
        };
        outcome.or_else(|error| if error.is_not_found() { Ok(()) } else { Err(error) })
    }
}

fn why_preempted(by: &PodView) -> String {
    format!("{}: preempting to accommodate a higher priority pod", by.needs.scheduler_name)
}

async fn evict(client: &Client, recorder: Option<&Recorder>, victim: &Seat, by: &PodView) -> Result<()> {
    let meta = &victim.pod.meta;
    let condition = json!({
        "type": DISRUPTION, "status": "True", "reason": PREEMPTION, "message": why_preempted(by),
        "observedGeneration": meta.generation, "lastTransitionTime": time::now(),
    });
    // The uid spares a later pod of the same name.
    let patch = json!({"metadata": {"uid": meta.uid}, "status": {"conditions": [condition]}});
    let pods = || client.api(&Resource::PODS, &meta.namespace);
    pods().subresource("status").patch(&meta.name, Patch::Strategic, &patch).await?;
    pods().delete(&meta.name, &DeleteOptions::with_uid(&meta.uid)).await?;
    let message = format!("Preempted by pod {} on node {}", by.meta.uid, victim.node);
    recorder.inspect(|recorder| recorder.normal(ObjectRef::of(&*victim.pod), "Preempted", message));
    Ok(())
}

async fn report(client: &Client, group: &PodGroupView, condition: &GroupCondition) -> Result<()> {
    let GroupCondition { kind, holds, reason, message } = condition;
    let status = if *holds { "True" } else { "False" };
    let unchanged = group.conditions.iter().find(|old| old.str_at("type") == *kind && old.str_at("status") == status);
    let since = unchanged.map_or_else(|| time::now().into(), |old| old.at("lastTransitionTime").clone());
    let condition =
        json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": since});
    let mut patch = json!({"metadata": {"uid": group.meta.uid}, "status": {"conditions": [condition]}});
    if !holds {
        // The version keeps a late failure from landing on a group that has since been placed.
        patch["metadata"]["resourceVersion"] = group.meta.resource_version.to_string().into();
    }
    let api = client.api(&PodGroupView::RESOURCE, &group.meta.namespace).subresource("status");
    api.patch(&group.meta.name, Patch::Strategic, &patch).await.map(drop)
}
