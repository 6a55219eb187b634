//! The CronJob controller: creates Jobs on a schedule.

mod plan;
#[cfg(test)]
mod tests;
mod view;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, DeleteOptions, Propagation, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{
    Cache, Controller, Key, Meta, MetaCache, ObjectRef, OwnerReference, Pass, Recorder, View, WorkQueue, drive,
};
use keelson_rules::Schedule;
use serde_json::{Value, json};

use self::plan::{Plan, job_name};
use self::view::{ActiveJob, CronJob};
use crate::Context;
use crate::job::view::Job;
use crate::ownership::Dependents;
use crate::source::Sourced;
use crate::writes::{unless_gone, unless_namespace_gone};

const SCHEDULED_TIME: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("cronjob-controller", "cronjob-controller");
    let cron_jobs = context.caches.get::<Sourced<CronJob>>();
    let jobs = Dependents::new(context.caches.get::<Sourced<Job>>());
    let queue = WorkQueue::default();
    let (for_cron_jobs, for_jobs) = (queue.clone(), queue.clone());
    cron_jobs.subscribe(move |_, new| new.iter().for_each(|cron_job| for_cron_jobs.add(cron_job.metadata.key())));
    jobs.cache.subscribe(move |old, new| {
        let is_same = |old: &Job, new: &Job| old.ending() == new.ending() && old.metadata.owners == new.metadata.owners;
        if old.zip(new).is_some_and(|(old, new)| is_same(old, new)) {
            return;
        }
        for meta in old.into_iter().chain(new).map(|job| &job.metadata) {
            if let Some(owner) = meta.controller().filter(|owner| owner.is(&CronJob::RESOURCE)) {
                for_jobs.add(Key::new(&meta.namespace, &owner.name));
            }
        }
    });
    Box::pin(drive(CronJobs { client, recorder, cron_jobs, jobs }, queue, context.stop.clone()))
}

struct CronJobs {
    client: Client,
    recorder: Recorder,
    cron_jobs: Cache<Sourced<CronJob>>,
    jobs: Dependents<Sourced<Job>>,
}

impl Controller for CronJobs {
    type Key = Key;
    const NAME: &'static str = "the CronJob controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.cron_jobs, &self.jobs.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(cron_job) = self.cron_jobs.get(&key.namespace, &key.name) else { return Ok(()) };
        let cached = self.jobs.of(&key.namespace, &cron_job.metadata.uid);
        let mut jobs: Vec<&Job> = cached.iter().map(|job| &***job).collect();
        let uncached = self.other_active_jobs(&cron_job, &jobs).await?;
        jobs.extend(&uncached);

        let now = Timestamp::now();
        let mut plan = plan::plan(&cron_job, &jobs, now);
        plan.next_run.into_iter().for_each(|next| pass.again_after(next.duration_since(now).unsigned_abs()));
        let started = self.start_run(&cron_job, &mut plan, pass).await;
        if plan.status != cron_job.status {
            pass.wrote(&self.cron_jobs, &cron_job.replace_status(&self.client, json!(plan.status)).await?)?;
        }
        for (reason, message) in plan.notes {
            self.recorder.normal(ObjectRef::of(&*cron_job), reason, message);
        }
        for (reason, message) in plan.warnings {
            self.recorder.warning(ObjectRef::of(&*cron_job), reason, message);
        }
        for job in plan.expired {
            self.delete(&cron_job, job, pass).await?;
        }
        started
    }
}

impl CronJobs {
    /// Reads the active Jobs that are not `known` from the server, lest a lagging cache make them seem gone.
    async fn other_active_jobs(&self, cron_job: &CronJob, known: &[&Job]) -> Result<Vec<Job>> {
        let api = self.client.api(&Job::RESOURCE, &cron_job.metadata.namespace);
        let mut jobs = Vec::new();
        for active in &cron_job.status.active {
            if !active.name.is_empty() && known.iter().all(|job| job.metadata.uid != active.uid) {
                let job = unless_gone(api.get(&active.name).await)?.map(|reply| reply.json::<Job>()).transpose()?;
                jobs.extend(job.filter(|job| job.metadata.uid == active.uid));
            }
        }
        Ok(jobs)
    }

    /// Creates the Job that is due, if any, and records in the plan's status what was done.
    async fn start_run(&self, cron_job: &Sourced<CronJob>, plan: &mut Plan<'_>, pass: &mut Pass) -> Result<()> {
        let Some(run) = plan.run else { return Ok(()) };
        for job in &plan.replace {
            self.delete(cron_job, job, pass).await?;
            plan.status.active.retain(|active| active.uid != job.uid);
        }
        let job = new_job(cron_job, cron_job.for_update()?, run);
        let api = self.client.api(&Job::RESOURCE, &cron_job.metadata.namespace);
        match unless_namespace_gone(api.create(&job).await) {
            Ok(None) => {}
            Ok(Some(reply)) => {
                let job = pass.wrote(&self.jobs.cache, &reply)?;
                self.recorder.normal(ObjectRef::of(cron_job), "SuccessfulCreate", format!("Created job {}", job.name));
                plan.status.active.push(ActiveJob::new(&job));
                plan.status.last_schedule_time = Some(run);
            }
            // If that Job is ours, its arrival in the cache brings another pass. Otherwise this run is skipped.
            Err(error) if error.is_already_exists() => {}
            Err(error) => {
                self.recorder.warning(ObjectRef::of(cron_job), "FailedCreate", format!("Error creating job: {error}"));
                return Err(error);
            }
        }
        Ok(())
    }

    async fn delete(&self, cron_job: &CronJob, job: &Meta, pass: &mut Pass) -> Result<()> {
        // By default, a Job's pods would be left running.
        let options = DeleteOptions { propagation: Some(Propagation::Background), ..DeleteOptions::with_uid(&job.uid) };
        let about = ObjectRef::of(cron_job);
        match unless_gone(self.client.api(&Job::RESOURCE, &job.namespace).delete(&job.name, &options).await) {
            Ok(None) => {}
            Ok(Some(_)) => self.recorder.normal(about, "SuccessfulDelete", format!("Deleted job {}", job.name)),
            Err(error) => {
                self.recorder.warning(about, "FailedDelete", format!("Error deleting job {}: {error}", job.name));
                return Err(error);
            }
        }
        pass.deleted(&self.jobs.cache, job);
        Ok(())
    }
}

/// The Job for one run. `source` is the CronJob's JSON.
fn new_job(cron_job: &CronJob, mut source: Value, run: Timestamp) -> Value {
    let owner = OwnerReference::controller(&CronJob::RESOURCE, &cron_job.metadata);
    let metadata = json!({"name": job_name(cron_job, run), "ownerReferences": [owner]});
    let mut job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata});
    for path in ["metadata.labels", "metadata.annotations", "spec"] {
        if let Some(value) = source.remove_at(&format!("spec.jobTemplate.{path}")) {
            job.set_at(path, value);
        }
    }
    let scheduled = Schedule::local_time(run, cron_job.spec.time_zone.as_deref());
    job.ensure_object("metadata.annotations").insert(SCHEDULED_TIME.into(), scheduled.into());
    job
}
