//! The StatefulSet controller: keeps one pod, with a lasting name and lasting claims, for each ordinal.

mod identity;
mod plan;
mod retention;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, Result};
use keelson_reconcile::views::{ClaimView, PodView};
use keelson_reconcile::{Cache, Controller, Key, Meta, MetaCache, Pass, Recorder, View, WorkQueue, drive};
use serde_json::json;

use self::plan::{State, Version};
pub use self::view::StatefulSet;
use self::view::Status;
use self::writer::Writer;
use crate::Context;
use crate::history::{Histories, Revision};
use crate::ownership::Dependents;
use crate::source::Sourced;

type Set = Sourced<StatefulSet>;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("statefulset-controller", "statefulset-controller");
    let (sets, claims) = (context.caches.get::<Set>(), context.caches.get::<ClaimView>());
    let pods = Dependents::new(context.caches.get::<PodView>());
    let queue = WorkQueue::default();
    let histories = Histories::new(context, client.clone(), &sets, &queue);
    pods.wake(&sets, &queue, |old, new| {
        let counted = |pod: &PodView| (pod.ready_since, pod.phase, pod.meta.is_terminating());
        counted(old) != counted(new)
    });
    wake_by_name(&sets, &pods.cache, &claims, &queue);
    let by_budget = context.config.feature_gates.enabled("MaxUnavailableStatefulSet");
    let controller = StatefulSets { client, recorder, sets, pods, claims, histories, by_budget };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

/// Queues a set when anyone's pod frees one of its names, and when a claim named as one of its own changes.
fn wake_by_name(sets: &Cache<Set>, pods: &Cache<PodView>, claims: &Cache<ClaimView>, queue: &WorkQueue<Key>) {
    let (sets, queue) = (sets.clone(), queue.clone());
    let wake = move |namespace: &str, name: &str| {
        sets.get(namespace, name).into_iter().for_each(|set| queue.add(set.meta().key()));
    };
    let wake_for_pod = wake.clone();
    pods.subscribe(move |old, new| {
        if let (Some(gone), None) = (old, new) {
            identity::split(&gone.meta.name).into_iter().for_each(|(set, _)| wake_for_pod(&gone.meta.namespace, set));
        }
    });
    claims.subscribe(move |old, new| {
        let changed = old.zip(new).is_none_or(|(old, new)| old.meta().owners != new.meta().owners);
        let Some(Meta { namespace, name, .. }) = new.or(old).filter(|_| changed).map(|it| it.meta()) else { return };
        let Some((stem, _)) = identity::split(name) else { return };
        // The names of the template and of the set may both hold hyphens.
        stem.match_indices('-').for_each(|(at, _)| wake(namespace, &stem[at + 1..]));
    });
}

struct StatefulSets {
    client: Client,
    recorder: Recorder,
    sets: Cache<Set>,
    pods: Dependents<PodView>,
    claims: Cache<ClaimView>,
    histories: Histories,
    by_budget: bool,
}

impl Controller for StatefulSets {
    type Key = Key;
    const NAME: &'static str = "the StatefulSet controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.sets, &self.pods.cache, &self.claims, &self.histories.revisions.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(set) = self.sets.get(&key.namespace, &key.name) else { return Ok(()) };
        let is_member = |pod: &PodView| set.ordinal_of(&pod.meta).is_some();
        let Some(pods) = self.pods.claim(&self.client, &*set, is_member, pass).await? else { return Ok(()) };
        let pods: BTreeMap<i64, Arc<PodView>> =
            pods.into_iter().filter_map(|pod| Some((set.ordinal_of(&pod.meta)?, pod))).collect();
        let (current, update) = (&set.status.current_revision, &set.status.update_revision);
        let recorded = State { set: &set, pods: &pods, current, update, now: Timestamp::now() };
        recorded.next_change().into_iter().for_each(|delay| pass.again_after(delay));
        if set.meta().is_terminating() {
            return self.report(&set, recorded.status(), pass).await;
        }

        let Some(history) = self.histories.record(&*set, pass).await? else { return Ok(()) };
        let update = &history.latest;
        let current = history.earlier.iter().find(|it| it.meta.name == current && it.template.is_some());
        let current = current.unwrap_or(update);
        let state = State { current: &current.meta.name, update: &update.meta.name, ..recorded };
        let plan = state.plan(self.by_budget);
        let revision = |version| if version == Version::Current { &**current } else { &**update };
        let missing: Vec<_> = plan.create.iter().map(|(ordinal, version)| (*ordinal, revision(*version))).collect();
        let unwanted: Vec<_> = plan.delete.iter().filter_map(|ordinal| pods.get(ordinal).cloned()).collect();
        let outcome = Writer::new(self, &set, pass).carry_out(&pods, &missing, &unwanted).await;

        let status = Status { collision_count: history.collisions, ..state.status() };
        let in_use = |revision: &Revision| {
            let name = &revision.meta.name;
            *name == status.current_revision || pods.values().any(|pod| plan::is_at(pod, name))
        };
        let surplus = history.surplus(set.spec.revision_history_limit, &in_use);
        self.report(&set, status, pass).await?;
        outcome.and(self.histories.delete(surplus, pass).await)
    }
}

impl StatefulSets {
    async fn report(&self, set: &Set, status: Status, pass: &mut Pass) -> Result<()> {
        if status != set.status {
            pass.wrote(&self.sets, &set.replace_status(&self.client, json!(status)).await?)?;
        }
        Ok(())
    }
}
