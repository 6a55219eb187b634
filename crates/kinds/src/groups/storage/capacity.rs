//! CSIStorageCapacity.

use serde_json::Value;

use crate::groups::core::pod::warn_of_node_label;
use crate::validation::selector::validate_label_selector;
use crate::{Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    allow_unconditional_update: false,
    ..Resource::new(super::V1, "CSIStorageCapacity", "csistoragecapacities", &Capacity)
};

struct Capacity;

impl Strategy for Capacity {
    fn validate(&self, capacity: Field, _: Context) {
        capacity.optional("nodeTopology").check(validate_label_selector);
        capacity.field("storageClassName").dns_subdomain();
        capacity.optional("capacity").non_negative_quantity();
    }

    fn validate_update(&self, capacity: Field, old: &Value, context: Context) {
        self.validate(capacity.keeps("nodeTopology", old).keeps("storageClassName", old), context);
    }

    fn warn(&self, capacity: Field, _: &Value) {
        capacity
            .each("nodeTopology.matchExpressions")
            .for_each(|expression| warn_of_node_label(expression.field("key")));
        for (key, label) in capacity.field("nodeTopology.matchLabels").entries() {
            warn_of_node_label(label.holding(&key.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create};
    use serde_json::json;

    #[test]
    fn only_the_amounts_change() {
        #[rustfmt::skip]
        check_updates(&RESOURCE, &create(&RESOURCE, json!({"storageClassName": "fast"})), "", &[
            ("/capacity",         json!("1Gi"),  &[]),
            ("/capacity",         json!("-1"),   &["capacity Invalid"]),
            ("/nodeTopology",     json!({}),     &["nodeTopology Invalid"]),
            ("/storageClassName", json!("slow"), &["storageClassName Invalid"]),
        ]);
    }
}
