//! Takes the tracking finalizer from pods that no Job will count: theirs is gone or finished, or has let them go.

use std::sync::Arc;

use keelson_client::{Client, Patch, Reply, Result};
use keelson_reconcile::views::PodView;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue};
use serde_json::{Value, json};

use super::tally::is_tracked;
use super::view::{Job, TRACKING_FINALIZER};
use crate::ownership::Dependents;
use crate::source::Sourced;
use crate::writes::{send_all, unless_gone};

/// Its keys hold a Job's uid in place of a name, or nothing for the pods that have no controller.
pub struct Orphans {
    pub client: Client,
    pub jobs: Cache<Sourced<Job>>,
    pub pods: Dependents<PodView>,
}

/// The strategic patch that takes the finalizer from this pod, and from no later one of its name.
pub fn release_patch(pod: &PodView) -> Value {
    json!({"metadata": {"uid": pod.meta.uid, "$deleteFromPrimitiveList/finalizers": [TRACKING_FINALIZER]}})
}

/// Sends patches to objects that may be gone, and tells `pass` of each.
pub async fn send_patches<F>(patches: Vec<F>, cache: &MetaCache, pass: &mut Pass) -> Result<()>
where
    F: Future<Output = Result<Reply>>,
{
    let replies = send_all(patches).await.into_iter().filter_map(|outcome| unless_gone(outcome).transpose());
    replies.map(|reply| pass.wrote(cache, &reply?).map(drop)).fold(Ok(()), Result::and)
}

/// Whether `job` is the one with this uid, and has yet to see to its pods' finalizers.
fn tracks(job: &Job, uid: &str) -> bool {
    job.metadata.uid == uid && (job.ending().is_none() || job.is_managed_elsewhere())
}

impl Orphans {
    /// A queue that is told whenever a pod may have lost its Job.
    pub fn queue(&self) -> WorkQueue<Key> {
        let queue = WorkQueue::default();
        let (jobs, for_pods, for_jobs) = (self.jobs.clone(), queue.clone(), queue.clone());
        self.pods.cache.subscribe(move |_, new| {
            let Some(pod) = new.filter(|pod| is_tracked(pod)) else { return };
            let namespace = &pod.meta.namespace;
            match pod.meta.controller() {
                None => for_pods.add(Key::new(namespace, "")),
                Some(owner) if !owner.is(&Job::RESOURCE) => {}
                Some(owner) if jobs.get(namespace, &owner.name).is_some_and(|job| tracks(&job, &owner.uid)) => {}
                Some(owner) => for_pods.add(Key::new(namespace, &owner.uid)),
            }
        });
        self.jobs.subscribe(move |old, new| {
            let Some(old) = old.map(|old| old.meta()) else { return };
            if !new.is_some_and(|new| tracks(new, &old.uid)) {
                for_jobs.add(Key::new(&old.namespace, &old.uid));
            }
        });
        queue
    }

    async fn is_still_tracking(&self, namespace: &str, name: &str, uid: &str) -> Result<bool> {
        if let Some(job) = self.jobs.get(namespace, name).filter(|job| job.metadata.uid == uid) {
            return Ok(tracks(&job, uid));
        }
        // The pods of another controller's Job can reach their cache before it reaches its own.
        let live = unless_gone(self.client.api(&Job::RESOURCE, namespace).get(name).await)?;
        Ok(live.map(|reply| reply.json::<Job>()).transpose()?.is_some_and(|job| tracks(&job, uid)))
    }
}

impl Controller for Orphans {
    type Key = Key;
    const NAME: &'static str = "the Job orphan controller";
    const QUEUE: &'static str = "job_orphan_pod";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.jobs, &self.pods.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let mut pods = self.pods.of(&key.namespace, &key.name);
        pods.retain(|pod| is_tracked(pod));
        if let Some(owner) = pods.first().and_then(|pod| pod.meta.controller())
            && self.is_still_tracking(&key.namespace, &owner.name, &owner.uid).await?
        {
            return Ok(());
        }
        let api = self.client.api(&PodView::RESOURCE, &key.namespace);
        let release = |pod: &Arc<PodView>| {
            let mut patch = release_patch(pod);
            // A pod that a Job has adopted meanwhile must keep the finalizer.
            patch["metadata"]["resourceVersion"] = pod.meta.resource_version.to_string().into();
            api.patch(&pod.meta.name, Patch::Strategic, &patch)
        };
        send_patches(pods.iter().map(release).collect(), &self.pods.cache, pass).await
    }
}
