//! A Deployment's ReplicaSets as a pass reshapes them: the strategies, and scaling in mid-rollout.

use std::cmp::Reverse;

use keelson_reconcile::View;

use super::annotations::{self, Annotations, DESIRED_REPLICAS, MAX_REPLICAS, REVISION};
use super::view::Spec;
use crate::replica_set::view::ReplicaSet;

/// A ReplicaSet, and what the pass has decided for it so far.
pub struct Set<'a> {
    pub object: &'a ReplicaSet,
    pub replicas: i64,
    /// Annotations to add or change.
    pub annotate: Annotations,
}

impl<'a> Set<'a> {
    pub fn new(object: &'a ReplicaSet) -> Self {
        Self { object, replicas: object.spec.replicas.into(), annotate: Annotations::new() }
    }

    pub fn name(&self) -> &'a str {
        &self.object.meta().name
    }

    pub fn revision(&self) -> i64 {
        self.number(REVISION).unwrap_or(0)
    }

    /// Whether it has no pods, and its controller has confirmed that.
    pub fn is_drained(&self) -> bool {
        let ReplicaSet { spec, status, metadata } = self.object;
        spec.replicas == 0 && status.replicas == 0 && status.observed_generation >= metadata.meta.generation
    }

    pub fn resize(&mut self, replicas: i64, spec: &Spec) {
        self.replicas = replicas.clamp(0, i32::MAX.into());
        for (key, value) in [(DESIRED_REPLICAS, spec.wanted()), (MAX_REPLICAS, spec.most_replicas())] {
            if self.number(key) != Some(value) {
                self.annotate.insert(key.to_owned(), value.to_string());
            }
        }
    }

    /// The status lags behind a scale-down, and would count pods that are about to go.
    fn available(&self) -> i64 {
        self.replicas.min(self.object.status.available_replicas.into())
    }

    fn number(&self, key: &str) -> Option<i64> {
        annotations::number(&self.object.metadata.annotations, key)
    }
}

/// The set with the Deployment's template, if it exists yet, and the others, oldest first.
pub struct Sets<'a> {
    pub current: Option<Set<'a>>,
    pub old: Vec<Set<'a>>,
}

impl<'a> Sets<'a> {
    pub fn new(spec: &Spec, objects: &[&'a ReplicaSet]) -> Self {
        let mut old: Vec<_> = objects.iter().map(|object| Set::new(object)).collect();
        // Creation times are whole seconds, and rollouts can be quicker.
        old.sort_by_key(|set| (set.object.meta().created, set.revision(), set.name()));
        let current = old.iter().position(|set| set.object.spec.template.same_as(&spec.template));
        Self { current: current.map(|index| old.remove(index)), old }
    }

    pub fn all(&self) -> impl Iterator<Item = &Set<'a>> {
        self.current.iter().chain(&self.old)
    }

    pub fn total(&self) -> i64 {
        self.all().map(|set| set.replicas).sum()
    }

    /// Whether `spec.replicas` changed since the sets that have pods were sized.
    pub fn needs_scaling(&self, spec: &Spec) -> bool {
        let active = || self.all().filter(|set| set.replicas > 0);
        // Recreate has no proportions to keep, and is about to empty all but one set.
        let scalable = !spec.recreates() || active().count() == 1;
        scalable && active().any(|set| set.number(DESIRED_REPLICAS).is_some_and(|desired| desired != spec.wanted()))
    }

