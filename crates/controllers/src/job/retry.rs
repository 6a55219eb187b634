//! How long a Job waits before it replaces a failed pod.

use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_reconcile::Backoff;
use keelson_reconcile::views::{PodPhase, PodView};

use super::tally::{attempts_before, is_tracked};
use super::view::Spec;

const BACKOFF: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(600) };
/// With this many failures in a row, the delay is at its longest.
const REMEMBERED: usize = 7;

/// A Job's latest failures since its last success. They are kept in memory, as their pods may be deleted.
#[derive(Clone, Debug, Default)]
pub struct Streak(Vec<(Timestamp, CompactString)>);

impl Streak {
    /// Takes note of what has become of the pods. Seeing one again changes nothing.
    pub fn observe(&mut self, spec: &Spec, pods: &[Arc<PodView>], now: Timestamp) {
        // A pod that the controller itself deletes loses its finalizer first, and is no failure.
        let failed = pods.iter().filter(|pod| spec.has_failed(pod) && (is_tracked(pod) || !pod.meta.is_terminating()));
        let is_new = |pod: &&Arc<PodView>| self.0.iter().all(|(_, uid)| *uid != pod.meta.uid);
        let news: Vec<_> = failed.filter(is_new).map(|pod| (ended(pod).min(now), pod.meta.uid.clone())).collect();
        self.0.extend(news);
        let last_success = pods.iter().filter(|pod| pod.phase == PodPhase::Succeeded).map(|pod| ended(pod)).max();
        self.0.retain(|(time, _)| Some(*time) > last_success);
        self.0.sort();
        self.0.drain(..self.0.len().saturating_sub(REMEMBERED));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When the Job may create pods again.
    pub fn retry_at(&self) -> Option<Timestamp> {
        self.0.last()?.0.checked_add(BACKOFF.delay(self.0.len() as u32)).ok()
    }
}

/// When the index of a failed pod may run again, in a Job that backs off per index.
pub fn index_retry_at(pod: &PodView) -> Option<Timestamp> {
    ended(pod).checked_add(BACKOFF.delay(attempts_before(pod).saturating_add(1))).ok()
}

fn ended(pod: &PodView) -> Timestamp {
    pod.job_run.as_ref().and_then(|run| run.ended).or(pod.meta.deletion).unwrap_or(pod.meta.created)
}
