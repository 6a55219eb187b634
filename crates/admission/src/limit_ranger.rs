//! Fills in and bounds the resources of pods and claims, as the namespace's LimitRanges say.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Quantity, Status};
use keelson_rules::{ResourceList, pod_total, resource_list};
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

const CONTAINER_LISTS: [(&str, &str); 2] =
    [("spec.containers", "container"), ("spec.initContainers", "init container")];

pub struct LimitRanger;

#[async_trait]
impl Plugin for LimitRanger {
    fn handles(&self, request: &Request<'_>) -> bool {
        let sets_resources = matches!(
            (request.operation, request.resource, request.subresource),
            (Operation::Create, "pods", "")
                | (Operation::Update, "pods", "resize")
                | (Operation::Create | Operation::Update, "persistentvolumeclaims", "")
        );
        // A range made later must not keep an object from losing its finalizers.
        sets_resources && !request.old.is_some_and(|old| old.has("metadata.deletionTimestamp"))
    }

    async fn mutate(&self, request: &Request<'_>, object: &mut Value) -> Result<Mutation, Status> {
        let mut changed = false;
        if request.resource == "pods" {
            for range in request.cluster.list("limitranges", request.namespace) {
                changed |= fill_in(object, &range);
            }
        }
        Ok(Mutation::when(changed))
    }

    async fn validate(&self, request: &Request<'_>, object: &Value) -> Result<(), Status> {
        for range in request.cluster.list("limitranges", request.namespace) {
            let mut faults = Vec::new();
            for limit in range.items_at("spec.limits") {
                for fault in subjects(request.resource, object, limit).iter().flat_map(|it| it.faults(limit)) {
                    if !faults.contains(&fault) {
                        faults.push(fault);
                    }
                }
            }
            match faults.as_slice() {
                [] => {}
                [fault] => return Err(request.forbid(object, fault)),
                _ => return Err(request.forbid(object, format_args!("[{}]", faults.join(", ")))),
            }
        }
        Ok(())
    }
}

/// Gives containers the range's defaults, and records which in an annotation. Returns whether any were needed.
fn fill_in(pod: &mut Value, range: &Value) -> bool {
    let defaults = |field| -> ResourceList {
        let for_containers = range.items_at("spec.limits").iter().filter(|limit| limit.str_at("type") == "Container");
        for_containers.flat_map(|limit| resource_list(limit.at(field))).collect()
    };
    let sides = [
        ("resources.requests", "request", defaults("defaultRequest")),
        ("resources.limits", "limit", defaults("default")),
    ];
    let mut notes = Vec::new();
    for (list, role) in CONTAINER_LISTS {
        for container in pod.items_at_mut(list) {
            for (path, side, defaults) in &sides {
                let mut filled = Vec::new();
                for (name, &amount) in defaults {
                    if container.at(path).get(name).is_none() {
                        container.ensure_object(path).insert(name.clone(), amount.into());
                        filled.push(name.as_str());
                    }
                }
                if !filled.is_empty() {
                    notes.push(format!("{} {side} for {role} {}", filled.join(", "), container.str_at("name")));
                }
            }
        }
    }
    if !notes.is_empty() {
        let note = format!("LimitRanger plugin set: {}", notes.join("; "));
        pod.ensure_object("metadata.annotations").insert("kubernetes.io/limit-ranger".into(), note.into());
    }
    !notes.is_empty()
}

/// A container, pod or claim that a limit applies to.
struct Subject {
    requests: ResourceList,
    /// None for a claim, whose request is all that counts.
    limits: Option<ResourceList>,
}

fn subjects(resource: &str, object: &Value, limit: &Value) -> Vec<Subject> {
    let spec = object.at("spec");
    match (resource, limit.str_at("type")) {
        ("pods", "Container") => (CONTAINER_LISTS.iter().flat_map(|(list, _)| object.items_at(list)))
            .map(|container| Subject {
                requests: resource_list(container.at("resources.requests")),
                limits: Some(resource_list(container.at("resources.limits"))),
            })
            .collect(),
        ("pods", "Pod") => {
            vec![Subject { requests: pod_total(spec, "requests"), limits: Some(pod_total(spec, "limits")) }]
        }
        ("persistentvolumeclaims", "PersistentVolumeClaim") => {
            vec![Subject { requests: resource_list(spec.at("resources.requests")), limits: None }]
        }
        _ => Vec::new(),
    }
}

impl Subject {
    fn faults(&self, limit: &Value) -> Vec<String> {
        let per = limit.str_at("type");
        let amounts = |name: &str| {
            let limit = self.limits.as_ref().and_then(|limits| limits.get(name));
            (("request", self.requests.get(name).copied()), ("limit", limit.copied()))
        };
        let mut faults = Vec::new();
        for (name, min) in resource_list(limit.at("min")) {
            let (request, limit) = amounts(&name);
            let fault = beyond(request, limit, |amount| amount < min);
            faults.extend(fault.map(|fault| format!("minimum {name} usage per {per} is {min}{fault}")));
        }
        for (name, max) in resource_list(limit.at("max")) {
            let (request, limit) = amounts(&name);
            let fault = beyond(if self.limits.is_some() { limit } else { request }, request, |amount| amount > max);
            faults.extend(fault.map(|fault| format!("maximum {name} usage per {per} is {max}{fault}")));
        }
        for (name, max) in resource_list(limit.at("maxLimitRequestRatio")).into_iter().filter(|_| self.limits.is_some())
        {
            let ((_, request), (_, limit)) = amounts(&name);
            let fault = excess_ratio(request.unwrap_or_default(), limit.unwrap_or_default(), max);
            faults.extend(
                fault.map(|fault| format!("{name} max limit to request ratio per {per} is {max}, but {fault}")),
            );
        }
        faults
    }
}

/// A request or a limit, with that word.
type Amount = (&'static str, Option<Quantity>);

/// The end of the message, if `required` is missing or either amount is out of bounds.
fn beyond(required: Amount, optional: Amount, is_out: impl Fn(Quantity) -> bool) -> Option<String> {
    if let (side, None) = required {
        return Some(format!(".  No {side} is specified"));
    }
    [required, optional]
        .into_iter()
        .find_map(|(side, amount)| amount.filter(|&it| is_out(it)).map(|amount| format!(", but {side} is {amount}")))
}

fn excess_ratio(request: Quantity, limit: Quantity, max: Quantity) -> Option<String> {
    if let Some((side, _)) = [("request", request), ("limit", limit)].into_iter().find(|(_, amount)| amount.is_zero()) {
        return Some(format!("no {side} is specified or {side} is 0"));
    }
    let ratio = limit.milli_value() as f64 / request.milli_value() as f64;
    (ratio * 1000.0 > max.milli_value() as f64).then(|| format!("provided ratio is {ratio:.6}"))
}
