//! The rules for the fields of a pod that say where it may run.

use keelson_primitives::{FeatureGates, JsonExt, names};

use crate::Field;
use crate::groups::core::node::TAINT_EFFECTS;
use crate::validation::metadata::validate_labels;
use crate::validation::selector::{validate_label_selector, validate_node_selector, validate_node_selector_term};
use crate::validation::{Ratchet, Seen};

/// The hard terms of an affinity.
pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// The weighted terms of an affinity.
pub const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// Checks the scheduling fields of a pod's spec.
pub fn validate(spec: Field, gates: &FeatureGates) {
    spec.optional("nodeSelector").check(validate_labels);
    spec.optional("affinity").check(validate_affinity);
    spec.each("tolerations").for_each(|toleration| validate_toleration(toleration, gates));
    spec.optional("topologySpreadConstraints").check(validate_spread);
    spec.optional("preemptionPolicy").require("").one_of(&["PreemptLowerPriority", "Never"]);
    spec.optional("schedulingGroup").required("podGroupName").dns_subdomain();
    let mut seen = Seen::new();
    for gate in spec.each("schedulingGates") {
        gate.field("name").reported_at(gate).qualified_name().unique(&mut seen);
    }
}

fn validate_affinity(affinity: Field) {
    let weighted = |term: Field| {
        _ = term.field("weight").must((1..=100).contains(&term.int_at("weight")), "must be in the range 1-100")
    };
    let of_nodes = affinity.optional("nodeAffinity");
    of_nodes.optional(REQUIRED).check(validate_node_selector);
    of_nodes
        .each(PREFERRED)
        .for_each(|term| validate_node_selector_term(term.check(weighted).field("preference"), false));
    for of_pods in [affinity.optional("podAffinity"), affinity.optional("podAntiAffinity")] {
        of_pods.each(REQUIRED).for_each(validate_pod_term);
        of_pods.each(PREFERRED).for_each(|term| validate_pod_term(term.check(weighted).field("podAffinityTerm")));
    }
}

fn validate_pod_term(term: Field) {
    term.optional("labelSelector").check(validate_label_selector);
    term.optional("namespaceSelector").check(validate_label_selector);
    term.each("namespaces").for_each(|name| _ = name.reported_at(term.field("namespace")).dns_label());
    term.field("topologyKey").require("can not be empty");
    term.field("topologyKey").qualified_name();
    validate_label_keys(term);
    let mismatched: Seen<_> = term.value.strings_at("mismatchLabelKeys").collect();
    for key in term.each("matchLabelKeys") {
        key.must(!mismatched.contains(key.str()), "exists in both matchLabelKeys and mismatchLabelKeys");
    }
}

/// Checks the keys whose values are taken from the pod's own labels.
fn validate_label_keys(term: Field) {
    for keys in [term.optional("matchLabelKeys"), term.optional("mismatchLabelKeys")] {
        if term.has("labelSelector") {
            keys.items().for_each(|key| _ = key.qualified_name());
        } else {
            keys.forbidden("must not be specified when labelSelector is not set");
        }
    }
    if !term.has("matchLabelKeys") {
        return;
    }
    // A pod has each key merged into its selector once, so only a second use is a fault.
    let mut used: Seen<_> = term.value.entries_at("labelSelector.matchLabels").map(|(key, _)| key).collect();
    let expressions = term.value.items_at("labelSelector.matchExpressions").iter();
    let repeated: Seen<_> =
        expressions.map(|expression| expression.str_at("key")).filter(|key| !used.insert(key)).collect();
    let mut reported = Seen::new();
    for (index, key) in term.value.items_at("matchLabelKeys").iter().map(|key| key.str_at("")).enumerate().rev() {
        if repeated.contains(key) && reported.insert(key) {
            term.index(index).invalid_value(key, "exists in both matchLabelKeys and labelSelector");
        }
    }
}

fn validate_spread(constraints: Field) {
    let mut later = Seen::new();
    for constraint in (0..constraints.len()).rev().map(|index| constraints.index(index)) {
        constraint.field("maxSkew").must(constraint.int_at("maxSkew") > 0, "must be greater than zero");
        constraint.field("topologyKey").require("can not be empty");
        let action = constraint.field("whenUnsatisfiable").one_of(&["DoNotSchedule", "ScheduleAnyway"]).str();
        if !later.insert((constraint.str_at("topologyKey"), action)) {
            let pair = format!("{{{}, {action}}}", constraint.str_at("topologyKey"));
            constraint.field("{topologyKey, whenUnsatisfiable}").holding(&pair.into()).duplicate();
        }
        let domains =
            constraint.optional("minDomains").must(constraint.int_at("minDomains") > 0, "must be greater than zero");
        domains.must(action == "DoNotSchedule", "can only use minDomains if whenUnsatisfiable=DoNotSchedule");
        for policy in ["nodeAffinityPolicy", "nodeTaintsPolicy"] {
            constraint.optional(policy).one_of(&["Honor", "Ignore"]);
        }
        constraint.optional("labelSelector").check(validate_label_selector);
        validate_label_keys(constraint.ratcheted(Ratchet::LabelKeys));
    }
}

/// Checks one toleration.
pub fn validate_toleration(toleration: Field, gates: &FeatureGates) {
    let (operator, value) = (toleration.field("operator"), toleration.str_at("value"));
    if !toleration.optional("key").qualified_name().is_live() {
        operator.must(
            operator.str() == "Exists",
            "operator must be Exists when `key` is empty, which means \"match all values and all keys\"",
        );
    }
    match operator.str() {
        "" | "Equal" => _ = operator.text_format(value, names::label_value),
        "Exists" => {
            operator.when(!value.is_empty()).invalid_value(value, "value must be empty when `operator` is 'Exists'")
        }
        "Lt" | "Gt" if gates.enabled("TaintTolerationComparisonOperators") => {
            toleration
                .field("value")
                .must(value.parse::<i64>().is_ok_and(|n| n.to_string() == value), "must be a decimal integer");
        }
        "Lt" | "Gt" => operator.ratcheted(Ratchet::TolerationOperator).not_supported(&["Equal", "Exists"]),
        _ => operator.not_supported(&["Equal", "Exists"]),
    }
    let effect = toleration.field("effect");
    effect.unless_empty().one_of(TAINT_EFFECTS);
    effect.must(
        !toleration.has("tolerationSeconds") || effect.str() == "NoExecute",
        "effect must be 'NoExecute' when `tolerationSeconds` is set",
    );
}
