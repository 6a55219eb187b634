//! Counts each of a Job's pods exactly once, even if it is deleted or the controller restarts.
//!
//! A pod that has ended is first named in the status, then loses its finalizer, and only then moves to a counter. An
//! Indexed Job's successes need no such steps, as adding an index twice does no harm.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{PodPhase, PodView};
use keelson_rules::Indexes;

use super::policy::{Consequence, read_indexes};
use super::view::{Job, Spec, Status, TRACKING_FINALIZER};

/// The most pods named in the status at once, which keeps it below 20 kB.
const MOST_UNCOUNTED: usize = 500;

/// Whether the pod has yet to be counted, or let go.
pub fn is_tracked(pod: &PodView) -> bool {
    pod.meta.has_finalizer(TRACKING_FINALIZER)
}

/// Whether the pod is being deleted and still runs.
pub fn is_terminating(pod: &PodView) -> bool {
    pod.meta.is_terminating() && !pod.is_finished()
}

/// How many pods of this one's index failed before it, whether counted or ignored.
pub fn attempts_before(pod: &PodView) -> u32 {
    pod.job_run.as_ref().map_or(0, |run| run.earlier_failures.saturating_add(run.ignored_failures))
}

impl Spec {
    /// The pod's completion index, if the Job has such an index.
    pub fn index_of(&self, pod: &PodView) -> Option<i64> {
        pod.job_run.as_ref()?.index.filter(|index| self.is_indexed() && Some(*index) < self.completions)
    }

    pub fn has_failed(&self, pod: &PodView) -> bool {
        pod.phase == PodPhase::Failed || (is_terminating(pod) && !self.awaits_terminating())
    }

    pub fn consequence(&self, pod: &PodView) -> Consequence {
        let judgement = self.pod_failure_policy.as_ref().and_then(|policy| policy.judge(pod));
        judgement.map(|(consequence, _)| consequence).unwrap_or_default()
    }

    /// The pods of an index that was scaled away count for nothing.
    fn counts(&self, pod: &PodView) -> bool {
        !self.is_indexed() || self.index_of(pod).is_some()
    }

    fn fails_its_index(&self, pod: &PodView) -> bool {
        let Some((limit, run)) = self.backoff_limit_per_index.zip(pod.job_run.as_ref()) else { return false };
        match self.consequence(pod) {
            Consequence::FailIndex => true,
            Consequence::Ignore => false,
            Consequence::Count | Consequence::FailJob => run.earlier_failures >= limit,
        }
    }
}

/// What becomes of the pods that have not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfinished {
    /// The Job goes on.
    Tracked,
    /// The Job has succeeded or is being deleted.
    Dismissed,
    /// They fail with the Job.
    Failed,
}

/// How far a Job has come, with the pods that its status does not show yet.
pub struct Tally<'a> {
    job: &'a Job,
    pub pods: &'a [Arc<PodView>],
    /// The uids in `status.uncountedTerminatedPods`.
    named: HashSet<&'a str>,
    pub active: Vec<&'a Arc<PodView>>,
    pub terminating: i64,
    pub succeeded: i64,
    pub failed: i64,
    pub completed_indexes: Indexes,
    pub failed_indexes: Indexes,
    /// The last failure of each index that awaits a retry. Only that pod knows the index's count of failures, so it
    /// keeps its finalizer until a replacement carries the count on.
    pub to_retry: HashMap<i64, &'a PodView>,
}

impl<'a> Tally<'a> {
    pub fn new(job: &'a Job, pods: &'a [Arc<PodView>]) -> Self {
        let Job { spec, status, .. } = job;
        let uncounted = &status.uncounted;
        let completions = spec.completions.unwrap_or_default();
        let mut tally = Self {
            job,
            pods,
            named: uncounted.succeeded.iter().chain(&uncounted.failed).map(CompactString::as_str).collect(),
            active: pods.iter().filter(|pod| pod.is_active()).collect(),
            terminating: pods.iter().filter(|pod| is_terminating(pod)).count() as i64,
            succeeded: status.succeeded + uncounted.succeeded.len() as i64,
            failed: status.failed + uncounted.failed.len() as i64,
            completed_indexes: read_indexes(&status.completed_indexes, completions),
            failed_indexes: read_indexes(status.failed_indexes.as_deref().unwrap_or_default(), completions),
            to_retry: HashMap::new(),
        };
        let news = pods.iter().filter(|pod| is_tracked(pod) && spec.counts(pod));
        let (mut succeeded, mut failed) = (Vec::new(), Vec::new());
        for pod in news.filter(|pod| !tally.named.contains(pod.meta.uid.as_str())) {
            if pod.phase == PodPhase::Succeeded {
                succeeded.push(&**pod);
            } else if spec.has_failed(pod) {
                failed.push(&**pod);
            }
        }
        tally.succeeded += succeeded.len() as i64;
        tally.failed += failed.iter().filter(|pod| spec.consequence(pod) != Consequence::Ignore).count() as i64;
        if spec.is_indexed() {
            tally.add_indexes(&succeeded, &failed);
        }
        tally
    }

