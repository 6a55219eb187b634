//! How often and for how long policies were evaluated.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_metrics::{Histogram, Page};
use parking_lot::Mutex;

use super::Phase;

const BOUNDS_SECONDS: &[f64] = &[0.000_000_5, 0.001, 0.01, 0.1, 1.0];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Labels {
    policy: String,
    binding: String,
    error_type: &'static str,
    /// Empty for a mutation.
    action: &'static str,
}

/// The checks of one phase.
#[derive(Default)]
pub struct Checks(Mutex<BTreeMap<Labels, Histogram>>);

impl Checks {
    pub fn observe(
        &self,
        (policy, binding): (&str, &str),
        error_type: &'static str,
        action: &'static str,
        took: Duration,
    ) {
        let labels = Labels { policy: policy.to_owned(), binding: binding.to_owned(), error_type, action };
        self.0.lock().entry(labels).or_insert_with(|| Histogram::new(BOUNDS_SECONDS)).observe(took.as_secs_f64());
    }

    /// Drops the series of bindings that are gone, so that their number stays bounded.
    pub fn retain(&self, exists: impl Fn(&str) -> bool) {
        self.0.lock().retain(|labels, _| exists(&labels.binding));
    }

    pub fn write(&self, phase: Phase, page: &mut Page) {
        let checks = self.0.lock();
        if checks.is_empty() {
            return;
        }
        let (total, duration) = match phase {
            Phase::Mutating => (
                "apiserver_mutating_admission_policy_check_total",
                "apiserver_mutating_admission_policy_check_duration_seconds",
            ),
            Phase::Validating => (
                "apiserver_validating_admission_policy_check_total",
                "apiserver_validating_admission_policy_check_duration_seconds",
            ),
        };
        page.family(total, "counter", "Checks by admission policies.");
        checks.iter().for_each(|(labels, histogram)| page.sample(&labels.pairs(), histogram.count()));
        page.family(duration, "histogram", "How long those checks took.");
        checks.iter().for_each(|(labels, histogram)| page.histogram(&labels.pairs(), histogram));
    }
}

impl Labels {
    fn pairs(&self) -> Vec<(&str, &str)> {
        let pairs = [
            ("enforcement_action", self.action),
            ("error_type", self.error_type),
            ("policy", &self.policy),
            ("policy_binding", &self.binding),
        ];
        pairs.into_iter().filter(|(_, value)| !value.is_empty()).collect()
    }
}
