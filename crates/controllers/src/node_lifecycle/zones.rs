//! Paces the `NoExecute` taints of each zone. When many nodes fail at once, the fault is more likely ours.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use compact_str::{CompactString, format_compact};
use tokio::time::Instant;

use super::view::NodeState;

const USUAL_INTERVAL: Duration = Duration::from_secs(10);
const DISRUPTED_INTERVAL: Duration = Duration::from_secs(100);
/// A disrupted zone of at most this many nodes loses no more pods.
const SMALL_ZONE: usize = 50;
const DISRUPTED_PERCENT: usize = 55;
const FEWEST_TO_DISRUPT: usize = 3;
const EXCLUDED_LABEL: &str = "node.kubernetes.io/exclude-disruption";

/// What a node means to its zone.
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub zone: CompactString,
    pub ready: bool,
    /// Whether its health says anything of the zone's.
    pub counts: bool,
}

impl Standing {
    pub fn of(node: &NodeState) -> Self {
        let labels = &node.meta.labels;
        let either = |old, new| labels.get(old).or_else(|| labels.get(new)).unwrap_or_default();
        let region = either("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region");
        let zone = either("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone");
        let counts = !labels.contains_key(EXCLUDED_LABEL);
        Self { zone: format_compact!("{region}/{zone}"), ready: node.is_ready(), counts }
    }
}

/// Whether a node that is down may have its pods evicted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    Evict,
    /// Ask again after this long.
    After(Duration),
    /// It will be among those woken.
    Held,
}

#[derive(Default)]
struct Health {
    ready: usize,
    unready: usize,
}

impl Health {
    fn count(&mut self, standing: &Standing, change: isize) {
        let tally = if standing.ready { &mut self.ready } else { &mut self.unready };
        *tally = tally.saturating_add_signed(if standing.counts { change } else { 0 });
    }

    /// The time between two taints, or `None` if there are to be none.
    fn interval(&self) -> Option<Duration> {
        let size = self.ready + self.unready;
        // A zone that is wholly down has really failed, and its pods are better off in another.
        if self.ready == 0 || self.unready < FEWEST_TO_DISRUPT || self.unready * 100 < size * DISRUPTED_PERCENT {
            return Some(USUAL_INTERVAL);
        }
        (size > SMALL_ZONE).then_some(DISRUPTED_INTERVAL)
    }
}

#[derive(Default)]
struct Zone {
    health: Health,
    members: usize,
    /// By ticket.
    waiting: BTreeMap<u64, CompactString>,
    last_turn: Option<Instant>,
}

struct Member {
    standing: Standing,
    ticket: Option<u64>,
    had_turn: bool,
}

/// The health of every zone, and the nodes that wait in each.
#[derive(Default)]
pub struct Zones {
    members: HashMap<CompactString, Member>,
    zones: HashMap<CompactString, Zone>,
    cluster: Health,
    tickets: u64,
    woken: Vec<CompactString>,
}

impl Zones {
    /// Whether no node at all is ready, so that an evicted pod would have nowhere to go.
    pub fn is_blackout(&self) -> bool {
        self.cluster.ready == 0 && self.cluster.unready > 0
    }

    /// Takes the nodes whose turn may have changed.
    pub fn woken(&mut self) -> Vec<CompactString> {
        std::mem::take(&mut self.woken)
    }

    /// Notes a node's standing, or that it is gone.
    pub fn observe(&mut self, name: &str, standing: Option<Standing>) {
        if self.members.get(name).map(|member| &member.standing) == standing.as_ref() {
            return;
        }
        let was_blackout = self.is_blackout();
        if let Some(old) = self.members.remove(name) {
            self.count(&old, -1);
        }
        if let Some(standing) = standing {
            let member = Member { standing, ticket: None, had_turn: false };
            self.count(&member, 1);
            self.members.insert(name.into(), member);
        }
        if was_blackout != self.is_blackout() {
            for (name, member) in self.members.iter_mut().filter(|(_, member)| !member.standing.ready) {
                member.had_turn = false;
                self.woken.push(name.clone());
            }
        }
    }

    fn count(&mut self, member: &Member, change: isize) {
        let zone = self.zones.entry(member.standing.zone.clone()).or_default();
        self.cluster.count(&member.standing, change);
        zone.health.count(&member.standing, change);
        zone.members = zone.members.saturating_add_signed(change);
        zone.waiting.remove(&member.ticket.unwrap_or_default());
        self.woken.extend(zone.waiting.values().next().cloned());
        if zone.members == 0 {
            self.zones.remove(&member.standing.zone);
        }
    }

    /// Gives up a node's place, as it needs no turn.
    pub fn withdraw(&mut self, name: &str) {
        let Some(member) = self.members.get_mut(name) else { return };
        if let Some((ticket, zone)) = member.ticket.take().zip(self.zones.get_mut(&member.standing.zone)) {
            zone.waiting.remove(&ticket);
            self.woken.extend(zone.waiting.values().next().cloned());
        }
    }

    /// Queues a node that is down. Once it has had its turn it keeps it, so that a failed write costs no other.
    pub fn turn(&mut self, name: &str, now: Instant) -> Turn {
        let is_blackout = self.is_blackout();
        let Some(member) = self.members.get_mut(name).filter(|_| !is_blackout) else { return Turn::Held };
        let Some(zone) = self.zones.get_mut(&member.standing.zone) else { return Turn::Held };
        if member.had_turn {
            return Turn::Evict;
        }
        let ticket = *member.ticket.get_or_insert_with(|| {
            self.tickets += 1;
            zone.waiting.insert(self.tickets, name.into());
            self.tickets
        });
        let is_first = zone.waiting.keys().next() == Some(&ticket);
        let Some(interval) = zone.health.interval().filter(|_| is_first) else { return Turn::Held };
        if let Some(next) = zone.last_turn.map(|last| last + interval).filter(|next| now < *next) {
            return Turn::After(next - now);
        }
        (member.had_turn, zone.last_turn) = (true, Some(now));
        self.withdraw(name);
        Turn::Evict
    }
}
