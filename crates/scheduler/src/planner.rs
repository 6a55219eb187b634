//! The scheduler's decisions: changes to pods and nodes go in, and writes to make come out. No I/O, no clock.

use std::collections::HashMap;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{NodeView, PodView};
use keelson_rules::PodNeeds;

use crate::cluster::Cluster;
use crate::queue::{Queue, Ticket};
use crate::{SCHEDULER_NAME, filters};

/// A write to make.
pub enum Action {
    /// Its room on the node is held from now on.
    Bind { pod: Arc<PodView>, node: CompactString },
    /// Records why the pod fits nowhere.
    Explain { pod: Arc<PodView>, message: Arc<str> },
}

/// One of our pods that the cache does not yet show on a node.
struct Pending {
    pod: Arc<PodView>,
    ticket: Ticket,
    /// The room that is held while it is being bound. Without any, it is in the queue.
    assumed: Option<(CompactString, Arc<PodNeeds>)>,
    failures: u32,
}

pub struct Planner {
    cluster: Cluster,
    queue: Queue,
    /// By uid.
    pending: HashMap<CompactString, Pending>,
    arrivals: u64,
    outdated_explanations: bool,
}

impl Planner {
    /// `seed` decides between equally good nodes.
    pub fn new(seed: u64) -> Self {
        let (queue, pending) = Default::default();
        Self { cluster: Cluster::new(seed), queue, pending, arrivals: 0, outdated_explanations: false }
    }

    pub fn node_changed(&mut self, old: Option<&Arc<NodeView>>, new: Option<&Arc<NodeView>>) {
        let same =
            |a: &NodeView, b: &NodeView| (&a.spec, &a.status, &a.meta.labels) == (&b.spec, &b.status, &b.meta.labels);
        let Some(node) = new.or(old) else { return };
        if old.zip(new).is_some_and(|(old, new)| same(old, new)) {
            return;
        }
        self.cluster.edit(&node.meta.name, |slot| slot.view = new.cloned());
        self.wake_for(&node.meta.name);
        self.outdated_explanations |= !self.queue.is_empty();
    }

    pub fn pod_changed(&mut self, old: Option<&Arc<PodView>>, new: Option<&Arc<PodView>>) {
        let (held, holds) = (old.and_then(|pod| room_of(pod)), new.and_then(|pod| room_of(pod)));
        if held != holds {
            // Taken before anything is given back, so that the room never looks free in between.
            if let Some((node, needs)) = holds {
                self.cluster.edit(node, |slot| slot.usage.add(needs));
            }
            if let Some((node, needs)) = held {
                self.give_back(node, needs);
            }
        }
        match (new.filter(|pod| awaits_us(pod)), old) {
            (Some(pod), _) => self.track(pod),
            (None, Some(pod)) => self.forget(&pod.meta.uid),
            (None, None) => {}
        }
    }

    /// The next write, if any is due. Binds go before explanations.
    pub fn next_action(&mut self) -> Option<Action> {
        while let Some((ticket, pod)) = self.queue.first() {
            match self.cluster.choose(&pod.needs) {
                Ok(node) => {
                    self.queue.remove(ticket, &pod.needs);
                    self.cluster.edit(&node, |slot| slot.usage.add(&pod.needs));
                    if let Some(pending) = self.pending.get_mut(&pod.meta.uid) {
                        pending.assumed = Some((node.clone(), pod.needs.clone()));
                    }
                    return Some(Action::Bind { pod, node });
                }
                Err(explanation) => self.queue.park(&pod.needs, explanation),
            }
        }
        self.queue.next_untold().map(|(pod, message)| Action::Explain { pod, message })
    }

    /// Counts a failed write for a pod. Returns how many there have been, unless the pod needs no more.
    pub fn count_failure(&mut self, uid: &str) -> Option<u32> {
        let pending = self.pending.get_mut(uid)?;
        pending.failures += 1;
        Some(pending.failures)
    }

    /// Plans a pod anew after `failed`. Call it after a delay: a bind that seemed to fail may yet show in the cache.
    pub fn retry(&mut self, failed: &Action) {
        let Some(pending) = self.pending.get_mut(&failed.pod().meta.uid) else { return };
        if pending.assumed.is_some() && matches!(failed, Action::Explain { .. }) {
            return;
        }
        self.queue.insert(pending.ticket, &pending.pod);
        if let Some((node, needs)) = pending.assumed.take() {
            self.give_back(&node, &needs);
        }
    }

    /// Whether nodes have changed in ways that help no waiting pod, but may alter its explanation.
    pub fn has_outdated_explanations(&self) -> bool {
        self.outdated_explanations
    }

    pub fn refresh_explanations(&mut self) {
        self.outdated_explanations = false;
        self.queue.wake(|_| true);
    }

    fn track(&mut self, pod: &Arc<PodView>) {
        if let Some(pending) = self.pending.get_mut(&pod.meta.uid) {
            let old = std::mem::replace(&mut pending.pod, pod.clone());
            if pending.assumed.is_none() {
                self.queue.update(pending.ticket, &old.needs, pod);
            }
        } else {
            self.arrivals += 1;
            let ticket = Ticket::new(pod, self.arrivals);
            self.queue.insert(ticket, pod);
            self.pending.insert(pod.meta.uid.clone(), Pending { pod: pod.clone(), ticket, assumed: None, failures: 0 });
        }
    }

    fn forget(&mut self, uid: &str) {
        match self.pending.remove(uid) {
            Some(Pending { assumed: Some((node, needs)), .. }) => self.give_back(&node, &needs),
            Some(Pending { ticket, pod, .. }) => self.queue.remove(ticket, &pod.needs),
            None => {}
        }
    }

    fn give_back(&mut self, node: &str, needs: &PodNeeds) {
        self.cluster.edit(node, |slot| slot.usage.remove(needs));
        self.wake_for(node);
    }

    /// A change to one node helps just the pods that now fit that node.
    fn wake_for(&mut self, node: &str) {
        if let Some(node) = self.cluster.node(node) {
            self.queue.wake(|needs| filters::fits(needs, node));
        }
    }
}

impl Action {
    pub fn pod(&self) -> &PodView {
        let (Self::Bind { pod, .. } | Self::Explain { pod, .. }) = self;
        pod
    }
}

/// The node on which a pod takes up room, and how much. A terminating pod still does.
fn room_of(pod: &PodView) -> Option<(&str, &Arc<PodNeeds>)> {
    (!pod.node_name.is_empty() && !pod.is_finished()).then_some((&pod.node_name, &pod.needs))
}

fn awaits_us(pod: &PodView) -> bool {
    pod.node_name.is_empty() && pod.is_active() && !pod.needs.gated && pod.needs.scheduler_name == SCHEDULER_NAME
}

#[cfg(test)]
mod tests;
