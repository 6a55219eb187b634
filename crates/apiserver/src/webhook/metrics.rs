//! `apiserver_admission_webhook_*`, under upstream's names and labels.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_metrics::{Histogram, Page};
use parking_lot::Mutex;

use super::Phase;
use super::hook::{Failure, Hook};

const BOUNDS_SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 10.0, 25.0];
/// Webhooks come and go, so a family that reaches this many series starts afresh.
const MAX_SERIES: usize = 4096;

type Family<V> = BTreeMap<Vec<(&'static str, String)>, V>;

#[derive(Default)]
pub struct Metrics(Mutex<Families>);

#[derive(Default)]
struct Families {
    durations: Family<Histogram>,
    requests: Family<u64>,
    rejections: Family<u64>,
    failed_open: Family<u64>,
}

fn series<'a, V>(family: &'a mut Family<V>, labels: &[(&'static str, &str)], new: impl FnOnce() -> V) -> &'a mut V {
    let mut key: Vec<_> = labels.iter().map(|(label, value)| (*label, (*value).to_owned())).collect();
    key.sort();
    if family.len() >= MAX_SERIES && !family.contains_key(&key) {
        family.clear();
    }
    family.entry(key).or_insert_with(new)
}

fn borrowed<'a>(labels: &'a [(&'static str, String)]) -> Vec<(&'static str, &'a str)> {
    labels.iter().map(|(label, value)| (*label, value.as_str())).collect()
}

impl Metrics {
    pub(super) fn observe(&self, hook: &Hook, operation: &str, elapsed: Duration, failure: Option<&Failure>) {
        let (code, error_type) = match failure {
            None => (200, None),
            Some(Failure::Call(_)) => (500, Some("calling_webhook_error").filter(|_| !hook.fails_open)),
            Some(Failure::Denied(status)) => (status.code.min(600), Some("no_error")),
            Some(Failure::Other(status)) => (status.code, Some("apiserver_internal_error")),
        };
        let code = code.to_string();
        let (name, operation) = (("name", hook.name.as_str()), ("operation", operation));
        let phase = ("type", if hook.phase == Phase::Mutating { "admit" } else { "validating" });
        let rejected = ("rejected", if error_type.is_some() { "true" } else { "false" });

        let families = &mut *self.0.lock();
        series(&mut families.durations, &[name, operation, phase, rejected], || Histogram::new(BOUNDS_SECONDS))
            .observe(elapsed.as_secs_f64());
        *series(&mut families.requests, &[name, operation, phase, rejected, ("code", &code)], u64::default) += 1;
        if let Some(error_type) = error_type {
            let labels = [name, operation, phase, ("error_type", error_type), ("rejection_code", &code)];
            *series(&mut families.rejections, &labels, u64::default) += 1;
        } else if failure.is_some() {
            *series(&mut families.failed_open, &[name, phase], u64::default) += 1;
        }
    }

    /// Writes nothing until a webhook has been called.
    pub fn write(&self, page: &mut Page) {
        let Families { durations, requests, rejections, failed_open } = &*self.0.lock();
        if durations.is_empty() {
            return;
        }
        page.family("apiserver_admission_webhook_admission_duration_seconds", "histogram", "How long webhooks took.");
        durations.iter().for_each(|(labels, histogram)| page.histogram(&borrowed(labels), histogram));
        let counters = [
            ("apiserver_admission_webhook_request_total", "Calls to webhooks.", requests),
            ("apiserver_admission_webhook_rejection_count", "Requests that a webhook's call ended.", rejections),
            ("apiserver_admission_webhook_fail_open_count", "Failed calls that were ignored.", failed_open),
        ];
        for (name, help, family) in counters {
            page.family(name, "counter", help);
            family.iter().for_each(|(labels, count)| page.sample(&borrowed(labels), count));
        }
    }
}
