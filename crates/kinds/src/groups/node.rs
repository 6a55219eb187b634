//! The `node.k8s.io` group: RuntimeClass.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::core::{pod, resource_list};
use crate::validation::Seen;
use crate::validation::metadata::validate_labels;
use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCES: &[Resource] = &[Resource {
    namespaced: false,
    allow_create_on_update: true,
    allow_unconditional_update: false,
    qualified_finalizers: false,
    columns: &[
        Column::NAME,
        Column::string("Handler", "The runtime configuration that runs its pods.", "handler"),
        Column::AGE,
    ],
    ..Resource::new(("node.k8s.io", "v1"), "RuntimeClass", "runtimeclasses", &RuntimeClass)
}];

struct RuntimeClass;

impl Strategy for RuntimeClass {
    fn validate(&self, class: Field, context: Context) {
        class.field("handler").dns_label();
        if let Some(overhead) = class.child("overhead") {
            // Upstream checks the overhead as if it were a container's limits.
            let as_limits = json!({"limits": overhead.at("podFixed")});
            let name_rules = resource_list::validate_container_resource_name;
            resource_list::validate_requirements(overhead.holding(&as_limits), name_rules);
        }
        class.optional("scheduling.nodeSelector").check(validate_labels);
        let mut seen = Seen::new();
        let tolerations = class.field("scheduling.tolerations");
        // Upstream has the name of the list twice in these paths.
        for toleration in tolerations.field("tolerations").holding(tolerations.value).items() {
            pod::validate_toleration(toleration, context.gates);
        }
        for toleration in tolerations.items() {
            let identity = ["key", "operator", "value", "effect"].map(|name| toleration.str_at(name));
            toleration.when(!seen.insert(identity)).duplicate();
        }
    }

    fn validate_update(&self, class: Field, old: &Value, context: Context) {
        self.validate(class.keeps("handler", old), context);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create};

    #[test]
    fn rules() {
        let (class, toleration) = (json!({"handler": "runc"}), json!({"operator": "Exists"}));
        #[rustfmt::skip]
        check_creates(&RESOURCES[0], class.clone(), &[
            ("/handler",                json!("a.b"),                    &["handler Invalid"]),
            ("/overhead/podFixed/cpu",  json!("-1"),                     &["overhead.limits[cpu] Invalid"]),
            ("/scheduling/tolerations", json!([toleration, toleration]), &["scheduling.tolerations[1] Duplicate"]),
        ]);
        let stored = create(&RESOURCES[0], class);
        check_updates(&RESOURCES[0], &stored, "", &[("/handler", json!("kata"), &["handler Invalid"])]);
    }
}
