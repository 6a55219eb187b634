//! Dropping the fields of a pod whose feature is off.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{CONTAINER_LISTS, STATUS_LISTS, is_sidecar};
use crate::Context;

/// A gate, the lists to descend through, and the field in their items.
type Gated = (&'static str, &'static [&'static [&'static str]], &'static str);

const IN_SPEC: &[Gated] = &[
    ("PodLevelResources", &[], "resources"),
    ("HostnameOverride", &[], "hostnameOverride"),
    ("GenericWorkload", &[], "schedulingGroup"),
    ("ContainerStopSignals", &[&CONTAINER_LISTS], "lifecycle.stopSignal"),
    ("ContainerRestartRules", &[&CONTAINER_LISTS], "restartPolicyRules"),
    ("EnvFiles", &[&CONTAINER_LISTS, &["env"]], "valueFrom.fileKeyRef"),
    ("ClusterTrustBundleProjection", &[&["volumes"], &["projected.sources"]], "clusterTrustBundle"),
    ("PodCertificateRequest", &[&["volumes"], &["projected.sources"]], "podCertificate"),
    ("MatchLabelKeysInPodTopologySpread", &[&["topologySpreadConstraints"]], "matchLabelKeys"),
];

const IN_STATUS: &[Gated] = &[
    ("DRAExtendedResource", &[], "extendedResourceClaimStatus"),
    ("DRANodeAllocatableResources", &[], "nodeAllocatableResourceClaimStatuses"),
    ("InPlacePodLevelResourcesVerticalScaling", &[], "allocatedResources"),
    ("InPlacePodLevelResourcesVerticalScaling", &[], "resources"),
    ("ResourceHealthStatus", &[STATUS_LISTS], "allocatedResourcesStatus"),
    ("ContainerStopSignals", &[STATUS_LISTS], "stopSignal"),
    ("ImageVolumeWithDigest", &[STATUS_LISTS, &["volumeMounts"]], "volumeStatus"),
];

/// Drops the gated fields of the pod template at `path`, unless `old` (`null` on create) already uses them.
pub fn drop_gated_template_fields(object: &mut Value, old: &Value, path: &str, context: Context) {
    if let Some(spec) = object.at_mut(path).and_then(|template| template.at_mut("spec")) {
        let old = old.at(path).at("spec");
        drop_gated(IN_SPEC, spec, old, context);
        if !context.gates.enabled("ContainerRestartRules") {
            drop_restart_policies(spec, old);
        }
    }
}

/// Leaves only the policy that makes an init container a sidecar.
fn drop_restart_policies(spec: &mut Value, old: &Value) {
    let is_gated = |list, container: &Value| {
        container.has("restartPolicy") && !(list == "initContainers" && is_sidecar(container))
    };
    if !CONTAINER_LISTS.iter().any(|list| old.items_at(list).iter().any(|container| is_gated(*list, container))) {
        for list in CONTAINER_LISTS {
            let gated = spec.items_at_mut(list).iter_mut().filter(|container| is_gated(list, container));
            gated.for_each(|container| _ = container.remove_at("restartPolicy"));
        }
    }
}

/// Drops the gated fields of a pod's status, unless `old` already uses them.
pub fn drop_gated_status_fields(pod: &mut Value, old: &Value, context: Context) {
    drop_gated(IN_STATUS, pod.ensure("status"), old.at("status"), context);
}

fn drop_gated(fields: &[Gated], value: &mut Value, old: &Value, context: Context) {
    for (gate, lists, field) in fields {
        if !context.gates.enabled(gate) && !is_used(old, lists, field) {
            remove(value, lists, field);
        }
    }
}

fn is_used(value: &Value, lists: &[&[&str]], field: &str) -> bool {
    let Some((outer, inner)) = lists.split_first() else { return value.has(field) };
    outer.iter().flat_map(|list| value.items_at(list)).any(|item| is_used(item, inner, field))
}

fn remove(value: &mut Value, lists: &[&[&str]], field: &str) {
    let Some((outer, inner)) = lists.split_first() else { return drop(value.remove_at(field)) };
    for list in *outer {
        value.items_at_mut(list).iter_mut().for_each(|item| remove(item, inner, field));
    }
}
