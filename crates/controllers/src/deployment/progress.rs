//! A Deployment's status: its counts, and the conditions that tell how its rollout is going.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelson_reconcile::View;

use super::sets::Sets;
use super::view::{Deployment, Status};
use crate::condition::{Condition, Truth};
use crate::replica_set::view::{self as replica_set, REPLICA_FAILURE};

pub const AVAILABLE: &str = "Available";
pub const PROGRESSING: &str = "Progressing";
pub const CREATE_ERROR: &str = "ReplicaSetCreateError";
const COMPLETE: &str = "NewReplicaSetAvailable";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";
const PAUSED: &str = "DeploymentPaused";

/// A status in the making.
pub struct Progress<'a> {
    deployment: &'a Deployment,
    now: Timestamp,
    pub status: Status,
}

impl<'a> Progress<'a> {
    pub fn new(deployment: &'a Deployment, now: Timestamp) -> Self {
        Self { deployment, now, status: deployment.status.clone() }
    }

    /// Marks a pause or its end, so that the time in between does not count against the deadline.
    pub fn note_pause(&mut self) {
        match (self.deployment.spec.paused, self.status.conditions.reason(PROGRESSING)) {
            (_, TIMED_OUT) => {}
            (true, _) => self.note(Truth::Unknown, PAUSED, "Deployment is paused".to_owned()),
            (false, PAUSED) => self.note(Truth::Unknown, "DeploymentResumed", "Deployment is resumed".to_owned()),
            (false, _) => {}
        }
    }

    /// Starts the clock for a set that was there before any rollout was reported.
    pub fn note_found(&mut self, name: &str) {
        if self.status.conditions.get(PROGRESSING).is_none() {
            self.note(Truth::True, "FoundNewReplicaSet", format!("Found new replica set {name:?}"));
        }
    }

    pub fn note_created(&mut self, name: &str) {
        self.restart_clock("NewReplicaSetCreated", format!("Created new replica set {name:?}"));
    }

    pub fn note_not_created(&mut self, message: String) {
        self.note(Truth::False, CREATE_ERROR, message);
    }

    /// Adds up the sets' pods, and says whether enough are available.
    pub fn count(&mut self, sets: &Sets<'_>) {
        let statuses = || sets.all().map(|set| &set.object.status);
        let sum = |field: fn(&replica_set::Status) -> i32| statuses().map(|status| i64::from(field(status))).sum();
        let status = &mut self.status;
        status.observed_generation = self.deployment.meta().generation;
        status.replicas = sum(|status| status.replicas);
        status.ready_replicas = sum(|status| status.ready_replicas);
        status.available_replicas = sum(|status| status.available_replicas);
        status.updated_replicas = sets.current.as_ref().map_or(0, |set| set.object.status.replicas.into());
        status.unavailable_replicas = (sets.total() - status.available_replicas).clamp(0, i32::MAX.into());
        let observed = statuses().filter(|status| status.observed_generation > 0);
        status.terminating_replicas = observed.map(|status| status.terminating_replicas.map(i64::from)).sum();

        let available = if status.available_replicas >= self.deployment.spec.fewest_available() {
            self.condition(AVAILABLE, Truth::True, "MinimumReplicasAvailable", "Deployment has minimum availability.")
        } else {
            let message = "Deployment does not have minimum availability.";
            self.condition(AVAILABLE, Truth::False, "MinimumReplicasUnavailable", message)
        };
        self.status.conditions.set_reason(available);
    }

    /// Whether every wanted pod is current and available, and no other is left.
    pub fn is_complete(&self) -> bool {
        let Status { replicas, updated_replicas, available_replicas, .. } = self.status;
        [replicas, updated_replicas, available_replicas] == [self.deployment.spec.wanted(); 3]
    }

    /// Judges the rollout by the fresh counts, and returns how long it may now stand still.
    pub fn judge(&mut self, sets: &Sets<'_>) -> Option<Duration> {
        match sets.all().find_map(|set| set.object.status.conditions.get(REPLICA_FAILURE)) {
            Some(failure) => {
                let failure = Condition { last_update_time: failure.last_transition_time, ..failure.clone() };
                self.status.conditions.set_reason(failure);
            }
            None => self.status.conditions.remove(REPLICA_FAILURE),
        }
        let Some(deadline) = self.deployment.spec.progress_deadline_seconds() else {
            self.status.conditions.remove(PROGRESSING);
            return None;
        };
        let subject = match &sets.current {
            Some(set) => format!("ReplicaSet {:?}", set.name()),
            None => format!("Deployment {:?}", self.deployment.meta().name),
        };
        // Once a rollout is complete, pods that come and go are not a new one.
        let all_current = self.status.replicas == self.status.updated_replicas;
        if all_current && self.status.conditions.reason(PROGRESSING) == COMPLETE {
            return None;
        }
        if self.is_complete() {
            self.note(Truth::True, COMPLETE, format!("{subject} has successfully progressed."));
        } else if self.has_advanced() {
            self.restart_clock("ReplicaSetUpdated", format!("{subject} is progressing."));
        }

        let progressing = self.status.conditions.get(PROGRESSING)?;
        if [COMPLETE, TIMED_OUT].contains(&progressing.reason.as_str()) {
            return None;
        }
        // The recorded time was rounded down, so a second more keeps the deadline from coming early.
        let allowed = SignedDuration::from_secs(i64::from(deadline) + 1);
        let left = allowed - self.now.duration_since(progressing.last_update_time?);
        if !left.is_positive() {
            self.note(Truth::False, TIMED_OUT, format!("{subject} has timed out progressing."));
            return None;
        }
        Some(left.unsigned_abs())
    }

    fn has_advanced(&self) -> bool {
        let (old, new) = (&self.deployment.status, &self.status);
        new.updated_replicas > old.updated_replicas
            || new.replicas - new.updated_replicas < old.replicas - old.updated_replicas
            || new.ready_replicas > old.ready_replicas
            || new.available_replicas > old.available_replicas
    }

    fn note(&mut self, status: Truth, reason: &str, message: String) {
        if self.deployment.spec.progress_deadline_seconds().is_some() {
            let condition = self.condition(PROGRESSING, status, reason, &message);
            self.status.conditions.set_reason(condition);
        }
    }

    fn restart_clock(&mut self, reason: &str, message: String) {
        if self.deployment.spec.progress_deadline_seconds().is_some() {
            let condition = self.condition(PROGRESSING, Truth::True, reason, &message);
            self.status.conditions.set_last(condition);
        }
    }

    fn condition(&self, kind: &str, status: Truth, reason: &str, message: &str) -> Condition {
        let condition = Condition::new(kind, status, reason, message, self.now);
        Condition { last_update_time: condition.last_transition_time, ..condition }
    }
}
