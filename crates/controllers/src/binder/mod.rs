//! Binds claims to persistent volumes, and reclaims the volumes whose claims have gone.

mod edits;
mod plan;
mod scratch;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use keelson_client::{Client, DeleteOptions, Error, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimView, PodView, StorageClassView, VolumePhase, VolumeView};
use keelson_reconcile::{Cache, Controller, Index, Key, MetaCache, ObjectRef, Pass, Recorder, View, WorkQueue, drive};
use parking_lot::Mutex;
use serde_json::Value;

use self::plan::{Notice, Plan, Step, Surroundings};
use crate::Context;
use crate::writes::unless_gone;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Subject {
    Claim(Key),
    Volume(CompactString),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim(key) => write!(f, "claim {key}"),
            Self::Volume(name) => write!(f, "volume {name}"),
        }
    }
}

#[derive(Clone)]
struct Binder {
    client: Client,
    recorder: Recorder,
    queue: WorkQueue<Subject>,
    claims: Cache<ClaimView>,
    claims_by_volume: Index<ClaimView>,
    volumes: Cache<VolumeView>,
    volumes_by_claim_or_class: Index<VolumeView>,
    classes: Cache<StorageClassView>,
    pods_by_claim: Index<PodView>,
    /// The free volumes that some pass is reserving, and their versions. Otherwise all would race for the smallest.
    taken: Arc<Mutex<HashMap<CompactString, u64>>>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("persistent-volume-binder", "persistentvolume-controller");
    let (claims, volumes) = (context.caches.get::<ClaimView>(), context.caches.get::<VolumeView>());
    let binder = Binder {
        client,
        recorder,
        queue: WorkQueue::default(),
        claims_by_volume: claims.by_volume(),
        volumes_by_claim_or_class: volumes.by_claim_or_class(),
        claims,
        volumes,
        classes: context.caches.get(),
        pods_by_claim: context.caches.get::<PodView>().by_claim(),
        taken: Arc::default(),
    };
    let watcher = binder.clone();
    binder.claims.subscribe(move |old, new| new.or(old).into_iter().for_each(|claim| watcher.claim_changed(claim)));
    let watcher = binder.clone();
    binder.volumes.subscribe(move |old, new| watcher.volume_changed(old, new));
    let watcher = binder.clone();
    binder.classes.subscribe(move |_, _| watcher.wake_seekers(|_| true));
    let queue = binder.queue.clone();
    // A claim that waits for its consumer says which pod that is, once the pod turns out to fit nowhere.
    context.caches.get::<PodView>().subscribe(move |old, new| {
        if let Some(pod) =
            new.filter(|new| new.unscheduled.is_some() && old.is_none_or(|old| old.unscheduled.is_none()))
        {
            pod.claims().iter().for_each(|claim| queue.add(Subject::Claim(Key::new(&pod.meta.namespace, &claim.name))));
        }
    });
    let queue = binder.queue.clone();
    Box::pin(drive(binder, queue, context.stop.clone()))
}

impl Binder {
    fn claim_changed(&self, claim: &ClaimView) {
        self.queue.add(Subject::Claim(claim.meta.key()));
        for volume in self.volumes_by_claim_or_class.get(&[&claim.meta.namespace, &claim.meta.name]) {
            self.queue.add(Subject::Volume(volume.meta.name.clone()));
        }
    }

    fn volume_changed(&self, old: Option<&Arc<VolumeView>>, new: Option<&Arc<VolumeView>>) {
        let Some(name) = new.or(old).map(|volume| &volume.meta.name) else { return };
        let mut taken = self.taken.lock();
        if taken.get(name).is_some_and(|version| new.is_none_or(|new| new.meta.resource_version > *version)) {
            taken.remove(name);
        }
        drop(taken);
        self.queue.add(Subject::Volume(name.clone()));
        let named = old.into_iter().chain(new).filter_map(|volume| Some(volume.claim.as_ref()?.key.clone()));
        let naming = self.claims_by_volume.get(&[name]).into_iter().map(|claim| claim.meta.key());
        named.chain(naming).for_each(|key| self.queue.add(Subject::Claim(key)));
        if let Some(free) = new.filter(|new| new.claim.is_none()) {
            self.wake_seekers(|claim| claim.accepts(free));
        }
    }

    fn wake_seekers(&self, is_affected: impl Fn(&ClaimView) -> bool) {
        let seekers = self.claims_by_volume.get(&[""]).into_iter().filter(|claim| is_affected(claim));
        seekers.for_each(|claim| self.queue.add(Subject::Claim(claim.meta.key())));
    }

