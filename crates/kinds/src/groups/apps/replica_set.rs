//! ReplicaSet.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::groups::core::pod;
use crate::{Column, Context, Field, Resource, Scalable, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    short_names: &["rs"],
    categories: &["all"],
    subresources: &[Subresource::SCALE, Subresource::STATUS],
    scale: Some(Scalable::WORKLOAD),
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The number of pods wanted.", "spec.replicas"),
        Column::integer("Current", "The number of pods that exist.", "status.replicas"),
        Column::integer("Ready", "The number of pods that are ready.", "status.readyReplicas"),
        Column::AGE,
        super::CONTAINERS,
        super::IMAGES,
        super::SELECTOR,
    ],
    ..Resource::new(super::V1, "ReplicaSet", "replicasets", &ReplicaSet)
};

struct ReplicaSet;

impl Strategy for ReplicaSet {
    fn default(&self, set: &mut Value) {
        set.or_set("spec.replicas", 1).within("spec.template", pod::default_template);
    }

    fn prepare_create(&self, set: &mut Value, context: Context) {
        self.prepare_update(set, &Value::Null, context);
    }

    fn prepare_update(&self, set: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(set, old, "spec.template", context);
        context.drop_gated("DeploymentReplicaSetTerminatingReplicas", "status.terminatingReplicas", set, old);
    }

    fn validate(&self, set: Field, context: Context) {
        super::validate_replicated(set.field("spec"), context);
    }

    fn validate_update(&self, set: Field, old: &Value, context: Context) {
        self.validate(set.keeps("spec.selector", old), context);
    }

    fn validate_subresource(&self, set: Field, _: &Value, _: Context) {
        super::validate_replica_counts(
            set.field("status"),
            &["fullyLabeledReplicas", "readyReplicas", "availableReplicas"],
        );
    }

    fn warn(&self, set: Field, old: &Value) {
        set.when(old.is_null()).check(super::warn_of_name);
        pod::warn_of_template(set.field("spec").if_changed(old.at("spec")).field("template"));
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;
    use crate::testing::{check_updates, create, row, with};
    use serde_json::json;

    #[test]
    fn rules() {
        let stored = create(&RESOURCE, with(&example(), "/status/replicas", json!(5)));
        assert_eq!(stored.at("status"), &json!({"replicas": 0}));
        assert_eq!(row(&RESOURCE, &stored), "a|1|0|0|5m|c|nginx|app=web");
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "status", &[
            ("/status", json!({"replicas": 2, "readyReplicas": 2, "availableReplicas": 1}), &[]),
            ("/status", json!({"replicas": 2, "availableReplicas": 1}), &["status.availableReplicas Invalid"]),
        ]);
    }
}
