//! The `batch` group: Job and CronJob.

mod cron_job;
mod job;
mod job_spec;
mod job_status;

use crate::Resource;

const V1: (&str, &str) = ("batch", "v1");

pub const RESOURCES: &[Resource] = &[cron_job::RESOURCE, job::RESOURCE];

#[cfg(test)]
fn example() -> serde_json::Value {
    let pod = serde_json::json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": "perl"}]});
    serde_json::json!({"spec": {"template": {"spec": pod}}})
}
