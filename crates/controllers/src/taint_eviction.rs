//! The taint eviction controller: deletes the pods that do not, or no longer, tolerate their node's `NoExecute` taints.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use keelson_client::{Client, DeleteOptions, Resource, Result};
use keelson_reconcile::views::PodView;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, ObjectRef, Pass, Recorder, WorkQueue, drive};
use keelson_rules::{Taint, TaintEffect, Toleration};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Context;
use crate::node_lifecycle::{NOT_READY, NodeState, UNREACHABLE};
use crate::pod_status::set_condition;
use crate::writes::unless_gone;

const EVENT_REASON: &str = "TaintManagerEviction";

/// Since when a pod has borne each taint that it tolerates for a time, by the taint's key.
type Clocks = Vec<(CompactString, Instant)>;

fn evicting(taints: &[Taint]) -> impl Iterator<Item = &Taint> {
    taints.iter().filter(|taint| taint.effect == TaintEffect::NoExecute)
}

/// How much longer a pod may stay; `None` for ever. Starts and stops its `clocks`.
fn time_left(tolerations: &[Toleration], taints: &[Taint], clocks: &mut Clocks, now: Instant) -> Option<Duration> {
    let running = std::mem::take(clocks);
    let left = |taint: &Taint| {
        let toleration = tolerations.iter().find(|toleration| toleration.tolerates(taint));
        let seconds = toleration.map_or(Some(0), |toleration| toleration.toleration_seconds)?;
        // A node that flaps between the two must not keep its pods for ever.
        let key = if taint.key == UNREACHABLE { NOT_READY } else { &taint.key };
        let since = running.iter().find(|(known, _)| known == key).map_or(now, |(_, since)| *since);
        clocks.push((key.into(), since));
        Some(Duration::from_secs(seconds.try_into().unwrap_or(0)).saturating_sub(now - since))
    };
    evicting(taints).filter_map(left).min()
}

struct TaintEviction {
    client: Client,
    recorder: Recorder,
    nodes: Cache<NodeState>,
    pods: Cache<PodView>,
    /// With the uid of the pod.
    clocks: Arc<Mutex<HashMap<Key, (CompactString, Clocks)>>>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("node-controller", "taint-eviction-controller");
    let (nodes, pods) = (context.caches.get(), context.caches.get());
    let (controller, queue) =
        (TaintEviction { client, recorder, nodes, pods, clocks: Arc::default() }, WorkQueue::default());
    controller.wake(&queue);
    Box::pin(drive(controller, queue, context.stop.clone()))
}

impl Controller for TaintEviction {
    type Key = Key;
    const NAME: &'static str = "the taint eviction controller";
    const QUEUE: &'static str = "noexec_taint_pod";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.nodes, &self.pods]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let known = self.clocks.lock().remove(key);
        let Some(pod) = self.pods.get(&key.namespace, &key.name).filter(|pod| !pod.meta.is_terminating()) else {
            return Ok(());
        };
        let mut clocks = known.filter(|(uid, _)| *uid == pod.meta.uid).map(|(_, clocks)| clocks).unwrap_or_default();
        let was_doomed = !clocks.is_empty();
        let node = self.nodes.get("", &pod.node_name);
        let taints = node.as_ref().map_or(&[][..], |node| &node.spec.taints);
        let Some(left) = time_left(&pod.needs.tolerations, taints, &mut clocks, Instant::now()) else {
            if was_doomed {
                self.recorder.normal(ObjectRef::of(&*pod), EVENT_REASON, format!("Cancelling deletion of Pod {key}"));
            }
            return Ok(());
        };
        self.clocks.lock().insert(key.clone(), (pod.meta.uid.clone(), clocks));
        if !left.is_zero() {
            pass.again_after(left);
            return Ok(());
        }
        self.recorder.normal(ObjectRef::of(&*pod), EVENT_REASON, format!("Marking for deletion Pod {key}"));
        let (reason, message) = ("DeletionByTaintManager", "Taint manager: deleting due to NoExecute taint");
        unless_gone(set_condition(&self.client, &pod, "DisruptionTarget", "True", reason, message).await)?;
        let api = self.client.api(&Resource::PODS, &key.namespace);
        unless_gone(api.delete(&key.name, &DeleteOptions::with_uid(&pod.meta.uid)).await)?;
        pass.deleted(&self.pods, &pod.meta);
        Ok(())
    }
}

