//! Follows Services and their endpoints into the table, and mends the table when another program changes it.

mod plan;

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use keelson_client::Client;
use keelson_reconcile::views::{EndpointSliceView, ServiceView};
use keelson_reconcile::{Backoff, Cache, Caches, Index, Key, ObjectRef, Recorder};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::Network;
use crate::error::Doing;
use crate::forwarding::Owner;
use crate::netlink::Socket;
use crate::table::{Claims, Table};

const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(30) };
/// Keeps a fight with a program that rewrites the table from taking a whole core.
const PAUSE_BEFORE_MENDING: Duration = Duration::from_millis(20);

/// The Services that have changed since the table was last written.
#[derive(Default)]
struct Changed {
    keys: Mutex<HashSet<Key>>,
    signal: Notify,
}

impl Changed {
    fn add(&self, key: Key) {
        self.keys.lock().insert(key);
        self.signal.notify_one();
    }
}

impl Network {
    /// Keeps Services answering on this node until `stop`, and leaves their rules in place then.
    ///
    /// `client` records events about Service fields that are not acted on.
    pub async fn run_services(&self, node_name: &str, client: Client, caches: &Caches, stop: CancellationToken) {
        let (services, slices) = (caches.get::<ServiceView>(), caches.get::<EndpointSliceView>());
        let recorder = Recorder::new(client, "kube-proxy", node_name);
        let changed = Arc::new(Changed::default());
        subscribe(&services, &slices, &changed, recorder);
        let follower = Follower { network: self, node_name, slices: slices.by_service(), services, changed };
        stop.run_until_cancelled(async {
            // An earlier run's rules serve until then, and are better than an incomplete set.
            follower.services.synced().await;
            slices.synced().await;
            follower.run().await;
        })
        .await;
    }
}

fn subscribe(
    services: &Cache<ServiceView>,
    slices: &Cache<EndpointSliceView>,
    changed: &Arc<Changed>,
    recorder: Recorder,
) {
    let queue = changed.clone();
    services.subscribe(move |old, new| {
        if let Some(service) = new {
            let known = old.map(|old| plan::unsupported(old)).unwrap_or_default();
            for message in plan::unsupported(service).into_iter().filter(|message| !known.contains(message)) {
                recorder.warning(ObjectRef::of(&**service), "UnsupportedField", message);
            }
        }
        if let Some(service) = new.or(old) {
            queue.add(service.meta.key());
        }
    });
    let queue = changed.clone();
    slices.subscribe(move |old, new| {
        for slice in old.into_iter().chain(new) {
            if let Some(service) = slice.service_name() {
                queue.add(Key::new(&slice.meta.namespace, service));
            }
        }
    });
}

struct Follower<'a> {
    network: &'a Network,
    node_name: &'a str,
    services: Cache<ServiceView>,
    slices: Index<EndpointSliceView>,
    changed: Arc<Changed>,
}

/// What a pass does besides writing the Services that changed.
#[derive(Clone, Copy, PartialEq)]
enum Chore {
    None,
    /// Another table changed, and may now drop forwarded packets.
    AdmitPods,
    /// Our table is an earlier run's, or someone else changed it.
    Replace,
}

impl Follower<'_> {
    async fn run(&self) {
        let others = OtherWriters::watch(&self.network.0.table.lock());
        let others = others.inspect_err(|error| tracing::warn!(%error, "cannot watch nftables for a flush")).ok();
        let (mut chore, mut failures) = (Chore::Replace, 0);
        loop {
            if let Err(error) = self.write(chore).await {
                failures += 1;
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                tracing::warn!(%error, cause, "Services may be out of date; trying again");
                tokio::time::sleep(RETRY.delay(failures)).await;
                chore = Chore::Replace;
                continue;
            }
            failures = 0;
            chore = tokio::select! {
                () = self.changed.signal.notified() => Chore::None,
                Some(chore) = async { others.as_ref()?.next().await.ok() } => chore,
            };
            if chore != Chore::None {
                tokio::time::sleep(PAUSE_BEFORE_MENDING).await;
            }
        }
    }

    async fn write(&self, chore: Chore) -> Result<(), crate::Error> {
        let keys = std::mem::take(&mut *self.changed.keys.lock());
        let claims: Vec<_> = keys.iter().map(|key| self.claims(key)).collect();
        let write = move |table: &mut Table| {
            if chore != Chore::None {
                table.admit_pods();
            }
            if chore == Chore::Replace { table.replace(claims) } else { table.update(claims) }
        };
        self.network.blocking(move |shared| write(&mut shared.table.lock()).doing("write nftables rules")).await
    }

    fn claims(&self, Key { namespace, name }: &Key) -> Claims {
        let frontends = self.services.get(namespace, name).map(|service| {
            plan::frontends(&service, &self.slices.get(&[namespace, name]), self.node_name, &self.network.0.config)
        });
        (Owner::Service(namespace.to_string(), name.to_string()), frontends.unwrap_or_default())
    }
}

/// Hears of the changes that other programs make to nftables.
struct OtherWriters(AsyncFd<Socket>);

impl OtherWriters {
    fn watch(table: &Table) -> io::Result<Self> {
        let socket = table.watch_others()?;
        // SAFETY: a `Socket` owns one descriptor, which it neither replaces nor closes before it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Waits for a change, and says what it calls for. Cancel safe.
    async fn next(&self) -> io::Result<Chore> {
        self.0.readable().await?.clear_ready();
        let mut ours = false;
        let heard_all = self.0.get_ref().drain(&mut |notification| ours |= Table::is_subject_of(&notification))?;
        Ok(if ours || !heard_all { Chore::Replace } else { Chore::AdmitPods })
    }
}
