//! What is read of a Job.

use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_client::Resource;
use keelson_primitives::Selector;
use keelson_reconcile::views::PodView;
use keelson_reconcile::{Meta, View};
use serde::{Deserialize, Serialize};

use super::policy::{FailurePolicy, SuccessPolicy};
use crate::condition::{Condition, Conditions};
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

/// Keeps a pod until its Job has counted it.
pub const TRACKING_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

pub const COMPLETE: &str = "Complete";
pub const FAILED: &str = "Failed";
/// The Job will be complete once its pods have ended.
pub const SUCCEEDING: &str = "SuccessCriteriaMet";
/// The Job will have failed once its pods have ended.
pub const FAILING: &str = "FailureTarget";
pub const SUSPENDED: &str = "Suspended";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Job {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub parallelism: i64,
    /// Without it, the pods share a work queue, and the first to succeed has found it empty.
    pub completions: Option<i64>,
    pub completion_mode: CompactString,
    pub active_deadline_seconds: Option<i64>,
    pub backoff_limit: i64,
    pub backoff_limit_per_index: Option<u32>,
    pub max_failed_indexes: Option<i64>,
    pub pod_failure_policy: Option<FailurePolicy>,
    pub success_policy: SuccessPolicy,
    pub pod_replacement_policy: CompactString,
    pub suspend: bool,
    pub managed_by: Option<CompactString>,
    pub ttl_seconds_after_finished: Option<i64>,
    pub selector: Selector,
    pub template: Template,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Timestamp>,
    pub active: i64,
    pub succeeded: i64,
    pub failed: i64,
    pub ready: Option<i64>,
    pub terminating: Option<i64>,
    pub completed_indexes: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_indexes: Option<String>,
    #[serde(rename = "uncountedTerminatedPods")]
    pub uncounted: Uncounted,
}

/// The uids of pods that have ended, and move to the counters once their finalizer is gone.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Uncounted {
    pub succeeded: Vec<CompactString>,
    pub failed: Vec<CompactString>,
}

impl Job {
    /// Its `Complete` or `Failed` condition.
    pub fn ending(&self) -> Option<&Condition> {
        self.status.holding(COMPLETE).or_else(|| self.status.holding(FAILED))
    }

    /// Whether `spec.managedBy` leaves it to another controller.
    pub fn is_managed_elsewhere(&self) -> bool {
        self.spec.managed_by.as_ref().is_some_and(|manager| manager != "kubernetes.io/job-controller")
    }
}

impl Spec {
    pub fn is_indexed(&self) -> bool {
        self.completion_mode == "Indexed"
    }

    /// Whether a pod that is being deleted is neither failed nor replaced until it has ended.
    pub fn awaits_terminating(&self) -> bool {
        self.pod_replacement_policy == "Failed" || self.pod_failure_policy.is_some()
    }
}

impl Status {
    /// The condition of this type, if it is true.
    pub fn holding(&self, kind: &str) -> Option<&Condition> {
        self.conditions.get(kind).filter(|condition| condition.status == "True")
    }

    /// Moves active pods that were just deleted to the terminating ones.
    pub fn note_deleted(&mut self, pods: &[Arc<PodView>]) {
        let were_ready = pods.iter().filter(|pod| pod.is_ready()).count() as i64;
        self.active -= pods.len() as i64;
        self.ready = self.ready.map(|ready| ready - were_ready);
        self.terminating = self.terminating.map(|terminating| terminating + pods.len() as i64);
    }
}

impl View for Job {
    const RESOURCE: Resource = Resource::namespaced("batch/v1", "jobs", "Job");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl Owner for Sourced<Job> {
    const FINALIZER: Option<&'static str> = Some(TRACKING_FINALIZER);

    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}
