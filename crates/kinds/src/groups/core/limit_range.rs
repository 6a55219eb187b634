//! LimitRange.

use std::collections::BTreeSet;

use keelson_primitives::{JsonExt, Quantity, names};
use serde_json::Value;

use super::{resource_list, resource_quota};
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::{Context, Field, Resource, Strategy};

const RATIO: &str = "maxLimitRequestRatio";
const LISTS: [&str; 5] = ["max", "min", "default", "defaultRequest", RATIO];

/// A list, one that must not be below it, the list that is blamed, and what messages call the two.
#[rustfmt::skip]
const ORDER: [(&str, &str, &str, [&str; 2]); 6] = [
    ("min",            "max",            "min",            ["min", "max"]),
    ("min",            "defaultRequest", "defaultRequest", ["min", "default request"]),
    ("defaultRequest", "max",            "defaultRequest", ["default request", "max"]),
    ("defaultRequest", "default",        "defaultRequest", ["default request", "default limit"]),
    ("min",            "default",        "default",        ["min", "default"]),
    ("default",        "max",            "default",        ["default", "max"]),
];

pub const RESOURCE: Resource = Resource {
    short_names: &["limits"],
    allow_create_on_update: true,
    ..Resource::new(super::V1, "LimitRange", "limitranges", &LimitRange)
};

struct LimitRange;

impl Strategy for LimitRange {
    fn default(&self, range: &mut Value) {
        range.each("spec.limits", |limit| {
            if limit.str_at("type") == "Container" {
                for (from, to) in [("max", "default"), ("default", "defaultRequest"), ("min", "defaultRequest")] {
                    for (name, amount) in limit.at(from).clone().entries_at("") {
                        limit.ensure_object(to).entry(name).or_insert_with(|| amount.clone());
                    }
                }
            }
            LISTS.iter().for_each(|list| _ = limit.round_resources(list));
        });
    }

    fn prepare_create(&self, range: &mut Value, _: Context) {
        // This kind alone gets a UUID for a name if it has none.
        if range.name().is_empty() {
            range.set_at("metadata.name", range.at("metadata.uid").clone());
        }
    }

    fn validate(&self, range: Field, _: Context) {
        let mut types = Seen::new();
        for limit in range.each("spec.limits") {
            let kind = limit.field("type").qualified_name().unique(&mut types);
            let standard = matches!(kind.str(), "Pod" | "Container" | "PersistentVolumeClaim");
            let is_bare = names::is_qualified_name(kind.str()) && !kind.str().contains('/');
            kind.must(standard || !is_bare, "must be a standard limit type or fully qualified");
            validate_limit(limit, kind.str());
        }
    }
}

fn validate_limit(limit: Field, kind: &str) {
    let is_allowed = |list: &str| kind != "Pod" || !list.starts_with("default");
    let mut resources = BTreeSet::new();
    for list in LISTS {
        limit.optional(list).when(!is_allowed(list)).forbidden("may not be specified when `type` is 'Pod'");
        for (name, entry) in limit.field(list).entries().filter(|_| is_allowed(list)) {
            resources.insert(name);
            match kind {
                "Pod" | "Container" => resource_list::validate_container_resource_name(name, entry),
                _ if name == "storage" => {}
                _ => resource_quota::validate_resource_name(name, entry),
            }
        }
    }
    if kind == "PersistentVolumeClaim" && !limit.has("min.storage") && !limit.has("max.storage") {
        limit.field("limits").missing("either minimum or maximum storage value is required, but neither was provided");
    }
    for name in resources {
        validate_amounts(limit, name, &|list| resource_list::amount(&limit, list, name).filter(|_| is_allowed(list)));
    }
}

fn validate_amounts(limit: Field, name: &str, amount: &dyn Fn(&str) -> Option<Quantity>) {
    let blame = |list: &'static str, detail: String| limit.field(list).key(name).invalid(&detail);
    for (lower, upper, blamed, [lower_name, upper_name]) in ORDER {
        if let Some((lower, upper)) = amount(lower).zip(amount(upper)).filter(|(lower, upper)| lower > upper) {
            blame(blamed, format!("{lower_name} value {lower} is greater than {upper_name} value {upper}"));
        }
    }
    if let Some(ratio) = amount(RATIO) {
        if ratio < Quantity::from_value(1) {
            blame(RATIO, format!("ratio {ratio} is less than 1"));
        }
        let widest = amount("max").zip(amount("min")).map(|(max, min)| approximate(max) / approximate(min));
        if let Some(widest) = widest.filter(|widest| approximate(ratio) > *widest * (1.0 + f64::EPSILON)) {
            blame(RATIO, format!("ratio {ratio} is greater than max/min = {widest:.6}"));
        }
    }
    if let Some((default, request)) = amount("default").zip(amount("defaultRequest"))
        && default != request
        && !resource_list::can_overcommit(name)
    {
        blame(
            "defaultRequest",
            format!("default value {default} must equal to defaultRequest value {request} in {name}"),
        );
    }
}

fn approximate(amount: Quantity) -> f64 {
    if amount.is_integer() { amount.value() as f64 } else { amount.milli_value() as f64 / 1000.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create};
    use serde_json::json;

    #[test]
    fn rules() {
        let range = json!({"spec": {"limits": [{"type": "Container", "min": {"cpu": "1"}, "max": {"cpu": "4"}}]}});
        assert_eq!(create(&RESOURCE, range.clone()).at("spec.limits")[0].str_at("defaultRequest.cpu"), "4");
        #[rustfmt::skip]
        check_creates(&RESOURCE, range, &[
            ("/spec/limits/0/defaultRequest",       json!({"cpu": "500m"}), &["spec.limits[0].defaultRequest[cpu] Invalid"]),
            ("/spec/limits/0/maxLimitRequestRatio", json!({"cpu": "4"}),    &[]),
            ("/spec/limits/0/maxLimitRequestRatio", json!({"cpu": "5"}),    &["spec.limits[0].maxLimitRequestRatio[cpu] Invalid"]),
            ("/spec/limits/0/type", json!("PersistentVolumeClaim"),         &["spec.limits[0].limits Required"]),
            ("/spec/limits/1",      json!({"type": "Container"}),           &["spec.limits[1].type Duplicate"]),
            ("/spec/limits/1",      json!({"type": "Pod", "default": {"cpu": "1"}}), &["spec.limits[1].default Forbidden"]),
        ]);
    }
}
