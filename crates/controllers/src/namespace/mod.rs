//! The namespace controller: empties a terminating namespace, then lets it go.

mod findings;
mod sweep;
pub mod view;

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all, select_all};
use jiff::Timestamp;
use keelson_client::{Client, Resource, Result, ServedResource};
use keelson_primitives::{JsonExt, Status};
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue, drive};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use self::findings::Findings;
use self::view::Namespace;
use crate::Context;
use crate::kind_lookup::qualified;
use crate::source::Sourced;
use crate::writes::unless_gone;

/// The entry of `spec.finalizers` that stands for the namespace's content.
const FINALIZER: &str = "kubernetes";
/// Nothing announces that a broken webhook is back, so the back-off is kept short.
const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let namespaces = context.caches.get::<Sourced<Namespace>>();
    let queue = WorkQueue::default();
    let terminating = queue.clone();
    namespaces.subscribe(move |old, new| {
        // A failure can read differently each time, so waking on the status that reports it could go on for ever.
        if old.zip(new).is_some_and(|(old, new)| {
            old.meta().deletion == new.meta().deletion && old.spec.finalizers == new.spec.finalizers
        }) {
            return;
        }
        let meta = new.or(old).map(|namespace| namespace.meta());
        meta.filter(|meta| meta.is_terminating()).into_iter().for_each(|meta| terminating.add(meta.key()));
    });
    let client = context.client("namespace-controller");
    let controller =
        Namespaces { client, namespaces: namespaces.clone(), queue: queue.clone(), waits: Mutex::default() };
    let (served, stop) = (context.served(), context.stop.clone());
    Box::pin(async move {
        // The group that held a namespace up may be back, or gone.
        let wake_terminating = || {
            namespaces.all().iter().filter(|it| it.meta().is_terminating()).for_each(|it| queue.add(it.meta().key()));
        };
        tokio::select! {
            () = drive(controller, queue.clone(), stop) => {}
            () = served.on_change(wake_terminating) => {}
        }
    })
}

struct Namespaces {
    client: Client,
    namespaces: Cache<Sourced<Namespace>>,
    queue: WorkQueue<Key>,
    /// For each namespace with content that lingers, the task that queues it when that changes.
    waits: Mutex<HashMap<Key, AbortOnDropHandle<()>>>,
}

impl Controller for Namespaces {
    type Key = Key;
    const NAME: &'static str = "the namespace controller";
    const WORKERS: usize = 16;

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.namespaces]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        self.waits.lock().remove(key);
        let api = self.client.api(&Resource::NAMESPACES, "");
        // The cache may still show a namespace whose name a new one has taken.
        let Some(reply) = unless_gone(api.get(&key.name).await)? else { return Ok(()) };
        let namespace: Sourced<Namespace> = reply.json()?;
        if !namespace.meta().is_terminating() || !namespace.spec.finalizers.iter().any(|name| name == FINALIZER) {
            return Ok(());
        }
        let findings = self.empty(key).await?;
        let mut conditions = namespace.status.conditions.clone();
        findings.report(&mut conditions, Timestamp::now());

        let mut object = namespace.for_update()?;
        // The status goes first even if all is gone. The pass that follows it finds any object that was admitted just
        // before the namespace began to terminate.
        if conditions != namespace.status.conditions {
            object.set_at("status.conditions", json!(conditions));
            pass.wrote(&self.namespaces, &api.subresource("status").replace(&key.name, &object).await?)?;
            if findings.is_empty() {
                self.queue.add(key.clone());
            }
        } else if findings.is_empty() {
            object.ensure_array("spec.finalizers").retain(|name| name != FINALIZER);
            unless_gone(api.subresource("finalize").replace(&key.name, &object).await)?;
        }
        let Some(fault) = findings.fault() else { return Ok(()) };
        pass.again_after(LONGEST_RETRY);
        Err(Status::unavailable(fault).into())
    }
}

impl Namespaces {
    async fn empty(&self, key: &Key) -> Result<Findings> {
        let discovery = self.client.discover().await?;
        let mut findings = Findings::default();
        findings.undiscovered = discovery.failures.iter().map(|(group, error)| format!("{group}: {error}")).collect();
        let deletable = |served: &&ServedResource| served.resource.namespaced && served.allows(&["list", "delete"]);
        // Pods go first, so that none outlives the policies that confine it.
        let (pods, others): (Vec<_>, Vec<_>) =
            discovery.resources.iter().filter(deletable).partition(|served| served.resource == Resource::PODS);

        for stage in [pods, others] {
            let apis: Vec<_> =
                stage.iter().map(|served| self.client.api(&served.resource, &key.name).metadata_only()).collect();
            let outcomes = join_all(apis.iter().zip(&stage).map(|(api, served)| sweep::sweep(api, served))).await;
            let mut lingering = Vec::new();
            for ((api, served), outcome) in apis.into_iter().zip(stage).zip(outcomes) {
                match outcome {
                    Ok(content) if content.objects.is_empty() => {}
                    Ok(content) => {
                        findings.add_remaining(&served.resource, &content.objects);
                        lingering.push(Box::pin(sweep::changed(api, content)));
                    }
                    Err(error) => findings.failures.push(format!("{}: {error}", qualified(&served.resource))),
                }
            }
            if !lingering.is_empty() {
                let (queue, waiting) = (self.queue.clone(), key.clone());
                let wait = tokio::spawn(async move {
                    select_all(lingering).await;
                    queue.add(waiting);
                });
                self.waits.lock().insert(key.clone(), AbortOnDropHandle::new(wait));
                break;
            }
            if !findings.failures.is_empty() {
                break;
            }
        }
        Ok(findings)
    }
}
