//! The objects of the workload controllers, apart from what those controllers do.

use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, TIME, api_server, condition, template, with};
use crate::lifecycle::Kind;

fn running(image: &str) -> Value {
    json!({"spec": {"selector": {"matchLabels": {"app": "sample"}}, "template": template(image)}})
}

fn replicated() -> Value {
    with(running(IMAGE), &json!({"spec": {"replicas": 1}}))
}

/// Runs every verb on a kind of the apps group, and on its status.
fn exercise<'a>(kind: &'a Kind<'a>) -> &'a Kind<'a> {
    kind.lives_with(running(OTHER_IMAGE), running(IMAGE)).has_status(condition("Patched"), condition("Updated"))
}

/// Covers: should validate Deployment Status endpoints
#[test]
fn deployments() {
    exercise(&Kind::new(&api_server(), "apps/v1", "deployments", replicated())).scales();
}

/// Covers: should list and delete a collection of ReplicaSets
/// Covers: should validate Replicaset Status endpoints
#[test]
fn replica_sets() {
    exercise(&Kind::new(&api_server(), "apps/v1", "replicasets", replicated())).scales();
}

/// Covers: should list, patch and delete a collection of StatefulSets
/// Covers: should validate Statefulset Status endpoints
/// Covers: [StatefulSetBasic] should have a working scale subresource
#[test]
fn stateful_sets() {
    exercise(&Kind::new(&api_server(), "apps/v1", "statefulsets", replicated())).scales();
}

/// Covers: should list and delete a collection of DaemonSets
/// Covers: should verify changes to a daemon set status
#[test]
fn daemon_sets() {
    exercise(&Kind::new(&api_server(), "apps/v1", "daemonsets", running(IMAGE)));
}

/// Covers: should test the lifecycle of a ReplicationController
/// Covers: should get and update a ReplicationController scale
#[test]
fn replication_controllers() {
    let of = |image: &str| json!({"spec": {"replicas": 1, "selector": {"app": "sample"}, "template": template(image)}});
    Kind::new(&api_server(), "v1", "replicationcontrollers", of(IMAGE))
        .lives_with(of(OTHER_IMAGE), of(IMAGE))
        .has_status(condition("Patched"), condition("Updated"))
        .scales();
}

fn suspended_job() -> Value {
    json!({"spec": {"suspend": true, "template": with(template(IMAGE), &json!({"spec": {"restartPolicy": "Never"}}))}})
}

/// Covers: should manage the lifecycle of a job
#[test]
fn jobs() {
    Kind::new(&api_server(), "batch/v1", "jobs", suspended_job())
        .lives()
        .has_status(condition("Patched"), condition("Updated"));
}

/// Covers: should support CronJob API operations
#[test]
fn cron_jobs() {
    let at = |schedule: &str| json!({"spec": {"schedule": schedule, "suspend": true, "jobTemplate": suspended_job()}});
    let scheduled = |time: &str| json!({"status": {"lastScheduleTime": time}});
    Kind::new(&api_server(), "batch/v1", "cronjobs", at("1 * * * *"))
        .lives_with(at("2 * * * *"), at("3 * * * *"))
        .has_status(scheduled(TIME), scheduled("2024-06-07T08:09:10Z"));
}

/// Covers: should create a PodDisruptionBudget
/// Covers: should list and delete a collection of PodDisruptionBudgets
/// Covers: should update/patch PodDisruptionBudget status
#[test]
fn pod_disruption_budgets() {
    let keeping =
        |least: Value| json!({"spec": {"minAvailable": least, "selector": {"matchLabels": {"app": "sample"}}}});
    Kind::new(&api_server(), "policy/v1", "poddisruptionbudgets", keeping(json!("1%")))
        .lives_with(keeping(json!(2)), keeping(json!("3%")))
        .has_status(condition("Patched"), condition("Updated"));
}
