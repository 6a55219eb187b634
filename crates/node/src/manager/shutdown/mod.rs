//! Holds up the machine's shutdown until the pods have stopped, the least important first.

mod bus;
mod logind;
mod wire;

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use keelson_client::Resource;
use keelson_reconcile::{Backoff, ObjectRef};
use tokio::time::{sleep, timeout};

use self::logind::Logind;
use crate::context::Context;
use crate::lifecycle::settings::ShutdownPeriod;
use crate::worker::{Eviction, SHORTEST_GRACE};

const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

/// Listens to logind for as long as the node runs, if it has been given time for a shutdown.
pub async fn guard(context: &Context) {
    let mut periods = context.config.pods.shutdown_periods.clone();
    periods.sort_by_key(|period| period.priority);
    let total = periods.iter().fold(Duration::ZERO, |total, period| total.saturating_add(period.grace));
    let mut failures = 0;
    while !total.is_zero() {
        let Err(error) = listen(context, &periods, total, &mut failures).await;
        if failures == 0 {
            tracing::warn!("cannot hold up a shutdown through logind, still trying: {error}");
        }
        failures += 1;
        sleep(RETRY.delay(failures)).await;
    }
}

async fn listen(
    context: &Context,
    periods: &[ShutdownPeriod],
    total: Duration,
    failures: &mut u32,
) -> io::Result<std::convert::Infallible> {
    let mut logind = Logind::connect().await?;
    if let Err(error) = logind.allow_delay(total).await {
        tracing::warn!("a shutdown may not wait the {total:?} that pods are to get: {error}");
    }
    loop {
        let lock = logind.inhibit().await?;
        *failures = 0;
        logind.until_shutting_down(true).await?;
        announce(context, true);
        stop_pods(context, periods).await;
        drop(lock);
        logind.until_shutting_down(false).await?;
        announce(context, false);
    }
}

fn announce(context: &Context, shutting_down: bool) {
    context.shutting_down.store(shutting_down, Ordering::Relaxed);
    context.status_due.notify_one();
    let (name, what) = (&context.config.name, if shutting_down { "event" } else { "cancellation" });
    let message = format!("Shutdown manager detected shutdown {what}");
    context.recorder.normal(ObjectRef::new(&Resource::NODES, "", name, name), "Shutdown", message);
}

async fn stop_pods(context: &Context, periods: &[ShutdownPeriod]) {
    for (stage, period) in periods.iter().enumerate() {
        let eviction = Eviction {
            reason: "Terminated",
            message: "Pod was terminated in response to imminent node shutdown.".to_owned(),
            grace: Some(period.grace),
            disruption: true,
        };
        let snapshots = context.snapshots();
        let due = snapshots.iter().filter(|it| it.holds_resources && stage_of(it.pod.needs.priority, periods) <= stage);
        let stops = due.map(|it| context.evict(&it.pod.metadata.uid, eviction.clone()));
        // A pod that cannot be stopped must not take the time of those after it.
        let _ = timeout(period.grace.saturating_add(SHORTEST_GRACE), join_all(stops)).await;
    }
}

/// The last of the ascending `periods` that `priority` reaches, or else the first.
fn stage_of(priority: i32, periods: &[ShutdownPeriod]) -> usize {
    periods.iter().rposition(|period| period.priority <= priority).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn critical_pods_get_the_end_of_the_time() {
        let periods = ShutdownPeriod::two_stages(Duration::from_secs(30), Duration::from_secs(10));
        let grace = |priority| periods[stage_of(priority, &periods)].grace.as_secs();
        assert_eq!([-5, 0, 1_999_999_999, 2_000_000_000, 2_000_001_000].map(grace), [20, 20, 20, 10, 10]);
    }
}
