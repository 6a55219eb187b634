//! What is read of a CronJob.

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use serde::{Deserialize, Serialize};

use crate::job::view::Job;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct CronJob {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub schedule: String,
    pub time_zone: Option<String>,
    pub starting_deadline_seconds: Option<i64>,
    pub concurrency_policy: Concurrency,
    pub suspend: bool,
    pub successful_jobs_history_limit: Option<usize>,
    pub failed_jobs_history_limit: Option<usize>,
}

/// What happens when a run falls due before the last has finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Concurrency {
    #[default]
    Allow,
    Forbid,
    Replace,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub active: Vec<ActiveJob>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_schedule_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_successful_time: Option<Timestamp>,
}

/// An entry of `status.active`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ActiveJob {
    api_version: CompactString,
    kind: CompactString,
    namespace: CompactString,
    pub name: CompactString,
    pub uid: CompactString,
    resource_version: String,
}

impl ActiveJob {
    pub fn new(job: &Meta) -> Self {
        Self {
            api_version: Job::RESOURCE.api_version.as_ref().into(),
            kind: Job::RESOURCE.kind.as_ref().into(),
            namespace: job.namespace.clone(),
            name: job.name.clone(),
            uid: job.uid.clone(),
            resource_version: job.resource_version.to_string(),
        }
    }
}

impl View for CronJob {
    const RESOURCE: Resource = Resource::namespaced("batch/v1", "cronjobs", "CronJob");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
