//! Keeps a metadata cache of every resource that the server serves, as CRDs and aggregated groups come and go.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use keelson_client::{Discovery, Resource, ServedResource};
use keelson_reconcile::Caches;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::graph::{Graph, Kind};
use crate::served::Served;

/// At the start, owners get this long to be listed, or else nearly every dependent would be queued.
const HEAD_START: Duration = Duration::from_secs(1);
/// A kind can leave discovery before the deletions of its last objects have arrived.
const LAST_EVENTS: Duration = Duration::from_secs(5);

pub struct Monitors {
    caches: Caches,
    graph: Arc<Graph>,
    /// Ends each resource's watch when dropped.
    watches: HashMap<Arc<Resource>, DropGuard>,
}

impl Monitors {
    pub fn new(caches: Caches, graph: Arc<Graph>) -> Self {
        Self { caches, graph, watches: HashMap::new() }
    }

    pub async fn run(mut self, mut served: Served) {
        loop {
            let discovery = served.next().await;
            self.follow(&discovery).await;
        }
    }

    async fn follow(&mut self, discovery: &Discovery) {
        let before = self.graph.kinds();
        let (kept, dropped): (Vec<_>, Vec<_>) =
            before.iter().cloned().partition(|kind| is_kept(&kind.resource, discovery));
        let is_new = |served: &&ServedResource| kept.iter().all(|kind| *kind.resource != served.resource);
        let added: Vec<_> = discovery.resources.iter().filter(is_new).map(|served| self.watch(served)).collect();
        if added.is_empty() && dropped.is_empty() {
            return;
        }
        if before.is_empty() {
            let listed = join_all(added.iter().flat_map(|kind| &kind.cache).map(|cache| cache.synced()));
            timeout(HEAD_START, listed).await.ok();
        }
        for watch in dropped.iter().filter_map(|kind| self.watches.remove(&kind.resource)) {
            tokio::spawn(async move {
                sleep(LAST_EVENTS).await;
                drop(watch);
            });
        }
        self.graph.set_kinds([kept.as_slice(), &added].concat());
        added.iter().for_each(|kind| self.subscribe(kind));
        // An owner's kind may have been unknown until now, and a blocking dependent's may be gone.
        for kind in &kept {
            for object in kind.cache.iter().flat_map(|cache| cache.objects()) {
                let object = object.metadata();
                let has_new_owner = object.owners.iter().any(|owner| added.iter().any(|kind| owner.is(&kind.resource)));
                if has_new_owner || object.is_terminating() {
                    self.graph.examine(kind, object);
                }
            }
            tokio::task::consume_budget().await;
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
        Kind { resource, cache, since: Instant::now() }
    }

    fn subscribe(&self, kind: &Kind) {
        let Some(cache) = &kind.cache else { return };
        let (graph, subject) = (self.graph.clone(), kind.clone());
        cache.subscribe_objects(move |old, new| {
            graph.observe(&subject, old.map(|old| old.metadata()), new.map(|new| new.metadata()));
        });
    }
}

/// A group that does not answer keeps its caches, as its objects may still exist, unless another version has them.
fn is_kept(resource: &Resource, discovery: &Discovery) -> bool {
    let mut served = discovery.resources.iter().map(|served| &served.resource);
    match served.find(|it| it.plural == resource.plural && it.group() == resource.group()) {
        Some(successor) => successor == resource,
        None => discovery.failures.iter().any(|(api_version, _)| *api_version == resource.api_version),
    }
}

#[cfg(test)]
mod tests {
    use keelson_client::Error;

    use super::*;

    #[test]
    fn a_kind_is_kept_until_it_is_known_to_be_gone_or_moved() {
        let widgets = |version| Resource::namespaced(version, "widgets", "Widget");
        #[rustfmt::skip]
        let cases = [
            ("still served",                Some("a/v1"), None,         true),
            ("gone",                        None,         None,         false),
            ("at another version",          Some("a/v2"), None,         false),
            ("silent",                      None,         Some("a/v1"), true),
            ("silent, with a live version", Some("a/v2"), Some("a/v1"), false),
        ];
        for (rule, served, silent, expected) in cases {
            let resources = Vec::from_iter(served.map(|it| ServedResource { resource: widgets(it), verbs: vec![] }));
            let failures = Vec::from_iter(silent.map(|it: &str| (it.to_owned(), Error::Request("down".into()))));
            assert_eq!(is_kept(&widgets("a/v1"), &Discovery { resources, failures }), expected, "{rule}");
        }
    }
}
