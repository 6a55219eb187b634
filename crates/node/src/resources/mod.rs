//! How the machine is shared among pods: what is set aside, and the cgroup limits that follow from each spec.

mod groups;
mod limits;
pub mod resize;
mod settings;

use keelson_rules::{QosClass, Requirements};
use keelson_runtime::Qos;
use serde::Deserialize;
use serde_json::Value;

pub use self::groups::keep_group_limits;
use self::limits::Rules;
pub use self::settings::{MemoryReservation, Reserved, ResourceSettings, pairs};
use crate::context::Context;
use crate::pod::Pod;

/// The priority of `system-cluster-critical`.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// Which group a pod's cgroup belongs in.
pub fn qos(pod: &Pod) -> Qos {
    match pod.needs.qos_class {
        QosClass::Guaranteed => Qos::Guaranteed,
        QosClass::Burstable => Qos::Burstable,
        QosClass::BestEffort => Qos::BestEffort,
    }
}

/// The limits on all of a pod's containers together.
pub fn pod_limits(context: &Context, pod: &Pod) -> keelson_runtime::Resources {
    Rules::of(context).pod(pod)
}

/// The limits on the container at `index`.
pub fn container_limits(context: &Context, pod: &Pod, index: usize) -> keelson_runtime::Resources {
    Rules::of(context).container(pod, &requirements(&pod.container(index).resources))
}

/// How soon the kernel kills the container at `index` when the machine runs out of memory.
pub fn oom_score_adj(context: &Context, pod: &Pod, index: usize) -> i32 {
    limits::oom_score_adj(pod, index, context.machine.capacity.memory)
}

/// Whether the node never evicts the pod, and makes room for it.
pub fn is_critical(pod: &Pod) -> bool {
    pod.is_static() || pod.needs.priority >= CRITICAL_PRIORITY
}

/// Reads a `resources` field, which may be absent.
pub fn requirements(written: &Value) -> Requirements {
    Requirements::deserialize(written).unwrap_or_default()
}
