//! What may change in a pod that exists.

use std::collections::HashSet;

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::scheduling::REQUIRED;
use super::{CONTAINER_LISTS, STATUS_LISTS, annotations, is_sidecar, security, spec};
use crate::validation::{Seen, means_the_same};
use crate::{Context, Field};

const ONLY_THESE_MAY_CHANGE: &str = "pod updates may not change fields other than `spec.containers[*].image`,\
    `spec.initContainers[*].image`,`spec.activeDeadlineSeconds`,`spec.tolerations` (only additions to existing \
    tolerations),`spec.terminationGracePeriodSeconds` (allow it to be set to 1 if it was previously negative)";

/// Checks a change to a pod.
pub fn validate_pod(pod: Field, old: &Value, context: Context) {
    annotations::validate_update(pod, old);
    let (spec, old) = (pod.field("spec"), old.at("spec"));
    if spec.value == old {
        return annotations::validate(pod.optional("metadata.annotations"), spec, context);
    }
    spec::validate_pod(pod, context);
    for list in ["containers", "initContainers"] {
        if spec.items_at(list).len() != old.items_at(list).len() {
            return spec.field(list).forbidden("pod updates may not add or remove containers");
        }
    }
    let deadline = spec.field("activeDeadlineSeconds");
    match (deadline.as_i64(), old.i64_at("activeDeadlineSeconds")) {
        (Some(new), _) if !(0..=i32::MAX.into()).contains(&new) => return,
        (Some(new), Some(old)) if new > old => return deadline.invalid("must be less than or equal to previous value"),
        (None, Some(_)) => deadline.invalid("must not update from a positive integer to nil value"),
        _ => {}
    }
    validate_tolerations_kept(spec.field("tolerations"), old.items_at("tolerations"));
    let gates: Seen<_> = old.items_at("schedulingGates").iter().map(|gate| gate.str_at("name")).collect();
    for name in spec.each("schedulingGates").map(|gate| gate.field("name")).filter(|name| !gates.contains(name.str())) {
        name.forbidden(&format!("only deletion is allowed, but found new scheduling gate '{}'", name.str()));
    }
    let gated = old.has("schedulingGates");
    if gated {
        validate_placement_narrows(spec, old);
    }
    spec.when(!means_the_same(&fixed_part(&spec, gated), &fixed_part(old, gated))).forbidden(ONLY_THESE_MAY_CHANGE);
}

/// A spec without what may change.
fn fixed_part(spec: &Value, gated: bool) -> Value {
    let mut spec = spec.clone();
    for path in ["activeDeadlineSeconds", "tolerations", "schedulingGates"] {
        spec.remove_at(path);
    }
    for list in ["containers", "initContainers"] {
        for container in spec.items_at_mut(list) {
            container.remove_at("image");
        }
    }
    if gated {
        spec.remove_at("nodeSelector");
        spec.ensure_object("affinity").remove("nodeAffinity");
    }
    spec
}

fn validate_tolerations_kept(tolerations: Field, old: &[Value]) {
    fn identity(toleration: &Value) -> [&str; 4] {
        ["key", "operator", "value", "effect"].map(|name| toleration.str_at(name))
    }
    let kept: HashSet<_> = tolerations.items_at("").iter().map(identity).collect();
    let all_kept = old.iter().all(|toleration| kept.contains(&identity(toleration)));
    tolerations.when(!all_kept).forbidden("existing toleration can not be modified except its tolerationSeconds");
}

/// Until its gates are cleared, a pod may be confined to fewer nodes, but not released to more.
fn validate_placement_narrows(spec: Field, old: &Value) {
    let selector = spec.field("nodeSelector");
    let kept = old.entries_at("nodeSelector").all(|(key, value)| selector[key] == *value);
    selector.must(kept, "only additions to spec.nodeSelector are allowed (no mutations or deletions)");

    let terms = spec.field("affinity.nodeAffinity").field(REQUIRED).field("nodeSelectorTerms");
    let old_terms = old.at("affinity.nodeAffinity").at(REQUIRED).items_at("nodeSelectorTerms");
    if !old_terms.is_empty() && terms.len() != old_terms.len() {
        return terms.invalid("no additions/deletions to non-empty NodeSelectorTerms list are allowed");
    }
    for (term, old) in terms.items().zip(old_terms) {
        let extended =
            ["matchExpressions", "matchFields"].iter().all(|list| term.items_at(list).starts_with(old.items_at(list)));
        let was_empty = !old.has("matchExpressions") && !old.has("matchFields");
        term.must(
            extended && (!was_empty || term.is_empty()),
            "only additions are allowed (no mutations or deletions)",
        );
    }
}

