//! Follows what the API server serves, as CRDs and aggregated groups come and go.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::{Client, Discovery, Resource};
use keelson_reconcile::{Backoff, Caches, Meta, View};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Discovery can lag behind the change that prompted it, so it is read again after each of these pauses.
const FURTHER_LOOKS: [Duration; 3] = [Duration::from_millis(200), Duration::from_secs(1), Duration::from_secs(5)];
/// No event tells of a change in what an extension server offers.
const EXTENSION_RECHECK: Duration = Duration::from_secs(30);
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(10) };

/// The latest discovery. Clones share it, and each is told of changes by itself.
#[derive(Clone)]
pub struct Served(watch::Receiver<Option<Arc<Discovery>>>);

impl Served {
    pub fn start(client: Client, caches: &Caches, stop: CancellationToken) -> Self {
        let (definitions, services) = (caches.get::<Definition>(), caches.get::<ApiService>());
        let prompt = Arc::new(Notify::new());
        for cache in [&*definitions, &*services] {
            let prompt = prompt.clone();
            cache.subscribe_objects(move |_, _| prompt.notify_one());
        }
        let has_extensions = move || services.all().iter().any(|it| it.spec.service.is_some());
        let (sender, receiver) = watch::channel(None);
        tokio::spawn(stop.run_until_cancelled_owned(follow(client, prompt, has_extensions, sender)));
        Self(receiver)
    }

    /// Waits only for the first discovery.
    pub async fn current(&self) -> Arc<Discovery> {
        let mut fresh = self.clone();
        fresh.0.mark_changed();
        fresh.next().await
    }

    /// Waits for a discovery that differs from the one that this last returned. Never ends after the stop.
    pub async fn next(&mut self) -> Arc<Discovery> {
        while self.0.changed().await.is_ok() {
            if let Some(discovery) = self.0.borrow_and_update().clone() {
                return discovery;
            }
        }
        std::future::pending().await
    }

    /// Calls `changed` after each change. Never returns.
    pub async fn on_change(mut self, changed: impl Fn()) {
        loop {
            self.next().await;
            changed();
        }
    }
}

async fn follow(
    client: Client,
    prompt: Arc<Notify>,
    has_extensions: impl Fn() -> bool,
    latest: watch::Sender<Option<Arc<Discovery>>>,
) {
    let (mut failures, mut looks) = (0, [].iter());
    loop {
        let started = tokio::time::Instant::now();
        match client.discover().await {
            Ok(found) => {
                failures = if found.failures.is_empty() { 0 } else { failures + 1 };
                if latest.borrow().as_ref().is_none_or(|known| differ(known, &found)) {
                    latest.send_replace(Some(Arc::new(found)));
                }
            }
            Err(error) => {
                failures += 1;
                tracing::debug!("cannot discover resources: {error}");
            }
        }
        // So that a burst of definitions does not keep the server busy with discovery.
        sleep((started.elapsed() * 2).min(FURTHER_LOOKS[0])).await;
        let retry = (failures > 0).then(|| BACKOFF.delay(failures));
        let pauses = [looks.next().copied(), retry, has_extensions().then_some(EXTENSION_RECHECK)];
        if timeout(pauses.into_iter().flatten().min().unwrap_or(Duration::MAX), prompt.notified()).await.is_ok() {
            looks = FURTHER_LOOKS.iter();
        }
    }
}

fn differ(a: &Discovery, b: &Discovery) -> bool {
    a.resources != b.resources || !a.failures.iter().map(|it| &it.0).eq(b.failures.iter().map(|it| &it.0))
}

#[derive(Deserialize)]
struct Definition {
    metadata: Meta,
}

impl View for Definition {
    const RESOURCE: Resource =
        Resource::cluster("apiextensions.k8s.io/v1", "customresourcedefinitions", "CustomResourceDefinition");
    const METADATA_ONLY: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Deserialize)]
struct ApiService {
    metadata: Meta,
    #[serde(default)]
    spec: ApiServiceSpec,
}

#[derive(Default, Deserialize)]
struct ApiServiceSpec {
    service: Option<IgnoredAny>,
}

impl View for ApiService {
    const RESOURCE: Resource = Resource::cluster("apiregistration.k8s.io/v1", "apiservices", "APIService");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
