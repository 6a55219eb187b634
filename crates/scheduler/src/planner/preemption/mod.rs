//! Makes room for a pod that fits nowhere, by deleting pods of lower priority.

mod budgets;
mod nominees;
mod victims;

use std::collections::HashSet;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{BudgetView, PodView};

use super::chore::{Chore, GroupCondition, Task};
use super::{Action, Planner};
use crate::cluster::Unfit;
use crate::plugin::{Plugin, summary};
use budgets::{Budgets, Losses};
use nominees::Nominees;
pub use nominees::Within;
use victims::NO_VICTIMS;
pub use victims::{Harm, Seat, Victim};

const NOT_HELPFUL: &str = "Preemption is not helpful for scheduling";

#[derive(Default)]
pub struct Preemption {
    pub nominees: Nominees,
    pub losses: Losses,
    budgets: Budgets,
    /// The uids of victims that the cache does not yet show as terminating.
    doomed: HashSet<CompactString>,
    nodes_searched: usize,
}

impl Preemption {
    /// Notes that a pod is terminating, finished or gone.
    pub fn note_end(&mut self, pod: &PodView) {
        self.doomed.remove(&pod.meta.uid);
    }

    pub fn is_leaving(&self, pod: &PodView) -> bool {
        pod.meta.is_terminating() || self.doomed.contains(&pod.meta.uid)
    }
}

impl Planner {
    pub fn budget_changed(&mut self, old: Option<&Arc<BudgetView>>, new: Option<&Arc<BudgetView>>) {
        let Some(key) = new.or(old).map(|budget| budget.meta.key()) else { return };
        self.preemption.losses.remove(&key);
        self.preemption.budgets.set(&key, new);
    }

    /// Tries to make room. Returns why that is not possible, if there is something to say.
    pub(super) fn preempt(&mut self, pod: &Arc<PodView>, unfit: &Unfit) -> Option<String> {
        if !self.may_preempt(pod) || unfit.nodes.is_empty() {
            return None;
        }
        if pod.needs.never_preempts {
            return Some("not eligible due to preemptionPolicy=Never.".into());
        }
        let hopeful = unfit.nodes.iter().filter(|(_, rejection)| rejection.resolvable).map(|(node, _)| node);
        let nominated = self.preemption.nominees.node_of(pod);
        if self.awaits_victims(pod) && hopeful.clone().any(|node| Some(node) == nominated) {
            return Some("not eligible due to a terminating pod on the nominated node.".into());
        }
        let count = hopeful.clone().count();
        let found = if self.outranks_any(pod) {
            self.find_victims(pod, &hopeful.cloned().collect::<Vec<_>>(), &self.preemption.losses.clone())
        } else {
            Err(vec![NO_VICTIMS.into(); count])
        };
        match found {
            Ok((node, victims)) => {
                self.nominate(pod, Some(&node));
                self.evict(pod, victims);
                None
            }
            Err(reasons) => {
                self.nominate(pod, None);
                let total = self.cluster.nodes().count();
                let hopeless = std::iter::repeat_n(NOT_HELPFUL, total - count);
                Some(summary(total, reasons.iter().map(AsRef::as_ref).chain(hopeless)))
            }
        }
    }

    pub(super) fn may_preempt(&self, pod: &PodView) -> bool {
        self.cluster.profile(pod).is_some_and(|profile| profile.filters(Plugin::DefaultPreemption))
    }

    /// Spares a cluster without priorities every search for victims.
    pub(super) fn outranks_any(&self, pod: &PodView) -> bool {
        let lowest = self.cluster.lowest_priority().into_iter().chain(self.groups.lowest_priority()).min();
        lowest.is_some_and(|lowest| lowest < self.groups.priority(pod))
    }

    /// Whether room is still being made on the pod's nominated node.
    pub(super) fn awaits_victims(&self, pod: &PodView) -> bool {
        let node = self.preemption.nominees.node_of(pod).and_then(|node| self.cluster.node(node));
        let rank = self.groups.priority(pod);
        let is_victim = |other: &Arc<PodView>| self.groups.priority(other) < rank && self.preemption.is_leaving(other);
        node.is_some_and(|node| node.pods.iter().any(is_victim))
    }

    /// Promises a waiting pod room on a node, or withdraws the promise.
    pub(super) fn nominate(&mut self, pod: &Arc<PodView>, node: Option<&CompactString>) {
        if self.preemption.nominees.node_of(pod) == node {
            return;
        }
        self.end_nomination(pod, None);
        self.preemption.nominees.set(pod, node);
        self.requeue(pod, None);
        // Lesser nominees counted on the same room, and must look again.
        let rank = self.groups.priority(pod);
        for other in node.map_or(&[][..], |node| self.preemption.nominees.on(node)).to_vec() {
            if self.groups.priority(&other) < rank {
                self.nominate(&other, None);
            }
        }
    }

    /// Unless the pod is `bound_to` its nominated node, the room that it was promised is free for others.
    pub(super) fn end_nomination(&mut self, pod: &Arc<PodView>, bound_to: Option<&CompactString>) {
        let nominees = &mut self.preemption.nominees;
        if let Some(node) = nominees.set(pod, None).filter(|node| Some(node) != bound_to) {
            self.queue.wake(|other, _| nominees.node_of(other).is_none_or(|own| *own == node));
        }
    }

    pub(super) fn evict(&mut self, by: &Arc<PodView>, mut victims: Vec<Victim>) {
        let mut losses = std::mem::take(&mut self.preemption.losses);
        self.charge(&mut victims, &mut losses);
        self.preemption.losses = losses;
        for Victim { mut seats, group, .. } in victims {
            seats.retain(|seat| !self.preemption.is_leaving(&seat.pod));
            self.preemption.doomed.extend(seats.iter().map(|seat| seat.pod.meta.uid.clone()));
            let report = group.filter(|_| !seats.is_empty()).map(|it| Task::Report(it, GroupCondition::preempted(by)));
            for task in report.into_iter().chain(seats.into_iter().map(Task::Evict)) {
                self.outbox.push_back(Action::Chore(Chore { pod: by.clone(), task, failures: 0 }));
            }
        }
    }

    /// Whether a failed eviction is worth repeating. A group that has begun to go must go altogether.
    pub(super) fn resume_eviction(&mut self, by: &PodView, victim: &Seat) -> bool {
        let is_wanted = self.preemption.nominees.node_of(by).is_some()
            || self.groups.view_of(&victim.pod).is_some_and(|group| group.disrupted_whole);
        if !is_wanted && self.preemption.doomed.remove(&victim.pod.meta.uid) {
            // Another pod may have been waiting for the same victim.
            self.wake(|_, _| true);
        }
        self.preemption.doomed.contains(&victim.pod.meta.uid)
    }

    /// Wakes the node's nominees, and the pods that a departure may let preempt there.
    pub(super) fn wake_preemptors(&mut self, gone: &PodView, node: &str) {
        if self.queue.is_empty() {
            return;
        }
        let (groups, nominees) = (&self.groups, &self.preemption.nominees);
        let residents = self.cluster.node(node).map_or(&[][..], |node| node.pods);
        let lowest = residents.iter().map(|pod| groups.priority(pod)).min().unwrap_or(i32::MAX);
        // The room of a lesser pod was always there for the taking, so only an equal's or a better's is new.
        let gains = |priority| lowest < priority && priority <= groups.priority(gone);
        self.queue.wake(|pod, _| nominees.node_of(pod).map_or_else(|| gains(groups.priority(pod)), |own| own == node));
    }
}
