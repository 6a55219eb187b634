//! The `scheduling.k8s.io` group: PriorityClass.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCES: &[Resource] = &[Resource {
    namespaced: false,
    short_names: &["pc"],
    generation_tracks: &["value"],
    columns: &[
        Column::NAME,
        Column::integer("Value", "The priority of its pods.", "value"),
        Column::boolean("Global-Default", "Whether pods that name no class get this one.", "globalDefault"),
        Column::AGE,
        Column::string("PreemptionPolicy", "Whether its pods may displace others.", "preemptionPolicy"),
    ],
    ..Resource::new(("scheduling.k8s.io", "v1"), "PriorityClass", "priorityclasses", &PriorityClass)
}];

const HIGHEST_USER_PRIORITY: i64 = 1_000_000_000;
const SYSTEM_CLASSES: [(&str, i64, &str); 2] = [
    ("system-cluster-critical", 2_000_000_000, "For pods that the cluster needs, on whichever node."),
    ("system-node-critical", 2_000_001_000, "For pods that their node needs."),
];

/// The PriorityClasses that every cluster has, and that cannot be deleted.
pub fn system_priority_classes() -> [Value; 2] {
    SYSTEM_CLASSES.map(|(name, value, about)| json!({"metadata": {"name": name}, "value": value, "description": about}))
}

struct PriorityClass;

impl Strategy for PriorityClass {
    fn default(&self, class: &mut Value) {
        class.or_set("preemptionPolicy", "PreemptLowerPriority");
    }

    fn validate(&self, class: Field, _: Context) {
        let value = class.field("value");
        if class.name().starts_with("system-") {
            let is_known = SYSTEM_CLASSES.iter().any(|known| (known.0, known.1) == (class.name(), value.int()));
            class.field("metadata.name").when(!is_known || class.bool_at("globalDefault")).forbidden(
                "priority class names with 'system-' prefix are reserved for system use only. error: this is not a \
                 known system priority class",
            );
        } else if value.int() > HIGHEST_USER_PRIORITY {
            value.forbidden(&format!("maximum allowed value of a user defined priority is {HIGHEST_USER_PRIORITY}"));
        }
        class.required("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    }

    fn validate_update(&self, class: Field, old: &Value, _: Context) {
        class.field("value").if_changed(old.at("value")).forbidden("may not be changed in an update.");
        class.keeps("preemptionPolicy", old);
    }

    fn refuse_deletion(&self, name: &str) -> Option<&'static str> {
        let is_system = SYSTEM_CLASSES.iter().any(|known| known.0 == name);
        is_system.then_some("this is a system priority class and cannot be deleted")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};

    #[test]
    fn rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCES[0], json!({"value": 5}), &[
            ("/value",            json!(1_000_000_001),          &["value Forbidden"]),
            ("/metadata/name",    json!("system-node-critical"), &["metadata.name Forbidden"]),
            ("/preemptionPolicy", json!("Always"),               &["preemptionPolicy NotSupported"]),
        ]);
        let [system, _] = system_priority_classes().map(|class| create(&RESOURCES[0], class));
        assert_eq!(row(&RESOURCES[0], &system), "system-cluster-critical|2000000000|false|5m|PreemptLowerPriority");
        #[rustfmt::skip]
        check_updates(&RESOURCES[0], &system, "", &[
            ("/value",            json!(1),       &["value Forbidden"]),
            ("/preemptionPolicy", json!("Never"), &["preemptionPolicy Invalid"]),
        ]);
    }
}
