//! The scopes that narrow a quota to some pods or claims.

use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde_json::Value;

use crate::{PodNeeds, QosClass, attributes_classes_of};

/// Whether `object` is within every scope of `quota`.
pub fn in_scope(quota: &Value, resource: &str, object: &Value) -> bool {
    let named = quota.strings_at("spec.scopes").map(|scope| (scope, &Value::Null));
    let selected = quota.items_at("spec.scopeSelector.matchExpressions").iter().map(|it| (it.str_at("scopeName"), it));
    named.chain(selected).all(|(scope, expression)| match (resource, scope) {
        ("pods", "Terminating") => object.has("spec.activeDeadlineSeconds"),
        ("pods", "NotTerminating") => !object.has("spec.activeDeadlineSeconds"),
        ("pods", "BestEffort") => is_best_effort(object),
        ("pods", "NotBestEffort") => !is_best_effort(object),
        ("pods", "CrossNamespacePodAffinity") => looks_across_namespaces(object),
        ("pods", "PriorityClass") => selects(expression, object.at("spec.priorityClassName").as_str().as_slice()),
        ("persistentvolumeclaims", "VolumeAttributesClass") => {
            selects(expression, &attributes_classes_of(object).collect::<Vec<_>>())
        }
        _ => false,
    })
}

/// Whether an expression accepts one of an object's classes, or its having none. No expression means `Exists`.
fn selects(expression: &Value, classes: &[&str]) -> bool {
    let is_listed = |class: &&str| expression.strings_at("values").any(|value| value == *class);
    match expression.str_at("operator") {
        "In" => classes.iter().any(is_listed),
        "NotIn" => classes.is_empty() || !classes.iter().all(is_listed),
        "DoesNotExist" => classes.is_empty(),
        _ => !classes.is_empty(),
    }
}

fn is_best_effort(pod: &Value) -> bool {
    PodNeeds::deserialize(pod.at("spec")).is_ok_and(|needs| needs.qos_class == QosClass::BestEffort)
}

fn looks_across_namespaces(pod: &Value) -> bool {
    ["spec.affinity.podAffinity", "spec.affinity.podAntiAffinity"].into_iter().map(|path| pod.at(path)).any(|rules| {
        let preferred = rules.items_at("preferredDuringSchedulingIgnoredDuringExecution");
        (rules.items_at("requiredDuringSchedulingIgnoredDuringExecution").iter())
            .chain(preferred.iter().map(|weighted| weighted.at("podAffinityTerm")))
            .any(|term| term.has("namespaces") || term.has("namespaceSelector"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_must_be_within_every_scope() {
        let named = |scopes: &[&str]| json!({"scopes": scopes});
        let class = |scope, operator| json!({"scopeSelector": {"matchExpressions": [{"scopeName": scope, "operator": operator, "values": ["a"]}]}});
        let busy = json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]});
        let far =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"namespaceSelector": {}}]}});
        #[rustfmt::skip]
        let cases = [
            ("no scope",             "secrets", named(&[]),                 json!({}), true),
            ("a scope of pods",      "secrets", named(&["NotTerminating"]), json!({}), false),
            ("a deadline",           "pods", named(&["Terminating"]),       json!({"activeDeadlineSeconds": 1}), true),
            ("one of two",           "pods", named(&["BestEffort", "Terminating"]), json!({"containers": [{}]}), false),
            ("nothing requested",    "pods", named(&["BestEffort"]),        json!({"containers": [{}]}), true),
            ("something requested",  "pods", named(&["NotBestEffort"]),     busy, true),
            ("other namespaces",     "pods", named(&["CrossNamespacePodAffinity"]), json!({"affinity": far}), true),
            ("any class needs one",  "pods", named(&["PriorityClass"]),     json!({}), false),
            ("a listed class",       "pods", class("PriorityClass", "In"),  json!({"priorityClassName": "a"}), true),
            ("an excluded class",    "pods", class("PriorityClass", "NotIn"), json!({"priorityClassName": "a"}), false),
            ("none is not excluded", "pods", class("PriorityClass", "NotIn"), json!({}), true),
            ("a claim's class",      "persistentvolumeclaims", class("VolumeAttributesClass", "In"), json!({"volumeAttributesClassName": "a"}), true),
        ];
        for (rule, resource, quota, spec, expected) in cases {
            assert_eq!(in_scope(&json!({"spec": quota}), resource, &json!({"spec": spec})), expected, "{rule}");
        }
    }
}
