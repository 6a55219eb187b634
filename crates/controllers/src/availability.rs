//! When a ready pod has been so for a workload's `minReadySeconds`.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelson_reconcile::views::PodView;

/// Judges pods at one moment.
#[derive(Clone, Copy)]
pub struct Availability {
    pub min_ready_seconds: i32,
    pub now: Timestamp,
}

impl Availability {
    /// Whether the pod has been ready for long enough.
    pub fn holds(self, pod: &PodView) -> bool {
        pod.is_ready() && self.wait(pod).is_none()
    }

    /// How long until the pod is available, if only time is lacking.
    pub fn wait(self, pod: &PodView) -> Option<Duration> {
        let min_ready = SignedDuration::from_secs(self.min_ready_seconds.into());
        let wait = min_ready - self.now.duration_since(pod.ready_since?);
        // Without a minimum, a node whose clock is ahead must not cause a wait.
        (min_ready.is_positive() && wait.is_positive()).then(|| wait.unsigned_abs())
    }
}
