//! A pod's compute resources: their defaults, their rules and the class of service that follows from them.

use std::collections::BTreeMap;

use keelson_primitives::{JsonExt, Quantity, names};
use serde_json::Value;

use super::is_sidecar;
use super::spec::Scope;
use crate::Field;
use crate::groups::core::resource_list::{self, HUGE_PAGES, amount, validate_container_resource_name};
use crate::validation::Seen;

fn is_pod_level(name: &str) -> bool {
    matches!(name, "cpu" | "memory") || name.starts_with(HUGE_PAGES)
}

/// Requests each chosen resource that is limited but not requested, at its limit.
pub fn request_limits(requirements: &mut Value, chosen: fn(&str) -> bool) {
    let limits = requirements.entries_at("limits");
    let unrequested = limits.filter(|(name, _)| chosen(name) && requirements.at("requests").get(name).is_none());
    let added: Vec<_> = unrequested.map(|(name, limit)| (name.to_owned(), limit.clone())).collect();
    if !added.is_empty() {
        requirements.ensure_object("requests").extend(added);
    }
}

/// Completes pod-level resources from those of the containers.
pub fn default_pod_level(spec: &mut Value) {
    if !spec.has("resources.limits") && !spec.has("resources.requests") {
        return;
    }
    for (name, total) in peak(spec, "resources.limits") {
        if name.starts_with(HUGE_PAGES) && amount(spec, "resources.requests", &name).is_none() {
            spec.ensure_object("resources.limits").entry(name).or_insert(total.into());
        }
    }
    if spec.has("resources.limits") {
        for (name, total) in peak(spec, "resources.requests") {
            if matches!(name.as_str(), "cpu" | "memory") {
                spec.ensure_object("resources.requests").entry(name).or_insert(total.into());
            }
        }
        request_limits(spec.ensure("resources"), is_pod_level);
    }
}

/// The most of each resource that the containers have at once. An init container runs beside earlier sidecars.
fn peak(spec: &Value, list: &str) -> BTreeMap<String, Quantity> {
    let (mut running, mut peak) = (BTreeMap::<&str, Quantity>::new(), BTreeMap::<String, Quantity>::new());
    let init = spec.items_at("initContainers").iter().map(|container| (container, is_sidecar(container)));
    for (container, stays) in init.chain(spec.items_at("containers").iter().map(|container| (container, true))) {
        for (name, own) in container.entries_at(list) {
            let total = running.get(name).copied().unwrap_or_default() + Quantity::from_json(own).unwrap_or_default();
            if stays {
                running.insert(name, total);
            }
            peak.entry(name.to_owned()).and_modify(|peak| *peak = total.max(*peak)).or_insert(total);
        }
    }
    peak
}

/// The value of `status.qosClass`.
pub fn qos_class(spec: &Value) -> &'static str {
    let class = |holder: &Value| {
        let amounts = |list| ["cpu", "memory"].map(|name| amount(holder, list, name).filter(|q| *q > Quantity::ZERO));
        match (amounts("resources.requests"), amounts("resources.limits")) {
            ([None, None], [None, None]) => "BestEffort",
            (requests, limits @ [Some(_), Some(_)]) if requests == limits => "Guaranteed",
            _ => "Burstable",
        }
    };
    if spec.has("resources") {
        return class(spec);
    }
    let classes = spec.items_at("containers").iter().chain(spec.items_at("initContainers")).map(class);
    classes.reduce(|a, b| if a == b { a } else { "Burstable" }).unwrap_or("BestEffort")
}

