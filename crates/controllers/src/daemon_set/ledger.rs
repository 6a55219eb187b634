//! Adds up a DaemonSet's verdicts on nodes, so that a pass need judge only the nodes that changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_reconcile::views::{NodeView, PodView};
use keelson_reconcile::{Backoff, View};

use super::verdict::{Rules, Standing};
use super::view::{DaemonSet, Replacement, Status};

/// The most pods created, and the most deleted, in one pass, so that a change of mind is noticed soon.
const BURST: usize = 500;
/// A node that refuses a daemon's pod will refuse the next one too.
const FAILURES: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(15 * 60) };

/// A node, if it exists, and the set's pods for it.
pub type Site = (Option<Arc<NodeView>>, Vec<Arc<PodView>>);

/// The next writes.
#[derive(Debug, Default)]
pub struct Plan {
    /// The nodes that get a pod.
    pub create: Vec<CompactString>,
    pub delete: Vec<Arc<PodView>>,
    /// How long until time alone changes a verdict.
    pub wait: Option<Duration>,
}

/// What is known of every node under one set of [`Rules`].
pub struct Ledger {
    rules: Rules,
    standings: HashMap<CompactString, Standing>,
    totals: Totals,
    /// The pods that wait for the budget, by node.
    outdated: BTreeMap<CompactString, Arc<PodView>>,
    /// The nodes to judge again even without news of them, as a write may fail. `Timestamp::MIN` is the next pass.
    revisits: BTreeSet<(Timestamp, CompactString)>,
    /// How many failed pods were deleted from a node, and when the last was.
    failures: HashMap<CompactString, (u32, Timestamp)>,
}

#[derive(Default)]
struct Totals {
    status: Status,
    disrupted: i32,
}

impl Totals {
    fn add(&mut self, standing: Standing, sign: i32) {
        let status = &mut self.status;
        for (total, counts) in [
            (&mut status.desired_number_scheduled, standing.desired),
            (&mut status.current_number_scheduled, standing.scheduled),
            (&mut status.updated_number_scheduled, standing.updated),
            (&mut status.number_misscheduled, standing.misscheduled),
            (&mut status.number_ready, standing.ready),
            (&mut status.number_available, standing.available),
            (&mut status.number_unavailable, standing.desired && !standing.available),
            (&mut self.disrupted, standing.disrupted),
        ] {
            *total += sign * i32::from(counts);
        }
    }
}

impl Ledger {
    /// A ledger whose first plan must be told that every node has changed.
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            standings: HashMap::new(),
            totals: Totals::default(),
            outdated: BTreeMap::new(),
            revisits: BTreeSet::new(),
            failures: HashMap::new(),
        }
    }

    /// Judges the nodes that `changed` or are due, and spends what is left of the update's budget.
    pub fn plan(
        &mut self,
        set: &DaemonSet,
        mut changed: BTreeSet<CompactString>,
        site: &dyn Fn(&str) -> Site,
        now: Timestamp,
    ) -> Plan {
        while self.revisits.first().is_some_and(|(due, _)| *due <= now) {
            changed.extend(self.revisits.pop_first().map(|(_, node)| node));
        }
        let mut plan = Plan::default();
        for node in changed {
            self.judge(site(&node), node, now, &mut plan);
        }
        let spare = set.budget(self.totals.status.desired_number_scheduled) - self.totals.disrupted;
        for (node, pod) in self.outdated.iter().take(usize::try_from(spare).unwrap_or(0).min(BURST)) {
            match set.replacement() {
                Replacement::Surge => plan.create.push(node.clone()),
                _ => plan.delete.push(pod.clone()),
            }
            self.revisits.insert((Timestamp::MIN, node.clone()));
        }
        plan.create.truncate(BURST);
        plan.delete.truncate(BURST);
        let next = self.revisits.range((now, CompactString::default())..).next();
        plan.wait = next.map(|(due, _)| due.duration_since(now).unsigned_abs());
        plan
    }

    fn judge(&mut self, (view, pods): Site, node: CompactString, now: Timestamp, plan: &mut Plan) {
        let mut verdict = self.rules.judge(view.as_deref(), pods, now);
        let before = if verdict.standing == Standing::default() {
            self.failures.remove(&node);
            self.standings.remove(&node)
        } else {
            self.standings.insert(node.clone(), verdict.standing)
        };
        self.totals.add(before.unwrap_or_default(), -1);
        self.totals.add(verdict.standing, 1);
        match verdict.outdated {
            Some(pod) => self.outdated.insert(node.clone(), pod),
            None => self.outdated.remove(&node),
        };
        let mut held = None;
        if !verdict.failed.is_empty() {
            held = self.back_off(&node, now);
            verdict.delete.extend(verdict.failed.into_iter().filter(|_| held.is_none()));
        }
        let waits = verdict.wait.into_iter().chain(held).filter_map(|wait| now.checked_add(wait).ok());
        let at_once = (verdict.create || !verdict.delete.is_empty()).then_some(Timestamp::MIN);
        self.revisits.extend(waits.chain(at_once).map(|due| (due, node.clone())));
        plan.create.extend(verdict.create.then_some(node));
        plan.delete.extend(verdict.delete);
    }

    /// How long the node's failed pod must stay. If it need not, this counts its deletion.
    fn back_off(&mut self, node: &CompactString, now: Timestamp) -> Option<Duration> {
        let (count, last) = self.failures.entry(node.clone()).or_insert((0, now));
        let elapsed = now.duration_since(*last).unsigned_abs();
        if *count > 0 && elapsed < FAILURES.delay(*count) {
            return Some(FAILURES.delay(*count) - elapsed);
        }
        (*count, *last) = (if elapsed > 2 * FAILURES.longest { 1 } else { count.saturating_add(1) }, now);
        None
    }

    /// The set's status with the counts of the last plan.
    pub fn status(&self, set: &DaemonSet, collisions: i32) -> Status {
        Status {
            observed_generation: set.meta().generation,
            collision_count: (collisions != 0).then_some(collisions),
            conditions: set.status.conditions.clone(),
            ..self.totals.status.clone()
        }
    }
}
