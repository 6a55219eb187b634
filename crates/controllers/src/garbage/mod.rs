//! The garbage collector: deletes objects whose owners are gone, and carries out orphaning and foreground deletion.
//!
//! Every write names the resourceVersion that was planned on, so a stale cache costs a retry and nothing else.

mod graph;
mod monitors;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use keelson_client::{Client, DeleteOptions, Patch, Reply, Result};
use keelson_reconcile::{Controller, Meta, MetaCache, MetadataOnly, ObjectRef, OwnerReference, Pass, Recorder, drive};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::graph::{Graph, Item, Kind};
use self::monitors::Monitors;
use self::plan::{Action, FOREGROUND, ORPHAN, Standing, is_finalizing};
use crate::Context;
use crate::writes::{send_all, unless_gone};

/// An owner that no cache shows may be deleted without any event, so it is looked for again after this long.
const UNSEEN_OWNER_RECHECK: Duration = Duration::from_secs(30);
/// How often a step that needs a kind's first list looks for it.
const LIST_RECHECK: Duration = Duration::from_millis(100);
/// Nothing announces that a broken group or webhook is back, so the back-off is kept short.
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How many workers may wait for owners whose kind seems to be down.
const DOUBTFUL_LOOKUPS: usize = 8;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("generic-garbage-collector", "garbage-collector-controller");
    let graph = Arc::new(Graph::default());
    let monitors = Monitors::new(context.caches.clone(), graph.clone()).run(context.served());
    let (queue, stop) = (graph.queue.clone(), context.stop.clone());
    Box::pin(async move {
        tokio::select! {
            () = drive(Collector { client, recorder, graph, doubtful: Semaphore::new(DOUBTFUL_LOOKUPS) }, queue, stop) => {}
            () = monitors => {}
        }
    })
}

struct Collector {
    client: Client,
    recorder: Recorder,
    graph: Arc<Graph>,
    doubtful: Semaphore,
}

impl Controller for Collector {
    type Key = Item;
    const NAME: &'static str = "the garbage collector";
    const QUEUE: &'static str = "garbage_collector_attempt_to_delete";
    const WORKERS: usize = 64;

    /// No one kind may hold up the others.
    fn caches(&self) -> Vec<&MetaCache> {
        Vec::new()
    }

    async fn reconcile(&self, item: &Item, pass: &mut Pass) -> Result<()> {
        let Some(object) = self.graph.get(item) else { return Ok(()) };
        self.attend(item, object.metadata(), pass).await.inspect_err(|_| pass.again_after(LONGEST_RETRY))
    }
}

impl Collector {
    async fn attend(&self, item: &Item, object: &Meta, pass: &mut Pass) -> Result<()> {
        let is_held = is_finalizing(object, ORPHAN) || is_finalizing(object, FOREGROUND);
        // An owner must not be let go while some of its dependents are about to be seen.
        if is_held && self.graph.kinds().iter().any(Kind::is_arriving) {
            pass.again_after(LIST_RECHECK);
            return Ok(());
        }
        if is_finalizing(object, ORPHAN) {
            self.orphan_dependents(object).await?;
            self.graph.mark_orphaning(object);
            self.remove_finalizer(item, object, ORPHAN).await
        } else if is_finalizing(object, FOREGROUND) {
            if self
                .graph
                .dependents(object)
                .iter()
                .any(|(_, dependent)| plan::blocks(dependent.metadata(), &object.uid))
            {
                return Ok(());
            }
            self.remove_finalizer(item, object, FOREGROUND).await
        } else if object.is_terminating() {
            Ok(())
        } else {
            self.collect(item, object, pass).await
        }
    }

