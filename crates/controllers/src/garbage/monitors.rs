//! Keeps a metadata cache of every resource that the server serves, as CRDs and aggregated groups come and go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use keelson_client::{Client, Discovery, Resource, ServedResource};
use keelson_reconcile::{Backoff, Caches};
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::graph::{Graph, Kind};

/// Collection goes on without a resource that takes longer than this to list, such as one whose webhook is down.
const LIST_PATIENCE: Duration = Duration::from_secs(30);
/// Discovery can lag behind the change that prompted it, so it is read once more after this long.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(30) };

pub struct Monitors {
    client: Client,
    caches: Caches,
    graph: Arc<Graph>,
    /// Ends each resource's watch when dropped.
    watches: HashMap<Arc<Resource>, DropGuard>,
    api_changed: Arc<Notify>,
}

impl Monitors {
    pub fn new(client: Client, caches: Caches, graph: Arc<Graph>) -> Self {
        Self { client, caches, graph, watches: HashMap::new(), api_changed: Arc::default() }
    }

    pub async fn run(mut self) {
        let (mut failures, mut prompted) = (0, false);
        loop {
            let complete = match self.client.discover().await {
                Ok(discovery) => {
                    self.follow(&discovery).await;
                    discovery.failures.is_empty()
                }
                Err(error) => {
                    tracing::debug!("the garbage collector cannot discover resources: {error}");
                    false
                }
            };
            failures = if complete { 0 } else { failures + 1 };
            let delay = if complete { prompted.then_some(SECOND_LOOK) } else { Some(BACKOFF.delay(failures)) };
            let changed = self.api_changed.notified();
            prompted = tokio::time::timeout(delay.unwrap_or(Duration::MAX), changed).await.is_ok();
        }
    }

    async fn follow(&mut self, discovery: &Discovery) {
        let before = self.graph.kinds();
        // A group that does not answer keeps its caches, as its objects may still exist.
        let still_served = |kind: &&Kind| {
            discovery.resources.iter().any(|served| served.resource == *kind.resource)
                || discovery.failures.iter().any(|(api_version, _)| *api_version == kind.resource.api_version)
        };
        let kept: Vec<_> = before.iter().filter(still_served).cloned().collect();
        let is_new = |served: &&ServedResource| kept.iter().all(|kind| *kind.resource != served.resource);
        let added: Vec<_> = discovery.resources.iter().filter(is_new).map(|served| self.watch(served)).collect();
        if added.is_empty() && kept.len() == before.len() {
            return;
        }

        // An owner's finalizer must not be removed while some of its dependents are still unseen.
        let listed = join_all(added.iter().flat_map(|kind| &kind.cache).map(|cache| cache.synced()));
        if tokio::time::timeout(LIST_PATIENCE, listed).await.is_err() {
            for cache in added.iter().flat_map(|kind| &kind.cache).filter(|cache| !cache.is_synced()) {
                tracing::warn!("collecting garbage without {}, which cannot be listed", cache.resource().plural);
            }
        }
        self.watches.retain(|resource, _| kept.iter().chain(&added).any(|kind| kind.resource == *resource));
        self.graph.set_kinds([kept.as_slice(), &added].concat());
        added.iter().for_each(|kind| self.subscribe(kind));
        // Their owners may be of a kind that was unknown until now.
        for kind in &kept {
            for object in kind.cache.iter().flat_map(|cache| cache.objects()) {
                self.graph.examine(kind, object.metadata());
            }
            tokio::task::yield_now().await;
        }
    }

    fn watch(&mut self, served: &ServedResource) -> Kind {
        let resource = Arc::new(served.resource.clone());
        // Events are many, and expire by themselves.
        let is_event = resource.plural == "events" && ["", "events.k8s.io"].contains(&resource.group());
        let cache = (served.allows(&["list", "watch", "delete"]) && !is_event).then(|| {
            let stop = CancellationToken::new();
            self.watches.insert(resource.clone(), stop.clone().drop_guard());
            self.caches.metadata(&resource, stop)
        });
        Kind { resource, cache }
    }

    fn subscribe(&self, kind: &Kind) {
        let Some(cache) = &kind.cache else { return };
        let (graph, subject) = (self.graph.clone(), kind.clone());
        cache.subscribe_objects(move |old, new| {
            graph.observe(&subject, old.map(|old| old.metadata()), new.map(|new| new.metadata()));
        });
        if ["apiextensions.k8s.io", "apiregistration.k8s.io"].contains(&kind.resource.group()) {
            let api_changed = self.api_changed.clone();
            cache.subscribe_objects(move |_, _| api_changed.notify_one());
        }
    }
}
