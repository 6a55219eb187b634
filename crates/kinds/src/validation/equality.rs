//! Equality in which an amount is the same however it is spelled, as `1Gi` and `1073741824` are.

use keelson_primitives::Quantity;
use serde_json::Value;

/// The members that hold an amount, or a map of them.
const AMOUNTS: [&str; 6] = ["capacity", "hard", "limits", "overhead", "requests", "sizeLimit"];

/// Whether two values in normal form mean the same.
pub fn means_the_same(a: &Value, b: &Value) -> bool {
    same(a, b, false)
}

fn same(a: &Value, b: &Value, is_amount: bool) -> bool {
    match (a, b) {
        (Value::Object(a), Value::Object(b)) => {
            let same_member = |((name, a), (other, b)): ((&String, _), (&String, _))| {
                name == other && same(a, b, is_amount || AMOUNTS.contains(&name.as_str()))
            };
            a.len() == b.len() && a.iter().zip(b).all(same_member)
        }
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b, false)),
        _ => a == b || is_amount && Quantity::from_json(a).is_some_and(|a| Some(a) == Quantity::from_json(b)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_amounts_have_several_spellings() {
        let same = |name: &str, a, b| means_the_same(&json!([{name: {"x": a}}]), &json!([{name: {"x": b}}]));
        assert!(same("limits", "1Ki", "1024"));
        assert!(!same("limits", "1Ki", "1k") && !same("labels", "1Ki", "1024"));
    }
}
