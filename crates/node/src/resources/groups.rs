//! Keeps the limits on all pods, and on each class of service, in step with the pods that run.

use std::io;
use std::time::Duration;

use super::limits::Rules;
use crate::context::{Context, blocking};

/// Lets a burst of new pods be counted once.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(10);

pub async fn keep_group_limits(context: &Context) {
    let mut in_force = None;
    loop {
        let snapshots = context.snapshots();
        let limits = Rules::of(context).groups(snapshots.iter().filter(|it| it.holds_resources).map(|it| &*it.pod));
        snapshots.into_iter().for_each(|snapshot| crate::eviction::watch(context, &snapshot.pod));
        if in_force.take().as_ref() != Some(&limits) {
            let (cgroups, limits) = (context.runtime.cgroups(), limits.clone());
            if let Err(error) = blocking(move || cgroups.limit_groups(limits).map_err(io::Error::other)).await {
                tracing::warn!("cannot limit the pods' cgroup, still trying: {error}");
                tokio::time::sleep(RETRY).await;
                continue;
            }
        }
        in_force = Some(limits);
        context.pods_changed.notified().await;
        tokio::time::sleep(PAUSE).await;
    }
}
