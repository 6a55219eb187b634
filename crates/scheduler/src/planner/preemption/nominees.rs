//! Pods for which room is being made on a node. Only a pod of higher priority may take that room.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::PodView;

use crate::cluster::Unfit;
use crate::node::Node;
use crate::planner::Planner;
use crate::plugin::Verdict;

/// Limits the nodes that a pod may go to.
pub type Within<'a> = Option<&'a dyn Fn(Node) -> bool>;

#[derive(Default)]
pub struct Nominees {
    node_by_uid: HashMap<CompactString, CompactString>,
    by_node: BTreeMap<CompactString, Vec<Arc<PodView>>>,
}

impl Nominees {
    pub fn node_of(&self, pod: &PodView) -> Option<&CompactString> {
        self.node_by_uid.get(&pod.meta.uid)
    }

    pub fn on(&self, node: &str) -> &[Arc<PodView>] {
        self.by_node.get(node).map_or(&[], Vec::as_slice)
    }

    /// Makes, moves or ends a nomination. Returns the node that the pod had.
    pub fn set(&mut self, pod: &Arc<PodView>, node: Option<&CompactString>) -> Option<CompactString> {
        let before = self.node_by_uid.remove(&pod.meta.uid);
        if let Some(before) = &before
            && let Some(pods) = self.by_node.get_mut(before)
        {
            pods.retain(|other| other.meta.uid != pod.meta.uid);
            if pods.is_empty() {
                self.by_node.remove(before);
            }
        }
        if let Some(node) = node {
            self.node_by_uid.insert(pod.meta.uid.clone(), node.clone());
            self.by_node.entry(node.clone()).or_default().push(pod.clone());
        }
        before
    }
}

impl Planner {
    /// The best node for a pod that leaves nominees their room. Its own nominated node comes first.
    pub(in crate::planner) fn place(&mut self, pod: &PodView, within: Within) -> Option<CompactString> {
        let allows = |node: Node| within.is_none_or(|within| within(node));
        if let Some(node) = self.preemption.nominees.node_of(pod).cloned()
            && self.cluster.node(&node).is_some_and(allows)
            && self.check_with_nominees(pod, &node).is_ok()
        {
            return Some(node);
        }
        let best = self.cluster.choose_among(pod, &allows)?;
        if self.preemption.nominees.on(&best).is_empty() || self.check_with_nominees(pod, &best).is_ok() {
            return Some(best);
        }
        let mut promised: HashSet<_> = self.preemption.nominees.by_node.keys().cloned().collect();
        promised.retain(|node| self.check_with_nominees(pod, node).is_err());
        self.cluster.choose_among(pod, &|node| allows(node) && !promised.contains(&node.view.meta.name))
    }

    /// A nominee may never arrive, so the pod must also pass without it: its affinity cannot count on one.
    pub(super) fn check_with_nominees(&mut self, pod: &PodView, node: &CompactString) -> Verdict {
        self.cluster.check(pod, node)?;
        if self.preemption.nominees.on(node).is_empty() {
            return Ok(());
        }
        self.with_nominees(pod, std::slice::from_ref(node), |planner| planner.cluster.check(pod, node))
    }

    /// Why `place` found no node.
    pub(in crate::planner) fn diagnose(&mut self, pod: &PodView) -> Unfit {
        let nodes: Vec<_> = self.preemption.nominees.by_node.keys().cloned().collect();
        self.with_nominees(pod, &nodes, |planner| planner.cluster.diagnose(pod))
    }

    /// Asks a question as if the nominees that `pod` must yield to were on their nodes. A group is placed in one go,
    /// so its members do not yield to each other.
    fn with_nominees<T>(&mut self, pod: &PodView, nodes: &[CompactString], ask: impl FnOnce(&mut Self) -> T) -> T {
        let rank = self.groups.priority(pod);
        let is_rival = |other: &&Arc<PodView>| {
            other.meta.uid != pod.meta.uid
                && self.groups.priority(other) >= rank
                && !self.groups.are_together(pod, other)
        };
        let rivals_on = |node: &CompactString| self.preemption.nominees.on(node).iter().filter(is_rival).cloned();
        let rivals: Vec<_> = nodes.iter().flat_map(|node| rivals_on(node).map(move |rival| (rival, node))).collect();
        rivals.iter().for_each(|(rival, node)| self.cluster.add_pod(rival, node));
        let answer = ask(self);
        rivals.iter().for_each(|(rival, node)| self.cluster.remove_pod(rival, node));
        answer
    }
}
