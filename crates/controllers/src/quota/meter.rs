//! Watches one kind for the quotas that count it.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::{Client, Error, ListOptions, Resource, Result};
use keelson_reconcile::{Caches, MetaCache, MetadataOnly, View};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::view::{Charge, DEVICE_CLAIMS, Measured, PODS, SERVICES, VOLUME_CLAIMS, qualified};

/// A kind that cannot be listed must not hold up a quota's other entries for longer than this.
const PATIENCE: Duration = Duration::from_secs(5);
const PAGE_SIZE: u32 = 500;

/// Told of the namespace of each change in usage, and whether an object is new.
pub type Changed = Box<dyn Fn(&str, bool) + Send>;
type Charges = Box<dyn Fn(&str) -> Vec<Arc<Charge>> + Send + Sync>;

/// The watch ends when this is dropped.
pub struct Meter {
    pub cache: MetaCache,
    charges: Charges,
    started: Instant,
    _watch: DropGuard,
}

#[derive(Deserialize)]
struct Page {
    metadata: Value,
    items: Option<Vec<MetadataOnly>>,
}

impl Meter {
    pub fn start(client: &Client, resource: &Resource, changed: Changed, stop: CancellationToken) -> Self {
        // The shared caches never end, and their views leave out what a quota needs.
        let caches = Caches::new(client.clone(), stop.clone());
        let (cache, charges) = if *resource == Measured::<PODS>::RESOURCE {
            measure::<PODS>(&caches, changed)
        } else if *resource == Measured::<SERVICES>::RESOURCE {
            measure::<SERVICES>(&caches, changed)
        } else if *resource == Measured::<VOLUME_CLAIMS>::RESOURCE {
            measure::<VOLUME_CLAIMS>(&caches, changed)
        } else if *resource == Measured::<DEVICE_CLAIMS>::RESOURCE {
            measure::<DEVICE_CLAIMS>(&caches, changed)
        } else {
            count(caches.metadata(resource, stop.clone()), changed)
        };
        Self { cache, charges, started: Instant::now(), _watch: stop.drop_guard() }
    }

    /// What each object of the namespace counts for.
    pub async fn charges(&self, namespace: &str) -> Result<Vec<Arc<Charge>>> {
        // Only a new meter is waited for, so a kind that cannot be listed does not slow every pass.
        let patience = if self.cache.is_failing() { Duration::ZERO } else { PATIENCE };
        timeout_at(self.started + patience, self.cache.synced()).await.map_err(|_| self.behind())?;
        Ok((self.charges)(namespace))
    }

    /// Waits until the cache shows every object that the namespace holds now.
    pub async fn catch_up(&self, client: &Client, namespace: &str) -> Result<()> {
        let api = client.api(self.cache.resource(), namespace).metadata_only();
        let (mut options, mut newest) = (ListOptions { limit: PAGE_SIZE, ..ListOptions::default() }, 0);
        loop {
            let page: Page = timeout(PATIENCE, api.list(&options)).await.map_err(|_| self.behind())??.json()?;
            // The list's own revision may belong to another resource, and this cache would never reach it.
            newest = page.items.iter().flatten().map(|item| item.meta.resource_version).fold(newest, u64::max);
            options.continue_token = page.metadata["continue"].as_str().unwrap_or_default().to_owned();
            if options.continue_token.is_empty() {
                return timeout(PATIENCE, self.cache.reached(newest)).await.map_err(|_| self.behind());
            }
        }
    }

    fn behind(&self) -> Error {
        Error::Request(format!("the watch of {} is behind", self.cache.resource().plural))
    }
}

fn measure<const KIND: u8>(caches: &Caches, changed: Changed) -> (MetaCache, Charges) {
    let cache = caches.get::<Measured<KIND>>();
    cache.subscribe(move |old, new| {
        if let Some(object) = new.or(old).filter(|_| old.map(|it| &it.charge) != new.map(|it| &it.charge)) {
            changed(&object.meta().namespace, old.is_none());
        }
    });
    let objects = MetaCache::clone(&cache);
    (objects, Box::new(move |namespace| cache.in_namespace(namespace).iter().map(|it| it.charge.clone()).collect()))
}

fn count(cache: MetaCache, changed: Changed) -> (MetaCache, Charges) {
    cache.subscribe_objects(move |old, new| {
        if let Some(object) = old.xor(new) {
            changed(&object.metadata().namespace, old.is_none());
        }
    });
    let each = Arc::new(Charge::of(&qualified(cache.resource()), &Value::Null));
    (cache.clone(), Box::new(move |namespace| vec![each.clone(); cache.count_in(namespace)]))
}