    fn add_indexes(&mut self, succeeded: &[&'a PodView], failed: &[&'a PodView]) {
        let spec = &self.job.spec;
        for index in succeeded.iter().filter_map(|pod| spec.index_of(pod)) {
            if !self.failed_indexes.contains(index) {
                self.completed_indexes.insert(index);
            }
        }
        self.succeeded = self.completed_indexes.count();
        if spec.backoff_limit_per_index.is_none() {
            return;
        }
        for (index, &pod) in failed.iter().filter_map(|pod| Some((spec.index_of(pod)?, pod))) {
            if self.completed_indexes.contains(index) {
                continue;
            }
            if spec.fails_its_index(pod) {
                self.failed_indexes.insert(index);
            }
            let last = self.to_retry.entry(index).or_insert(pod);
            if attempts_before(pod) > attempts_before(last) {
                *last = pod;
            }
        }
        self.to_retry.retain(|index, _| !self.failed_indexes.contains(*index));
        for index in self.active.iter().filter_map(|pod| spec.index_of(pod)) {
            self.to_retry.remove(&index);
        }
    }

    /// Brings the counts in `status` up to date. Returns the pods whose finalizer may go once it is stored.
    pub fn record(&self, status: &mut Status, unfinished: Unfinished) -> Vec<Arc<PodView>> {
        let spec = &self.job.spec;
        let tracked: Vec<_> = self.pods.iter().filter(|pod| is_tracked(pod)).collect();
        let held: HashSet<&str> = tracked.iter().map(|pod| pod.meta.uid.as_str()).collect();
        let uncounted = &mut status.uncounted;
        for (uids, counter) in
            [(&mut uncounted.succeeded, &mut status.succeeded), (&mut uncounted.failed, &mut status.failed)]
        {
            *counter += uids.extract_if(.., |uid| !held.contains(uid.as_str())).count() as i64;
        }

        let mut released = Vec::new();
        for pod in tracked {
            let index = spec.index_of(pod);
            let last_failure = index.and_then(|index| self.to_retry.get(&index));
            let awaits_retry = last_failure.is_some_and(|last| last.meta.uid == pod.meta.uid);
            let is_full = uncounted.succeeded.len() + uncounted.failed.len() >= MOST_UNCOUNTED;
            let list = if self.named.contains(pod.meta.uid.as_str()) {
                None
            } else if pod.phase == PodPhase::Succeeded {
                (!spec.is_indexed()).then_some(&mut uncounted.succeeded)
            } else if unfinished == Unfinished::Tracked && (awaits_retry || !spec.has_failed(pod)) {
                continue;
            } else {
                let failed = spec.has_failed(pod) || unfinished == Unfinished::Failed;
                let counts = failed && spec.counts(pod) && spec.consequence(pod) != Consequence::Ignore;
                counts.then_some(&mut uncounted.failed)
            };
            match list {
                Some(_) if is_full => continue,
                Some(list) => list.push(pod.meta.uid.clone()),
                None => {}
            }
            released.push(pod.clone());
        }

        status.active = self.active.len() as i64;
        status.ready = Some(self.active.iter().filter(|pod| pod.is_ready()).count() as i64);
        status.terminating = Some(self.terminating);
        if spec.is_indexed() {
            status.succeeded = self.succeeded;
            status.completed_indexes = self.completed_indexes.to_string();
            status.failed_indexes = spec.backoff_limit_per_index.map(|_| self.failed_indexes.to_string());
        }
        released
    }
}
