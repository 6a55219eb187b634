//! The table of pods.

use keelson_primitives::JsonExt;
use keelson_primitives::time::Timestamp;
use serde_json::Value;

use super::{has_ended, is_sidecar};
use crate::{Column, table};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::text("Ready", "Ready containers, out of those that keep running.", ready),
    Column::text("Status", "The state of the pod and its containers, in a word.", status),
    Column::timed("Restarts", "How often its containers restarted, and when last.", restarts),
    Column::AGE,
    Column::string_or("IP", "The pod's address.", "status.podIP", "<none>").wide(),
    Column::string_or("Node", "The node that it is assigned to.", "spec.nodeName", "<none>").wide(),
    Column::string_or(
        "Nominated Node",
        "The node where room is being made for it.",
        "status.nominatedNodeName",
        "<none>",
    )
    .wide(),
    Column::text("Readiness Gates", "Readiness gates that are open, out of all.", readiness_gates).wide(),
];

fn is_sidecar_status(pod: &Value, status: &Value) -> bool {
    pod.items_at("spec.initContainers").iter().any(|c| c.at("name") == status.at("name") && is_sidecar(c))
}

/// The index of the init container that the pod is waiting for.
fn pending_init_container(pod: &Value) -> Option<usize> {
    pod.items_at("status.initContainerStatuses").iter().position(|status| {
        status.i64_at("state.terminated.exitCode") != Some(0)
            && !(status.bool_at("started") && is_sidecar_status(pod, status))
    })
}

/// The statuses of the init containers that have been reached, and of the others once those are done.
fn reached(pod: &Value) -> (&[Value], &[Value]) {
    let (init, main) = (pod.items_at("status.initContainerStatuses"), pod.items_at("status.containerStatuses"));
    match pending_init_container(pod) {
        None => (init, main),
        Some(index) => (&init[..=index], if table::is_true(pod, "Initialized") { main } else { &[] }),
    }
}

fn is_serving(status: &Value) -> bool {
    status.bool_at("ready") && status.has("state.running")
}

/// Why a container is not running, if it says.
fn stop_reason(status: &Value) -> Option<String> {
    if let Some(reason) =
        ["state.waiting.reason", "state.terminated.reason"].iter().find_map(|path| status.at(path).as_str())
    {
        return Some(reason.to_owned());
    }
    let ended = status.opt_at("state.terminated")?;
    Some(
        ended
            .i64_at("signal")
            .map_or_else(|| format!("ExitCode:{}", ended.int_at("exitCode")), |n| format!("Signal:{n}")),
    )
}

fn ready(pod: &Value) -> String {
    let (init, main) = reached(pod);
    let sidecars = init.iter().filter(|s| s.bool_at("started") && s.bool_at("ready") && is_sidecar_status(pod, s));
    let total = pod.items_at("spec.containers").len()
        + pod.items_at("spec.initContainers").iter().filter(|c| is_sidecar(c)).count();
    format!("{}/{total}", sidecars.count() + main.iter().filter(|status| is_serving(status)).count())
}

fn status(pod: &Value) -> String {
    if pod.has("metadata.deletionTimestamp") {
        if pod.str_at("status.reason") == "NodeLost" {
            return "Unknown".to_owned();
        } else if !has_ended(pod) {
            return "Terminating".to_owned();
        }
    }
    let (init, main) = reached(pod);
    let initializing = || {
        let index = pending_init_container(pod)?;
        let reason = stop_reason(&init[index]).filter(|reason| reason != "PodInitializing");
        Some(format!(
            "Init:{}",
            reason.unwrap_or_else(|| format!("{index}/{}", pod.items_at("spec.initContainers").len()))
        ))
    };
    let gated = table::condition(pod, "PodScheduled").str_at("reason") == "SchedulingGated";
    let of_pod = || {
        if gated {
            "SchedulingGated".to_owned()
        } else {
            table::or(pod.str_at("status.reason"), pod.str_at("status.phase"))
        }
    };
    let reason = main.iter().find_map(stop_reason).or_else(initializing).unwrap_or_else(of_pod);
    if reason != "Completed" {
        return reason;
    }
    // One container that completed does not speak for the others.
    let serving = main.iter().any(is_serving);
    let failure = main.iter().filter(|status| status.int_at("state.terminated.exitCode") != 0).find_map(stop_reason);
    match failure {
        _ if serving && table::is_true(pod, "Ready") => "Running".to_owned(),
        Some(failure) => failure,
        None if serving => "NotReady".to_owned(),
        None => reason,
    }
}

fn restarts(pod: &Value, now: Timestamp) -> String {
    let (init, main) = reached(pod);
    let initializing = pending_init_container(pod).is_some() && !table::is_true(pod, "Initialized");
    let counted = init.iter().filter(|status| initializing || is_sidecar_status(pod, status)).chain(main);
    let count: i64 = counted.clone().map(|status| status.int_at("restartCount")).sum();
    // Times in normal form sort as text.
    let last = counted.filter_map(|s| s.opt_at("lastState.terminated.finishedAt")).max_by_key(|time| time.as_str());
    match last {
        Some(time) if count != 0 => format!("{count} ({} ago)", table::age(time, now)),
        _ => count.to_string(),
    }
}

fn readiness_gates(pod: &Value) -> String {
    match pod.items_at("spec.readinessGates") {
        [] => "<none>".to_owned(),
        gates => format!(
            "{}/{}",
            gates.iter().filter(|gate| table::is_true(pod, gate.str_at("conditionType"))).count(),
            gates.len()
        ),
    }
}