/// Checks a change to a pod's status.
pub fn validate_status(pod: Field, old: &Value, context: Context) {
    annotations::validate_update(pod, old);
    annotations::validate(pod.optional("metadata.annotations"), pod.field("spec"), context);
    let status = pod.field("status").keeps("qosClass", old.at("status"));
    status.optional("observedGeneration").non_negative();
    for condition in status.each("conditions") {
        condition.field("type").renamed("Type").qualified_name();
        condition.optional("observedGeneration").non_negative();
    }
    let nominated = status.optional("nominatedNodeName").if_changed(old.at("status.nominatedNodeName")).dns_subdomain();
    nominated
        .when(old.has("spec.nodeName") && context.gates.enabled("ClearingNominatedNodeNameAfterBinding"))
        .forbidden("may not be set on pods that are already bound to a node");
    for list in ["podIPs", "hostIPs"] {
        let addresses = status.optional(list).if_changed(old.at("status").at(list));
        addresses.items().for_each(|address| _ = address.field("ip").reported_at(address).legacy_ip(context));
        addresses.dual_stack(addresses.items_at("").iter().map(|address| address.str_at("ip")), "IP");
    }
    let first = status.optional("hostIPs").index(0).field("ip");
    first.must(first.str() == status.str_at("hostIP"), "must be equal to `hostIP`");

    let mut claims = Seen::new();
    for claim in status.each("resourceClaimStatuses") {
        let name = claim.field("name").unique(&mut claims);
        let known = pod.items_at("spec.resourceClaims").iter().any(|claim| claim.at("name") == name.value);
        name.must(known, "must match the name of an entry in `spec.resourceClaims`");
        claim.optional("resourceClaimName").reported_at(name).dns_subdomain();
    }
    for container in STATUS_LISTS.iter().flat_map(|list| status.each(list)) {
        let user = container.optional("user.linux");
        user.when(old.str_at("spec.os.name") == "windows").forbidden("cannot be set for a windows pod");
        user.each("supplementalGroups")
            .chain([user.optional("uid"), user.optional("gid")])
            .for_each(security::validate_id);
    }
    validate_resource_health(status, pod.value.at("spec"));
    validate_no_revival(status, old);
}

/// The health of a device can be reported only for a resource or claim that the container has.
fn validate_resource_health(status: Field, spec: &Value) {
    for (statuses, containers) in STATUS_LISTS.iter().zip(CONTAINER_LISTS) {
        for reported in status.each(statuses) {
            let resources = reported.optional("allocatedResourcesStatus");
            if containers == "ephemeralContainers" || !resources.is_live() {
                resources.forbidden("must not be specified in container status");
                continue;
            }
            let container = spec.items_at(containers).iter().find(|one| one.at("name") == reported.at("name"));
            for resource in resources.items() {
                let name = resource.field("name");
                let rule = "must match one of the container's resource requests, or one of its claims as \
                    'claim:<claimName>/<requestName>'";
                name.must(container.is_none_or(|container| has_resource(container, name.str())), rule);
                let mut seen = Seen::new();
                for device in resource.each("resources") {
                    device.field("resourceID").unique(&mut seen);
                    device.field("health").one_of(&["Healthy", "Unhealthy", "Unknown"]);
                    device.optional("message").max_bytes(1024);
                }
            }
        }
    }
}

fn has_resource(container: &Value, name: &str) -> bool {
    let Some(claim) = name.strip_prefix("claim:") else {
        return container.at("resources.requests").get(name).is_some();
    };
    let wanted = claim.split_once('/').unwrap_or((claim, ""));
    container.items_at("resources.claims").iter().any(|one| (one.str_at("name"), one.str_at("request")) == wanted)
}

/// A container that has ended for good may not be reported as anything else.
fn validate_no_revival(status: Field, old: &Value) {
    let lists = STATUS_LISTS.iter().copied().zip(CONTAINER_LISTS.map(|list| old.at("spec").items_at(list)));
    let restarts_all = |container: &Value| {
        container.items_at("restartPolicyRules").iter().any(|r| r.str_at("action") == "RestartAllContainers")
    };
    if lists.clone().flat_map(|(_, containers)| containers).any(restarts_all) {
        return;
    }
    for (statuses, containers) in lists {
        let earlier = old.at("status").items_at(statuses).iter().enumerate();
        for (index, before) in earlier.filter(|(_, before)| before.has("state.terminated")) {
            let container = containers.iter().find(|c| c.at("name") == before.at("name")).unwrap_or(&Value::Null);
            let policy = container.at("restartPolicy").as_str().unwrap_or(old.str_at("spec.restartPolicy"));
            let may_restart = match policy {
                _ if statuses == "ephemeralContainerStatuses" => false,
                _ if is_sidecar(container) || container.has("restartPolicyRules") => true,
                "OnFailure" => before.int_at("state.terminated.exitCode") != 0,
                _ => policy == "Always",
            };
            for now in status.each(statuses).filter(|now| now.at("name") == before.at("name")) {
                // Upstream names the place that the container had before.
                status
                    .field(statuses)
                    .index(index)
                    .field("state")
                    .when(!may_restart && !now.has("state.terminated"))
                    .forbidden("may not be transitioned to non-terminated state");
            }
        }
    }
}
