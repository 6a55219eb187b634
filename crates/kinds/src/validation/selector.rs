//! The rules for label selectors and node selectors.

use keelson_primitives::{JsonExt, names};

use super::metadata::validate_labels;
use super::{Field, Ratchet};

const VALUES_REQUIRED: &str = "must be specified when `operator` is 'In' or 'NotIn'";
const VALUES_FORBIDDEN: &str = "may not be specified when `operator` is 'Exists' or 'DoesNotExist'";

/// Checks a `metav1.LabelSelector`.
pub fn validate_label_selector(selector: Field) {
    selector.optional("matchLabels").check(validate_labels);
    for expression in selector.each("matchExpressions") {
        validate_operator(expression, false);
        expression.field("key").qualified_name();
        validate_values(expression.ratcheted(Ratchet::LabelSelectorValue));
    }
}

/// Checks a `NodeSelector`.
pub fn validate_node_selector(selector: Field) {
    let terms = selector.field("nodeSelectorTerms").require("must have at least one node selector term");
    terms.items().for_each(|term| validate_node_selector_term(term, true));
}

/// Checks a `NodeSelectorTerm`. A term that is only preferred may compare with values that no label can have.
pub fn validate_node_selector_term(term: Field, required: bool) {
    for expression in term.each("matchExpressions") {
        validate_operator(expression, true);
        expression.field("key").qualified_name();
        expression.when(required).ratcheted(Ratchet::NodeSelectorValue).check(validate_values);
    }
    for requirement in term.each("matchFields") {
        let values = requirement.field("values");
        match requirement.str_at("operator") {
            "In" | "NotIn" if values.len() == 1 => {}
            "In" | "NotIn" => {
                values.missing("must be only one value when `operator` is 'In' or 'NotIn' for node field selector");
            }
            _ => requirement.field("operator").invalid("not a valid selector operator"),
        }
        let by_name = requirement.str_at("key") == "metadata.name";
        requirement.field("key").must(by_name, "not a valid field selector key");
        for name in values.when(by_name).items() {
            name.dns_subdomain();
        }
    }
}

fn validate_operator(expression: Field, may_compare: bool) {
    let values = expression.field("values");
    match expression.str_at("operator") {
        "In" | "NotIn" | "Exists" | "DoesNotExist" => validate_set_operator(expression),
        "Gt" | "Lt" if may_compare => {
            values.when(values.len() != 1).missing("must be specified single value when `operator` is 'Lt' or 'Gt'");
        }
        _ => expression.field("operator").invalid("not a valid selector operator"),
    }
}

/// Checks that an expression has values just if its operator takes them. An unknown operator passes.
pub fn validate_set_operator(expression: Field) {
    let values = expression.field("values");
    match expression.str_at("operator") {
        "In" | "NotIn" => values.when(values.is_empty()).missing(VALUES_REQUIRED),
        "Exists" | "DoesNotExist" => values.unless_empty().forbidden(VALUES_FORBIDDEN),
        _ => {}
    }
}

/// Checks that the values of an expression are fit for labels.
pub fn validate_values(expression: Field) {
    for value in expression.each("values") {
        value.format(names::label_value);
    }
}

/// Whether a `metav1.LabelSelector` has no condition.
pub fn is_empty(selector: Field) -> bool {
    !selector.has("matchLabels") && !selector.has("matchExpressions")
}
