//! A PodGroup is in use until all of its pods have finished or gone.

use futures_util::future::BoxFuture;
use keelson_client::{Client, ListOptions, Resource, Result};
use keelson_reconcile::views::{PodGroupView, PodView};
use keelson_reconcile::{Cache, Key, MetaCache, WorkQueue};
use serde::Deserialize;

use super::Guard;
use crate::Context;

/// Does nothing unless the resource is served.
pub fn start_for_pod_groups(context: &Context) -> BoxFuture<'static, ()> {
    if context.config.feature_gates.enabled("GenericWorkload") {
        super::start::<PodGroupGuard>(context)
    } else {
        Box::pin(async {})
    }
}

struct PodGroupGuard(Cache<PodView>);

impl Guard for PodGroupGuard {
    type View = PodGroupView;
    const FINALIZER: &'static str = "scheduling.k8s.io/podgroup-protection";
    const ACCOUNT: &'static str = "podgroup-protection-controller";

    fn new(context: &Context, queue: &WorkQueue<Key>) -> Self {
        let (pods, queue) = (context.caches.get::<PodView>(), queue.clone());
        pods.subscribe(move |old, new| {
            if let Some(pod) = old
                && let Some(group) = pod.group()
                && new.is_none_or(|new| new.is_finished() || new.meta.uid != pod.meta.uid)
            {
                queue.add(group);
            }
        });
        Self(pods)
    }

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.0]
    }

    // A cache may not yet show a pod that has just been created, so the server is asked.
    async fn is_used(&self, group: &PodGroupView, client: &Client) -> Result<bool> {
        #[derive(Deserialize)]
        struct Pods {
            items: Vec<PodView>,
        }
        let api = client.api(&Resource::PODS, &group.meta.namespace);
        let pods: Pods = api.list(&ListOptions::default()).await?.json()?;
        Ok(pods.items.iter().any(|pod| !pod.is_finished() && pod.group() == Some(group.meta.key())))
    }
}
