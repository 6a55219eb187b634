//! What sandboxes and their containers use.

use super::State;
use super::container::Container;
use super::sandbox::Sandbox;
use crate::usage::{ContainerStats, SandboxStats, disk_usage};

/// What ends while it is being read is left out. Blocks.
pub fn collect(state: &State, disk: bool) -> Vec<SandboxStats> {
    let sandboxes: Vec<_> = state.sandboxes.lock().values().cloned().collect();
    sandboxes.iter().filter_map(|sandbox| of_sandbox(state, sandbox, disk)).collect()
}

fn of_sandbox(state: &State, sandbox: &Sandbox, disk: bool) -> Option<SandboxStats> {
    let shim = sandbox.shim_pid()?;
    let containers = state.containers_of(Some(&sandbox.id));
    let running = containers.iter().filter(|container| container.is_running());
    Some(SandboxStats {
        id: sandbox.id.clone(),
        pod_uid: sandbox.record.config.metadata.uid.clone(),
        usage: sandbox.record.cgroup.usage().ok()?,
        network_pid: shim.as_raw_pid().try_into().ok(),
        containers: running.filter_map(|container| of_container(container, disk)).collect(),
    })
}

fn of_container(container: &Container, disk: bool) -> Option<ContainerStats> {
    Some(ContainerStats {
        id: container.id.clone(),
        name: container.name().to_owned(),
        usage: container.cgroup().usage().ok()?,
        writable_layer: disk.then(|| disk_usage(&container.sandbox.dir.join(&container.id).join("upper"))),
    })
}
