//! When a failed call is made again.

use std::time::Duration;

use super::Error;

const FACTOR: f64 = 1.5;
const JITTER: f64 = 0.2;
/// However long a server asks us to wait.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);

/// How often to try, and how long to wait in between. Each pause is half as long again as the last.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first_pause: Duration,
    attempts: u8,
}

impl Backoff {
    /// One attempt.
    pub const NONE: Self = Self { first_pause: Duration::ZERO, attempts: 1 };
    /// Upstream's for token and authorization webhooks.
    pub const WEBHOOK: Self = Self::starting_at(Duration::from_millis(500));

    /// Five attempts.
    pub const fn starting_at(first_pause: Duration) -> Self {
        Self { first_pause, attempts: 5 }
    }

    /// The pause after attempt number `attempt`, counted from 1, or `None` to give up. `chance` is between 0 and 1.
    pub(super) fn pause(self, attempt: u8, error: &Error, chance: f64) -> Option<Duration> {
        let asked = match error {
            _ if attempt >= self.attempts => return None,
            Error::Interrupted(_) => Duration::ZERO,
            Error::Status { status, retry_after } => match (status.as_u16(), retry_after) {
                (429 | 500.., Some(asked)) => LONGEST_RETRY_AFTER.min(*asked),
                (429 | 500 | 504, None) => Duration::ZERO,
                _ => return None,
            },
            _ => return None,
        };
        let growth = FACTOR.powi(i32::from(attempt) - 1) * (1.0 + JITTER * chance);
        Some(self.first_pause.mul_f64(growth).max(asked))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passing_faults_are_retried() {
        let status = |code: u16, seconds: Option<u64>| Error::Status {
            status: code.try_into().unwrap(),
            retry_after: seconds.map(Duration::from_secs),
        };
        #[rustfmt::skip]
        let cases = [
            ("a reset",             1, Error::Interrupted(String::new()), Some(500)),
            ("a refused dial",      1, Error::Failed(String::new()),      None),
            ("pauses grow",         3, status(500, None),                 Some(1125)),
            ("five attempts",       5, status(500, None),                 None),
            ("a refusal",           1, status(403, Some(1)),              None),
            ("unavailable",         1, status(503, None),                 None),
            ("asked to wait",       1, status(503, Some(2)),              Some(2000)),
            ("asked to wait a day", 1, status(429, Some(86_400)),         Some(10_000)),
        ];
        for (rule, attempt, error, millis) in cases {
            assert_eq!(Backoff::WEBHOOK.pause(attempt, &error, 0.0), millis.map(Duration::from_millis), "{rule}");
        }
    }
}
