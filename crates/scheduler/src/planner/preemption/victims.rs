//! Which pods must go for another to fit, and on which node that hurts least.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{PodGroupView, PodView};

use super::budgets::Losses;
use crate::planner::Planner;

pub const NO_VICTIMS: &str = "No preemption victims found for incoming pod";

pub type Reasons = Vec<Cow<'static, str>>;

/// A pod, and the node on which it has or wants room.
#[derive(Clone)]
pub struct Seat {
    pub pod: Arc<PodView>,
    pub node: CompactString,
}

/// Pods that stay or go together: one pod, or a group that is disrupted as a whole.
pub struct Victim {
    pub seats: Vec<Seat>,
    pub group: Option<Arc<PodGroupView>>,
    priority: i32,
    /// How many of its pods a disruption budget cannot spare.
    violations: usize,
}

impl Victim {
    /// A pod that has not started counts as the youngest.
    fn started_seconds(&self) -> u32 {
        self.seats.iter().filter_map(|seat| seat.pod.started_seconds).min().map_or(u32::MAX, u32::from)
    }

    fn importance(&self) -> (i32, bool, usize, Reverse<u32>) {
        (self.priority, self.group.is_some(), self.seats.len(), Reverse(self.started_seconds()))
    }
}

/// The harm of losing some victims. The order of the fields is upstream's order for picking a node.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Harm {
    violations: usize,
    highest_priority: Option<i32>,
    /// Of priorities shifted to be positive, so that a further victim always adds to it.
    priority_sum: i64,
    pods: usize,
    /// Of the victims with the highest priority: the later, the less work is lost.
    first_start: Reverse<Option<u32>>,
}

impl Harm {
    pub fn of(victims: &[Victim]) -> Self {
        let highest_priority = victims.iter().map(|victim| victim.priority).max();
        let foremost = victims.iter().filter(|victim| Some(victim.priority) == highest_priority);
        let priorities = victims.iter().flat_map(|victim| victim.seats.iter().map(|_| i64::from(victim.priority)));
        Self {
            violations: victims.iter().map(|victim| victim.violations).sum(),
            highest_priority,
            priority_sum: priorities.clone().map(|priority| priority - i64::from(i32::MIN)).sum(),
            pods: priorities.count(),
            first_start: Reverse(foremost.map(Victim::started_seconds).min()),
        }
    }
}

impl Planner {
    /// The least harmful way to make room on one of `nodes`, or why each is of no use.
    pub(in crate::planner) fn find_victims(
        &mut self,
        pod: &PodView,
        nodes: &[CompactString],
        losses: &Losses,
    ) -> Result<(CompactString, Vec<Victim>), Reasons> {
        let enough =
            self.cluster.profile(pod).map_or(nodes.len(), |profile| profile.preemption_candidates(nodes.len()));
        // Each search goes on where the last one ended, so that no part of a large cluster bears them all.
        let (before, after) = nodes.split_at(self.preemption.nodes_searched % nodes.len().max(1));
        let (mut best, mut found, mut reasons) = (None::<(Harm, &CompactString, Vec<Victim>)>, 0, Vec::new());
        for node in after.iter().chain(before) {
            self.preemption.nodes_searched = self.preemption.nodes_searched.wrapping_add(1);
            match self.victims_on(pod, node, losses) {
                Ok(victims) => {
                    found += 1;
                    let harm = Harm::of(&victims);
                    if best.as_ref().is_none_or(|(least, ..)| harm < *least) {
                        best = Some((harm, node, victims));
                    }
                }
                Err(why) => reasons.extend(why),
            }
            if found >= enough && best.as_ref().is_some_and(|(harm, ..)| harm.violations == 0) {
                break;
            }
        }
        best.map(|(_, node, victims)| (node.clone(), victims)).ok_or(reasons)
    }

    /// Takes every lesser pod off the node, and then puts back as many as leave room.
    fn victims_on(&mut self, pod: &PodView, node: &CompactString, losses: &Losses) -> Result<Vec<Victim>, Reasons> {
        let mut candidates = self.outranked_on(pod, node);
        if candidates.is_empty() {
            return Err(vec![NO_VICTIMS.into()]);
        }
        candidates.iter().for_each(|victim| self.lift(victim));
        if let Err(rejection) = self.check_with_nominees(pod, node) {
            candidates.iter().for_each(|victim| self.put_back(victim));
            return Err(rejection.reasons);
        }
        candidates.sort_by_key(|victim| Reverse(victim.importance()));
        self.charge(&mut candidates, &mut losses.clone());
        // Those that a budget protects get the first chance to stay.
        candidates.sort_by_key(|victim| victim.violations == 0);
        candidates.retain(|victim| {
            self.put_back(victim);
            let must_go = self.check_with_nominees(pod, node).is_err();
            if must_go {
                self.lift(victim);
            }
            must_go
        });
        candidates.iter().for_each(|victim| self.put_back(victim));
        self.charge(&mut candidates, &mut losses.clone());
        Ok(candidates)
    }

    fn outranked_on(&self, pod: &PodView, node: &CompactString) -> Vec<Victim> {
        let (rank, mut victims) = (self.groups.priority(pod), Vec::<Victim>::new());
        for other in self.cluster.node(node).map_or(&[][..], |node| node.pods) {
            let priority = self.groups.priority(other);
            if priority >= rank || self.groups.are_together(pod, other) {
                continue;
            }
            let group = self.groups.view_of(other).filter(|group| group.disrupted_whole);
            let seats = match group {
                None => vec![Seat { pod: other.clone(), node: node.clone() }],
                Some(group) if victims.iter().flat_map(|it| &it.group).any(|it| Arc::ptr_eq(it, group)) => continue,
                Some(group) => self.seats_of(&group.meta.key()),
            };
            victims.push(Victim { seats, group: group.cloned(), priority, violations: 0 });
        }
        victims
    }

    /// Adds victims to `losses`, and notes which of them break a budget. A pod that is already leaving is free.
    pub(in crate::planner) fn charge(&self, victims: &mut [Victim], losses: &mut Losses) {
        for victim in victims {
            let staying = victim.seats.iter().filter(|seat| !self.preemption.is_leaving(&seat.pod));
            victim.violations = staying.filter(|seat| self.preemption.budgets.charge(&seat.pod, losses)).count();
        }
    }

    pub(in crate::planner) fn lift(&mut self, victim: &Victim) {
        victim.seats.iter().for_each(|seat| self.cluster.remove_pod(&seat.pod, &seat.node));
    }

    pub(in crate::planner) fn put_back(&mut self, victim: &Victim) {
        victim.seats.iter().for_each(|seat| self.cluster.add_pod(&seat.pod, &seat.node));
    }
}
