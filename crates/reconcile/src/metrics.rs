//! The metrics of this process's work queues and elections, under upstream's names.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use keelson_metrics::{Histogram, Page};
use parking_lot::Mutex;

/// Upstream's bounds, with the rounding that multiplying by ten gave them.
const SECONDS: &[f64] = &[1e-8, 1e-7, 1e-6, 9.999999999999999e-6, 9.999999999999999e-5, 0.001, 0.01, 0.1, 1.0, 10.0];

static QUEUES: Mutex<Vec<(String, Weak<dyn Measured>)>> = Mutex::new(Vec::new());
static LEADING: Mutex<BTreeMap<&'static str, bool>> = Mutex::new(BTreeMap::new());

/// What a queue counts as it runs.
pub(crate) struct Counts {
    pub adds: u64,
    pub retries: u64,
    pub waits: Histogram,
    pub work: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        Self { adds: 0, retries: 0, waits: Histogram::new(SECONDS), work: Histogram::new(SECONDS) }
    }
}

/// The sum of the queues of one name, at the moment of a scrape.
#[derive(Default)]
pub(crate) struct Reading {
    pub counts: Counts,
    pub depth: usize,
    /// How long each key that a worker holds has been held.
    pub held_seconds: Vec<f64>,
}

pub(crate) trait Measured: Send + Sync {
    fn add_to(&self, reading: &mut Reading);
}

/// Reports a queue for as long as it lives. "the ReplicaSet controller" is reported as `replicaset`.
pub(crate) fn register(name: &str, queue: &Arc<dyn Measured>) {
    let name = name.trim_start_matches("the ").trim_end_matches(" controller").replace(' ', "_").to_lowercase();
    let mut queues = QUEUES.lock();
    queues.retain(|(_, queue)| queue.strong_count() > 0);
    queues.push((name, Arc::downgrade(queue)));
}

pub(crate) fn set_leading(lease: &'static str, is_leading: bool) {
    LEADING.lock().insert(lease, is_leading);
}

/// Adds the `workqueue_*` and `leader_election_*` families to a page.
pub fn write_metrics(page: &mut Page) {
    let mut readings: BTreeMap<String, Reading> = BTreeMap::new();
    for (name, queue) in QUEUES.lock().iter().filter_map(|(name, queue)| Some((name, queue.upgrade()?))) {
        queue.add_to(readings.entry(name.clone()).or_default());
    }
    let mut family = |name, kind, help, value: fn(&Reading) -> f64| {
        page.family(name, kind, help);
        readings.iter().for_each(|(name, reading)| page.sample(&[("name", name)], value(reading)));
    };
    family("workqueue_depth", "gauge", "Keys that wait for a worker.", |it| it.depth as f64);
    family("workqueue_adds_total", "counter", "Keys that were queued.", |it| it.counts.adds as f64);
    family("workqueue_retries_total", "counter", "Passes that failed.", |it| it.counts.retries as f64);
    family("workqueue_unfinished_work_seconds", "gauge", "The age of all passes in progress.", |it| {
        it.held_seconds.iter().fold(0.0, |sum, seconds| sum + seconds)
    });
    family("workqueue_longest_running_processor_seconds", "gauge", "The age of the oldest pass in progress.", |it| {
        it.held_seconds.iter().copied().fold(0.0, f64::max)
    });
    page.family("workqueue_queue_duration_seconds", "histogram", "How long keys waited for a worker.");
    readings.iter().for_each(|(name, reading)| page.histogram(&[("name", name)], &reading.counts.waits));
    page.family("workqueue_work_duration_seconds", "histogram", "How long passes took.");
    readings.iter().for_each(|(name, reading)| page.histogram(&[("name", name)], &reading.counts.work));
    page.family("leader_election_master_status", "gauge", "Whether this process is the one that acts.");
    LEADING.lock().iter().for_each(|(name, is_leading)| page.sample(&[("name", name)], u8::from(*is_leading)));
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::WorkQueue;

    #[tokio::test(start_paused = true)]
    async fn a_queue_reports_its_waits_work_and_failures() {
        let queue = WorkQueue::default();
        queue.measure_as("the Measured controller");
        [1, 1, 2, 3, 4].into_iter().for_each(|key| queue.add(key));
        tokio::time::advance(Duration::from_secs(1)).await;
        let [failing, ..] = [queue.next().await, queue.next().await, queue.next().await];
        tokio::time::advance(Duration::from_secs(2)).await;
        queue.failed(failing);
        let mut page = Page::default();
        write_metrics(&mut page);
        let text = String::from(page);
        #[rustfmt::skip]
        let expected = [
            ("depth", 1), ("adds_total", 4), ("retries_total", 1), ("unfinished_work_seconds", 4),
            ("longest_running_processor_seconds", 2), ("queue_duration_seconds_sum", 3), ("work_duration_seconds_sum", 2),
        ];
        for (family, value) in expected {
            assert!(text.contains(&format!("workqueue_{family}{{name=\"measured\"}} {value}\n")), "{family}: {text}");
        }
        assert!(text.contains(r#"le="9.999999999999999e-06""#), "{text}");
    }
}
