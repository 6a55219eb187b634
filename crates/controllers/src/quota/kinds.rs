//! Finds where the resources that quotas name are served, as CRDs and aggregated groups come and go.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::{Client, Discovery, Error, Resource, Result};
use keelson_reconcile::Caches;
use tokio::sync::{Mutex, Notify};
use tokio_util::sync::CancellationToken;

use super::view::qualified;

/// Discovery can lag behind the change that prompted it, so it is read once more after this long.
const SECOND_LOOK: Duration = Duration::from_secs(1);
const EXTENSIONS: [Resource; 2] = [
    Resource::cluster("apiextensions.k8s.io/v1", "customresourcedefinitions", "CustomResourceDefinition"),
    Resource::cluster("apiregistration.k8s.io/v1", "apiservices", "APIService"),
];

pub struct Kinds {
    client: Client,
    discovery: Mutex<Option<Discovery>>,
    /// Nothing is watched until a quota names a resource outside the core group, which never changes.
    needed: Notify,
}

impl Kinds {
    pub fn new(client: Client) -> Self {
        Self { client, discovery: Mutex::default(), needed: Notify::new() }
    }

    /// The resource with this plural and group, if it is served and can be counted.
    pub async fn find(&self, name: &str) -> Result<Option<Resource>> {
        let group = name.split_once('.').map_or("", |(_, group)| group);
        if !group.is_empty() {
            self.needed.notify_one();
        }
        let mut known = self.discovery.lock().await;
        let discovery = match known.take() {
            Some(discovery) => discovery,
            None => self.client.discover().await?,
        };
        let served = discovery.resources.iter().find(|served| qualified(&served.resource) == name);
        let failure = discovery.failures.iter().find(|(version, _)| Resource::group_of(version) == group);
        if let (None, Some((version, error))) = (served, failure) {
            return Err(Error::Request(format!("cannot discover {version}: {error}")));
        }
        let countable = served.filter(|it| it.resource.namespaced && it.allows(&["create", "list", "watch", "delete"]));
        let resource = countable.map(|served| served.resource.clone());
        *known = Some(discovery);
        Ok(resource)
    }

    /// Calls `changed` whenever [`find`](Self::find) may have new answers. Never returns.
    pub async fn follow(&self, caches: Caches, stop: CancellationToken, changed: impl Fn()) {
        self.needed.notified().await;
        let prompt = Arc::new(Notify::new());
        for resource in &EXTENSIONS {
            let prompt = prompt.clone();
            caches.metadata(resource, stop.clone()).subscribe_objects(move |_, _| prompt.notify_one());
        }
        let mut patience = Duration::MAX;
        loop {
            let prompted = tokio::time::timeout(patience, prompt.notified()).await.is_ok();
            patience = if prompted { SECOND_LOOK } else { Duration::MAX };
            *self.discovery.lock().await = None;
            changed();
        }
    }
}
