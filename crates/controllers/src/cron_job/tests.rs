//! The CronJob planner's rules.

use serde_json::json;

use super::new_job;
use super::plan::plan;
use super::view::{ActiveJob, Concurrency, CronJob};
use crate::condition::{Condition, Truth};
use crate::job::view::Job;
use crate::testing::at;

const HOUR: i64 = 3600;
const NOW: i64 = 200 * HOUR + 90;

/// Runs hourly, and last did so an hour before the run that is due.
fn hourly() -> CronJob {
    let mut cron_job = CronJob::default();
    (cron_job.metadata.name, cron_job.spec.schedule) = ("tick".into(), "@hourly".into());
    cron_job.status.last_schedule_time = Some(at(199 * HOUR));
    cron_job
}

fn job(hour: i64, ending: &str) -> Job {
    let mut job = Job::default();
    job.metadata.name = format!("tick-{}", hour * 60).into();
    job.metadata.uid = job.metadata.name.clone();
    job.status.start_time = Some(at(hour * HOUR));
    job.status.completion_time = (ending == "Complete").then(|| at(hour * HOUR + 1));
    job.status.conditions.set(Condition::new(ending, Truth::True, "", "", at(0)));
    job
}

#[test]
fn only_the_latest_missed_run_is_made() {
    type Edit = fn(&mut CronJob);
    let (due, next) = (Some(200 * HOUR), Some(201 * HOUR));
    #[rustfmt::skip]
    let cases: [(&str, Edit, _, _, &[&str]); 9] = [
        ("on time",          |_| {},                                                    due,  next, &[]),
        ("already made",     |it| it.status.last_schedule_time = Some(at(200 * HOUR)), None, next, &[]),
        ("many were missed", |it| it.status.last_schedule_time = None,                  due,  next, &["TooManyMissedTimes"]),
        ("in time",          |it| it.spec.starting_deadline_seconds = Some(90),         due,  next, &[]),
        ("too late",         |it| it.spec.starting_deadline_seconds = Some(89),         None, next, &["MissSchedule"]),
        ("suspended",        |it| it.spec.suspend = true,                               None, None, &[]),
        ("being deleted",    |it| it.metadata.deletion = Some(at(0)),                   None, None, &[]),
        ("an unknown zone",  |it| it.spec.time_zone = Some("Mars/Base".into()),         None, None, &["UnknownTimeZone"]),
        ("a half-hour zone", |it| it.spec.time_zone = Some("Asia/Kolkata".into()), Some(199 * HOUR + 1800), Some(200 * HOUR + 1800), &[]),
    ];
    for (rule, edit, run, next, warnings) in cases {
        let mut cron_job = hourly();
        edit(&mut cron_job);
        let plan = plan(&cron_job, &[], at(NOW));
        let reasons: Vec<_> = plan.warnings.iter().map(|(reason, _)| *reason).collect();
        assert_eq!((plan.run, plan.next_run, &reasons[..]), (run.map(at), next.map(at), warnings), "{rule}");
    }
}

#[test]
fn the_concurrency_policy_applies_to_jobs_that_still_run() {
    use Concurrency::{Allow, Forbid, Replace};
    #[rustfmt::skip]
    let cases = [
        (Allow,   Some("Running"),  true,  0, None),
        (Replace, Some("Running"),  true,  1, None),
        (Replace, Some("Complete"), true,  0, Some("SawCompletedJob")),
        (Forbid,  Some("Running"),  false, 0, Some("JobAlreadyActive")),
        (Forbid,  Some("Failed"),   true,  0, Some("SawCompletedJob")),
        (Forbid,  None,             true,  0, Some("MissingJob")),
    ];
    for (policy, state, runs, replaced, note) in cases {
        let (mut cron_job, last) = (hourly(), job(199, state.unwrap_or_default()));
        (cron_job.spec.concurrency_policy, cron_job.status.active) = (policy, vec![ActiveJob::new(&last.metadata)]);
        let plan = plan(&cron_job, state.map(|_| &last).as_slice(), at(NOW));
        let outcome = (plan.run.is_some(), plan.replace.len(), plan.notes.first().map(|(reason, _)| *reason));
        assert_eq!(outcome, (runs, replaced, note), "{policy:?} with {state:?}");
    }
}

#[test]
fn a_job_that_the_status_missed_is_not_made_again() {
    let made = job(200, "Running");
    let plan = plan(&hourly(), &[&made], at(NOW));
    assert_eq!((plan.run, plan.warnings.len(), plan.status.last_schedule_time), (None, 0, Some(at(200 * HOUR))));
    assert_eq!(plan.status.active, [ActiveJob::new(&made.metadata)]);
}

#[test]
fn the_oldest_of_each_outcome_leave_the_history() {
    let mut cron_job = hourly();
    (cron_job.spec.successful_jobs_history_limit, cron_job.spec.failed_jobs_history_limit) = (Some(1), Some(0));
    let jobs = [job(10, "Complete"), job(2, "Complete"), job(11, "Failed"), job(1, "Running")];
    let plan = plan(&cron_job, &jobs.each_ref(), at(NOW));
    assert_eq!(plan.expired, [&jobs[1].metadata, &jobs[2].metadata]);
    assert_eq!(plan.status.last_successful_time, Some(at(10 * HOUR + 1)));
}

#[test]
fn a_job_is_named_and_annotated_for_its_run() {
    let mut cron_job = hourly();
    cron_job.spec.time_zone = Some("Asia/Tokyo".into());
    let template = json!({"metadata": {"name": "ignored", "labels": {"a": "b"}}, "spec": {"parallelism": 2}});
    let job = new_job(&cron_job, json!({"spec": {"jobTemplate": template}}), at(HOUR));
    assert_eq!((&job["spec"], &job["metadata"]["labels"]), (&template["spec"], &template["metadata"]["labels"]));
    assert_eq!(job["metadata"]["name"], "tick-60");
    assert_eq!(job["metadata"]["annotations"][super::SCHEDULED_TIME], "1970-01-01T10:00:00+09:00");
}
