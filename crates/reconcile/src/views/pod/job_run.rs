//! What is read of a Job's pod beyond what is read of every pod.

use compact_str::CompactString;
use jiff::Timestamp;
use serde::Deserialize;

use super::{Annotations, PodPhase, Status};
use crate::Annotated;

/// One pod's part in its Job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobRun {
    /// Its completion index, in an Indexed Job.
    pub index: Option<i64>,
    /// How many earlier pods of its index failed and were counted.
    pub earlier_failures: u32,
    /// How many failed and were ignored by the failure policy.
    pub ignored_failures: u32,
    /// The restarts of all its containers together.
    pub restarts: u32,
    /// When it stopped working, as far as its status tells.
    pub ended: Option<Timestamp>,
    /// Once it has failed: each container that did not exit with 0, and its code. Init containers come last.
    pub exit_codes: Box<[(CompactString, i32)]>,
    /// Once it has failed: the type and status of each condition.
    pub conditions: Box<[(CompactString, CompactString)]>,
}

#[derive(Default, Deserialize)]
pub(super) struct ContainerState {
    terminated: Option<Terminated>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Terminated {
    exit_code: i32,
    finished_at: Option<Timestamp>,
}

impl JobRun {
    /// `None` unless a Job controls the pod.
    pub(super) fn read(metadata: &Annotated<Annotations>, status: &Status) -> Option<Box<Self>> {
        metadata.meta.controller().filter(|controller| controller.kind == "Job")?;
        let containers = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let ends: Option<Vec<_>> =
            containers().map(|container| container.state.terminated.as_ref()?.finished_at).collect();
        let unready_since = || {
            let unready = status.conditions.iter().find(|ready| ready.r#type == "Ready" && ready.status == "False")?;
            unready.last_transition_time.as_ref()?.parse().ok()
        };
        let annotations = &metadata.annotations;
        let mut run = Self {
            index: annotations.completion_index.parse::<u32>().ok().map(i64::from),
            earlier_failures: annotations.index_failures.parse().unwrap_or_default(),
            ignored_failures: annotations.ignored_index_failures.parse().unwrap_or_default(),
            restarts: containers().map(|container| container.restart_count.unsigned_abs()).fold(0, u32::saturating_add),
            ended: ends.into_iter().flatten().max().or_else(unready_since),
            ..Self::default()
        };
        if status.phase == PodPhase::Failed {
            let codes = containers()
                .filter_map(|container| Some((container.name.clone(), container.state.terminated.as_ref()?.exit_code)));
            run.exit_codes = codes.filter(|(_, code)| *code != 0).collect();
            run.conditions = status.conditions.iter().map(|each| (each.r#type.clone(), each.status.clone())).collect();
        }
        Some(Box::new(run))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::PodView;
    use super::*;

    #[test]
    fn only_the_pods_of_jobs_carry_their_outcome() {
        let ended = |name: &str, code: i32, minute: i32| {
            let end = json!({"exitCode": code, "finishedAt": format!("1970-01-01T00:0{minute}:00Z")});
            json!({"name": name, "restartCount": 2, "state": {"terminated": end}})
        };
        let read = |kind: &str| {
            let annotations = json!({"batch.kubernetes.io/job-completion-index": "4",
                "batch.kubernetes.io/job-index-failure-count": "1"});
            let pod = json!({
                "metadata": {"annotations": annotations, "ownerReferences": [{"kind": kind, "controller": true}]},
                "spec": {},
                "status": {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}],
                    "initContainerStatuses": [ended("side", 0, 2)], "containerStatuses": [ended("main", 42, 1)]},
            });
            serde_json::from_str::<PodView>(&pod.to_string()).unwrap().job_run
        };
        let expected = JobRun {
            index: Some(4),
            earlier_failures: 1,
            ignored_failures: 0,
            restarts: 4,
            ended: Timestamp::from_second(120).ok(),
            exit_codes: [("main".into(), 42)].into(),
            conditions: [("DisruptionTarget".into(), "True".into())].into(),
        };
        assert_eq!((read("Job"), read("ReplicaSet")), (Some(Box::new(expected)), None));
    }
}
