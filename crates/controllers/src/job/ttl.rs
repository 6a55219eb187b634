//! Deletes a finished Job, and its pods, when its `ttlSecondsAfterFinished` has passed.

use futures_util::future::BoxFuture;
use jiff::{SignedDuration, Timestamp};
use keelson_client::{Client, DeleteOptions, Propagation, Result};
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue, drive};

use super::view::Job;
use crate::Context;
use crate::source::Sourced;
use crate::writes::unless_gone;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (jobs, queue) = (context.caches.get::<Sourced<Job>>(), WorkQueue::default());
    let expiring = queue.clone();
    jobs.subscribe(move |_, new| {
        if let Some(job) = new.filter(|job| expiry(job).is_some()) {
            expiring.add(job.metadata.key());
        }
    });
    let client = context.client("ttl-after-finished-controller");
    Box::pin(drive(Expiry { client, jobs }, queue, context.stop.clone()))
}

fn expiry(job: &Job) -> Option<Timestamp> {
    let ttl = job.spec.ttl_seconds_after_finished.filter(|_| !job.metadata.is_terminating())?;
    job.ending()?.last_transition_time?.checked_add(SignedDuration::from_secs(ttl)).ok()
}

struct Expiry {
    client: Client,
    jobs: Cache<Sourced<Job>>,
}

impl Controller for Expiry {
    type Key = Key;
    const NAME: &'static str = "the TTL-after-finished controller";
    const QUEUE: &'static str = "ttl_jobs_to_delete";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.jobs]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(job) = self.jobs.get(&key.namespace, &key.name) else { return Ok(()) };
        let Some(left) = expiry(&job).map(|expiry| expiry.duration_since(Timestamp::now())) else { return Ok(()) };
        if left.is_positive() {
            pass.again_after(left.unsigned_abs());
            return Ok(());
        }
        let options = DeleteOptions {
            // The TTL may just have been extended.
            resource_version: Some(job.metadata.resource_version),
            propagation: Some(Propagation::Foreground),
            ..DeleteOptions::with_uid(&job.metadata.uid)
        };
        unless_gone(self.client.api(&Job::RESOURCE, &key.namespace).delete(&key.name, &options).await)?;
        pass.deleted(&self.jobs, &job.metadata);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::condition::{Condition, Truth};
    use crate::testing::at;

    #[test]
    fn the_time_to_live_runs_from_the_finish() {
        #[rustfmt::skip]
        let cases = [
            ("a complete Job expires",     "Complete",      Truth::True,  Some(30), Some(at(130))),
            ("so does a failed one",       "Failed",        Truth::True,  Some(0),  Some(at(100))),
            ("not one that is winding up", "FailureTarget", Truth::True,  Some(0),  None),
            ("nor by a false condition",   "Complete",      Truth::False, Some(0),  None),
            ("nor without a time to live", "Complete",      Truth::True,  None,     None),
        ];
        for (rule, kind, truth, ttl, expected) in cases {
            let mut job = Job::default();
            job.spec.ttl_seconds_after_finished = ttl;
            job.status.conditions.set(Condition::new(kind, truth, "", "", at(100)));
            assert_eq!(expiry(&job), expected, "{rule}");
        }
    }
}
