//! StorageClass and VolumeAttributesClass.

use std::collections::{BTreeMap, BTreeSet};

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::groups::core::pod::warn_of_node_label;
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, Strategy};

const MAX_PARAMETERS: usize = 512;

pub const STORAGE_CLASSES: Resource = Resource {
    namespaced: false,
    short_names: &["sc"],
    returns_deleted_object: true,
    columns: &[
        Column::text("Name", "The name of the class, and whether it is the default.", |class| {
            let marks =
                ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];
            let is_default = marks.iter().any(|mark| class.annotation(mark) == Some("true"));
            format!("{}{}", class.name(), if is_default { " (default)" } else { "" })
        })
        .naming(),
        Column::string("Provisioner", "The driver that makes its volumes.", "provisioner"),
        Column::string("ReclaimPolicy", "What happens to a volume that is released.", "reclaimPolicy"),
        Column::string("VolumeBindingMode", "When a volume is made and bound.", "volumeBindingMode"),
        Column::boolean("AllowVolumeExpansion", "Whether volumes may grow.", "allowVolumeExpansion").typed("string"),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "StorageClass", "storageclasses", &StorageClass)
};

pub const ATTRIBUTES_CLASSES: Resource = Resource {
    namespaced: false,
    short_names: &["vac"],
    returns_deleted_object: true,
    columns: &[Column::NAME, Column::string("DriverName", "The driver that applies it.", "driverName"), Column::AGE],
    ..Resource::new(super::V1, "VolumeAttributesClass", "volumeattributesclasses", &AttributesClass)
};

struct StorageClass;

impl Strategy for StorageClass {
    fn default(&self, class: &mut Value) {
        class.or_set("reclaimPolicy", "Delete").or_set("volumeBindingMode", "Immediate");
    }

    fn validate(&self, class: Field, _: Context) {
        validate_driver(class.field("provisioner"));
        validate_parameters(class.field("parameters"));
        class.field("reclaimPolicy").unless_empty().one_of(&["Delete", "Retain"]);
        class.field("volumeBindingMode").one_of(&["Immediate", "WaitForFirstConsumer"]);
        // Upstream counts a term without expressions as a duplicate, even the first.
        let mut topologies = BTreeSet::from([BTreeMap::new()]);
        for term in class.each("allowedTopologies") {
            let expressions = term.field("matchLabelExpressions");
            expressions.when(!topologies.insert(validate_topology(expressions))).duplicate();
        }
    }

    fn validate_update(&self, class: Field, old: &Value, context: Context) {
        self.validate(class, context);
        for name in ["parameters", "provisioner", "reclaimPolicy"] {
            class.field(name).if_changed(old.at(name)).forbidden(&format!("updates to {name} are forbidden."));
        }
        class.keeps("volumeBindingMode", old);
    }

    fn warn(&self, class: Field, _: &Value) {
        for term in class.each("allowedTopologies") {
            term.each("matchLabelExpressions").for_each(|expression| warn_of_node_label(expression.field("key")));
        }
    }
}

/// Returns the values that each label may have.
fn validate_topology<'a>(expressions: Field<'a>) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
    let (mut keys, mut topology) = (Seen::new(), BTreeMap::new());
    for expression in expressions.items() {
        let mut seen = Seen::new();
        let values = expression.required("values").items().map(|value| value.unique(&mut seen).str()).collect();
        topology.insert(expression.field("key").qualified_name().unique(&mut keys).str(), values);
    }
    topology
}

struct AttributesClass;

impl Strategy for AttributesClass {
    fn validate(&self, class: Field, _: Context) {
        validate_driver(class.field("driverName"));
        validate_parameters(class.field("parameters").require("must contain at least one key/value pair"));
    }

    fn validate_update(&self, class: Field, old: &Value, context: Context) {
        self.validate(class, context);
        for name in ["driverName", "parameters"] {
            class.field(name).if_changed(old.at(name)).forbidden(&format!("updates to {name} are forbidden."));
        }
    }
}

fn validate_driver(name: Field) {
    name.require("").format(|name| names::qualified_name(&name.to_lowercase()));
}

fn validate_parameters(parameters: Field) {
    if parameters.len() > MAX_PARAMETERS {
        return parameters.too_long(MAX_PARAMETERS);
    }
    parameters.when(parameters.get("").is_some()).invalid_value("", "field can not be empty.");
    super::validate_map_size(parameters);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn storage_class_rules() {
        let annotations = json!({"storageclass.kubernetes.io/is-default-class": "true"});
        let class = json!({"metadata": {"annotations": annotations}, "provisioner": "Example.com/disk"});
        let zones = |values: [&str; 2]| json!({"matchLabelExpressions": [{"key": "zone", "values": values}]});
        #[rustfmt::skip]
        check_creates(&STORAGE_CLASSES, class.clone(), &[
            ("/provisioner",       json!(""),        &["provisioner Required"]),
            ("/parameters",        json!({"": "a"}), &["parameters Invalid"]),
            ("/allowedTopologies", json!([{}]),      &["allowedTopologies[0].matchLabelExpressions Duplicate"]),
            ("/reclaimPolicy",     json!("Recycle"), &["reclaimPolicy NotSupported"]),
            ("/allowedTopologies", json!([zones(["a", "b"]), zones(["b", "a"])]), &["allowedTopologies[1].matchLabelExpressions Duplicate"]),
        ]);
        let stored = create(&STORAGE_CLASSES, class);
        #[rustfmt::skip]
        check_updates(&STORAGE_CLASSES, &stored, "", &[
            ("/parameters",           json!({"a": "b"}), &["parameters Forbidden"]),
            ("/allowVolumeExpansion", json!(true),       &[]),
        ]);
        assert_eq!(row(&STORAGE_CLASSES, &stored), "a (default)|Example.com/disk|Delete|Immediate|false|5m");
    }

    #[test]
    fn attributes_class_rules() {
        let class = json!({"driverName": "disk", "parameters": {"iops": "1"}});
        check_creates(&ATTRIBUTES_CLASSES, class.clone(), &[("/parameters", json!({}), &["parameters Required"])]);
        let stored = create(&ATTRIBUTES_CLASSES, class);
        check_updates(&ATTRIBUTES_CLASSES, &stored, "", &[("/parameters/iops", json!("2"), &["parameters Forbidden"])]);
    }
}
