//! Decides when a CronJob runs, which Jobs it keeps, and what its status says.

use jiff::{SignedDuration, Timestamp};
use keelson_primitives::time;
use keelson_reconcile::Meta;
use keelson_rules::Schedule;

use super::view::{ActiveJob, Concurrency, CronJob, Spec, Status};
use crate::job::view::{COMPLETE, FAILED, Job};

/// More missed runs than this suggest a wrong clock.
const PLAUSIBLE_MISSES: usize = 100;

/// An event's reason and message.
type Remark = (&'static str, String);

/// The writes of one pass, in the order in which they must be made.
#[derive(Debug, Default)]
pub struct Plan<'a> {
    /// Running Jobs that make way for the new one.
    pub replace: Vec<&'a Meta>,
    /// The scheduled time of the Job to create.
    pub run: Option<Timestamp>,
    /// The status before the two steps above.
    pub status: Status,
    /// Finished Jobs beyond the history limits, which are deleted once the status has taken note of them.
    pub expired: Vec<&'a Meta>,
    pub notes: Vec<Remark>,
    pub warnings: Vec<Remark>,
    pub next_run: Option<Timestamp>,
}

/// The name of the Job for one scheduled time. As it is always the same, no run is made twice.
pub fn job_name(cron_job: &CronJob, run: Timestamp) -> String {
    format!("{}-{}", cron_job.metadata.name, run.as_second() / 60)
}

/// Plans with the `jobs` that the CronJob controls or lists as active.
pub fn plan<'a>(cron_job: &CronJob, jobs: &[&'a Job], now: Timestamp) -> Plan<'a> {
    let mut plan = Plan { status: cron_job.status.clone(), ..Plan::default() };
    plan.note_finished(jobs);
    plan.trim_history(jobs, COMPLETE, cron_job.spec.successful_jobs_history_limit);
    plan.trim_history(jobs, FAILED, cron_job.spec.failed_jobs_history_limit);
    if !cron_job.metadata.is_terminating()
        && !cron_job.spec.suspend
        && let Some(schedule) = plan.read_schedule(&cron_job.spec)
        && let Some(run) = plan.due(cron_job, &schedule, now)
    {
        plan.start(cron_job, jobs, run);
    }
    for job in jobs.iter().filter(|job| job.ending().is_none() && !job.metadata.is_terminating()) {
        if !plan.is_active(job) {
            let message = format!("Saw a job that the controller did not create or forgot: {}", job.metadata.name);
            plan.warnings.push(("UnexpectedJob", message));
        }
    }
    plan
}

impl<'a> Plan<'a> {
    fn is_active(&self, job: &Job) -> bool {
        self.status.active.iter().any(|active| active.uid == job.metadata.uid)
    }

    fn note_finished(&mut self, jobs: &[&Job]) {
        self.status.active.retain(|ActiveJob { name, uid, .. }| {
            self.notes.push(match jobs.iter().find(|job| job.metadata.uid == *uid).map(|job| job.ending()) {
                Some(None) => return true,
                Some(Some(end)) => ("SawCompletedJob", format!("Saw completed job: {name}, condition: {}", end.kind)),
                None => ("MissingJob", format!("Active job went missing: {name}")),
            });
            false
        });
        let successes = jobs.iter().filter_map(|job| job.status.completion_time);
        self.status.last_successful_time = successes.chain(self.status.last_successful_time).max();
    }

    fn trim_history(&mut self, jobs: &[&'a Job], ending: &str, limit: Option<usize>) {
        let is_history = |job: &&Job| job.status.holding(ending).is_some() && !job.metadata.is_terminating();
        let mut history: Vec<_> = jobs.iter().copied().filter(is_history).collect();
        history.sort_by_key(|&job| (job.status.start_time.unwrap_or(Timestamp::MAX), &job.metadata.name));
        history.truncate(history.len().saturating_sub(limit.unwrap_or(usize::MAX)));
        self.expired.extend(history.into_iter().map(|job| &job.metadata));
    }

    fn read_schedule(&mut self, spec: &Spec) -> Option<Schedule> {
        let (text, zone) = (&spec.schedule, spec.time_zone.as_deref());
        if let Some((zone, Err(error))) = zone.map(|zone| (zone, Schedule::check_zone(zone))) {
            self.warnings.push(("UnknownTimeZone", format!("invalid timeZone: {zone:?}: {error}")));
            return None;
        }
        if text.contains("TZ") {
            let message = format!("schedule {text:?} names a time zone, which belongs in spec.timeZone");
            self.warnings.push(("UnsupportedSchedule", message));
        }
        let unparseable = |error| ("UnparseableSchedule", format!("unparseable schedule: {text:?} : {error}"));
        Schedule::parse(text, zone).map_err(|error| self.warnings.push(unparseable(error))).ok()
    }

    /// The latest run that was not made, unless it is too late for it. Earlier ones are never made up.
    fn due(&mut self, cron_job: &CronJob, schedule: &Schedule, now: Timestamp) -> Option<Timestamp> {
        let last = cron_job.status.last_schedule_time.unwrap_or(cron_job.metadata.created);
        let latest = schedule.latest(last, now);
        self.next_run = schedule.next_after(latest.unwrap_or(last));
        let run = latest?;
        let deadline = cron_job.spec.starting_deadline_seconds.map(SignedDuration::from_secs);
        let earliest = deadline.and_then(|deadline| now.checked_sub(deadline).ok()).unwrap_or(Timestamp::MIN);
        if run < earliest {
            let message = format!("Missed scheduled time to start a job: {}", time::format(run));
            self.warnings.push(("MissSchedule", message));
            return None;
        }
        let missed = std::iter::successors(Some(last.max(earliest)), |time| schedule.next_after(*time)).skip(1);
        if missed.take_while(|time| *time <= now).nth(PLAUSIBLE_MISSES).is_some() {
            let message = "too many missed start times: set or lower spec.startingDeadlineSeconds, or check the clock";
            self.warnings.push(("TooManyMissedTimes", message.to_owned()));
        }
        Some(run)
    }

    fn start(&mut self, cron_job: &CronJob, jobs: &[&'a Job], run: Timestamp) {
        let name = job_name(cron_job, run);
        // An earlier pass created the Job, but could not say so in the status.
        if let Some(job) = jobs.iter().find(|job| job.metadata.name == name) {
            if !self.is_active(job) {
                self.status.last_schedule_time = Some(run);
                self.status.active.extend(job.ending().is_none().then(|| ActiveJob::new(&job.metadata)));
            }
            return;
        }
        match cron_job.spec.concurrency_policy {
            Concurrency::Forbid if !self.status.active.is_empty() => {
                let message = "Not starting job because prior execution is running and concurrency policy is Forbid";
                return self.notes.push(("JobAlreadyActive", message.to_owned()));
            }
            Concurrency::Replace => {
                self.replace = jobs.iter().filter(|job| self.is_active(job)).map(|&job| &job.metadata).collect();
            }
            Concurrency::Allow | Concurrency::Forbid => {}
        }
        self.run = Some(run);
    }
}
