//! Places the pods of a group together: at least its minimum or none, and within one topology domain if it asks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::Key;
use keelson_reconcile::views::{PodGroupView, PodView};

use super::chore::{Chore, GroupCondition, Task};
use super::groups::SCHEDULED;
use super::preemption::{Harm, Seat, Victim, Within};
use super::{Action, Planner};
use crate::node::Node;
use crate::plugin::{Plugin, PluginSet};
use crate::shape::Shape;

/// Where some members would go, and who would have to leave.
#[derive(Default)]
struct Trial {
    seats: Vec<Seat>,
    victims: Vec<Victim>,
}

/// What a group asks for right now.
struct Request {
    group: Arc<PodGroupView>,
    /// The members in the queue, in its order.
    waiting: Vec<Arc<PodView>>,
    /// How many of them must be placed for any to be.
    needed: usize,
    /// Whether the group has its minimum without them.
    is_surplus: bool,
    /// The values of the topology key to try; one `None` if any node will do.
    domains: Vec<Option<CompactString>>,
}

impl Planner {
    pub fn group_changed(&mut self, old: Option<&Arc<PodGroupView>>, new: Option<&Arc<PodGroupView>>) {
        let Some(key) = new.or(old).map(|group| group.meta.key()) else { return };
        self.groups.set(key.clone(), new);
        if old.map(|group| &group.meta.uid) != new.map(|group| &group.meta.uid) {
            self.wake_members(&key);
        }
    }

    pub(super) fn wake_members(&mut self, key: &Key) {
        self.queue.wake(|pod, _| pod.needs.group == key.name && pod.meta.namespace == key.namespace);
    }

    /// Reports the groups that have become complete, and gives each waiting member its place in the queue.
    pub(super) fn review_groups(&mut self) {
        while let Some(key) = self.groups.next_changed() {
            let Some(group) = self.groups.get(&key) else { continue };
            let Some(view) = group.view.clone() else { continue };
            let bound: Vec<_> = group.members.values().filter(|pod| !pod.node_name.is_empty()).collect();
            let is_complete = bound.len() >= view.min_count.max(1);
            // A gang that a failed bind or a restart has left half placed wastes its room, so it goes before all.
            let is_urgent = !is_complete && !group.was_scheduled() && !self.seats_of(&key).is_empty();
            if is_complete && let Some(pod) = bound.into_iter().find(|pod| self.cluster.profile(pod).is_some()) {
                self.report(&key, &pod.clone(), GroupCondition::scheduled(true, ""));
            }
            for pod in self.waiting_in(&key) {
                let priority = if is_urgent && view.min_count > 0 { i32::MAX } else { self.groups.priority(&pod) };
                self.requeue(&pod, Some(priority));
            }
        }
    }

    /// Binds some of the waiting members, or else puts them all to sleep.
    pub(super) fn attempt_group(&mut self, key: &Key) {
        let waiting = self.waiting_in(key);
        let (explanation, rejected_by) = match self.request(key, &waiting) {
            Err(why) => {
                waiting.iter().for_each(|pod| self.nominate(pod, None));
                (why, PluginSet::default())
            }
            Ok(request) => {
                let trial = self.best_trial(&request, false);
                if trial.seats.len() >= request.needed {
                    return trial.seats.into_iter().for_each(|seat| self.commit(seat.pod, seat.node));
                }
                let (explanation, rejected_by) = self.explain_shortfall(&request, &trial);
                self.preempt_for_group(&request);
                self.report(key, &waiting[0], GroupCondition::scheduled(false, &explanation));
                (explanation, rejected_by)
            }
        };
        for pending in waiting.iter().filter_map(|pod| self.pending.get(&pod.meta.uid)) {
            self.queue.park(pending.ticket, explanation.clone(), rejected_by);
        }
    }

    /// What the group asks for, or why it cannot be tried yet.
    fn request(&self, key: &Key, waiting: &[Arc<PodView>]) -> Result<Request, String> {
        let Some((members, group)) = self.groups.get(key).and_then(|it| Some((&it.members, it.view.clone()?))) else {
            return Err(format!("waiting for pod group {:?} to appear", key.name));
        };
        let mut schedulers = members.values().map(|pod| &pod.needs.scheduler_name);
        if let Some(first) = schedulers.next()
            && let Some(other) = schedulers.find(|other| *other != first)
        {
            return Err(format!(
                "the pods of a group must have the same .spec.schedulerName, got {first:?} and {other:?}"
            ));
        }
        let mut placed = self.seats_of(key);
        placed.retain(|seat| !self.preemption.is_leaving(&seat.pod));
        let needed = group.min_count.saturating_sub(placed.len()).max(1);
        if waiting.len() < needed {
            return Err(format!("waiting for minCount pods from a gang to appear: it needs {}", group.min_count));
        }
        let domains = self.domains(&group.topology_key, &placed)?;
        let is_surplus = placed.len() >= group.min_count.max(1);
        Ok(Request { group, waiting: waiting.to_vec(), needed, is_surplus, domains })
    }

