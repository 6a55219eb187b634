//! The JSON inside the annotations of a `v1` autoscaler, byte for byte as upstream writes it.

use serde_json::Value;

use crate::table::join;

/// Every field name, in an order that agrees with each Go struct. Those of a behavior come last: upstream writes
/// them capitalised, and `null` when unset.
const FIELDS: &str = "type status lastTransitionTime reason message object pods resource containerResource external \
    kind name apiVersion target metricName metricSelector targetValue currentValue targetAverageUtilization \
    currentAverageUtilization targetAverageValue currentAverageValue selector averageValue container matchLabels \
    matchExpressions key operator values \
    scaleUp scaleDown stabilizationWindowSeconds selectPolicy policies tolerance value periodSeconds";
const RULES: [&str; 4] = ["stabilizationWindowSeconds", "selectPolicy", "policies", "tolerance"];

/// How field names are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Api,
    Behavior,
}

/// Writes a tree with its fields in Go's order.
pub fn write(value: &Value, spelling: Spelling) -> String {
    write_field("", value, spelling).replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026")
}

fn write_field(parent: &str, value: &Value, spelling: Spelling) -> String {
    match value {
        Value::Array(items) => format!("[{}]", join(items.iter().map(|item| write_field(parent, item, spelling)), ",")),
        Value::Object(fields) if parent != "matchLabels" => {
            let is_always_written = |name: &str| match parent {
                "" => spelling == Spelling::Behavior && name.starts_with("scale"),
                "scaleUp" | "scaleDown" => RULES.contains(&name),
                _ => false,
            };
            let members = FIELDS.split(' ').filter(|name| fields.contains_key(*name) || is_always_written(name));
            let members = members.map(|name| {
                let (initial, rest) = name.split_at(1);
                let initial = if spelling == Spelling::Behavior { initial.to_uppercase() } else { initial.to_owned() };
                format!(r#""{initial}{rest}":{}"#, write_field(name, &value[name], spelling))
            });
            format!("{{{}}}", join(members, ","))
        }
        _ => value.to_string(),
    }
}

/// Reads a tree whose field names may be in any case. Unknown fields are left out.
pub fn read(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().map(respell)
}

fn respell(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(respell).collect(),
        Value::Object(fields) => {
            let known = fields.into_iter().filter_map(|(given, value)| {
                let name = FIELDS.split(' ').find(|name| name.eq_ignore_ascii_case(&given))?;
                Some((name, if name == "matchLabels" { value } else { respell(value) }))
            });
            known.collect()
        }
        _ => value,
    }
}
