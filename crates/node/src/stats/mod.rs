//! What the node, its pods and their containers use, in the kubelet's three formats. Measured only when asked for.

mod prometheus;
mod summary;
mod traffic;

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use keelson_runtime::{ContainerStats, SandboxStats, Usage};
use parking_lot::Mutex;

pub use self::prometheus::{cadvisor_metrics, resource_metrics};
pub use self::summary::summary;
use crate::context::{Context, blocking};
use crate::pod::Pod;
use crate::pod::status::{ContainerStatus, PodStatus};

/// A rate over less than this would mostly be noise.
const SHORTEST_WINDOW_SECONDS: f64 = 1.0;

/// One look at everything.
struct Reading {
    at: Timestamp,
    booted: Timestamp,
    machine: Usage,
    /// In the order of their names.
    pods: Vec<PodReading>,
}

struct PodReading {
    pod: Arc<Pod>,
    status: Arc<PodStatus>,
    stats: SandboxStats,
}

impl Reading {
    async fn take(context: &Context, disk: bool) -> Result<Self, String> {
        let sandboxes = context.runtime.stats(disk).await.map_err(|error| error.to_string())?;
        let machine = blocking(|| keelson_runtime::machine_usage().map_err(std::io::Error::other));
        let machine = machine.await.map_err(|error| error.to_string())?;
        let (at, workers) = (Timestamp::now(), context.workers.lock());
        let of_pod = |stats: SandboxStats| {
            let snapshot = workers.get(&stats.pod_uid)?.snapshot.borrow();
            Some(PodReading { pod: snapshot.pod.clone(), status: snapshot.status.clone(), stats })
        };
        let mut pods: Vec<_> = sandboxes.into_iter().filter_map(of_pod).collect();
        pods.sort_by_key(|reading| (reading.pod.metadata.namespace.clone(), reading.pod.metadata.name.clone()));
        Ok(Self { at, booted: boot_time(), machine, pods })
    }
}

fn boot_time() -> Timestamp {
    let counters = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let seconds = counters.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok());
    Timestamp::from_second(seconds.unwrap_or(0)).unwrap_or_default()
}

impl PodReading {
    /// Each container that the pod's status shows as running, with its start.
    fn containers(&self) -> impl Iterator<Item = (&ContainerStats, &ContainerStatus, Timestamp)> {
        self.stats.containers.iter().filter_map(|stats| {
            let status =
                self.status.container(&stats.name).filter(|status| status.container_id.ends_with(&stats.id))?;
            Some((stats, status, status.state.running.as_ref()?.started_at?))
        })
    }
}

/// The CPU counters of an earlier summary, from which the next one works out rates.
#[derive(Default)]
pub struct Sampler(Mutex<Counters>);

#[derive(Default)]
struct Counters(HashMap<String, (Timestamp, u64)>);

impl Counters {
    /// The cores in use, in billionths, since the `earlier` counters or else since `start`. Remembers what it needs.
    fn rate(&mut self, earlier: &Self, key: &str, start: Timestamp, (now, nanos): (Timestamp, u64)) -> u64 {
        let (since, before) = earlier.0.get(key).copied().unwrap_or((start, 0));
        let seconds = now.duration_since(since).as_secs_f64();
        let kept = if seconds < SHORTEST_WINDOW_SECONDS { (since, before) } else { (now, nanos) };
        self.0.insert(key.to_owned(), kept);
        if seconds > 0.0 { (nanos.saturating_sub(before) as f64 / seconds) as u64 } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_runs_from_the_last_reading_that_was_worth_keeping() {
        let at = |millis| Timestamp::from_millisecond(millis).unwrap();
        let mut counters = Counters::default();
        let rates = [(10_000, 1_000), (12_000, 3_000), (12_500, 3_000), (14_000, 3_400)].map(|(millis, nanos)| {
            let earlier = std::mem::take(&mut counters);
            counters.rate(&earlier, "a", at(0), (at(millis), nanos))
        });
        assert_eq!(rates, [100, 1000, 0, 200]);
    }
}
