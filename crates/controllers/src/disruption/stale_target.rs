//! Withdraws the DisruptionTarget condition from a pod whose disruption never came.

use jiff::Timestamp;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_reconcile::views::PodView;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, WorkQueue};
use serde_json::json;

use super::plan::time_to_delete;
use crate::condition::{Condition, Truth};
use crate::writes::unless_gone;

pub struct StaleTargets {
    pub client: Client,
    pub pods: Cache<PodView>,
}

fn targeted_since(pod: &PodView) -> Option<Timestamp> {
    pod.targeted_since.as_deref().copied().filter(|_| pod.is_active())
}

impl StaleTargets {
    pub fn queue(&self) -> WorkQueue<Key> {
        let queue = WorkQueue::default();
        let targets = queue.clone();
        self.pods.subscribe(move |_, new| {
            if let Some(pod) = new.filter(|pod| targeted_since(pod).is_some()) {
                targets.add(pod.meta.key());
            }
        });
        queue
    }
}

impl Controller for StaleTargets {
    type Key = Key;
    const NAME: &'static str = "the stale pod disruption controller";
    const QUEUE: &'static str = "stale_pod_disruption";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.pods]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(pod) = self.pods.get(&key.namespace, &key.name) else { return Ok(()) };
        let Some(since) = targeted_since(&pod) else { return Ok(()) };
        let now = Timestamp::now();
        if let Some(left) = time_to_delete(since, now) {
            pass.again_after(left);
            return Ok(());
        }
        let patch = json!({
            "metadata": {"resourceVersion": pod.meta.resource_version.to_string()},
            "status": {"conditions": [Condition::new("DisruptionTarget", Truth::False, "", "", now)]},
        });
        let api = self.client.api(&Resource::PODS, &key.namespace).subresource("status");
        unless_gone(api.patch(&key.name, Patch::Strategic, &patch).await).map(drop)
    }
}
