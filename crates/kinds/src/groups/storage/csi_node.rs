//! CSINode.

use std::collections::HashMap;

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::groups::core::volume_spec::validate_driver_name;
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    returns_deleted_object: true,
    allow_unconditional_update: false,
    columns: &[
        Column::NAME,
        Column::count("Drivers", "How many drivers run on the node.", |node| {
            node.items_at("spec.drivers").len() as i64
        }),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "CSINode", "csinodes", &CsiNode)
};

struct CsiNode;

impl Strategy for CsiNode {
    fn validate(&self, node: Field, _: Context) {
        let mut names = Seen::new();
        for driver in node.each("spec.drivers") {
            validate_driver_name(driver.field("name").unique(&mut names));
            let id = driver.required("nodeID");
            id.must(id.len() <= 256, "must be 256 characters or less");
            driver.optional("allocatable.count").non_negative();
            let mut keys = Seen::new();
            for key in driver.each("topologyKeys") {
                key.reported_at(driver).unique(&mut keys).qualified_name().require("");
            }
        }
    }

    fn validate_update(&self, node: Field, old: &Value, context: Context) {
        self.validate(node, context);
        let known: HashMap<_, _> = old.items_at("spec.drivers").iter().map(|it| (it.str_at("name"), it)).collect();
        let counts_change = context.gates.enabled("MutableCSINodeAllocatableCount");
        let fixed = ["nodeID", "topologyKeys"].into_iter().chain((!counts_change).then_some("allocatable"));
        let drivers = node.field("spec.drivers");
        for driver in drivers.items() {
            let Some(old) = known.get(driver.str_at("name")) else { continue };
            let kept = fixed.clone().all(|name| driver.at(name) == old.at(name));
            driver.reported_at(drivers).must(kept, "field is immutable");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create};
    use serde_json::json;

    #[test]
    fn rules() {
        let stored = create(&RESOURCE, json!({"spec": {"drivers": [{"name": "disk", "nodeID": "1"}]}}));
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/drivers/0/allocatable", json!({"count": 3}),      &[]),
            ("/spec/drivers/0/nodeID",      json!("2"),               &["spec.drivers Invalid"]),
            ("/spec/drivers/1",             json!({"name": "other"}), &["spec.drivers[1].nodeID Required"]),
            ("/spec/drivers/1", json!({"name": "b", "nodeID": "1", "topologyKeys": ["a", "a"]}), &["spec.drivers[1] Duplicate"]),
        ]);
    }
}
