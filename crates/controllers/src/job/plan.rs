//! Decides which pods a Job gains and loses, and what its status says.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use keelson_reconcile::views::{PodPhase, PodView};

use super::pod::NewPod;
use super::retry::{Streak, index_retry_at};
use super::tally::{Tally, Unfinished, is_terminating, is_tracked};
use super::verdict::{condition, deadline, verdict};
use super::view::{COMPLETE, FAILED, FAILING, Job, SUCCEEDING, SUSPENDED, Spec, Status};
use crate::condition::{Condition, Truth};

/// The most pods created or deleted in one pass, so that a change of mind is noticed soon.
const BURST: usize = 500;

/// The writes of one pass, in the order in which they must be made.
#[derive(Debug, Default)]
pub struct Plan {
    /// Pods that are not needed. They lose their finalizer before they are deleted, so as not to count as failed.
    pub surplus: Vec<Arc<PodView>>,
    pub create: Vec<NewPod>,
    /// The status before the two steps above have changed its counts.
    pub status: Status,
    /// Pods that lose their finalizer once the status is stored.
    pub release: Vec<Arc<PodView>>,
    /// Pods that are deleted once the status tells of the Job's outcome.
    pub stop: Vec<Arc<PodView>>,
    /// When something falls due.
    pub wake_at: Option<Timestamp>,
}

impl Plan {
    fn wake_by(&mut self, time: Option<Timestamp>) {
        self.wake_at = self.wake_at.into_iter().chain(time).min();
    }
}

/// Plans for a Job that has not finished. `pods` must reflect our earlier writes.
///
/// With `suspension_resets_start`, a suspended Job has no start time.
pub fn plan(job: &Job, pods: &[Arc<PodView>], streak: &Streak, suspension_resets_start: bool, now: Timestamp) -> Plan {
    let spec = &job.spec;
    let tally = Tally::new(job, pods);
    let mut plan = Plan { status: job.status.clone(), ..Plan::default() };
    let status = &mut plan.status;
    if let Some(interim) = job.status.holding(SUCCEEDING).or_else(|| job.status.holding(FAILING)) {
        return wind_up(plan, &tally, interim, true, now);
    }
    if !spec.suspend && status.holding(SUSPENDED).is_some() {
        status.conditions.set(condition(SUSPENDED, Truth::False, "JobResumed", "Job resumed", now));
        status.start_time = None;
    }
    if !spec.suspend && status.start_time.is_none() {
        status.start_time = whole_second(now);
    }
    if let Some(interim) = verdict(spec, &tally, status.start_time, now) {
        status.conditions.set(interim.clone());
        return wind_up(plan, &tally, &interim, false, now);
    }
    if job.metadata.is_terminating() {
        plan.release = tally.record(status, Unfinished::Dismissed);
        return plan;
    }
    if spec.suspend && status.holding(SUSPENDED).is_none() {
        status.conditions.set(condition(SUSPENDED, Truth::True, "JobSuspended", "Job suspended", now));
        status.start_time.take_if(|_| suspension_resets_start);
    }
    plan.wake_at = deadline(spec, status.start_time);
    plan.release = tally.record(status, Unfinished::Tracked);

    let wanted = wanted(spec, &tally);
    plan.surplus = surplus(spec, &tally, wanted);
    let awaited = if spec.awaits_terminating() { tally.terminating as usize } else { 0 };
    let missing = wanted.saturating_sub(tally.active.len() + awaited).min(BURST);
    if missing > 0 && plan.surplus.is_empty() {
        match streak.retry_at().filter(|retry| *retry > now && spec.backoff_limit_per_index.is_none()) {
            Some(retry) => plan.wake_by(Some(retry)),
            None if spec.is_indexed() => start_indexes(&mut plan, spec, &tally, missing, now),
            None => plan.create = vec![NewPod::default(); missing],
        }
    }
    plan
}

/// Stops the pods of a Job whose outcome is certain, and finishes it when the last has ended and been counted.
fn wind_up(mut plan: Plan, tally: &Tally, interim: &Condition, is_stored: bool, now: Timestamp) -> Plan {
    let (ending, unfinished) =
        if interim.kind == SUCCEEDING { (COMPLETE, Unfinished::Dismissed) } else { (FAILED, Unfinished::Failed) };
    let status = &mut plan.status;
    plan.release = tally.record(status, unfinished);
    plan.stop = tally.active.iter().take(BURST).copied().cloned().collect();
    if is_stored && tally.pods.iter().all(|pod| pod.is_finished() && !is_tracked(pod)) {
        status.conditions.set(condition(ending, Truth::True, &interim.reason, &interim.message, now));
        status.start_time = status.start_time.or(whole_second(now));
        if ending == COMPLETE {
            status.completion_time = whole_second(now).max(status.start_time);
        }
    }
    plan
}

/// The server keeps whole seconds.
fn whole_second(time: Timestamp) -> Option<Timestamp> {
    Timestamp::from_second(time.as_second()).ok()
}

/// How many pods should be running.
fn wanted(spec: &Spec, tally: &Tally) -> usize {
    let useful = match spec.completions {
        _ if spec.suspend => 0,
        Some(completions) => completions - tally.succeeded,
        // The queue is empty, and those still running may finish their work.
        None if tally.succeeded > 0 => return tally.active.len(),
        None => spec.parallelism,
    };
    usize::try_from(useful.min(spec.parallelism)).unwrap_or_default()
}

/// The running pods that have no index of their own, and then those with the least progress.
fn surplus(spec: &Spec, tally: &Tally, wanted: usize) -> Vec<Arc<PodView>> {
    let mut active = tally.active.clone();
    active.sort_by_key(|&pod| {
        let progress = (!pod.node_name.is_empty(), pod.phase == PodPhase::Running, pod.is_ready());
        (Reverse(progress), pod.ready_since, pod.restarts, pod.meta.created, &pod.meta.uid)
    });
    let mut taken = HashSet::new();
    let (useful, useless): (Vec<_>, Vec<_>) = active
        .into_iter()
        .partition(|pod| !spec.is_indexed() || spec.index_of(pod).is_some_and(|index| taken.insert(index)));
    useless.into_iter().chain(useful.into_iter().skip(wanted)).take(BURST).cloned().collect()
}

/// Plans pods for up to `missing` of the lowest indexes that have yet to run.
fn start_indexes(plan: &mut Plan, spec: &Spec, tally: &Tally, missing: usize, now: Timestamp) {
    let running = tally.pods.iter().filter(|pod| pod.is_active() || (spec.awaits_terminating() && is_terminating(pod)));
    let taken: HashSet<i64> = running.filter_map(|pod| spec.index_of(pod)).collect();
    let unfinished_from = |index| Some(tally.completed_indexes.first_absent(index));
    let pending = std::iter::successors(unfinished_from(0), |index| unfinished_from(index + 1))
        .take_while(|index| Some(*index) < spec.completions)
        .filter(|index| !taken.contains(index) && !tally.failed_indexes.contains(*index));
    for index in pending.take(missing) {
        let last_failure = tally.to_retry.get(&index).copied();
        match last_failure.and_then(index_retry_at).filter(|retry| *retry > now) {
            Some(retry) => plan.wake_by(Some(retry)),
            None => plan.create.push(NewPod::for_index(spec, index, last_failure)),
        }
    }
}
