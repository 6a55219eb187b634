//! Resizing a pod in place: whether there is room, and changing its cgroups in a safe order.

use keelson_rules::Resources;
use serde_json::Value;

use super::limits::Rules;
use super::requirements;
use crate::admission::shortage;
use crate::context::Context;
use crate::pod::Pod;
use crate::pod::status::Waiting;
use crate::registration::NodeRecord;

const RESIZABLE: [&str; 2] = ["cpu", "memory"];

/// A running container whose limits are to change.
pub struct Change {
    pub index: usize,
    /// The runtime's id.
    pub id: String,
    /// Its `resources` that are in force.
    pub from: Value,
}

/// Why a pod cannot have what it wants instead of what it was allocated: `Infeasible` for good, or `Deferred` until
/// some of the `others` make room.
pub fn objection<'a>(
    wanted: &Pod,
    allocated: &Pod,
    node: &NodeRecord,
    others: impl Iterator<Item = &'a Pod>,
) -> Option<Waiting> {
    let (allocatable, requests) = (node.allocatable(), &wanted.needs.requests);
    // Giving back is always possible, even on a node that is overcommitted.
    let growing = || RESIZABLE.into_iter().filter(|name| requests.get(name) > allocated.needs.requests.get(name));
    if let Some(name) = growing().find(|name| requests.get(name) > allocatable.get(name)) {
        let figures = format!("requested: {}, capacity: {}", requests.get(name), allocatable.get(name));
        return Some(Waiting::new("Infeasible", format!("Node didn't have enough capacity: {name}, {figures}")));
    }
    let mut used = Resources::default();
    others.for_each(|other| used.add(&other.needs.requests));
    let name = growing().find(|name| requests.get(name) > allocatable.get(name).saturating_sub(used.get(name)))?;
    Some(Waiting::new("Deferred", shortage(name, requests, &used, &allocatable)))
}

/// Brings the pod's cgroup, last set for `before`, and the changed containers to what `pod` asks. It can be repeated.
///
/// The pod's limits rise before its containers' and fall after them, so that no container has more than its pod.
pub async fn apply(
    context: &Context,
    pod: &Pod,
    before: &Pod,
    sandbox: &str,
    changes: &[Change],
) -> Result<(), String> {
    let (rules, runtime) = (Rules::of(context), &context.runtime);
    let (old, new) = (rules.pod(before), rules.pod(pod));
    let step = |change: &Change| {
        let spec = pod.container(change.index);
        let from = rules.container(before, &requirements(&change.from)).memory_limit_bytes;
        Step { name: &spec.name, id: change.id.clone(), from, to: rules.container(pod, &requirements(&spec.resources)) }
    };
    let mut steps: Vec<_> = changes.iter().map(step).collect();
    let pod_limit = new.memory_limit_bytes.filter(|_| falls(old.memory_limit_bytes, new.memory_limit_bytes));
    check_memory(context, sandbox, pod_limit, &steps).await?;

    let pod_failed = |error| format!("cannot resize the pod's cgroup: {error}");
    let widest = widest(&old, &new);
    if widest != old {
        runtime.update_sandbox(sandbox, widest.clone()).await.map_err(pod_failed)?;
    }
    // Memory is given up before it is handed out.
    steps.sort_by_key(|step| !step.lowers_memory());
    for Step { name, id, to, .. } in steps {
        runtime
            .update_container(&id, to)
            .await
            .map_err(|error| format!("cannot resize container {name:?}: {error}"))?;
    }
    if widest != new || widest == old {
        runtime.update_sandbox(sandbox, new).await.map_err(pod_failed)?;
    }
    Ok(())
}

struct Step<'a> {
    name: &'a str,
    id: String,
    /// The memory limit in force.
    from: Option<u64>,
    to: keelson_runtime::Resources,
}

impl Step<'_> {
    fn lowers_memory(&self) -> bool {
        falls(self.from, self.to.memory_limit_bytes)
    }
}

fn falls(from: Option<u64>, to: Option<u64>) -> bool {
    to.unwrap_or(u64::MAX) < from.unwrap_or(u64::MAX)
}

/// `new`, but with each limit that falls left as it was.
fn widest(old: &keelson_runtime::Resources, new: &keelson_runtime::Resources) -> keelson_runtime::Resources {
    let higher = |old, new| if falls(old, new) { old } else { new };
    keelson_runtime::Resources {
        cpu_quota_micros: higher(old.cpu_quota_micros, new.cpu_quota_micros),
        memory_limit_bytes: higher(old.memory_limit_bytes, new.memory_limit_bytes),
        ..new.clone()
    }
}

/// Refuses to lower a memory limit below what is in use, which would get a process killed.
async fn check_memory(context: &Context, sandbox: &str, pod: Option<u64>, steps: &[Step<'_>]) -> Result<(), String> {
    if pod.is_none() && !steps.iter().any(Step::lowers_memory) {
        return Ok(());
    }
    let refuse = |why: String| format!("cannot decrease memory limits: {why}");
    let all = context.runtime.stats(false).await.map_err(|error| refuse(error.to_string()))?;
    let Some(stats) = all.iter().find(|stats| stats.id == sandbox) else {
        return Err(refuse("missing pod memory usage".to_owned()));
    };
    let containers = steps.iter().filter(|step| step.lowers_memory()).filter_map(|step| {
        let found = stats.containers.iter().find(|container| container.id == step.id)?;
        Some((format!("container {:?}", step.name), step.to.memory_limit_bytes?, found.usage.working_set_bytes))
    });
    let limits =
        pod.map(|limit| ("pod".to_owned(), limit, stats.usage.working_set_bytes)).into_iter().chain(containers);
    let faults: Vec<_> = (limits.filter(|(_, limit, used)| used >= limit))
        .map(|(whose, limit, used)| {
            format!("attempting to set {whose} memory limit ({limit}) below current usage ({used})")
        })
        .collect();
    if faults.is_empty() { Ok(()) } else { Err(refuse(faults.join(", "))) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_growth_needs_room() {
        let node = NodeRecord { status: json!({"allocatable": {"cpu": "4"}}), ..NodeRecord::default() };
        let asking = |cpu| Pod::example(json!({"containers": [{"resources": {"requests": {"cpu": cpu}}}]}));
        let cases = [
            ("1", "2", "2", None),
            ("1", "3", "2", Some("Deferred")),
            ("1", "5", "0", Some("Infeasible")),
            ("3", "2", "4", None),
        ];
        for (from, to, other, expected) in cases {
            let found = objection(&asking(to), &asking(from), &node, [&asking(other)].into_iter());
            assert_eq!(found.map(|why| why.reason).as_deref(), expected, "{from} to {to} beside {other}");
        }
    }

    #[test]
    fn a_falling_limit_waits_for_the_containers() {
        let limits = |cpu_quota_micros, memory_limit_bytes| keelson_runtime::Resources {
            cpu_quota_micros,
            memory_limit_bytes,
            ..Default::default()
        };
        assert_eq!(widest(&limits(Some(1), Some(9)), &limits(Some(2), Some(8))), limits(Some(2), Some(9)));
        assert_eq!(widest(&limits(None, Some(1)), &limits(Some(2), Some(1))), limits(None, Some(1)));
    }
}