    /// The domains that a group may use: that of its placed members, or else all, the fullest first.
    fn domains(&self, key: &str, placed: &[Seat]) -> Result<Vec<Option<CompactString>>, String> {
        if key.is_empty() {
            return Ok(vec![None]);
        }
        let domain = |node: Node| node.view.meta.labels.get(key).map(CompactString::from);
        let mut used = placed.iter().filter_map(|seat| self.cluster.node(&seat.node)).map(domain);
        if let Some(first) = used.next() {
            let is_one = first.is_some() && used.all(|other| other == first);
            return if is_one { Ok(vec![first]) } else { Err(format!("the placed pods of the group share no {key}")) };
        }
        // CPU and memory: what is requested, and what there is.
        let mut totals = BTreeMap::<_, [(i128, i128); 2]>::new();
        for (domain, node) in self.cluster.nodes().filter_map(|node| Some((domain(node)?, node))) {
            let (used, room) = (&node.usage.requested, &node.view.status.allocatable);
            let amounts = [(used.milli_cpu, room.milli_cpu), (used.memory, room.memory)];
            for (total, (used, room)) in totals.entry(domain).or_default().iter_mut().zip(amounts) {
                *total = (total.0 + i128::from(used), total.1 + i128::from(room));
            }
        }
        let mut domains: Vec<_> = totals.into_iter().collect();
        domains.sort_by_key(|(_, totals)| {
            Reverse(totals.iter().map(|(used, room)| used * 100 / room.max(&1)).sum::<i128>())
        });
        Ok(domains.into_iter().map(|(domain, _)| Some(domain)).collect())
    }

    /// The trial that places the most members, with the least harm.
    fn best_trial(&mut self, request: &Request, may_evict: bool) -> Trial {
        let mut best = Trial::default();
        for domain in &request.domains {
            let inside = |node: Node| node.view.meta.labels.get(&request.group.topology_key) == domain.as_deref();
            let trial = self.rehearse(request, domain.is_some().then_some(&inside), may_evict);
            let merit = |trial: &Trial| (trial.seats.len(), Reverse(Harm::of(&trial.victims)));
            if merit(&trial) > merit(&best) {
                best = trial;
            }
            if best.seats.len() == request.waiting.len() && best.victims.is_empty() {
                break;
            }
        }
        best
    }

    /// Places the members one after another, and then leaves the cluster as it was.
    fn rehearse(&mut self, request: &Request, within: Within, may_evict: bool) -> Trial {
        let (mut trial, mut losses) = (Trial::default(), self.preemption.losses.clone());
        let nodes = self.cluster.nodes().take_while(|_| may_evict).filter(|node| within.is_none_or(|it| it(*node)));
        let nodes: Vec<_> = nodes.map(|node| node.view.meta.name.clone()).collect();
        let mut unfit_shape = None;
        for pod in &request.waiting {
            let shape = (!self.waits_alone(pod)).then(|| Shape::of(pod));
            if shape.is_some() && shape == unfit_shape {
                continue;
            }
            let free = self.place(pod, within).map(|node| (node, Vec::new()));
            let Some((node, mut victims)) = free.or_else(|| self.find_victims(pod, &nodes, &losses).ok()) else {
                unfit_shape = shape;
                continue;
            };
            self.charge(&mut victims, &mut losses);
            victims.iter().for_each(|victim| self.lift(victim));
            self.cluster.assume(pod, &node);
            trial.victims.extend(victims);
            trial.seats.push(Seat { pod: pod.clone(), node });
            unfit_shape = None;
        }
        trial.seats.iter().rev().for_each(|seat| self.cluster.unassume(&seat.pod, &seat.node));
        trial.victims.iter().for_each(|victim| self.put_back(victim));
        trial
    }

