//! The `resize` subresource, through which the CPU and memory of a pod change in place.

use keelson_primitives::{JsonExt, Quantity};
use serde_json::Value;

use super::{annotations, is_sidecar, prepare, resources, spec};
use crate::{Context, Field};

const LISTS: [&str; 2] = ["containers", "initContainers"];
const AMOUNTS: [&str; 2] = ["requests", "limits"];
const POD_LEVEL_GATE: &str = "InPlacePodLevelResourcesVerticalScaling";

/// Undoes every other change. Containers that were added, removed or renamed stay, for validation to refuse.
pub fn prepare(pod: &mut Value, old: &Value, context: Context) {
    let sent = pod.ensure("spec").take();
    let mut spec = old.at("spec").clone();
    for list in LISTS {
        if !names(&sent, list).eq(names(&spec, list)) {
            spec.copy_from(&sent, list);
        }
        for (container, sent) in spec.items_at_mut(list).iter_mut().zip(sent.items_at(list)) {
            container.copy_from(sent, "resources");
            container.copy_from(sent, "resizePolicy");
        }
    }
    if context.gates.enabled(POD_LEVEL_GATE) {
        spec.copy_from(&sent, "resources");
    }
    pod.set_at("spec", spec);
    prepare::keep_metadata_and_status(pod, old);
}

fn names<'a>(spec: &'a Value, list: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    spec.items_at(list).iter().map(|container| container.str_at("name"))
}

/// Checks a resize.
pub fn validate(pod: Field, old: &Value, context: Context) {
    if let Some(sort) = fixed_sort(old, context) {
        return pod.key("").forbidden(&format!("{sort} cannot be resized"));
    }
    spec::validate_pod(pod, context);
    let (spec, old_spec) = (pod.field("spec"), old.at("spec"));
    let class = old.str_at("status.qosClass");
    spec.when(class != resources::qos_class(&spec))
        .invalid_value(class, "Pod QOS Class may not change as a result of resizing");
    // A node that can resize reports the resources of its running containers.
    let running = old.items_at("status.containerStatuses").iter().find(|status| status.has("state.running"));
    spec.when(running.is_some_and(|status| !status.has("resources")))
        .forbidden("Pod running on node without support for resize");
    if !spec.passes(|spec| validate_same_containers(spec, old_spec)) {
        return;
    }
    validate_pod_level(spec.field("resources"), old_spec.at("resources"));
    for list in LISTS {
        for (container, before) in spec.each(list).zip(old_spec.items_at(list)) {
            let (requirements, old_requirements) = (container.field("resources"), before.at("resources"));
            let runs_once = list == "initContainers" && !is_sidecar(before);
            if runs_once && !context.gates.enabled("InPlacePodVerticalScalingInitContainers") {
                spec.when(container.value != before)
                    .forbidden("resources for non-sidecar init containers are immutable");
                continue;
            }
            validate_none_removed(requirements, old_requirements, "resource");
            // Upstream refuses a container that has claims, even unchanged ones.
            let keeps_the_rest = fixed_part(&requirements) == fixed_part(old_requirements)
                && !requirements.has("claims")
                && container.at("resizePolicy") == before.at("resizePolicy");
            let whose = if is_sidecar(before) && list == "initContainers" { " for sidecar containers" } else { "" };
            spec.when(!keeps_the_rest).forbidden(&format!("only cpu and memory resources{whose} are mutable"));
        }
    }
}

/// The sort of pod that this is, if that sort cannot be resized.
fn fixed_sort(pod: &Value, context: Context) -> Option<&'static str> {
    let has_pod_level = AMOUNTS.iter().any(|amounts| pod.at("spec.resources").has(amounts));
    if has_pod_level && !context.gates.enabled(POD_LEVEL_GATE) {
        Some("pods with pod-level resources")
    } else if annotations::is_mirror(pod) {
        Some("static pods")
    } else {
        (pod.str_at("spec.os.name") == "windows").then_some("windows pods")
    }
}

fn validate_same_containers(spec: Field, old: &Value) {
    for name in LISTS {
        let list = spec.field(name);
        if list.len() != old.items_at(name).len() {
            list.forbidden(&format!("{name} may not be added or removed on resize"));
            continue;
        }
        for (container, before) in list.items().zip(old.items_at(name)) {
            let renamed = container.field("name").if_changed(before.at("name"));
            renamed.forbidden(&format!("{name} may not be renamed or reordered on resize"));
        }
    }
}

fn validate_pod_level(requirements: Field, old: &Value) {
    if requirements.is_null() {
        return requirements.if_changed(old).forbidden("pod-level resources cannot be removed");
    }
    validate_none_removed(requirements, old, "pod-level resource");
    requirements
        .when(fixed_part(&requirements) != fixed_part(old))
        .forbidden("only cpu and memory resources are mutable at pod-level");
}

fn validate_none_removed(requirements: Field, old: &Value, what: &str) {
    for name in AMOUNTS {
        let amounts = requirements.field(name);
        let is_removed = old.entries_at(name).any(|(resource, _)| amounts.get(resource).is_none());
        amounts.when(is_removed).forbidden(&format!("{what} {name} cannot be removed"));
    }
}

/// The claims, and the amounts of everything but CPU and memory.
fn fixed_part(requirements: &Value) -> impl PartialEq + use<> {
    let amounts = AMOUNTS.map(|name| {
        let others = requirements.entries_at(name).filter(|(resource, _)| !matches!(*resource, "cpu" | "memory"));
        others.map(|(resource, amount)| (resource.to_owned(), Quantity::from_json(amount))).collect::<Vec<_>>()
    });
    (requirements.at("claims").clone(), amounts)
}
