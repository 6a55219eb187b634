//! CronJobs. Each run is one that was missed minutes ago, so no test waits for the clock.

use jiff::{SignedDuration, Timestamp};
use keelson_e2e::{Scene, becomes, until};
use keelson_primitives::{JsonExt, time};
use serde_json::json;

use crate::fixtures::{IMAGE, control_plane, names, template, with};

/// A CronJob whose Jobs never end, as no scheduler picks up their pods.
struct CronJob {
    scene: Scene,
    path: String,
}

fn minutes_ago(minutes: i64) -> Timestamp {
    Timestamp::now() - SignedDuration::from_mins(minutes)
}

impl CronJob {
    /// Creates it suspended, with its last run an hour ago.
    #[track_caller]
    fn new(policy: &str) -> Self {
        let scene = control_plane();
        let pod = with(template(IMAGE), &json!({"spec": {"restartPolicy": "Never"}}));
        let spec = json!({"schedule": "* * * * *", "timeZone": "UTC", "suspend": true, "concurrencyPolicy": policy,
            "jobTemplate": {"spec": {"template": pod}}});
        scene.api.create(&scene.path("batch/v1", "cronjobs"), &json!({"metadata": {"name": "tick"}, "spec": spec}));
        let path = scene.path("batch/v1", "cronjobs/tick");
        let status = json!({"status": {"lastScheduleTime": time::format(minutes_ago(60))}});
        scene.api.patch(&format!("{path}/status"), &status);
        Self { scene, path }
    }

    /// Resumes it with an hourly schedule that last came round so long ago. Returns the name of that run's Job.
    #[track_caller]
    fn fall_due(&self, minutes: i64) -> String {
        let minute = minutes_ago(minutes).as_second() / 60;
        let spec = json!({"schedule": format!("{} * * * *", minute % 60), "suspend": false});
        self.scene.api.patch(&self.path, &json!({"spec": spec}));
        format!("tick-{minute}")
    }

    fn jobs(&self) -> Vec<String> {
        names(&self.scene.api, &self.scene.path("batch/v1", "jobs"))
    }

    /// Waits until exactly these Jobs exist, and are listed as active.
    #[track_caller]
    fn runs(&self, jobs: &[&str]) {
        let active = || -> Vec<String> {
            let cron_job = self.scene.api.get(&self.path);
            cron_job.items_at("status.active").iter().map(|job| job.str_at("name").to_owned()).collect()
        };
        becomes(active, jobs);
        becomes(|| self.jobs(), jobs);
    }
}

/// Covers: should schedule multiple jobs concurrently
#[test]
fn runs_may_overlap() {
    let cron_job = CronJob::new("Allow");
    let first = cron_job.fall_due(20);
    cron_job.runs(&[&first]);
    cron_job.runs(&[&first, &cron_job.fall_due(10)]);
}

/// Covers: should replace jobs when ReplaceConcurrent
#[test]
fn a_run_replaces_the_last() {
    let cron_job = CronJob::new("Replace");
    cron_job.runs(&[&cron_job.fall_due(20)]);
    cron_job.runs(&[&cron_job.fall_due(10)]);
}

/// Covers: should not schedule new jobs when ForbidConcurrent
#[test]
fn a_run_waits_for_the_last() {
    let cron_job = CronJob::new("Forbid");
    let (scene, first) = (&cron_job.scene, cron_job.fall_due(20));
    cron_job.runs(&[&first]);
    let second = cron_job.fall_due(10);
    until("the run to be held back", || {
        scene.api.list(&scene.core("events?fieldSelector=reason%3DJobAlreadyActive")).pop()
    });
    cron_job.runs(&[&first]);
    scene.api.delete(&scene.path("batch/v1", &format!("jobs/{first}?propagationPolicy=Background")));
    cron_job.runs(&[&second]);
}

/// Covers: should not schedule jobs when suspended
#[test]
fn a_suspended_cron_job_does_not_run() {
    let cron_job = CronJob::new("Allow");
    // The removal of this entry shows that the controller has seen the CronJob with runs overdue.
    let ghost = json!({"name": "ghost", "namespace": cron_job.scene.namespace, "uid": "none"});
    cron_job.scene.api.patch(&format!("{}/status", cron_job.path), &json!({"status": {"active": [ghost]}}));
    cron_job.runs(&[]);
    cron_job.runs(&[&cron_job.fall_due(10)]);
}
