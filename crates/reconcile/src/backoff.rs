//! Delays that double with each failure.

use std::time::Duration;

/// An exponential back-off.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The delay after the first failure.
    pub first: Duration,
    /// The delay never exceeds this.
    pub longest: Duration,
}

impl Backoff {
    /// The delay after so many failures in a row.
    pub fn delay(self, failures: u32) -> Duration {
        self.first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(self.longest)
    }
}
