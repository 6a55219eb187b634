//! Rebuilds a pod's state from its status and from what the runtime reports, at start and as things happen.

use jiff::Timestamp;
use keelson_runtime::{ContainerState, ContainerStatus, Reference, User};
use serde_json::{Value, json};

use super::report::{restarted_with_all, vanished};
use super::state::{Health, Instance, Memo, Slot};
use crate::pod::Pod;
use crate::pod::allocation::Allocation;
use crate::pod::spec::Container;
use crate::pod::status::{self, Terminated};

/// What the API remembers of a container, on the assumption that the runtime has forgotten it.
pub fn remembered(spec: &Container, status: Option<&status::ContainerStatus>, now: Timestamp) -> Slot {
    let Some(status) = status.filter(|status| !status.container_id.is_empty()) else { return Slot::default() };
    let last = status.last_state.terminated.clone();
    let (exit, previous) = match (&status.state.terminated, last) {
        (Some(exit), last) => (exit.clone(), last),
        (None, Some(last)) if status.awaits_restart() => (last, None),
        (None, last) => {
            let started_at = status.state.running.as_ref().and_then(|running| running.started_at);
            let container_id = status.container_id.clone();
            (Terminated { started_at, finished_at: Some(now), container_id, ..vanished() }, last)
        }
    };
    let current = Instance {
        id: status.container_id.clone(),
        attempt: status.restart_count,
        started_at: exit.started_at,
        exit: Some(exit),
        image: status.image.clone(),
        image_id: status.image_id.clone(),
        user: status.user.clone(),
        memo: Memo { image: spec.image.clone(), resources: status.resources.clone(), ..Memo::default() },
        health: match (status.ready, status.started, &status.state.running) {
            (true, ..) => Health::Ready,
            (_, true, _) => Health::Started,
            (.., Some(_)) => Health::Starting,
            _ => Health::Hooked,
        },
        ..Instance::default()
    };
    Slot { current: Some(current), previous, ..Slot::default() }
}

/// The resources that a pod was admitted with, if it has not been resized since.
pub fn allocation(pod: &Pod, containers: &[ContainerStatus]) -> Allocation {
    let mut allocation = pod.allocation();
    if !allocation.pod.is_null() && !pod.status.resources.is_null() {
        allocation.pod = pod.status.resources.clone();
    }
    for (name, resources) in &mut allocation.containers {
        let latest = containers.iter().filter(|it| it.name == *name).max_by_key(|it| it.attempt);
        if let Some(memo) = latest.and_then(memo) {
            *resources = memo.resources;
        }
    }
    allocation
}

fn memo(status: &ContainerStatus) -> Option<Memo> {
    serde_json::from_str(status.annotations.get(Memo::ANNOTATION)?).ok()
}

/// A container as the runtime named `runtime` reports it.
pub fn instance(runtime: &str, status: ContainerStatus) -> Instance {
    let memo = memo(&status).unwrap_or_default();
    let id = format!("{runtime}://{}", status.id);
    let exit = match status.state {
        ContainerState::Exited(exit) => Some(Terminated {
            exit_code: exit.code,
            reason: exit.reason,
            message: exit.message,
            started_at: status.started_at,
            finished_at: Some(exit.finished_at),
            container_id: id.clone(),
        }),
        ContainerState::Created | ContainerState::Running => None,
    };
    let mut user = json!({"linux": {"uid": status.user.uid, "gid": status.user.gid}});
    if status.user == User::UNKNOWN {
        user = Value::Null;
    } else if !status.user.groups.is_empty() {
        user["linux"]["supplementalGroups"] = status.user.groups.into();
    }
    Instance {
        id,
        sandbox: status.sandbox,
        attempt: status.attempt,
        started_at: status.started_at,
        exit,
        // The runtime was given the image's id, so it does not know which name was meant.
        image: Reference::parse(&memo.image).map_or(status.image, |name| name.to_string()),
        image_id: status.image_ref,
        user,
        memo,
        health: Health::Hooked,
        ..Instance::default()
    }
}

/// Takes in the runtime's first word on a container, which overrides what was `remembered`. Oldest first.
pub fn adopt(slot: &mut Slot, seen: Instance) {
    match &mut slot.current {
        Some(current) if current.id == seen.id => *current = Instance { health: current.health.clone(), ..seen },
        Some(current) if current.attempt == seen.attempt + 1 => {
            if slot.previous.as_ref().is_none_or(|known| known.container_id != seen.id) {
                slot.previous = seen.exit;
            }
        }
        _ => drop(observe(slot, seen)),
    }
}

/// Takes in news of a container, which may come late or twice. Returns a run that is now too old to keep.
pub fn observe(slot: &mut Slot, seen: Instance) -> Option<Terminated> {
    match &mut slot.current {
        Some(current) if current.id == seen.id => current.exit = current.exit.take().or(seen.exit),
        Some(current) if current.attempt >= seen.attempt => {}
        _ => {
            slot.setback = None;
            let round = seen.memo.round;
            let replaced = slot.current.replace(seen).and_then(|run| match run.memo.round < round {
                true => run.exit.map(restarted_with_all),
                false => run.exit,
            });
            return std::mem::replace(&mut slot.previous, replaced);
        }
    }
    None
}