    /// Follows `spec.replicas` without advancing a rollout.
    pub fn scale(&mut self, spec: &Spec, replicas_before: i64) {
        let saturated = self.current.as_ref().is_some_and(|current| {
            current.replicas == spec.wanted()
                && current.available() == spec.wanted()
                && current.number(DESIRED_REPLICAS) == Some(spec.wanted())
        });
        let total = self.total();
        let old_count = self.old.len();
        let all = self.old.iter_mut().chain(&mut self.current).enumerate();
        let (mut active, mut empty): (Vec<_>, Vec<_>) = all.partition(|(_, set)| set.replicas > 0);
        if active.len() <= 1 {
            let only = active.pop().or_else(|| empty.pop().filter(|_| spec.wanted() > 0));
            only.into_iter().for_each(|(_, set)| set.resize(spec.wanted(), spec));
        } else if saturated {
            active.into_iter().filter(|(age, _)| *age < old_count).for_each(|(_, set)| set.resize(0, spec));
        } else if !spec.recreates() {
            let allowed = if spec.wanted() > 0 { spec.most_replicas() } else { 0 };
            // Larger sets come first. Among equals, newer ones grow first and older ones shrink first.
            let direction = (allowed - total).signum() as isize;
            active.sort_by_key(|(age, set)| Reverse((set.replicas, direction * age.cast_signed())));
            share_out(active.into_iter().map(|(_, set)| set).collect(), allowed, spec, replicas_before);
        }
    }

    /// One step of a rolling update: grows the current set into the surge, or else shrinks the old ones.
    pub fn roll(&mut self, spec: &Spec) {
        let total = self.total();
        let Some(current) = &mut self.current else { return };
        let target = spec.wanted().min(current.replicas + (spec.most_replicas() - total).max(0));
        if target != current.replicas {
            return current.resize(target, spec);
        }

        // Unavailable pods go first, as far as the rest could still make up the minimum.
        let mut spare = total - spec.fewest_available() - (current.replicas - current.available());
        for set in &mut self.old {
            spare -= shrink(set, (set.replicas - set.available()).min(spare), spec);
        }
        let mut spare = self.all().map(Set::available).sum::<i64>() - spec.fewest_available();
        for set in &mut self.old {
            spare -= shrink(set, set.replicas.min(spare), spec);
        }
    }

    /// Empties the old sets, and returns whether they already were empty.
    pub fn drain_old(&mut self, spec: &Spec) -> bool {
        for set in &mut self.old {
            shrink(set, set.replicas, spec);
        }
        self.old.iter().all(Set::is_drained)
    }

    /// The old sets beyond the history limit that can go, lowest revision first.
    pub fn expired(&self, spec: &Spec) -> Vec<&'a ReplicaSet> {
        let limit = spec.revision_history_limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
        let mut kept: Vec<_> = self.old.iter().filter(|set| !set.object.meta().is_terminating()).collect();
        kept.sort_by_key(|set| set.revision());
        kept.truncate(kept.len().saturating_sub(limit));
        kept.into_iter().filter(|set| set.replicas == 0 && set.is_drained()).map(|set| set.object).collect()
    }
}

/// Takes `by` replicas from a set, if that is positive, and returns how many it took.
fn shrink(set: &mut Set<'_>, by: i64, spec: &Spec) -> i64 {
    if by > 0 {
        set.resize(set.replicas - by, spec);
    }
    by.max(0)
}

/// Brings the sets to `allowed` replicas in all, each keeping its share. The first takes what rounding leaves.
fn share_out(mut sets: Vec<&mut Set<'_>>, allowed: i64, spec: &Spec, replicas_before: i64) {
    let change = allowed - sets.iter().map(|set| set.replicas).sum::<i64>();
    let mut left = change;
    let mut sizes = Vec::with_capacity(sets.len());
    for set in &sets {
        let allowed_before = set.number(MAX_REPLICAS).filter(|before| *before > 0).unwrap_or(replicas_before);
        let share = match allowed_before {
            _ if allowed == 0 => 0,
            0 => set.replicas,
            before => (set.replicas as f64 * allowed as f64 / before as f64).round() as i64,
        };
        let step = match left {
            0 => 0,
            _ if change > 0 => (share - set.replicas).min(left),
            _ => (share - set.replicas).max(left),
        };
        left -= step;
        sizes.push(set.replicas + step);
    }
    for (set, size) in sets.iter_mut().zip(sizes) {
        set.resize(size + std::mem::take(&mut left), spec);
    }
}
