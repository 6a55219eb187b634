//! The Job controller: runs pods until enough have succeeded, or too many have failed.

mod gang;
mod orphans;
mod plan;
mod pod;
mod policy;
mod retry;
mod tally;
#[cfg(test)]
mod tests;
pub mod ttl;
mod verdict;
pub mod view;

use std::collections::HashMap;
use std::sync::Arc;

use compact_str::CompactString;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join};
use jiff::Timestamp;
use keelson_client::{Client, Patch, Result};
use keelson_reconcile::views::PodView;
use keelson_reconcile::{
    Cache, Controller, Key, MetaCache, ObjectRef, OwnerReference, Pass, Recorder, View, WorkQueue, drive,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::orphans::{Orphans, release_patch};
use self::plan::Plan;
use self::retry::Streak;
use self::tally::is_tracked;
use self::view::{COMPLETE, FAILED, Job, SUSPENDED, Status};
use crate::Context;
use crate::ownership::Dependents;
use crate::pod_writer::PodWriter;
use crate::source::Sourced;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("job-controller", "job-controller");
    let (jobs, pods) = (context.caches.get::<Sourced<Job>>(), Dependents::new(context.caches.get::<PodView>()));
    let queue = WorkQueue::default();
    pods.wake(&jobs, &queue, |old, new| {
        let counted = |pod: &PodView| (pod.phase, pod.is_ready(), pod.meta.is_terminating(), is_tracked(pod));
        counted(old) != counted(new) || old.job_run != new.job_run
    });
    let for_deletions = queue.clone();
    jobs.subscribe(move |old, new| {
        old.filter(|_| new.is_none()).into_iter().for_each(|job| for_deletions.add(job.metadata.key()));
    });

    let orphans = Orphans { client: client.clone(), jobs: jobs.clone(), pods: Dependents::new(pods.cache.clone()) };
    let orphan_queue = orphans.queue();
    let suspension_resets_start = context.config.feature_gates.enabled("MutableSchedulingDirectivesForSuspendedJobs");
    let forms_gangs =
        ["GenericWorkload", "WorkloadWithJob"].iter().all(|gate| context.config.feature_gates.enabled(gate));
    let controller =
        Jobs { client, recorder, jobs, pods, streaks: Mutex::default(), suspension_resets_start, forms_gangs };
    let stop = &context.stop;
    Box::pin(join(drive(controller, queue, stop.clone()), drive(orphans, orphan_queue, stop.clone())).map(drop))
}

struct Jobs {
    client: Client,
    recorder: Recorder,
    jobs: Cache<Sourced<Job>>,
    pods: Dependents<PodView>,
    /// The uid and the streak of each Job whose latest pod failed.
    streaks: Mutex<HashMap<Key, (CompactString, Streak)>>,
    suspension_resets_start: bool,
    forms_gangs: bool,
}

impl Controller for Jobs {
    type Key = Key;
    const NAME: &'static str = "the Job controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.jobs, &self.pods.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let job = self.jobs.get(&key.namespace, &key.name);
        let Some(job) = job.filter(|job| job.ending().is_none() && !job.is_managed_elsewhere()) else {
            self.streaks.lock().remove(key);
            return Ok(());
        };
        let Some(pods) = self.pods.claim(&self.client, &*job, |_| true, pass).await? else { return Ok(()) };
        let now = Timestamp::now();
        let mut plan = plan::plan(&job, &pods, &self.streak(&job, &pods, now), self.suspension_resets_start, now);
        plan.wake_at.into_iter().for_each(|time| pass.again_after(time.duration_since(now).unsigned_abs()));

        let needs_template = !plan.create.is_empty() || gang::is_new(&job);
        let template = if needs_template { self.template(&job).await? } else { Value::Null };
        let scaled = self.scale(&job, &template, &mut plan, pass).await;
        if plan.status != job.status {
            pass.wrote(&self.jobs, &job.replace_status(&self.client, json!(plan.status)).await?)?;
            self.announce(&job, &plan.status);
        }
        self.release(&job, &plan.release, pass).await?;
        self.writer(&job).delete(&plan.stop, pass).await.and(scaled)
    }
}

impl Jobs {
    fn streak(&self, job: &Job, pods: &[Arc<PodView>], now: Timestamp) -> Streak {
        let (key, uid) = (job.metadata.key(), &job.metadata.uid);
        let known = self.streaks.lock().remove(&key).filter(|(known, _)| known == uid);
        let mut streak = known.map(|(_, streak)| streak).unwrap_or_default();
        streak.observe(&job.spec, pods, now);
        if !streak.is_empty() {
            self.streaks.lock().insert(key, (uid.clone(), streak.clone()));
        }
        streak
    }

    /// What all the Job's new pods have in common.
    async fn template(&self, job: &Job) -> Result<Value> {
        let mut pod = job.spec.template.pod(&OwnerReference::controller(&Job::RESOURCE, &job.metadata))?;
        if self.forms_gangs && !job.metadata.is_terminating() {
            gang::enlist(&self.client, &self.recorder, job, &mut pod).await?;
        }
        Ok(pod)
    }

    /// Deletes and creates pods as planned, and changes the counts in the plan's status to match.
    async fn scale(&self, job: &Job, template: &Value, plan: &mut Plan, pass: &mut Pass) -> Result<()> {
        let Plan { surplus, create, status, .. } = plan;
        self.release(job, surplus, pass).await?;
        self.writer(job).delete(surplus, pass).await?;
        status.note_deleted(surplus);
        let pod = |position: usize| create[position].build(&job.metadata.name, template.clone());
        self.writer(job).create(create.len(), &pod, pass).await?;
        status.active += create.len() as i64;
        Ok(())
    }

    /// Takes the tracking finalizer from pods.
    async fn release(&self, job: &Job, pods: &[Arc<PodView>], pass: &mut Pass) -> Result<()> {
        let api = self.client.api(&PodView::RESOURCE, &job.metadata.namespace);
        let tracked = pods.iter().filter(|pod| is_tracked(pod));
        let patches = tracked.map(|pod| api.patch(&pod.meta.name, Patch::Strategic, &release_patch(pod))).collect();
        orphans::send_patches(patches, &self.pods.cache, pass).await
    }

    fn writer<'a>(&'a self, job: &'a Job) -> PodWriter<'a> {
        let Self { client, recorder, pods, .. } = self;
        PodWriter {
            client,
            recorder,
            cache: &pods.cache,
            owner: ObjectRef::of(job),
            namespace: &job.metadata.namespace,
        }
    }

    /// Records events for the conditions that differ between the Job and the `stored` status.
    fn announce(&self, job: &Job, stored: &Status) {
        match (job.status.holding(SUSPENDED), stored.holding(SUSPENDED)) {
            (None, Some(_)) => self.recorder.normal(ObjectRef::of(job), "Suspended", "Job suspended"),
            (Some(_), None) => self.recorder.normal(ObjectRef::of(job), "Resumed", "Job resumed"),
            _ => {}
        }
        if let Some(failed) = stored.holding(FAILED) {
            self.recorder.warning(ObjectRef::of(job), &failed.reason, &failed.message);
        }
        if stored.holding(COMPLETE).is_some() {
            if job.spec.completions.is_some_and(|completions| stored.succeeded > completions) {
                let message = "Too many succeeded pods running after completion count reached";
                self.recorder.warning(ObjectRef::of(job), "TooManySucceededPods", message);
            }
            self.recorder.normal(ObjectRef::of(job), "Completed", "Job completed");
        }
    }
}