    async fn reconcile_claim(&self, claim: &ClaimView, pass: &mut Pass) -> Result<()> {
        let (classes, name) = (self.classes.all(), [claim.meta.namespace.as_str(), &claim.meta.name]);
        let pods = self.pods_by_claim.get(&name).into_iter().filter(|pod| pod.node_name.is_empty() && pod.is_active());
        let mut waiting_pods: Vec<_> = pods.map(|pod| pod.meta.name.clone()).collect();
        waiting_pods.sort();
        let mut volumes;
        let plan = {
            let mut taken = self.taken.lock();
            if claim.volume_name.is_empty() {
                volumes = self.volumes_by_claim_or_class.get(&[claim.class_name()]);
                volumes.retain(|free| taken.get(&free.meta.name) != Some(&free.meta.resource_version));
                volumes.extend(self.volumes_by_claim_or_class.get(&name));
            } else {
                volumes = self.volumes.get("", &claim.volume_name).into_iter().collect();
            }
            let volumes = volumes.iter().map(Arc::as_ref).collect();
            let classes = classes.iter().map(Arc::as_ref).collect();
            let plan = plan::for_claim(claim, &Surroundings { volumes, classes, waiting_pods });
            if let Some(Step::Reserve(volume, _)) = plan.step {
                taken.insert(volume.meta.name.clone(), volume.meta.resource_version);
            }
            plan
        };
        let outcome = self.carry_out(&plan, ObjectRef::of(claim), pass).await;
        if let (Err(_), Some(Step::Reserve(volume, _))) = (&outcome, &plan.step) {
            self.taken.lock().remove(&volume.meta.name);
            self.wake_seekers(|other| other.meta.uid != claim.meta.uid && other.accepts(volume));
        }
        outcome
    }

    async fn reconcile_volume(&self, volume: &VolumeView, pass: &mut Pass) -> Result<()> {
        let key = volume.claim.as_ref().map(|named| named.key.clone()).unwrap_or_default();
        let mut plan = plan::for_volume(volume, self.claims.get(&key.namespace, &key.name).as_deref());
        // The cache may not yet show the claim, and these steps cost its data, so the server is asked.
        let is_final = matches!(plan.step, Some(Step::MarkVolume(_, VolumePhase::Released, _) | Step::Delete(..)));
        if is_final && !key.namespace.is_empty() && !key.name.is_empty() {
            let reply = unless_gone(self.client.api(&ClaimView::RESOURCE, &key.namespace).get(&key.name).await)?;
            let claim = reply.map(|reply| reply.json::<ClaimView>()).transpose()?;
            if plan::for_volume(volume, claim.as_ref()) != plan {
                // The claim may go again before the cache ever shows it, so no event is certain to follow.
                return Err(Error::Request(format!("the cache does not yet show claim {key}")));
            }
        }
        let Some(Step::Delete(_, path)) = plan.step else {
            return self.carry_out(&plan, ObjectRef::of(volume), pass).await;
        };
        let (api, name) = (self.client.api(&VolumeView::RESOURCE, ""), &volume.meta.name);
        let Some(current) = unless_gone(api.get(name).await)? else { return Ok(()) };
        if current.json::<VolumeView>()?.meta.resource_version != volume.meta.resource_version {
            return Ok(());
        }
        let directory = PathBuf::from(path);
        let removal = tokio::task::spawn_blocking(move || scratch::remove(&directory)).await;
        if let Err(error) = removal.unwrap_or_else(|panic| Err(panic.into())) {
            let message = format!("cannot remove {path}: {error}");
            plan = plan::fail(volume, "VolumeFailedDelete", message.clone());
            self.carry_out(&plan, ObjectRef::of(volume), pass).await?;
            return Err(Error::Request(message));
        }
        unless_gone(api.delete(name, &DeleteOptions::with_uid(&volume.meta.uid)).await)?;
        pass.deleted(&self.volumes, &volume.meta);
        Ok(())
    }

    async fn carry_out(&self, plan: &Plan<'_>, about: ObjectRef, pass: &mut Pass) -> Result<()> {
        if let Some(step) = &plan.step {
            self.write(step, pass).await?;
        }
        match &plan.notice {
            Some(Notice::Normal(reason, message)) => self.recorder.normal(about, reason, message),
            Some(Notice::Warning(reason, message)) => self.recorder.warning(about, reason, message),
            None => {}
        }
        Ok(())
    }

    /// Upstream's role allows no patch. The cached version makes the update fail if the plan is stale.
    async fn write(&self, step: &Step<'_>, pass: &mut Pass) -> Result<()> {
        let (cache, meta): (&MetaCache, _) = match *step {
            Step::Reserve(volume, _)
            | Step::Unreserve(volume)
            | Step::MarkVolume(volume, ..)
            | Step::Delete(volume, _) => (&self.volumes, &volume.meta),
            Step::Bind(claim, _)
            | Step::MarkBound(claim, _)
            | Step::MarkUnbound(claim, _)
            | Step::AssignClass(claim, _)
            | Step::AskProvisioner(claim, _) => (&self.claims, &claim.meta),
        };
        let mut api = self.client.api(cache.resource(), &meta.namespace);
        let mut object: Value = api.get(&meta.name).await?.json()?;
        object.set_at("metadata.resourceVersion", meta.resource_version.to_string());
        edits::apply(step, &mut object);
        if matches!(step, Step::MarkVolume(..) | Step::MarkBound(..) | Step::MarkUnbound(..)) {
            api = api.subresource("status");
        }
        pass.wrote(cache, &api.replace(&meta.name, &object).await?).map(drop)
    }
}

impl Controller for Binder {
    type Key = Subject;
    const NAME: &'static str = "persistentvolume-binder";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.claims, &self.volumes, &self.classes]
    }

    async fn reconcile(&self, subject: &Subject, pass: &mut Pass) -> Result<()> {
        match subject {
            Subject::Claim(key) => match self.claims.get(&key.namespace, &key.name) {
                Some(claim) => self.reconcile_claim(&claim, pass).await,
                None => Ok(()),
            },
            Subject::Volume(name) => match self.volumes.get("", name) {
                Some(volume) => self.reconcile_volume(&volume, pass).await,
                None => Ok(()),
            },
        }
    }
}
