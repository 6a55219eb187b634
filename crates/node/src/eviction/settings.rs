//! When the node counts as short of something, in the kubelet's syntax.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;
use keelson_primitives::Quantity;

use super::signal::Signal;
use crate::resources::pairs;

/// When pods are evicted to keep the machine alive.
#[derive(Debug, Clone)]
pub struct EvictionSettings {
    /// Crossing one of these evicts at once.
    pub hard: Thresholds,
    /// Crossing one of these evicts after its grace period.
    pub soft: Thresholds,
    /// How long each soft threshold must stay crossed.
    pub soft_grace_periods: GracePeriods,
    /// The longest that a pod may take to stop after a soft threshold.
    pub max_pod_grace_seconds: u64,
    /// How far past its threshold a signal must recover before eviction ends.
    pub minimum_reclaim: MinimumReclaim,
    /// How long a pressure condition outlasts its cause.
    pub pressure_transition_period: Duration,
}

impl Default for EvictionSettings {
    /// The percentages are upstream's. Alone they would call a large disk full with many gigabytes free.
    fn default() -> Self {
        let share = |percent, at_most| Amount::Share { percent, at_most };
        let hard = [
            (Signal::Memory, Amount::Fixed(100 << 20)),
            (Signal::NodeBytes, share(10.0, 1 << 30)),
            (Signal::NodeInodes, share(5.0, 50_000)),
            (Signal::ImageBytes, share(15.0, 1 << 30)),
            (Signal::ImageInodes, share(5.0, 50_000)),
        ];
        Self {
            hard: Thresholds(hard.into()),
            soft: Thresholds::default(),
            soft_grace_periods: GracePeriods::default(),
            max_pod_grace_seconds: 0,
            minimum_reclaim: MinimumReclaim::default(),
            pressure_transition_period: Duration::from_secs(300),
        }
    }
}

impl EvictionSettings {
    pub(crate) fn check(&self) -> Result<(), String> {
        match self.soft.0.keys().find(|signal| !self.soft_grace_periods.0.contains_key(signal)) {
            Some(signal) => {
                Err(format!("a grace period must be given for the soft eviction threshold {}", signal.name()))
            }
            None => Ok(()),
        }
    }

    /// How much of `capacity` a hard threshold keeps from being allocated.
    pub(crate) fn margin(&self, signal: Signal, capacity: i64) -> i64 {
        self.hard.0.get(&signal).map_or(0, |amount| amount.of(capacity))
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Amount {
    Fixed(i64),
    Share { percent: f64, at_most: i64 },
}

impl Amount {
    pub fn of(self, capacity: i64) -> i64 {
        match self {
            Self::Fixed(amount) => amount,
            Self::Share { percent, at_most } => ((capacity as f64 * percent / 100.0) as i64).min(at_most),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let amount = match text.strip_suffix('%') {
            Some(number) => (number.parse().ok().filter(|percent| (0.0..=100.0).contains(percent)))
                .map(|percent| Self::Share { percent, at_most: i64::MAX }),
            None => Quantity::parse(text).ok().filter(|it| !it.is_negative()).map(|it| Self::Fixed(it.value())),
        };
        amount.ok_or_else(|| format!("{text:?} is neither an amount nor a percentage from 0% to 100%"))
    }
}

/// Written as `memory.available<100Mi,nodefs.available<10%`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Thresholds(pub(super) BTreeMap<Signal, Amount>);

impl FromStr for Thresholds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut thresholds = by_signal(text, '<', Amount::parse)?;
        // As upstream, both extremes turn a threshold off.
        thresholds.retain(|_, amount| !matches!(amount, Amount::Share { percent: 0.0 | 100.0, .. }));
        Ok(Self(thresholds))
    }
}

/// Written as `memory.available=1m30s`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GracePeriods(pub(super) BTreeMap<Signal, Duration>);

impl FromStr for GracePeriods {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = |text: &str| {
            let parsed = text.parse::<SignedDuration>().ok().and_then(|it| it.try_into().ok());
            parsed.or((text == "0").then_some(Duration::ZERO)).ok_or(format!("{text:?} is not a duration, as 1m30s is"))
        };
        by_signal(text, '=', duration).map(Self)
    }
}

/// Written as `nodefs.available=1Gi,memory.available=2%`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MinimumReclaim(pub(super) BTreeMap<Signal, Amount>);

impl FromStr for MinimumReclaim {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        by_signal(text, '=', Amount::parse).map(Self)
    }
}

fn by_signal<T>(
    text: &str,
    separator: char,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<BTreeMap<Signal, T>, String> {
    pairs(text, separator)?.into_iter().map(|(name, value)| Ok((Signal::named(name)?, parse(value)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_disk_margin_stops_growing() {
        let margins = [5 << 30, 2 << 40].map(|disk| EvictionSettings::default().margin(Signal::NodeBytes, disk));
        assert_eq!(margins, [512 << 20, 1 << 30]);
    }

    #[test]
    fn thresholds_are_read_as_the_kubelet_writes_them() {
        let hard = "memory.available<1Ki, nodefs.available<12.5%,pid.available<100%".parse().unwrap();
        let settings = EvictionSettings { hard, ..EvictionSettings::default() };
        let margins = [Signal::Memory, Signal::NodeBytes, Signal::Pids].map(|signal| settings.margin(signal, 80));
        assert_eq!(margins, [1024, 10, 0]);
        for text in ["memory.available>1", "memory<1", "pid.available<101%", "pid.available<NaN%", "pid.available<-1"] {
            assert!(text.parse::<Thresholds>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_soft_threshold_needs_a_grace_period() {
        let mut settings = EvictionSettings { soft: "pid.available<9".parse().unwrap(), ..Default::default() };
        assert!(settings.check().is_err());
        settings.soft_grace_periods = "pid.available=1m30s".parse().unwrap();
        assert_eq!((settings.check(), settings.soft_grace_periods.0[&Signal::Pids].as_secs()), (Ok(()), 90));
    }
}
