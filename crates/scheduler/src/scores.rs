//! How the nodes that fit a pod are compared. The weights are upstream's defaults.

use keelson_rules::{PodNeeds, TaintEffect};

use crate::node::Node;

const FULL_MARKS: i64 = 100;

/// How a measure becomes a mark from 0 to 100.
#[derive(Clone, Copy, PartialEq)]
enum Scale {
    /// It is one already.
    Absolute,
    /// The greatest among the fitting nodes gets full marks.
    MoreIsBetter,
    /// The greatest among the fitting nodes gets none.
    LessIsBetter,
}

struct Scorer {
    measure: fn(&PodNeeds, Node) -> i64,
    scale: Scale,
    weight: i64,
}

const SCORERS: [Scorer; 4] = [
    Scorer { measure: untolerated_preferences, scale: Scale::LessIsBetter, weight: 3 },
    Scorer { measure: preferred_affinity, scale: Scale::MoreIsBetter, weight: 2 },
    Scorer { measure: least_allocated, scale: Scale::Absolute, weight: 1 },
    Scorer { measure: balanced_allocation, scale: Scale::Absolute, weight: 1 },
];

/// What each scorer measured of one node, or the greatest of that over several nodes.
#[derive(Clone, Copy, Default)]
pub struct Measures([i64; SCORERS.len()]);

impl Measures {
    pub fn of(pod: &PodNeeds, node: Node) -> Self {
        Self(std::array::from_fn(|i| (SCORERS[i].measure)(pod, node)))
    }

    pub fn greatest(self, other: Self) -> Self {
        Self(std::array::from_fn(|i| self.0[i].max(other.0[i])))
    }

    /// Whether one node's change from `old` to `new` may move these maxima, and with them other nodes' scores.
    pub fn may_move(&self, old: Self, new: Self) -> bool {
        (0..SCORERS.len()).any(|i| {
            let (peak, old, new) = (self.0[i], old.0[i], new.0[i]);
            SCORERS[i].scale != Scale::Absolute && (new > peak || (old == peak && new < peak))
        })
    }

    /// The node's score among nodes whose greatest measures are `maxima`.
    pub fn score(&self, maxima: &Self) -> i64 {
        let mark = |i: usize| {
            let relative = || (FULL_MARKS * self.0[i]).checked_div(maxima.0[i]).unwrap_or(0);
            match SCORERS[i].scale {
                Scale::Absolute => self.0[i],
                Scale::MoreIsBetter => relative(),
                Scale::LessIsBetter => FULL_MARKS - relative(),
            }
        };
        (0..SCORERS.len()).map(|i| SCORERS[i].weight * mark(i)).sum()
    }
}

fn untolerated_preferences(pod: &PodNeeds, node: Node) -> i64 {
    pod.untolerated(&node.view.spec.taints, &[TaintEffect::PreferNoSchedule]).count() as i64
}

fn preferred_affinity(pod: &PodNeeds, node: Node) -> i64 {
    let meta = &node.view.meta;
    pod.node_affinity.as_ref().map_or(0, |affinity| affinity.preference(&meta.name, &meta.labels))
}

/// Favours the node with the most CPU and memory left.
fn least_allocated(pod: &PodNeeds, node: Node) -> i64 {
    let (usage, allocatable) = (node.usage, &node.view.status.allocatable);
    let cpu = share(usage.assumed_milli_cpu, pod.assumed_milli_cpu, allocatable.milli_cpu);
    let memory = share(usage.assumed_memory, pod.assumed_memory, allocatable.memory);
    marks(1.0 - f64::midpoint(cpu, memory))
}

/// Favours the node whose CPU and memory would be equally full, so that neither is stranded.
fn balanced_allocation(pod: &PodNeeds, node: Node) -> i64 {
    // Such a pod changes no balance, and a whole set of them would follow each other to one node.
    if pod.requests.milli_cpu == 0 && pod.requests.memory == 0 {
        return 0;
    }
    let (requested, allocatable) = (&node.usage.requested, &node.view.status.allocatable);
    let cpu = share(requested.milli_cpu, pod.requests.milli_cpu, allocatable.milli_cpu);
    let memory = share(requested.memory, pod.requests.memory, allocatable.memory);
    marks(1.0 - (cpu - memory).abs() / 2.0)
}

/// How full a resource would be, from 0 to 1.
fn share(used: i64, more: i64, allocatable: i64) -> f64 {
    if allocatable > 0 { (used.saturating_add(more) as f64 / allocatable as f64).clamp(0.0, 1.0) } else { 1.0 }
}

fn marks(fraction: f64) -> i64 {
    (fraction * FULL_MARKS as f64) as i64
}
