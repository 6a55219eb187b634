//! What an operator can choose about the lives of pods.

use std::path::PathBuf;
use std::time::Duration;

use super::state::BackOff;

/// The priority of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// The node's settings for pods. The defaults are upstream's.
#[derive(Debug, Clone)]
pub struct PodSettings {
    /// A manifest, or a directory of them, to run whether or not there is an API server.
    pub static_pod_path: Option<PathBuf>,
    /// The wait before a crashing container's second restart. It doubles from there.
    pub first_back_off: Duration,
    /// The longest such wait.
    pub longest_back_off: Duration,
    /// How long pods may take to stop when the machine shuts down. With none, the node does not delay a shutdown.
    pub shutdown_periods: Vec<ShutdownPeriod>,
}

impl Default for PodSettings {
    fn default() -> Self {
        let BackOff { first, longest } = BackOff::default();
        Self { static_pod_path: None, first_back_off: first, longest_back_off: longest, shutdown_periods: Vec::new() }
    }
}

impl PodSettings {
    pub(crate) fn crash_back_off(&self) -> BackOff {
        BackOff { first: self.first_back_off, longest: self.longest_back_off }
    }
}

/// The time that a shutdown gives the pods from one priority up to the next period's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ShutdownPeriod {
    /// The lowest priority that it covers.
    pub priority: i32,
    /// It caps each pod's own grace period.
    pub grace: Duration,
}

impl ShutdownPeriod {
    /// Keeps the last `critical` of `total` for critical pods.
    pub fn two_stages(total: Duration, critical: Duration) -> Vec<Self> {
        if total.is_zero() {
            return Vec::new();
        }
        vec![
            Self { priority: 0, grace: total.saturating_sub(critical) },
            Self { priority: CRITICAL_PRIORITY, grace: critical },
        ]
    }
}
