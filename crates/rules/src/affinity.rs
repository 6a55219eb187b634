//! Node selector terms, and the node affinity that is made of them.

use compact_str::CompactString;
use keelson_primitives::Labels;
use serde::Deserialize;

use crate::null_as_default;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
struct Requirement {
    key: CompactString,
    operator: Operator,
    #[serde(default)]
    values: Vec<CompactString>,
}

impl Requirement {
    fn allows(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let numbers = || match self.values.as_slice() {
            [bound] => value?.parse::<i64>().ok().zip(bound.parse::<i64>().ok()),
            _ => None,
        };
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => numbers().is_some_and(|(value, bound)| value > bound),
            Operator::Lt => numbers().is_some_and(|(value, bound)| value < bound),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Requirement>,
    match_fields: Vec<Requirement>,
}

impl Term {
    fn named_nodes(&self) -> Option<&[CompactString]> {
        let rule = self.match_fields.iter().find(|rule| rule.key == "metadata.name" && rule.operator == Operator::In);
        rule.map(|rule| rule.values.as_slice())
    }

    /// Unlike an empty label selector, an empty term matches nothing.
    fn matches(&self, name: &str, labels: &Labels) -> bool {
        !(self.match_expressions.is_empty() && self.match_fields.is_empty())
            && self.match_expressions.iter().all(|rule| rule.allows(labels.get(&rule.key)))
            && self.match_fields.iter().all(|rule| rule.allows((rule.key == "metadata.name").then_some(name)))
    }
}

/// A core/v1 NodeSelector: alternatives, each of which is a list of requirements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    #[serde(deserialize_with = "null_as_default")]
    node_selector_terms: Vec<Term>,
}

impl NodeSelector {
    /// Whether the node with this name and these labels meets any of the alternatives.
    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.node_selector_terms.iter().any(|term| term.matches(name, labels))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
struct Preference {
    weight: i32,
    preference: Term,
}

/// A pod's `spec.affinity.nodeAffinity`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    preferred: Vec<Preference>,
}

impl NodeAffinity {
    /// Whether the node meets what is required.
    pub fn allows(&self, name: &str, labels: &Labels) -> bool {
        self.required.as_ref().is_none_or(|selector| selector.matches(name, labels))
    }

    /// The node that a required term names as its only one, which is how a DaemonSet places a pod.
    pub fn pinned_node(&self) -> Option<&str> {
        let mut rules = self.required.as_ref()?.node_selector_terms.iter().flat_map(|term| &term.match_fields);
        match rules.find(|rule| rule.key == "metadata.name" && rule.operator == Operator::In)?.values.as_slice() {
            [node] => Some(node),
            _ => None,
        }
    }

    /// The nodes that it names, if no others can meet what is required.
    pub fn named_nodes(&self) -> Option<impl Iterator<Item = &str>> {
        let terms = &self.required.as_ref()?.node_selector_terms;
        let names = terms.iter().filter_map(Term::named_nodes).flatten().map(CompactString::as_str);
        (!terms.is_empty() && terms.iter().all(|term| term.named_nodes().is_some())).then_some(names)
    }

    /// The total weight of the preferences that the node meets.
    pub fn preference(&self, name: &str, labels: &Labels) -> i64 {
        let met = self.preferred.iter().filter(|term| term.preference.matches(name, labels));
        met.map(|term| i64::from(term.weight)).sum()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn terms_are_alternatives_of_conjunctions() {
        let labels: Labels = serde_json::from_value(json!({"disk": "ssd", "generation": "5"})).unwrap();
        let rule =
            |key: &str, operator: &str, values: &[&str]| json!({"key": key, "operator": operator, "values": values});
        let term = |rules: &[Value]| json!({"matchExpressions": rules});
        let (ssd, hdd) = (rule("disk", "In", &["ssd"]), rule("disk", "In", &["hdd"]));
        #[rustfmt::skip]
        let cases = [
            ("no terms",            json!(null), false),
            ("an empty term",       json!([{}]), false),
            ("all rules of a term", json!([term(&[ssd.clone(), hdd.clone()])]), false),
            ("any term",            json!([term(&[hdd]), term(&[ssd])]), true),
            ("NotIn without label", json!([term(&[rule("zone", "NotIn", &["a"])])]), true),
            ("DoesNotExist",        json!([term(&[rule("disk", "DoesNotExist", &[])])]), false),
            ("Gt is numeric",       json!([term(&[rule("generation", "Gt", &["10"])])]), false),
            ("Lt is numeric",       json!([term(&[rule("generation", "Lt", &["10"])])]), true),
            ("Gt on text",          json!([term(&[rule("disk", "Gt", &["1"])])]), false),
            ("the node's name",     json!([{"matchFields": [rule("metadata.name", "In", &["a"])]}]), true),
        ];
        for (rule, terms, expected) in cases {
            let selector: NodeSelector = serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap();
            assert_eq!(selector.matches("a", &labels), expected, "{rule}");
        }
    }
}