    async fn collect(&self, item: &Item, object: &Meta, pass: &mut Pass) -> Result<()> {
        let owners: Vec<_> = object.owners.iter().filter(|owner| !self.graph.is_orphaned(object, owner)).collect();
        if owners.len() < object.owners.len() {
            return unless_gone(self.patch(item, object, "ownerReferences", json!(owners)).await).map(drop);
        }
        let mut standings = Vec::with_capacity(object.owners.len());
        for owner in object.owners.iter() {
            standings.push(self.standing(item, object, owner, pass).await?);
        }
        let dependents =
            || self.graph.dependents(object).iter().map(|(_, dependent)| dependent.metadata().clone()).collect();
        let request = match plan::plan(object, &standings, dependents) {
            None => return Ok(()),
            Some(Action::SetOwners(owners)) => self.patch(item, object, "ownerReferences", json!(owners)),
            Some(Action::Delete(propagation)) => {
                let options = DeleteOptions {
                    resource_version: Some(object.resource_version),
                    propagation: Some(propagation),
                    ..DeleteOptions::with_uid(&object.uid)
                };
                self.client.api(&item.resource, &object.namespace).delete(&object.name, &options)
            }
        };
        unless_gone(request.await).map(drop)
    }

    /// A cache can lag, so only the server's word makes an owner absent.
    async fn standing(&self, item: &Item, object: &Meta, owner: &OwnerReference, pass: &mut Pass) -> Result<Standing> {
        if let Some((_, cached)) = self.graph.owner(object, owner) {
            return Ok(Standing::of(cached.metadata()));
        }
        if self.graph.is_absent(object, owner) {
            return Ok(Standing::Absent);
        }
        // If its kind appears later, the object is examined again.
        let Some(kind) = self.graph.kind_of(owner) else { return Ok(Standing::Present) };
        let Some(key) = kind.owner_key(object, owner) else {
            let OwnerReference { api_version, kind, name, uid, .. } = owner;
            let message = format!(
                "ownerRef [{api_version}/{kind}, namespace: , name: {name}, uid: {uid}] does not exist in namespace \"\""
            );
            let subject = ObjectRef::new(&item.resource, "", &object.name, &object.uid);
            self.recorder.warning(subject, "OwnerRefInvalidNamespace", message);
            return Ok(Standing::Present);
        };
        if kind.is_arriving() {
            pass.again_after(LIST_RECHECK);
            return Ok(Standing::Present);
        }
        let Ok(_turn) = kind.is_ailing().then(|| self.doubtful.try_acquire()).transpose() else {
            pass.again_after(LONGEST_RETRY);
            return Ok(Standing::Present);
        };
        let live = match self.client.api(&kind.resource, &key.namespace).metadata_only().get(&key.name).await {
            Err(error) if error.is_absence_of(&key.name) => None,
            reply => Some(reply?.json::<MetadataOnly>()?),
        };
        let Some(live) = live.filter(|live| live.meta.uid == owner.uid) else {
            self.graph.mark_absent(object, owner);
            return Ok(Standing::Absent);
        };
        pass.again_after(UNSEEN_OWNER_RECHECK);
        Ok(Standing::of(&live.meta))
    }

    async fn orphan_dependents(&self, owner: &Meta) -> Result<()> {
        let release = |(item, dependent): &(Item, Arc<dyn keelson_reconcile::Object>)| {
            let others: Vec<_> = dependent.metadata().owners.iter().filter(|other| other.uid != owner.uid).collect();
            self.patch(item, dependent.metadata(), "ownerReferences", json!(others))
        };
        let requests = self.graph.dependents(owner).iter().map(release).collect();
        send_all(requests).await.into_iter().try_for_each(|outcome| unless_gone(outcome).map(drop))
    }

    async fn remove_finalizer(&self, item: &Item, object: &Meta, finalizer: &str) -> Result<()> {
        let others: Vec<_> = object.finalizers.iter().filter(|other| **other != finalizer).collect();
        unless_gone(self.patch(item, object, "finalizers", json!(others)).await).map(drop)
    }

    /// A merge patch, as custom resources take no strategic one.
    fn patch(&self, item: &Item, object: &Meta, field: &str, list: Value) -> BoxFuture<'static, Result<Reply>> {
        let patch = json!({"metadata": {"resourceVersion": object.resource_version.to_string(), field: list}});
        self.client.api(&item.resource, &object.namespace).patch(&object.name, Patch::Merge, &patch)
    }
}