impl TaintEviction {
    fn wake(&self, queue: &WorkQueue<Key>) {
        let (on_node, by_node) = (queue.clone(), self.pods.by_node());
        self.nodes.subscribe(move |old, new| {
            let [before, after] = [old, new].map(|node| evicting(node.map_or(&[][..], |node| &node.spec.taints)));
            if let Some(node) = old.or(new).filter(|_| !before.eq(after)) {
                by_node.get(&[&node.meta.name]).iter().for_each(|pod| on_node.add(pod.meta.key()));
            }
        });

        let (on_pod, nodes, clocks) = (queue.clone(), self.nodes.clone(), self.clocks.clone());
        self.pods.subscribe(move |old, new| {
            let Some(pod) = new.or(old).filter(|pod| !pod.node_name.is_empty()) else { return };
            let is_same = old.zip(new).is_some_and(|(old, new)| {
                old.node_name == new.node_name && old.needs.tolerations == new.needs.tolerations
            });
            let is_tainted = || nodes.get("", &pod.node_name).is_some_and(|it| evicting(&it.spec.taints).count() > 0);
            if !is_same && (is_tainted() || clocks.lock().contains_key(&pod.meta.key())) {
                on_pod.add(pod.meta.key());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The seconds left at each moment, given the keys of the node's taints then.
    fn countdown(tolerated: &[(&str, Option<i64>)], moments: &[(u64, &[&str])]) -> Vec<Option<u64>> {
        let toleration = |(key, seconds): &(&str, Option<i64>)| {
            serde_json::from_value(json!({"key": key, "operator": "Exists", "tolerationSeconds": seconds})).unwrap()
        };
        let tolerations: Vec<Toleration> = tolerated.iter().map(toleration).collect();
        let (start, mut clocks) = (Instant::now(), Clocks::new());
        let look = |&(second, keys): &(u64, &[&str])| {
            let taint = |key: &&str| serde_json::from_value(json!({"key": key, "effect": "NoExecute"})).unwrap();
            let taints: Vec<Taint> = keys.iter().map(taint).collect();
            time_left(&tolerations, &taints, &mut clocks, start + Duration::from_secs(second)).map(|it| it.as_secs())
        };
        moments.iter().map(look).collect()
    }

    #[test]
    fn a_pod_stays_for_its_shortest_toleration() {
        let tolerated = [("short", Some(5)), ("long", Some(60)), ("ever", None), ("negative", Some(-1))];
        #[rustfmt::skip]
        let cases: [(&[&str], _); 6] = [
            (&[], None), (&["ever"], None), (&["other"], Some(0)), (&["negative"], Some(0)),
            (&["ever", "long"], Some(60)), (&["long", "short"], Some(5)),
        ];
        for (taints, left) in cases {
            assert_eq!(countdown(&tolerated, &[(0, taints)]), [left], "{taints:?}");
        }
    }

    #[test]
    fn each_taint_has_its_own_clock_which_its_removal_resets() {
        let moments: [(_, &[_]); 5] = [(0, &["a"]), (20, &["a", "b"]), (22, &["a"]), (30, &[]), (40, &["a"])];
        let left = countdown(&[("a", Some(60)), ("b", Some(5))], &moments);
        assert_eq!(left, [Some(60), Some(5), Some(38), None, Some(60)]);
    }

    #[test]
    fn not_ready_and_unreachable_share_a_clock() {
        let left = countdown(&[("", Some(300))], &[(0, &[NOT_READY]), (100, &[UNREACHABLE]), (400, &[NOT_READY])]);
        assert_eq!(left, [Some(300), Some(200), Some(0)]);
    }
}
