//! The scopes that narrow a quota to some pods or claims.

use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde_json::Value;

use crate::{PodNeeds, QosClass, attributes_classes_of};

/// Whether `object` is within every scope of `quota`.
pub fn in_scope(quota: &Value, resource: &str, object: &Value) -> bool {
    scopes(quota.at("spec")).next().is_none() || Traits::of(resource, object).are_within(quota.at("spec"))
}

/// All that a scope can ask of an object.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Traits(Subject);

#[derive(Debug, PartialEq, Eq, Hash)]
enum Subject {
    Pod { has_deadline: bool, best_effort: bool, across_namespaces: bool, priority_class: Option<String> },
    Claim { attributes_classes: Vec<String> },
    Other,
}

impl Traits {
    /// The traits of an object of `resource`.
    pub fn of(resource: &str, object: &Value) -> Self {
        Self(match resource {
            "pods" => Subject::Pod {
                has_deadline: object.has("spec.activeDeadlineSeconds"),
                best_effort: is_best_effort(object),
                across_namespaces: looks_across_namespaces(object),
                priority_class: object.at("spec.priorityClassName").as_str().map(str::to_owned),
            },
            "persistentvolumeclaims" => {
                Subject::Claim { attributes_classes: attributes_classes_of(object).map(str::to_owned).collect() }
            }
            _ => Subject::Other,
        })
    }

    /// Whether the object is within every scope of the quota that has this `spec`.
    pub fn are_within(&self, spec: &Value) -> bool {
        scopes(spec).all(|(scope, expression)| match (&self.0, scope) {
            (Subject::Pod { has_deadline, .. }, "Terminating") => *has_deadline,
            (Subject::Pod { has_deadline, .. }, "NotTerminating") => !has_deadline,
            (Subject::Pod { best_effort, .. }, "BestEffort") => *best_effort,
            (Subject::Pod { best_effort, .. }, "NotBestEffort") => !best_effort,
            (Subject::Pod { across_namespaces, .. }, "CrossNamespacePodAffinity") => *across_namespaces,
            (Subject::Pod { priority_class, .. }, "PriorityClass") => selects(expression, priority_class.as_slice()),
            (Subject::Claim { attributes_classes }, "VolumeAttributesClass") => selects(expression, attributes_classes),
            _ => false,
        })
    }
}

/// Each scope's name, with its expression if it has one.
fn scopes(spec: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let named = spec.strings_at("scopes").map(|scope| (scope, &Value::Null));
    named.chain(spec.items_at("scopeSelector.matchExpressions").iter().map(|it| (it.str_at("scopeName"), it)))
}

/// Whether an expression accepts one of an object's classes, or its having none. No expression means `Exists`.
fn selects(expression: &Value, classes: &[String]) -> bool {
    let is_listed = |class: &String| expression.strings_at("values").any(|value| value == class);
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
