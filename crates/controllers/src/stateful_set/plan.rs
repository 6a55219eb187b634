//! Decides which of a StatefulSet's pods are made and deleted next, and what its status says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_reconcile::View;
use keelson_reconcile::views::{PodPhase, PodView};

use super::view::{Management, StatefulSet, Status, StrategyType};
use crate::availability::Availability;
use crate::history::REVISION_LABEL;

/// The most pods created in one pass, so that a change of mind is noticed soon.
const BURST: usize = 500;
/// A node can refuse a pod as fast as it is made, so one that has ended is replaced only at this age.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);

/// Which of a set's two revisions a pod is made from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Current,
    Update,
}

/// The next steps, by ordinal.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub create: Vec<(i64, Version)>,
    pub delete: Vec<i64>,
}

/// A set and its pods at one moment.
pub struct State<'a> {
    pub set: &'a StatefulSet,
    pub pods: &'a BTreeMap<i64, Arc<PodView>>,
    /// The name of the revision that every pod last had.
    pub current: &'a str,
    /// The name of the revision of the set's template.
    pub update: &'a str,
    pub now: Timestamp,
}

impl State<'_> {
    /// `by_budget` is whether `maxUnavailable` applies.
    pub fn plan(&self, by_budget: bool) -> Plan {
        let mut plan = Plan::default();
        match self.set.spec.pod_management_policy {
            Management::OrderedReady if !self.scale_in_order(&mut plan) => return plan,
            Management::OrderedReady => {}
            Management::Parallel => self.scale_at_once(&mut plan),
        }
        match self.set.spec.update_strategy.r#type {
            StrategyType::RollingUpdate if by_budget => plan.delete.extend(self.roll_by_budget()),
            StrategyType::RollingUpdate => plan.delete.extend(self.roll_one()),
            StrategyType::OnDelete => {}
        }
        plan
    }

    /// Takes one step, or returns true if the set has exactly its pods and all are available.
    fn scale_in_order(&self, plan: &mut Plan) -> bool {
        if let Some(ordinal) = self.set.ordinals().find(|ordinal| !self.is_up(*ordinal)) {
            match self.pods.get(&ordinal) {
                None => plan.create.push((ordinal, self.version_for(ordinal))),
                Some(pod) => plan.delete.extend(self.has_ended(pod).then_some(ordinal)),
            }
            return false;
        }
        let Some((last, pod)) = self.surplus().next_back() else { return true };
        // An unavailable pod may go only if it is the lowest such, so that a set of broken pods loses none.
        let first_down = self.surplus().map(|(ordinal, _)| ordinal).find(|ordinal| !self.is_up(*ordinal));
        if !pod.meta.is_terminating() && (self.is_up(last) || first_down == Some(last)) {
            plan.delete.push(last);
        }
        false
    }

    fn scale_at_once(&self, plan: &mut Plan) {
        let wanted = self.set.ordinals();
        let missing = wanted.clone().filter(|ordinal| !self.pods.contains_key(ordinal));
        plan.create.extend(missing.take(BURST).map(|ordinal| (ordinal, self.version_for(ordinal))));
        let unwanted = self.pods.iter().rev().filter(|(ordinal, pod)| match wanted.contains(ordinal) {
            true => self.has_ended(pod),
            false => !pod.meta.is_terminating(),
        });
        plan.delete.extend(unwanted.map(|(ordinal, _)| ordinal));
    }

    /// The highest outdated pod, once those above it are available.
    fn roll_one(&self) -> Option<i64> {
        let next = self.rolled().rev().find(|ordinal| self.is_outdated(*ordinal) || !self.is_up(*ordinal));
        next.filter(|ordinal| self.is_outdated(*ordinal))
    }

    /// The highest outdated pods that `maxUnavailable` allows. One that is down anyway costs nothing.
    fn roll_by_budget(&self) -> Vec<i64> {
        let spec = &self.set.spec;
        let limit = spec.update_strategy.rolling_update.as_ref().and_then(|rolling| rolling.max_unavailable.as_ref());
        let limit = limit.and_then(|limit| limit.scaled(spec.replicas, false)).unwrap_or(1).max(1);
        let ordinals = || self.pods.keys().rev().copied();
        let up = ordinals().filter(|ordinal| self.set.ordinals().contains(ordinal) && self.is_up(*ordinal)).count();
        let must_stay_up = usize::try_from(spec.replicas.saturating_sub(limit)).unwrap_or(0);
        let outdated = ordinals().filter(|ordinal| self.rolled().contains(ordinal) && self.is_outdated(*ordinal));
        let (mut chosen, down): (Vec<_>, Vec<_>) = outdated.partition(|ordinal| self.is_up(*ordinal));
        chosen.truncate(up.saturating_sub(must_stay_up));
        chosen.extend(down);
        chosen
    }

    /// The ordinals from the partition up.
    fn rolled(&self) -> std::ops::Range<i64> {
        let (wanted, rolling) = (self.set.ordinals(), self.set.spec.update_strategy.rolling_update.as_ref());
        wanted.start + rolling.map_or(0, |rolling| i64::from(rolling.partition))..wanted.end
    }

    fn version_for(&self, ordinal: i64) -> Version {
        let strategy = &self.set.spec.update_strategy;
        let first_updated = match (strategy.r#type, &strategy.rolling_update) {
            (StrategyType::OnDelete, _) => return Version::Update,
            _ if self.current == self.update => return Version::Update,
            (_, Some(_)) => self.rolled().start,
            // Without a partition, the pods that the update has yet to reach stand for one.
            (_, None) => self.set.ordinals().start + i64::from(self.count_at(self.current)),
        };
        if ordinal < first_updated { Version::Current } else { Version::Update }
    }

    fn surplus(&self) -> impl DoubleEndedIterator<Item = (i64, &Arc<PodView>)> {
        let pods = self.pods.iter().map(|(ordinal, pod)| (*ordinal, pod));
        pods.filter(|(ordinal, _)| !self.set.ordinals().contains(ordinal))
    }

    fn availability(&self) -> Availability {
        Availability { min_ready_seconds: self.set.spec.min_ready_seconds, now: self.now }
    }

    fn is_available(&self, pod: &PodView) -> bool {
        pod.phase == PodPhase::Running && self.availability().holds(pod)
    }

    fn is_up(&self, ordinal: i64) -> bool {
        self.pods.get(&ordinal).is_some_and(|pod| pod.is_active() && self.is_available(pod))
    }

    fn is_outdated(&self, ordinal: i64) -> bool {
        self.pods.get(&ordinal).is_some_and(|pod| pod.is_active() && !is_at(pod, self.update))
    }

    fn has_ended(&self, pod: &PodView) -> bool {
        pod.is_finished() && !pod.meta.is_terminating() && self.reprieve(pod).is_none()
    }

    fn reprieve(&self, pod: &PodView) -> Option<Duration> {
        let age = Duration::try_from(self.now.duration_since(pod.meta.created)).ok()?;
        (pod.is_finished() && age < SHORTEST_LIFE).then(|| SHORTEST_LIFE - age)
    }

    fn count(&self, counted: impl Fn(&PodView) -> bool) -> i32 {
        self.pods.values().map(|pod| i32::from(counted(pod))).sum()
    }

    fn count_at(&self, revision: &str) -> i32 {
        self.count(|pod| !pod.meta.is_terminating() && is_at(pod, revision))
    }

    /// How long until time alone changes the plan or the status.
    pub fn next_change(&self) -> Option<Duration> {
        self.pods.values().filter_map(|pod| self.reprieve(pod).or(self.availability().wait(pod))).min()
    }

    /// The set's status with fresh counts and revisions.
    pub fn status(&self) -> Status {
        let spec = &self.set.spec;
        let ready_replicas = self.count(|pod| pod.phase == PodPhase::Running && pod.is_ready());
        let updated_replicas = self.count_at(self.update);
        let rolled_out = spec.update_strategy.r#type == StrategyType::RollingUpdate
            && updated_replicas.min(ready_replicas) >= spec.replicas;
        let current = if rolled_out { self.update } else { self.current };
        Status {
            observed_generation: self.set.meta().generation,
            replicas: self.count(|_| true),
            ready_replicas,
            available_replicas: self.count(|pod| self.is_available(pod)),
            current_replicas: self.count_at(current),
            updated_replicas,
            current_revision: current.to_owned(),
            update_revision: self.update.to_owned(),
            ..self.set.status.clone()
        }
    }
}

/// Whether the pod was made from the revision of this name.
pub fn is_at(pod: &PodView, revision: &str) -> bool {
    pod.meta.labels.get(REVISION_LABEL) == Some(revision)
}