    /// Evicts pods only if that lets enough members in.
    fn preempt_for_group(&mut self, request: &Request) {
        let (waiting, first) = (&request.waiting, &request.waiting[0]);
        if waiting.iter().any(|pod| self.awaits_victims(pod)) {
            return;
        }
        let is_eligible = self.may_preempt(first)
            && waiting.iter().all(|pod| !pod.needs.never_preempts)
            && waiting.iter().any(|pod| self.outranks_any(pod));
        let trial = is_eligible.then(|| self.best_trial(request, true));
        let trial = trial.filter(|trial| trial.seats.len() >= request.needed).unwrap_or_default();
        let nodes: BTreeMap<_, _> = trial.seats.iter().map(|seat| (&seat.pod.meta.uid, &seat.node)).collect();
        waiting.iter().for_each(|pod| self.nominate(pod, nodes.get(&pod.meta.uid).copied()));
        if let Some(seat) = trial.seats.first() {
            self.evict(&seat.pod, trial.victims);
        }
    }

    /// Why too few members fit, and the plugins for whose events the group wakes.
    fn explain_shortfall(&mut self, request: &Request, trial: &Trial) -> (String, PluginSet) {
        // Seats are in the order of the members.
        let mut seats = trial.seats.iter().peekable();
        let unplaced = request.waiting.iter().find(|pod| seats.next_if(|seat| Arc::ptr_eq(&seat.pod, pod)).is_none());
        trial.seats.iter().for_each(|seat| _ = self.cluster.assume(&seat.pod, &seat.node));
        let unfit = self.diagnose(unplaced.unwrap_or(&request.waiting[0]));
        trial.seats.iter().rev().for_each(|seat| self.cluster.unassume(&seat.pod, &seat.node));

        let (fit, needed, key) = (trial.seats.len(), request.needed, &request.group.topology_key);
        let detail = if key.is_empty() { format!(". {}", unfit.message) } else { format!(" in one {key}.") };
        // What helps any member may help the group. But nearly every pod's arrival can change a spread.
        let spreads = unfit.plugins.contains(Plugin::PodTopologySpread)
            || request.waiting.iter().any(|pod| !pod.needs.spread.is_empty());
        let plugins = if spreads { PluginSet::ALL } else { PluginSet::ALL.without(Plugin::PodTopologySpread) };
        let shortfall = if request.is_surplus {
            "no further pod of the group fits".into()
        } else {
            format!("pod group is unschedulable: only {fit} of {needed} needed pods fit")
        };
        (format!("{shortfall}{detail}"), plugins)
    }

    /// Writes the group's `SCHEDULED` condition, unless it says so already or is true.
    fn report(&mut self, key: &Key, member: &Arc<PodView>, condition: GroupCondition) {
        let Some(group) = self.groups.get_mut(key).filter(|group| !group.was_scheduled()) else { return };
        if let Some(view) = group.view.clone()
            && group.reported.replace(condition.clone()).as_ref() != Some(&condition)
        {
            let task = Task::Report(view, condition);
            self.outbox.push_back(Action::Chore(Chore { pod: member.clone(), task, failures: 0 }));
        }
    }

    /// Repeats a failed chore, if it still has a point.
    pub(super) fn retry_chore(&mut self, failed: &Chore) {
        let task = match &failed.task {
            Task::Evict(victim) => self.resume_eviction(&failed.pod, victim).then(|| failed.task.clone()),
            Task::Report(old, condition) => self.groups.get(&old.meta.key()).and_then(|group| {
                let is_current = condition.kind != SCHEDULED || group.reported.as_ref() == Some(condition);
                let view = group.view.clone().filter(|view| is_current && view.meta.uid == old.meta.uid)?;
                Some(Task::Report(view, condition.clone()))
            }),
        };
        let again = |task| Action::Chore(Chore { pod: failed.pod.clone(), task, failures: failed.failures + 1 });
        self.outbox.extend(task.map(again));
    }

    fn members(&self, key: &Key) -> impl Iterator<Item = &Arc<PodView>> {
        self.groups.get(key).into_iter().flat_map(|group| group.members.values())
    }

    fn waiting_in(&self, key: &Key) -> Vec<Arc<PodView>> {
        let pending = self.members(key).filter_map(|pod| self.pending.get(&pod.meta.uid));
        let mut waiting: Vec<_> = pending.filter(|pending| pending.assumed.is_none()).collect();
        waiting.sort_by_key(|pending| pending.ticket);
        waiting.into_iter().map(|pending| pending.pod.clone()).collect()
    }

    /// The members that are bound, or being bound.
    pub(super) fn seats_of(&self, key: &Key) -> Vec<Seat> {
        let seat = |pod: &Arc<PodView>| match self.pending.get(&pod.meta.uid) {
            Some(pending) => pending.assumed.clone().map(|(node, pod)| Seat { pod, node }),
            None => (!pod.node_name.is_empty()).then(|| Seat { pod: pod.clone(), node: pod.node_name.clone() }),
        };
        self.members(key).filter_map(seat).collect()
    }
}
