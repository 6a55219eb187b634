//! The rules for a HorizontalPodAutoscaler's spec, in its `v2` shape.

use keelson_primitives::{JsonExt, Quantity, names};
use serde_json::Value;

use super::SOURCES;
use crate::groups::core::resource_list::validate_container_resource_name;
use crate::{Context, Field};

/// Checks a spec. `old` is `null` on create.
pub fn spec(spec: Field, old: &Value, context: Context) {
    let (min, max) = (spec.optional("minReplicas"), spec.field("maxReplicas"));
    let floor = i64::from(!context.gates.enabled("HPAScaleToZero") && old.i64_at("minReplicas") != Some(0));
    min.must(min.int() >= floor, &format!("must be greater than or equal to {floor}"));
    max.positive().must(max.int() >= min.int(), "must be greater than or equal to `minReplicas`");

    let target = spec.field("scaleTargetRef");
    validate_reference(target);
    if old.is_null() || ["apiVersion", "kind"].iter().any(|name| target.at(name) != old.at("scaleTargetRef").at(name)) {
        let version = target.field("apiVersion").check(validate_api_version);
        let has_group = version.str().find('/').is_some_and(|slash| slash > 0);
        version
            .must(has_group || target.str_at("kind") == "ReplicationController", "apiVersion must specify API group");
    }

    let metrics = spec.field("metrics");
    metrics.items().for_each(validate_metric);
    let needs_pods = !metrics.items().any(|metric| matches!(metric.str_at("type"), "Object" | "External"));
    metrics
        .when(min.as_i64() == Some(0) && needs_pods)
        .forbidden("must specify at least one Object or External metric to support scaling to zero replicas");
    for direction in ["behavior.scaleUp", "behavior.scaleDown"] {
        spec.optional(direction).check(validate_scaling_rules);
    }
}

fn validate_reference(reference: Field) {
    for name in ["kind", "name"] {
        reference.required(name).format(names::path_segment);
    }
}

fn validate_api_version(version: Field) {
    version.must(version.str().matches('/').count() <= 1, "unexpected GroupVersion string");
}

fn validate_scaling_rules(rules: Field) {
    rules.optional("stabilizationWindowSeconds").range(0..=3600);
    rules.optional("selectPolicy").one_of(&["Disabled", "Max", "Min"]);
    rules.optional("tolerance").non_negative_quantity();
    for policy in rules.field("policies").require("must specify at least one Policy").items() {
        policy.field("type").one_of(&["Percent", "Pods"]);
        policy.field("value").must(policy.int_at("value") > 0, "must be greater than zero");
        policy.field("periodSeconds").range(1..=1800);
    }
}

fn validate_metric(metric: Field) {
    let declared = metric.field("type").one_of(&["ContainerResource", "External", "Object", "Pods", "Resource"]);
    declared.require("must specify a metric source type");
    let present: Vec<_> = SOURCES.iter().filter(|(_, name)| metric.has(name)).collect();
    for (kind, name) in SOURCES {
        if kind == declared.str() {
            metric.field(name).require_set("must populate information for the given metric source");
        } else if present.len() > 1 {
            metric.optional(name).forbidden("must populate the given metric source only");
        }
    }
    if let Some((kind, name)) = present.first() {
        validate_source(kind, metric.field(name));
    }
}

fn validate_source(kind: &str, source: Field) {
    let target = source.field("target").check(validate_target);
    let [value, average, utilization] = ["value", "averageValue", "averageUtilization"].map(|name| target.field(name));
    if kind.ends_with("Resource") {
        let name = source.field("name").require("must specify a resource name");
        if kind == "ContainerResource" {
            validate_container_resource_name(name.str(), name);
            source.field("container").require("must specify a container").dns_label();
        }
        utilization.when(average.is_null()).require_set("must set either a target raw value or a target utilization");
        let both = !average.is_null() && !utilization.is_null();
        return average.when(both).forbidden("may not set both a target raw value and a target utilization");
    }
    source.field("metric.name").require("must specify a metric name").format(names::path_segment);
    match kind {
        "Pods" => _ = average.require_set("must specify a positive target averageValue"),
        "Object" => {
            source.field("describedObject").check(validate_reference).field("apiVersion").check(validate_api_version);
            average.when(value.is_null()).require_set("must set either a target value or averageValue");
        }
        _ => {
            average.when(value.is_null()).require_set("must set either a target value for metric or a per-pod target");
            let both = !average.is_null() && !value.is_null();
            value.when(both).forbidden("may not set both a target value for metric and a per-pod target");
        }
    }
}

fn validate_target(target: Field) {
    let measure = target.field("type");
    measure.require("must specify a metric target type");
    let is_known = matches!(measure.str(), "Utilization" | "Value" | "AverageValue");
    measure.must(is_known, "must be either Utilization, Value, or AverageValue");
    for amount in [target.optional("value"), target.optional("averageValue")] {
        amount.must(amount.quantity() > Quantity::ZERO, "must be positive");
    }
    target.optional("averageUtilization").positive();
}