/// Checks a container's resources, claims and resize policy.
pub fn validate_container(container: Field, scope: &Scope) {
    let requirements = container.field("resources").unless_empty();
    requirements
        .check(|requirements| resource_list::validate_requirements(requirements, validate_container_resource_name));
    validate_claim_uses(requirements.optional("claims"), scope);

    let policies = container.optional("resizePolicy");
    let mut seen = Seen::new();
    for policy in policies.items() {
        policy
            .field("resourceName")
            .reported_at(policy)
            .unique(&mut seen)
            .reported_at(policies)
            .require("")
            .one_of(&["cpu", "memory"]);
        let restart = policy.field("restartPolicy").reported_at(policies);
        restart.require("").one_of(&["NotRequired", "RestartContainer"]);
        let possible = scope.spec.str_at("restartPolicy") != "Never" || restart.str() == "NotRequired";
        restart.must(possible, "must be 'NotRequired' when `restartPolicy` is 'Never'");
    }
}

fn validate_claim_uses(uses: Field, scope: &Scope) {
    let (mut claims, mut requests) = (Seen::new(), Seen::new());
    for entry in uses.items() {
        let name = entry.field("name").reported_at(entry).require("");
        let request = entry.optional("request").dns_label().str();
        // Using a whole claim overlaps with any other use of it.
        let overlaps =
            if request.is_empty() { claims.contains(name.str()) } else { requests.contains((name.str(), "")) };
        claims.insert(name.str());
        name.when(!requests.insert((name.str(), request)) || overlaps).duplicate();
        name.when(!scope.claims.contains(name.str())).not_among("must be one of the names in pod.spec.resourceClaims");
    }
}

/// Checks `spec.resourceClaims`.
pub fn validate_claims(spec: Field) {
    let mut seen = Seen::new();
    for claim in spec.each("resourceClaims") {
        claim.required("name").dns_label().unique(&mut seen);
        let sources = ["resourceClaimName", "resourceClaimTemplateName"]
            .map(|name| claim.optional(name).dns_subdomain().is_live());
        claim.must(
            sources != [true, true],
            "at most one of `resourceClaimName` or `resourceClaimTemplateName` may be specified",
        );
        claim.must(sources != [false, false], "must specify one of: `resourceClaimName`, `resourceClaimTemplateName`");
    }
}

/// Checks `spec.overhead` and `spec.resources`.
pub fn validate_pod_level(spec: Field) {
    if let Some(overhead) = spec.child("overhead") {
        let as_limits = serde_json::json!({"limits": overhead.value});
        resource_list::validate_requirements(overhead.holding(&as_limits), validate_container_resource_name);
    }
    let Some(resources) = spec.child("resources") else { return };
    if spec.str_at("os.name") == "windows" {
        return resources.forbidden("may not be set for a windows pod");
    }
    resources.optional("claims").forbidden("claims may not be set for Resources at pod-level");
    resource_list::validate_requirements(resources, |name, entry| {
        let standard =
            name.contains('/') || is_pod_level(name) || matches!(name, "ephemeral-storage" | "storage" | "pods");
        if !standard || !names::is_qualified_name(name) {
            entry.invalid_value(name, "must be a standard resource type or fully qualified");
        } else if !is_pod_level(name) {
            entry.holding(&name.into()).not_supported(&["cpu", HUGE_PAGES, "memory"]);
        }
    });
    for (list, path) in [("requests", "resources.requests"), ("limits", "resources.limits")] {
        for (name, total) in
            peak(&spec, path).iter().filter(|(name, _)| list == "requests" || name.starts_with(HUGE_PAGES))
        {
            let own = resources.field(list).key(name);
            if !own.is_null() && own.quantity() < *total {
                own.invalid(&format!("must be greater than or equal to aggregate container {list} of {total}"));
            }
        }
    }
    for (index, container) in spec.items_at("containers").iter().enumerate() {
        for (name, limit) in container.entries_at("resources.limits") {
            let limit = resources.field("containers").index(index).key(name).field("limits").holding(limit);
            if let Some(of_pod) = amount(&resources, "limits", name).filter(|of_pod| limit.quantity() > *of_pod) {
                limit.invalid(&format!("must be less than or equal to pod limits of {of_pod}"));
            }
        }
    }
}
