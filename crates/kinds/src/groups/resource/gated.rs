//! The fields of this group that belong to a feature gate.

use serde_json::Value;

use crate::Context;

/// The gates that a feature needs, and the dotted paths of its fields. `*` stands for every item or entry.
pub type Feature = (&'static [&'static str], &'static [&'static str]);

const BINDING: &[&str] = &["DRADeviceBindingConditions", "DRAResourceClaimDeviceStatus"];

pub const CLASS: &[Feature] = &[(&["DRAExtendedResource"], &["spec.extendedResourceName"])];

/// Of a claim, or of the `spec` of a template, which has the same shape.
#[rustfmt::skip]
pub const CLAIM: &[Feature] = &[
    (&["DRAPrioritizedList"], &["spec.devices.requests.*.firstAvailable"]),
    (&["DRAAdminAccess"], &["spec.devices.requests.*.exactly.adminAccess", "status.allocation.devices.results.*.adminAccess"]),
    (&["DRADeviceTaints"], &["spec.devices.requests.*.exactly.tolerations", "spec.devices.requests.*.firstAvailable.*.tolerations"]),
    (&["DRAResourceClaimDeviceStatus"], &["status.devices"]),
    (BINDING, &[
        "status.allocation.allocationTimestamp",
        "status.allocation.devices.results.*.bindingConditions",
        "status.allocation.devices.results.*.bindingFailureConditions",
    ]),
    (&["DRAConsumableCapacity"], &[
        "spec.devices.constraints.*.distinctAttribute",
        "spec.devices.requests.*.exactly.capacity",
        "spec.devices.requests.*.firstAvailable.*.capacity",
        "status.allocation.devices.results.*.consumedCapacity",
        "status.allocation.devices.results.*.shareID",
        "status.devices.*.shareID",
    ]),
];

#[rustfmt::skip]
pub const SLICE: &[Feature] = &[
    (&["DRADeviceTaints"], &["spec.devices.*.taints"]),
    (&["DRAPartitionableDevices"], &[
        "spec.sharedCounters", "spec.perDeviceNodeSelection", "spec.devices.*.consumesCounters",
        "spec.devices.*.nodeName", "spec.devices.*.nodeSelector", "spec.devices.*.allNodes",
    ]),
    (BINDING, &["spec.devices.*.bindsToNode", "spec.devices.*.bindingConditions", "spec.devices.*.bindingFailureConditions"]),
    (&["DRAConsumableCapacity"], &["spec.devices.*.allowMultipleAllocations", "spec.devices.*.capacity.*.requestPolicy"]),
    (&["DRANodeAllocatableResources"], &["spec.devices.*.nodeAllocatableResourceMappings"]),
    (&["DRAListTypeAttributes"], &[
        "spec.devices.*.attributes.*.bools", "spec.devices.*.attributes.*.ints",
        "spec.devices.*.attributes.*.strings", "spec.devices.*.attributes.*.versions",
    ]),
];

/// Removes the fields of each feature that is off, unless the old object already uses one of them.
pub fn drop_disabled(features: &[Feature], object: &mut Value, old: &Value, context: Context) {
    for (gates, paths) in features {
        if !gates.iter().all(|gate| context.gates.enabled(gate)) && !paths.iter().any(|path| is_used(old, path)) {
            paths.iter().for_each(|path| remove(object, path));
        }
    }
}

fn is_used(value: &Value, path: &str) -> bool {
    match (path.split_once('.'), value) {
        (Some(("*", rest)), Value::Array(items)) => items.iter().any(|item| is_used(item, rest)),
        (Some(("*", rest)), Value::Object(entries)) => entries.values().any(|entry| is_used(entry, rest)),
        (Some((name, rest)), _) => is_used(&value[name], rest),
        (None, _) => !value[path].is_null(),
    }
}

fn remove(value: &mut Value, path: &str) {
    match (path.split_once('.'), value) {
        (Some(("*", rest)), Value::Array(items)) => items.iter_mut().for_each(|item| remove(item, rest)),
        (Some(("*", rest)), Value::Object(entries)) => entries.values_mut().for_each(|entry| remove(entry, rest)),
        (Some((name, rest)), Value::Object(fields)) => fields.get_mut(name).into_iter().for_each(|it| remove(it, rest)),
        (None, Value::Object(fields)) => _ = fields.remove(path),
        _ => {}
    }
}
