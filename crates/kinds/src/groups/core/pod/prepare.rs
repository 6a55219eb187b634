//! What the server itself writes into a pod.

use keelson_primitives::{JsonExt, time};
use serde_json::{Value, json};

use super::{CONTAINER_LISTS, annotations, resources};
use crate::Context;
use crate::defaults::Defaults;

/// Sets the first status, and resolves what depends on the pod's own metadata.
pub fn new_pod(pod: &mut Value, context: Context) {
    // Of the status that a client sends, upstream keeps the class of service.
    let class = match pod.str_at("status.qosClass") {
        sent @ ("BestEffort" | "Burstable" | "Guaranteed") => sent,
        _ => resources::qos_class(pod.at("spec")),
    };
    let mut status = json!({"phase": "Pending", "qosClass": class});
    if pod.has("spec.schedulingGates") {
        status["conditions"] = json!([{
            "type": "PodScheduled",
            "status": "False",
            "reason": "SchedulingGated",
            "message": "Scheduling is blocked due to non-empty scheduling gates",
            "lastProbeTime": null,
            "lastTransitionTime": time::now(),
        }]);
    }
    pod.set_at("status", status);

    let mut spec = pod.ensure("spec").take();
    merge_label_keys(&mut spec, pod.at("metadata.labels"), context);
    if pod.has("metadata.annotations") && spec.str_at("os.name") != "windows" {
        adopt_app_armor_annotations(&mut spec, pod);
    }
    pod.set_at("spec", spec);
}

/// Keeps what a writer of the status may not change, or may not know about.
pub fn new_status(pod: &mut Value, old: &Value) {
    pod.copy_from(old, "metadata.deletionTimestamp");
    pod.copy_from(old, "metadata.ownerReferences");
    for path in ["status.qosClass", "status.observedGeneration"] {
        if !pod.has(path) {
            pod.copy_from(old, path);
        }
    }
    pod.each("status.conditions", |condition| {
        if !condition.has("observedGeneration") {
            condition.copy_from(crate::table::condition(old, condition.str_at("type")), "observedGeneration");
        }
    });
}

/// Keeps what a subresource that writes part of the spec may not change outside it.
pub fn keep_metadata_and_status(pod: &mut Value, old: &Value) {
    pod.copy_from(old, "status");
    for name in ["annotations", "deletionTimestamp", "finalizers", "labels", "ownerReferences"] {
        pod.ensure("metadata").copy_from(old.at("metadata"), name);
    }
}

/// Turns `matchLabelKeys` and `mismatchLabelKeys` into conditions on the values that this pod has for those keys.
fn merge_label_keys(spec: &mut Value, labels: &Value, context: Context) {
    let merge = |term: &mut Value| {
        let mut expressions = Vec::new();
        for (keys, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
            let expression = |key| Some(json!({"key": key, "operator": operator, "values": [labels.get(key)?]}));
            expressions.extend(term.strings_at(keys).filter_map(expression));
        }
        if !expressions.is_empty() && term.has("labelSelector") {
            term.ensure_array("labelSelector.matchExpressions").extend(expressions);
        }
    };
    for path in ["affinity.podAffinity", "affinity.podAntiAffinity"] {
        spec.within(path, |affinity| {
            affinity.each(super::scheduling::REQUIRED, merge);
            affinity.each(super::scheduling::PREFERRED, |weighted| _ = weighted.within("podAffinityTerm", merge));
        });
    }
    if context.gates.enabled("MatchLabelKeysInPodTopologySpreadSelectorMerge") {
        spec.each("topologySpreadConstraints", merge);
    }
}

/// Gives each container the AppArmor profile that a deprecated annotation names for it.
fn adopt_app_armor_annotations(spec: &mut Value, pod: &Value) {
    let of_pod = spec.at("securityContext.appArmorProfile").clone();
    for list in CONTAINER_LISTS {
        spec.each(list, |container| {
            let profile = annotations::app_armor_profile(pod, container.str_at("name"));
            if let Some(profile) = profile.filter(|profile| *profile != of_pod) {
                container.or_set("securityContext.appArmorProfile", profile);
            }
        });
    }
}
