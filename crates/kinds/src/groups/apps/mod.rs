//! The `apps` group, and what its kinds share.

mod controller_revision;
mod daemon_set;
mod deployment;
mod replica_set;
mod stateful_set;

use keelson_primitives::{JsonExt, Selector};
use serde_json::Value;

use super::core::pod;
use crate::validation::selector::{self, validate_label_selector};
use crate::{Column, Context, Field, Resource, table};

const V1: (&str, &str) = ("apps", "v1");

pub const RESOURCES: &[Resource] = &[
    controller_revision::RESOURCE,
    daemon_set::RESOURCE,
    deployment::RESOURCE,
    replica_set::RESOURCE,
    stateful_set::RESOURCE,
];

pub const CONTAINERS: Column = Column::text("Containers", "The names of the template's containers.", |workload| {
    table::containers(workload.at("spec.template.spec"), "name")
})
.wide();
pub const IMAGES: Column = Column::text("Images", "The images of the template's containers.", |workload| {
    table::containers(workload.at("spec.template.spec"), "image")
})
.wide();
pub const SELECTOR: Column =
    Column::text("Selector", "The labels of its pods.", |workload| table::selector(workload.at("spec.selector")))
        .wide();

/// Checks the spec of a kind that keeps a number of identical pods running.
fn validate_replicated(spec: Field, context: Context) {
    spec.field("replicas").non_negative();
    spec.optional("minReadySeconds").non_negative();
    let selector = spec.field("selector");
    selector
        .require_set("")
        .check(validate_label_selector)
        .must(!selector::is_empty(selector), "empty selector is invalid for deployment");
    let Ok(parsed) = Selector::from_json(selector.value) else { return selector.invalid("invalid label selector") };

    let template = spec.field("template");
    validate_selected(template, &parsed);
    pod::validate_template(template, context);
    validate_runs_forever(template, "ReplicaSet");
}

/// Checks that a workload's selector matches the pods that it makes.
pub fn validate_selected(template: Field, selector: &Selector) {
    let labels = template.field("metadata.labels");
    labels.must(selector.matches(labels.value), "`selector` does not match template `labels`");
}

/// Checks that the pods of a template never end by themselves.
pub fn validate_runs_forever(template: Field, kind: &str) {
    template.field("spec.restartPolicy").one_of(&["Always"]);
    if let Some(deadline) = template.child("spec.activeDeadlineSeconds") {
        deadline.forbidden(&format!("activeDeadlineSeconds in {kind} is not Supported"));
    }
}

/// The number in a count or a percentage.
fn amount(field: Field) -> i64 {
    field.percent().or_else(|| field.str().parse().ok()).unwrap_or(field.int())
}

/// Checks the count of hash collisions, which goes into the names of revisions.
fn validate_collisions(workload: Field, old: &Value) {
    let collisions = workload.field("status.collisionCount").non_negative();
    collisions.must(collisions.as_i64() >= old.i64_at("status.collisionCount"), "cannot be decremented");
}

/// Checks the counts in a status: none is negative, and each of `parts` is at most `replicas`.
pub fn validate_replica_counts(status: Field, parts: &[&'static str]) {
    for name in ["replicas", "observedGeneration", "terminatingReplicas"] {
        status.optional(name).non_negative();
    }
    for name in parts {
        let count = status.field(name).non_negative();
        count.must(count.int() <= status.int_at("replicas"), "cannot be greater than status.replicas");
    }
    let available = status.field("availableReplicas");
    available.must(available.int() <= status.int_at("readyReplicas"), "cannot be greater than readyReplicas");
}

/// Warns of a name that gives pods names which are not valid host names.
pub fn warn_of_name(workload: Field) {
    let faults = keelson_primitives::names::dns_label(workload.name());
    if !faults.is_empty() {
        let advice = "this is used in Pod names and hostnames, which can result in surprising behavior; \
            a DNS label is recommended";
        workload.field("metadata.name").warn(&format!("{advice}: [{}]", faults.join(" ")));
    }
}

#[cfg(test)]
pub fn example() -> serde_json::Value {
    serde_json::json!({"spec": {
        "selector": {"matchLabels": {"app": "web"}},
        "template": {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [{"name": "c", "image": "nginx"}]}},
    }})
}
