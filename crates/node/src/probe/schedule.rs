//! When a probe runs, and what its results add up to. Times are ages of the container.

use std::time::Duration;

use crate::pod::spec::{Handler, Probe};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Startup,
    Liveness,
    Readiness,
}

/// What one result means.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Finding {
    /// The probe has now passed or failed often enough in a row.
    pub verdict: Option<bool>,
    /// The result was one of the periodic ones, so a failure deserves an event.
    pub counted: bool,
}

/// Runs a probe once a period. Until one that the pod waits for first passes, it also runs in between, at intervals
/// that grow with the container's age; those failures do not count.
#[derive(Debug)]
pub struct Schedule<'a> {
    probe: &'a Probe,
    eager: bool,
    next: Duration,
    next_counted: Duration,
    last_passed: bool,
    run_length: u32,
}

impl<'a> Schedule<'a> {
    /// For a container of the given age, whose probe is believed to be `passing` already or not.
    pub fn new(probe: &'a Probe, purpose: Purpose, passing: bool, age: Duration) -> Self {
        let delay = Duration::from_secs(probe.initial_delay_seconds.into());
        let eager = purpose != Purpose::Liveness && !passing;
        let mut schedule = Self { probe, eager, next: age, next_counted: delay, last_passed: passing, run_length: 0 };
        // Upstream's first probe comes up to a period after the start, and workloads count on that time.
        if delay <= age {
            schedule.next_counted = age + schedule.period();
        }
        schedule.next = if eager { delay.max(age) } else { schedule.next_counted };
        schedule
    }

    /// The age at which to probe next.
    pub fn next(&self) -> Duration {
        self.next
    }

    /// Takes the result of the probe that was due at `next` and ended at `age`.
    pub fn record(&mut self, passed: bool, age: Duration) -> Finding {
        let counted = passed || self.next >= self.next_counted;
        let mut verdict = None;
        if counted {
            self.run_length = if passed == self.last_passed { self.run_length.saturating_add(1) } else { 1 };
            self.last_passed = passed;
            let threshold = if passed { self.probe.success_threshold } else { self.probe.failure_threshold };
            verdict = (self.run_length >= threshold).then_some(passed);
            self.next_counted = age.max(self.next + self.period());
        }
        self.eager &= !passed;
        let probing_for = age.saturating_sub(Duration::from_secs(self.probe.initial_delay_seconds.into()));
        let pause = match self.probe.handler {
            // Starting a process costs far more than opening a connection.
            Handler::Exec { .. } => (probing_for / 2).max(Duration::from_millis(20)),
            _ => (probing_for / 4).max(Duration::from_millis(4)),
        };
        self.next = if self.eager { self.next_counted.min(age + pause) } else { self.next_counted };
        Finding { verdict, counted }
    }

    /// Passes over a probe that gave no result, and says whether that was a periodic one.
    pub fn skip(&mut self, age: Duration) -> bool {
        let run = (self.last_passed, self.run_length);
        let counted = self.record(false, age).counted;
        (self.last_passed, self.run_length) = run;
        counted
    }

    fn period(&self) -> Duration {
        Duration::from_secs(self.probe.period_seconds.max(1).into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The age in milliseconds at which `verdict` is first reached, and how many probes that took.
    fn reaches(
        verdict: bool,
        purpose: Purpose,
        delay: u32,
        successes: u32,
        passes: impl Fn(u128) -> bool,
    ) -> (u128, u32) {
        let probe = json!({"tcpSocket": {"port": 80}, "initialDelaySeconds": delay, "timeoutSeconds": 1,
            "periodSeconds": 10, "successThreshold": successes, "failureThreshold": 3});
        let probe = serde_json::from_value(probe).unwrap();
        let mut schedule = Schedule::new(&probe, purpose, false, Duration::ZERO);
        for probes in 1..200 {
            let age = schedule.next();
            if schedule.record(passes(age.as_millis()), age).verdict == Some(verdict) {
                return (age.as_millis(), probes);
            }
        }
        panic!("no verdict");
    }

    #[test]
    fn readiness_is_seen_soon_after_it_happens() {
        assert_eq!(reaches(true, Purpose::Readiness, 0, 1, |_| true), (0, 1));
        let (age, probes) = reaches(true, Purpose::Readiness, 0, 1, |age| age >= 1000);
        assert!(age <= 1250 && probes < 30, "{age} ms, {probes} probes");
    }

    #[test]
    fn delays_and_thresholds_keep_their_meaning() {
        assert_eq!(reaches(true, Purpose::Readiness, 5, 1, |_| true), (5000, 1));
        assert_eq!(reaches(true, Purpose::Readiness, 0, 2, |_| true), (10_000, 2));
        assert_eq!(reaches(false, Purpose::Startup, 0, 1, |_| false).0, 30_000, "early failures do not count");
        assert_eq!(reaches(false, Purpose::Liveness, 0, 1, |_| false), (30_000, 3));
        assert_eq!(
            reaches(false, Purpose::Liveness, 5, 1, |age| age == 15_000),
            (45_000, 5),
            "a pass resets the count"
        );
    }
}
