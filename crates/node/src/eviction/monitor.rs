//! Decides, from the levels over time, which conditions hold and which shortages call for eviction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::settings::{Amount, EvictionSettings};
use super::signal::{Levels, Pressure, Signal};

/// Upstream gives a pod this long after a hard threshold.
pub const IMMEDIATELY: Duration = Duration::from_secs(1);

pub struct Monitor {
    thresholds: Vec<Threshold>,
    transition: Duration,
    last_seen: BTreeMap<Pressure, Instant>,
}

struct Threshold {
    signal: Signal,
    amount: Amount,
    minimum_reclaim: Amount,
    /// How long it must stay crossed.
    patience: Duration,
    pod_grace: Duration,
    crossed_at: Option<Instant>,
}

/// A threshold that has been crossed for long enough.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shortage {
    pub signal: Signal,
    pub threshold: i64,
    pub available: i64,
    pub pod_grace: Duration,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub conditions: BTreeSet<Pressure>,
    /// The most urgent first.
    pub shortages: Vec<Shortage>,
    /// Whether a threshold is crossed, or memory is near one.
    pub is_tense: bool,
}

impl Monitor {
    pub fn new(settings: &EvictionSettings) -> Self {
        let threshold = |signal: &Signal, amount: &Amount, patience, pod_grace| Threshold {
            signal: *signal,
            amount: *amount,
            minimum_reclaim: settings.minimum_reclaim.0.get(signal).copied().unwrap_or(Amount::Fixed(0)),
            patience,
            pod_grace,
            crossed_at: None,
        };
        let hard =
            settings.hard.0.iter().map(|(signal, amount)| threshold(signal, amount, Duration::ZERO, IMMEDIATELY));
        let soft = settings.soft.0.iter().map(|(signal, amount)| {
            let patience = settings.soft_grace_periods.0.get(signal).copied().unwrap_or_default();
            threshold(signal, amount, patience, Duration::from_secs(settings.max_pod_grace_seconds).max(IMMEDIATELY))
        });
        let mut thresholds: Vec<_> = hard.chain(soft).collect();
        thresholds.sort_by_key(|threshold| threshold.signal);
        Self { thresholds, transition: settings.pressure_transition_period, last_seen: BTreeMap::new() }
    }

    pub fn observe(&mut self, levels: &Levels, now: Instant) -> Verdict {
        let mut verdict = Verdict::default();
        for threshold in &mut self.thresholds {
            let (signal, crossed_at) = (threshold.signal, threshold.crossed_at.take());
            let Some(level) = levels.get(&signal) else { continue };
            let is_due = |since: Instant| now.duration_since(since) >= threshold.patience;
            let line = threshold.amount.of(level.capacity);
            let reclaim = if crossed_at.is_some_and(is_due) { threshold.minimum_reclaim.of(level.capacity) } else { 0 };
            // Memory goes faster than anything else.
            verdict.is_tense |= signal == Signal::Memory && level.available < line.saturating_add(level.capacity / 10);
            if level.available >= line.saturating_add(reclaim) {
                continue;
            }
            let since = crossed_at.unwrap_or(now);
            if is_due(since) {
                let (available, pod_grace) = (level.available, threshold.pod_grace);
                verdict.shortages.push(Shortage { signal, threshold: line, available, pod_grace });
            }
            threshold.crossed_at = Some(since);
            verdict.is_tense = true;
            self.last_seen.insert(signal.pressure(), now);
        }
        self.last_seen.retain(|_, seen| *seen == now || now.duration_since(*seen) < self.transition);
        verdict.conditions = self.last_seen.keys().copied().collect();
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::super::signal::Level;
    use super::*;

    #[test]
    fn thresholds_play_out_over_time() {
        let mut monitor = Monitor::new(&EvictionSettings {
            hard: "pid.available<10".parse().unwrap(),
            soft: "pid.available<5%".parse().unwrap(),
            soft_grace_periods: "pid.available=20s".parse().unwrap(),
            max_pod_grace_seconds: 7,
            minimum_reclaim: "pid.available=5".parse().unwrap(),
            pressure_transition_period: Duration::from_secs(30),
        });
        #[rustfmt::skip]
        let story = [
            ("plenty",                              0, 50, false, None),
            ("a soft threshold shows at once",     10, 49, true,  None),
            ("recovery restarts its grace period", 20, 50, true,  None),
            ("crossed again",                      30, 49, true,  None),
            ("it evicts when that is over",        50, 49, true,  Some(7)),
            ("until the minimum is reclaimed",     51, 54, true,  Some(7)),
            ("the condition lingers",              80, 55, true,  None),
            ("and then clears",                    81, 55, false, None),
            ("a hard threshold waits for nothing", 82, 9,  true,  Some(1)),
        ];
        let start = Instant::now();
        for (rule, second, available, condition, grace) in story {
            let levels = [(Signal::Pids, Level { available, capacity: 1000 })].into();
            let verdict = monitor.observe(&levels, start + Duration::from_secs(second));
            assert_eq!(verdict.conditions.contains(&Pressure::Pid), condition, "{rule}");
            assert_eq!(verdict.shortages.first().map(|it| it.pod_grace.as_secs()), grace, "{rule}");
        }
    }
}
