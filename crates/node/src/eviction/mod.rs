//! Evicts pods when the machine runs short, or when they take more disk space than their limits.
//!
//! The kernel has no event for a filling disk, so this polls: a few counters, and seldom while all is well.

mod choice;
mod footprint;
mod monitor;
mod settings;
mod signal;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::choice::Meter;
use self::monitor::{IMMEDIATELY, Monitor, Shortage, Verdict};
pub use self::settings::{EvictionSettings, GracePeriods, MinimumReclaim, Thresholds};
use self::signal::Gauges;
pub use self::signal::{Pressure, Signal};
use crate::context::{Context, blocking};
use crate::pod::Pod;
use crate::registration::node_reference;
use crate::resources::is_critical;
use crate::worker::Eviction;

const CALM_INTERVAL: Duration = Duration::from_secs(10);
const TENSE_INTERVAL: Duration = Duration::from_secs(1);
/// The bounds on the time between two measurements of the pods that have storage limits.
const STORAGE_INTERVALS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
/// Within them, measuring takes one part in this many of the time.
const STORAGE_DUTY: u32 = 500;
/// How long past its grace period an evicted pod may hold up the next.
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(30);

/// What eviction shares with the rest of the node.
#[derive(Default)]
pub struct Pressures {
    conditions: Mutex<BTreeSet<Pressure>>,
    storage_limited: Notify,
}

impl Pressures {
    /// The conditions that hold.
    pub fn current(&self) -> BTreeSet<Pressure> {
        self.conditions.lock().clone()
    }
}

/// Has a pod's storage limits enforced, if it has any.
pub fn watch(context: &Context, pod: &Pod) {
    if has_storage_limit(context, pod) {
        context.pressures.storage_limited.notify_one();
    }
}

fn has_storage_limit(context: &Context, pod: &Pod) -> bool {
    choice::has_storage_limit(&context.pod_dir(&pod.metadata.uid), pod)
}

pub async fn run(context: &Arc<Context>) {
    tokio::join!(relieve_pressure(context), enforce_storage_limits(context));
}

async fn relieve_pressure(context: &Arc<Context>) {
    let gauges = Gauges::new(&context.machine, &context.pods_dir);
    let mut watcher = Watcher { context, gauges, monitor: Monitor::new(&context.config.eviction) };
    loop {
        let verdict = watcher.look().await;
        let pause = match verdict.shortages.first() {
            Some(shortage) if watcher.relieve(*shortage).await => Duration::ZERO,
            // With nothing to evict there is no hurry.
            Some(_) => CALM_INTERVAL,
            None if verdict.is_tense => TENSE_INTERVAL,
            None => CALM_INTERVAL,
        };
        sleep(pause).await;
    }
}

struct Watcher<'a> {
    context: &'a Arc<Context>,
    gauges: Gauges,
    monitor: Monitor,
}

impl Watcher<'_> {
    /// Reads the levels, and has the Node's conditions follow.
    async fn look(&mut self) -> Verdict {
        let context = self.context;
        if self.gauges.images_dir.is_none() {
            let found = timeout(CALM_INTERVAL, context.runtime.image_filesystem()).await;
            self.gauges.images_dir = found.ok().and_then(Result::ok).map(|disk| disk.path);
        }
        let (gauges, cgroups) = (self.gauges.clone(), context.runtime.cgroups());
        let levels = blocking(move || Ok(gauges.read(&cgroups))).await.unwrap_or_default();
        let verdict = self.monitor.observe(&levels, Instant::now());
        let before = std::mem::replace(&mut *context.pressures.conditions.lock(), verdict.conditions.clone());
        for changed in before.symmetric_difference(&verdict.conditions) {
            let reason = format!("Node{}", changed.wording(verdict.conditions.contains(changed)).0);
            let message = format!("Node {} status is now: {reason}", context.config.name);
            context.recorder.normal(node_reference(context), &reason, message);
            context.status_due.notify_one();
        }
        verdict
    }

    /// Frees what the node itself can, and failing that evicts one pod. Returns whether that got anywhere.
    async fn relieve(&mut self, mut shortage: Shortage) -> bool {
        let (context, signal) = (self.context, shortage.signal);
        let attempt = format!("Attempting to reclaim {}", signal.resource());
        context.recorder.warning(node_reference(context), "EvictionThresholdMet", attempt);
        let is_disk = signal.pressure() == Pressure::Disk;
        let meter = Meter { signal, has_image_disk: self.gauges.has_image_disk() };
        if is_disk && (!meter.has_image_disk || matches!(signal, Signal::ImageBytes | Signal::ImageInodes)) {
            crate::images::reclaim(context).await;
            match self.look().await.shortages.into_iter().find(|still| still.signal == signal) {
                Some(still) => shortage = still,
                None => return true,
            }
        }
        let pods = evictable(context);
        if pods.is_empty() {
            return false;
        }
        let footprints = measure(context, pods, is_disk).await;
        let Some(victim) = meter.victim(&footprints) else { return false };
        evict(context, &victim.pod, meter.explain(&shortage, victim), shortage.pod_grace, true).await;
        // The kernel takes a moment to count what was freed.
        sleep(TENSE_INTERVAL).await;
        true
    }
}

async fn enforce_storage_limits(context: &Context) {
    let [shortest, longest] = STORAGE_INTERVALS;
    let mut pause = shortest;
    loop {
        sleep(pause).await;
        let mut pods = evictable(context);
        pods.retain(|pod| has_storage_limit(context, pod));
        if pods.is_empty() {
            context.pressures.storage_limited.notified().await;
            pause = shortest;
            continue;
        }
        let started = Instant::now();
        let footprints = measure(context, pods, true).await;
        pause = started.elapsed().saturating_mul(STORAGE_DUTY).clamp(shortest, longest);
        let offenders = footprints.iter().filter_map(|it| Some((&it.pod, choice::broken_storage_limit(it)?)));
        // The fault is the pod's own, so it is no disruption.
        join_all(offenders.map(|(pod, message)| evict(context, pod, message, IMMEDIATELY, false))).await;
    }
}

fn evictable(context: &Context) -> Vec<Arc<Pod>> {
    let active = context.snapshots().into_iter().filter(|snapshot| snapshot.holds_resources);
    active.map(|snapshot| snapshot.pod).filter(|pod| !is_critical(pod)).collect()
}

async fn measure(context: &Context, pods: Vec<Arc<Pod>>, disk: bool) -> Vec<footprint::Footprint> {
    let measured = footprint::measure(context, pods, disk).await;
    measured.inspect_err(|error| tracing::warn!("cannot measure pods for eviction: {error}")).unwrap_or_default()
}

async fn evict(context: &Context, pod: &Pod, message: String, grace: Duration, disruption: bool) {
    tracing::warn!("evicting pod {}: {}", pod.metadata.key(), message.trim_end());
    let eviction = Eviction { reason: "Evicted", message, grace: Some(grace), disruption };
    // A pod that does not go stays marked for it.
    let _ = timeout(grace.saturating_add(CLEAN_UP_TIMEOUT), context.evict(&pod.metadata.uid, eviction)).await;
}
