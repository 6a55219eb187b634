//! Charges a new or growing object to the ResourceQuotas of its namespace.
//!
//! Only growth is charged here. The quota controller publishes `status.hard` and gives back what is no longer used.

use keelson_primitives::{JsonExt, Quantity, Status};
use keelson_rules::quota::{in_scope, is_counted_in, usage};
use keelson_rules::{ResourceList, resource_list};
use serde_json::Value;

use crate::{Operation, Request};

/// The quotas whose `status.used` grows if `object` is stored, as they will be then.
///
/// This is the last step of admission. The caller commits them with the object, each only if it has not changed.
pub fn charge(request: &Request<'_>, object: &Value) -> Result<Vec<Value>, Status> {
    if !can_grow(request, object) {
        return Ok(Vec::new());
    }
    let resource = request.resource;
    let mut quotas = request.cluster.list("resourcequotas", request.namespace);
    quotas.retain(|quota| limited(quota, resource).next().is_some() && in_scope(quota, resource, object));
    for quota in &quotas {
        check_measurable(quota, resource, object).map_err(|why| request.forbid(object, why))?;
    }
    let mut charged = Vec::new();
    for mut quota in quotas {
        // An object that enters a scope is new to that quota.
        let before = request.old.filter(|old| in_scope(&quota, resource, old)).map(|old| usage(resource, old));
        let growth = growth(usage(resource, object), &before.unwrap_or_default());
        if add(&mut quota, growth).map_err(|why| request.forbid(object, why))? {
            charged.push(quota);
        }
    }
    Ok(charged)
}

fn can_grow(request: &Request<'_>, object: &Value) -> bool {
    let has_deadline = |pod: &Value| pod.has("spec.activeDeadlineSeconds");
    match (request.operation, request.resource, request.subresource) {
        _ if request.namespace.is_empty() => false,
        (_, "events" | "events.events.k8s.io", _) => false,
        (Operation::Create, _, "") => true,
        (Operation::Update, "pods", "") => request.old.map(has_deadline) != Some(has_deadline(object)),
        (Operation::Update, "pods", "resize") | (Operation::Update, "services", "") => true,
        (Operation::Update, "persistentvolumeclaims", "" | "status") => true,
        _ => false,
    }
}

/// The entries of `quota` that objects of `resource` count in.
fn limited<'a>(quota: &'a Value, resource: &'a str) -> impl Iterator<Item = &'a str> {
    quota.entries_at("status.hard").map(|(name, _)| name).filter(move |name| is_counted_in(resource, name))
}

/// Both what the object will use and what is used already must be known.
fn check_measurable(quota: &Value, resource: &str, object: &Value) -> Result<(), String> {
    let unstated: Vec<_> = limited(quota, resource).filter_map(|name| unstated(object, name)).collect();
    if !unstated.is_empty() {
        return Err(format!("failed quota: {}: must specify {}", quota.name(), unstated.join("; ")));
    }
    if limited(quota, resource).any(|name| quota.at("status.used").get(name).is_none()) {
        let names: Vec<_> = limited(quota, resource).collect();
        return Err(format!("status unknown for quota: {}, resources: {}", quota.name(), names.join(",")));
    }
    Ok(())
}

/// Names the containers that leave out `entry`, if it is one of the CPU or memory amounts and the pod states none.
fn unstated(pod: &Value, entry: &str) -> Option<String> {
    let (side, name) = entry.split_once('.').unwrap_or(("requests", entry));
    if !matches!(name, "cpu" | "memory") || pod.has("spec.resources.requests") || pod.has("spec.resources.limits") {
        return None;
    }
    let containers = ["spec.containers", "spec.initContainers"].into_iter().flat_map(|list| pod.items_at(list));
    let mut silent: Vec<_> =
        containers.filter(|it| !it.at("resources").at(side).has(name)).map(|it| it.str_at("name")).collect();
    silent.sort_unstable();
    (!silent.is_empty()).then(|| format!("{entry} for: {}", silent.join(",")))
}

fn growth(mut usage: ResourceList, before: &ResourceList) -> ResourceList {
    usage.retain(|name, amount| {
        *amount -= before.get(name).copied().unwrap_or_default();
        *amount > Quantity::ZERO
    });
    usage
}

/// Adds to the quota's usage those amounts that it limits. Returns whether there were any.
fn add(quota: &mut Value, mut requested: ResourceList) -> Result<bool, String> {
    let (hard, used) = (resource_list(quota.at("status.hard")), resource_list(quota.at("status.used")));
    requested.retain(|name, _| hard.contains_key(name));
    let total = |name: &String| used.get(name).copied().unwrap_or_default() + requested[name];
    let exceeded: Vec<_> = requested.keys().filter(|&name| total(name) > hard[name]).collect();
    if !exceeded.is_empty() {
        let [requested, used, limited] = [&requested, &used, &hard].map(|list| {
            let entries = exceeded.iter().filter_map(|&name| Some(format!("{name}={}", list.get(name)?)));
            entries.collect::<Vec<_>>().join(",")
        });
        return Err(format!(
            "exceeded quota: {}, requested: {requested}, used: {used}, limited: {limited}",
            quota.name()
        ));
    }
    quota.ensure_object("status.used").extend(requested.keys().map(|name| (name.clone(), total(name).into())));
    Ok(!requested.is_empty())
}
