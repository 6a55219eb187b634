//! The DaemonSet controller: keeps one pod on each node that the template suits.
//!
//! Only a change to a set or its history costs a pass over all nodes. Other passes judge the nodes that have news.

mod ledger;
mod news;
mod pod;
#[cfg(test)]
mod tests;
mod verdict;
mod view;

use std::collections::HashMap;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{Client, Result};
use keelson_reconcile::views::{NodeView, PodPhase, PodView};
use keelson_reconcile::{
    Cache, Controller, Index, IndexKeys, Key, MetaCache, ObjectRef, Pass, Recorder, View, WorkQueue, drive,
};
use parking_lot::Mutex;
use serde_json::json;

use self::ledger::{Ledger, Plan};
use self::news::Inbox;
use self::verdict::Rules;
use self::view::DaemonSet;
use crate::Context;
use crate::history::{Histories, History, REVISION_LABEL, Revision};
use crate::ownership::Dependents;
use crate::pod_writer::PodWriter;
use crate::source::Sourced;

type Set = Sourced<DaemonSet>;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("daemon-set-controller", "daemonset-controller");
    let (sets, nodes) = (context.caches.get::<Set>(), context.caches.get::<NodeView>());
    let pods = Dependents::new(context.caches.get::<PodView>());
    let queue = WorkQueue::default();
    let controller = DaemonSets {
        histories: Histories::new(context, client.clone(), &sets, &queue),
        inbox: Inbox::open(&sets, &pods.cache, &nodes, &queue),
        daemons: pods.cache.index("daemon", index_daemon),
        ledgers: Mutex::default(),
        client,
        recorder,
        sets,
        pods,
        nodes,
    };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

/// Files a daemon's pod under `[set's uid, "node", name]` and `[set's uid, "revision", hash]`.
fn index_daemon(pod: &PodView, emit: IndexKeys<'_>) {
    if let Some(set) = pod.meta.controller().filter(|owner| owner.is(&Set::RESOURCE)) {
        emit(&[&set.uid, "node", pod::node_of(pod).unwrap_or_default()]);
        emit(&[&set.uid, "revision", pod.meta.labels.get(REVISION_LABEL).unwrap_or_default()]);
    }
}

/// What a ledger's rules were made from: the set's uid and generation, and the hashes of its revisions.
type Basis = (CompactString, i64, Vec<CompactString>);

struct DaemonSets {
    client: Client,
    recorder: Recorder,
    sets: Cache<Set>,
    pods: Dependents<PodView>,
    daemons: Index<PodView>,
    nodes: Cache<NodeView>,
    histories: Histories,
    inbox: Inbox,
    ledgers: Mutex<HashMap<Key, (Basis, Ledger)>>,
}

impl Controller for DaemonSets {
    type Key = Key;
    const NAME: &'static str = "the DaemonSet controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.sets, &self.pods.cache, &self.nodes, &self.histories.revisions.cache]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(set) = self.sets.get(&key.namespace, &key.name).filter(|set| !set.meta().is_terminating()) else {
            self.inbox.close(key);
            self.ledgers.lock().remove(key);
            return Ok(());
        };
        let Some(history) = self.histories.record(&*set, pass).await? else { return Ok(()) };
        let uid = &set.meta().uid;
        let hashes = history.earlier.iter().chain([&history.latest]).map(|revision| pod::hash_of(revision).into());
        let basis = (uid.clone(), set.meta().generation, hashes.collect());

        // Taken together, so that a pass that ends before it has entered the news leaves no ledger that lacks them.
        let mut news = self.inbox.take(key);
        let kept = self.ledgers.lock().remove(key).filter(|(known, _)| *known == basis);
        if news.reclaim || kept.is_none() {
            let Some(pods) = self.pods.claim(&self.client, &*set, |_| true, pass).await? else { return Ok(()) };
            news.nodes.extend(pods.iter().filter_map(|pod| pod::node_of(pod)).map(Into::into));
            news.nodes.extend(self.nodes.all().iter().map(|node| node.meta.name.clone()));
        }
        let mut ledger = match kept {
            Some((_, ledger)) => ledger,
            None => Ledger::new(Rules::new(&set, &history)?),
        };
        let site = |node: &str| (self.nodes.get("", node), self.daemons.get(&[uid, "node", node]));
        let plan = ledger.plan(&set, news.nodes, &site, Timestamp::now());
        let status = ledger.status(&set, history.collisions);
        self.ledgers.lock().insert(key.clone(), (basis, ledger));
        plan.wait.into_iter().for_each(|delay| pass.again_after(delay));

        let outcome = self.carry_out(&set, &history, &plan, pass).await;
        if status != set.status {
            pass.wrote(&self.sets, &set.replace_status(&self.client, json!(status)).await?)?;
        }
        let in_use = |revision: &Revision| self.daemons.estimate(&[uid, "revision", pod::hash_of(revision)]) > 0;
        let surplus = history.surplus(set.spec.revision_history_limit, &in_use);
        outcome.and(self.histories.delete(surplus, pass).await)
    }
}

impl DaemonSets {
    async fn carry_out(&self, set: &Set, history: &History, plan: &Plan, pass: &mut Pass) -> Result<()> {
        for pod in plan.delete.iter().filter(|pod| pod.is_finished()) {
            let place = format!("daemon pod {} on node {}", pod.meta.key(), pod::node_of(pod).unwrap_or_default());
            if pod.phase == PodPhase::Failed {
                let message = format!("Found failed {place}, will try to kill it");
                self.recorder.warning(ObjectRef::of(set), "FailedDaemonPod", message);
            } else {
                let message = format!("Found succeeded {place}, will try to delete it");
                self.recorder.normal(ObjectRef::of(set), "SucceededDaemonPod", message);
            }
        }
        let (client, recorder, cache) = (&self.client, &self.recorder, &*self.pods.cache);
        let writer = PodWriter { client, recorder, cache, owner: ObjectRef::of(set), namespace: &set.meta().namespace };
        let deleted = writer.delete(&plan.delete, pass).await;
        if plan.create.is_empty() {
            return deleted;
        }
        let prototype = pod::prototype(set, pod::hash_of(&history.latest))?;
        let pod = |position: usize| pod::for_node(&prototype, &plan.create[position]);
        deleted.and(writer.create(plan.create.len(), &pod, pass).await)
    }
}
