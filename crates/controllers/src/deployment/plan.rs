//! Decides a Deployment's next step.

use std::time::Duration;

use jiff::Timestamp;
use keelson_primitives::names::SUBDOMAIN_MAX;
use keelson_reconcile::{Meta, View};

use super::annotations::{self, Annotations};
use super::progress::Progress;
use super::sets::{Set, Sets};
use super::view::{Deployment, Status};
use crate::replica_set::view::ReplicaSet;

/// What a plan is made from, beyond the Deployment.
pub struct Facts<'a> {
    /// The ReplicaSets that it controls.
    pub sets: &'a [&'a ReplicaSet],
    /// Whether a ReplicaSet, anyone's, has this name.
    pub is_taken: &'a dyn Fn(&str) -> bool,
    /// Whether a ReplicaSet has a pod that has not finished, terminating or not.
    pub has_pods: &'a dyn Fn(&ReplicaSet) -> bool,
    pub now: Timestamp,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The ReplicaSet to create, and the hash of its template.
    pub create: Option<(Change, String)>,
    pub update: Vec<Change>,
    pub delete: Vec<Meta>,
    /// The current ReplicaSet's revision, which the Deployment repeats.
    pub revision: Option<i64>,
    pub status: Status,
    /// When the progress deadline passes.
    pub again_after: Option<Duration>,
}

/// What to write to a ReplicaSet.
#[derive(Debug)]
pub struct Change {
    pub meta: Meta,
    pub replicas_before: i64,
    pub replicas: i64,
    pub min_ready_seconds: i32,
    pub annotate: Annotations,
}

pub fn plan(deployment: &Deployment, facts: &Facts<'_>) -> Plan {
    let spec = &deployment.spec;
    let mut unborn = ReplicaSet::default();
    let mut sets = Sets::new(spec, facts.sets);
    let mut progress = Progress::new(deployment, facts.now);
    if deployment.meta().is_terminating() {
        progress.count(&sets);
        return Plan { status: progress.status, ..Plan::default() };
    }
    progress.note_pause();

    let rolling_out = !spec.paused && !sets.needs_scaling(spec);
    let may_start = rolling_out
        && (!spec.recreates() || (sets.drain_old(spec) && !sets.old.iter().any(|set| (facts.has_pods)(set.object))));
    let mut new_hash = None;
    if let Some(current) = &sets.current {
        progress.note_found(current.name());
    } else if may_start {
        let hash = spec.template.hash(deployment.status.collision_count);
        let name = set_name(&deployment.meta().name, &hash);
        if (facts.is_taken)(&name) {
            progress.status.collision_count = Some(deployment.status.collision_count.unwrap_or(0).wrapping_add(1));
            return Plan { status: progress.status, ..Plan::default() };
        }
        progress.note_created(&name);
        unborn.metadata.meta.name = name.into();
        sets.current.insert(Set::new(&unborn)).resize(0, spec);
        new_hash = Some(hash);
    }

    let latest_old = sets.old.iter().map(Set::revision).max().unwrap_or(0);
    let revision = sets.current.as_mut().map(|current| {
        let (changes, revision) =
            annotations::mark_current(deployment, &current.object.metadata.annotations, latest_old);
        current.annotate.extend(changes);
        revision
    });

    if !rolling_out {
        sets.scale(spec, deployment.status.replicas);
    } else if !spec.recreates() {
        sets.roll(spec);
    } else if let Some(current) = sets.current.as_mut().filter(|set| may_start && set.replicas != spec.wanted()) {
        current.resize(spec.wanted(), spec);
    }

    progress.count(&sets);
    let again_after = if rolling_out { progress.judge(&sets) } else { None };
    let expired = if spec.paused || progress.is_complete() { sets.expired(spec) } else { Vec::new() };
    let mut current = sets.current.and_then(|set| change(set, spec.min_ready_seconds));
    let create = new_hash.and_then(|hash| Some((current.take()?, hash)));
    let old = sets.old.into_iter().filter_map(|set| {
        let unchanged = set.object.spec.min_ready_seconds;
        change(set, unchanged)
    });
    Plan {
        create,
        update: current.into_iter().chain(old).collect(),
        delete: expired.into_iter().map(|set| set.meta().clone()).collect(),
        revision,
        status: progress.status,
        again_after,
    }
}

/// The status of a Deployment whose ReplicaSet the server refused.
pub fn not_created(deployment: &Deployment, message: String, now: Timestamp) -> Status {
    let mut progress = Progress::new(deployment, now);
    progress.note_not_created(message);
    progress.status
}

fn change(set: Set<'_>, min_ready_seconds: i32) -> Option<Change> {
    let Set { object, replicas, annotate } = set;
    let replicas_before = object.spec.replicas.into();
    let differs =
        replicas != replicas_before || min_ready_seconds != object.spec.min_ready_seconds || !annotate.is_empty();
    differs.then(|| Change { meta: object.meta().clone(), replicas_before, replicas, min_ready_seconds, annotate })
}

fn set_name(deployment: &str, hash: &str) -> String {
    let prefix = &deployment[..deployment.floor_char_boundary(SUBDOMAIN_MAX - hash.len() - 1)];
    format!("{}-{hash}", prefix.trim_end_matches('.'))
}
