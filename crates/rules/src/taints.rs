//! Taints on nodes, and the tolerations that let pods ignore them.

use compact_str::CompactString;
use serde::Deserialize;

/// What a taint does to pods that do not tolerate it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum TaintEffect {
    /// They are not placed on the node.
    NoSchedule,
    /// They are placed elsewhere if possible.
    PreferNoSchedule,
    /// They are not placed on the node, and are evicted from it.
    NoExecute,
}

/// An entry of a node's `spec.taints`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Taint {
    /// A label key.
    pub key: CompactString,
    /// A label value, often empty.
    #[serde(default)]
    pub value: CompactString,
    /// What the taint does.
    pub effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
enum Operator {
    #[default]
    Equal,
    Exists,
    Lt,
    Gt,
}

/// An entry of a pod's `spec.tolerations`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Toleration {
    key: CompactString,
    operator: Operator,
    value: CompactString,
    effect: Option<TaintEffect>,
    /// How long a `NoExecute` taint is tolerated; `None` for ever.
    pub toleration_seconds: Option<i64>,
}

impl Toleration {
    /// Whether this covers `taint`. An empty key or effect stands for any.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        // A plus sign or a leading zero makes a value text, which no comparison matches.
        let number = |text: &str| text.parse::<i64>().ok().filter(|number| number.to_string() == text);
        let numbers = || number(&taint.value).zip(number(&self.value));
        self.effect.is_none_or(|effect| effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && match self.operator {
                Operator::Equal => self.value == taint.value,
                Operator::Exists => true,
                Operator::Lt => numbers().is_some_and(|(tainted, bound)| tainted < bound),
                Operator::Gt => numbers().is_some_and(|(tainted, bound)| tainted > bound),
            }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tolerations_match_on_key_value_and_effect() {
        let taint = Taint { key: "tier".into(), value: "5".into(), effect: TaintEffect::NoSchedule };
        #[rustfmt::skip]
        let cases = [
            ("equal is the default", json!({"key": "tier", "value": "5"}), true),
            ("another value",        json!({"key": "tier", "value": "6"}), false),
            ("another key",          json!({"key": "zone", "operator": "Exists"}), false),
            ("another effect",       json!({"key": "tier", "value": "5", "effect": "NoExecute"}), false),
            ("no key matches all",   json!({"operator": "Exists"}), true),
            ("taint above a bound",  json!({"key": "tier", "operator": "Gt", "value": "4"}), true),
            ("taint below a bound",  json!({"key": "tier", "operator": "Lt", "value": "10"}), true),
            ("no leading zeros",     json!({"key": "tier", "operator": "Gt", "value": "04"}), false),
            ("bounds are exclusive", json!({"key": "tier", "operator": "Lt", "value": "5"}), false),
        ];
        for (rule, toleration, expected) in cases {
            assert_eq!(serde_json::from_value::<Toleration>(toleration).unwrap().tolerates(&taint), expected, "{rule}");
        }
    }
}
