//! ReplicationController.

use keelson_primitives::{JsonExt, Labels, Selector};
use serde_json::Value;

use super::pod;
use crate::defaults::Defaults;
use crate::groups::apps;
use crate::{Column, Context, Field, Propagation, Resource, Scalable, SelectableField, Strategy, Subresource, table};

pub const RESOURCE: Resource = Resource {
    short_names: &["rc"],
    categories: &["all"],
    subresources: &[Subresource::SCALE, Subresource::STATUS],
    scale: Some(Scalable { selector_is_map: true, ..Scalable::WORKLOAD }),
    default_propagation: Propagation::Orphan,
    generation_tracks: &["spec"],
    selectable_fields: &[SelectableField::at(&["status.replicas"]).or("0")],
    columns: &[
        Column::NAME,
        Column::integer("Desired", "The number of pods wanted.", "spec.replicas"),
        Column::integer("Current", "The number of pods that exist.", "status.replicas"),
        Column::integer("Ready", "The number of pods that are ready.", "status.readyReplicas"),
        Column::AGE,
        apps::CONTAINERS,
        apps::IMAGES,
        Column::text("Selector", "The labels of its pods.", |set| table::labels(set.at("spec.selector"))).wide(),
    ],
    ..Resource::new(super::V1, "ReplicationController", "replicationcontrollers", &ReplicationController)
};

struct ReplicationController;

impl Strategy for ReplicationController {
    fn default(&self, set: &mut Value) {
        if let Some(labels) = set.opt_at("spec.template.metadata.labels").cloned() {
            set.or_set("spec.selector", labels.clone()).or_set("metadata.labels", labels);
        }
        set.or_set("spec.replicas", 1).within("spec.template", pod::default_template);
    }

    fn prepare_create(&self, set: &mut Value, context: Context) {
        self.prepare_update(set, &Value::Null, context);
    }

    fn prepare_update(&self, set: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(set, old, "spec.template", context);
    }

    fn validate(&self, set: Field, context: Context) {
        let spec = set.field("spec");
        spec.field("replicas").non_negative();
        spec.optional("minReadySeconds").non_negative();
        let selector = Selector::from_map(&Labels::from_json(spec.required("selector").value));
        spec.field("template").require_set("").check(|template| {
            apps::validate_selected(template, &selector);
            pod::validate_template(template, context);
            apps::validate_runs_forever(template, "ReplicationController");
        });
    }

    fn validate_subresource(&self, set: Field, _: &Value, _: Context) {
        let parts = ["fullyLabeledReplicas", "readyReplicas", "availableReplicas"];
        apps::validate_replica_counts(set.field("status"), &parts);
    }

    fn warn(&self, set: Field, old: &Value) {
        set.when(old.is_null()).check(apps::warn_of_name);
        pod::warn_of_template(set.field("spec").if_changed(old.at("spec")).field("template"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row, with};
    use serde_json::json;

    #[test]
    fn rules() {
        let set = with(&apps::example(), "/spec/selector", json!(null));
        #[rustfmt::skip]
        check_creates(&RESOURCE, set.clone(), &[
            ("/spec/template", json!(null),       &["spec.selector Required", "spec.template Required"]),
            ("/spec/selector", json!({"a": "b"}), &["spec.template.metadata.labels Invalid"]),
        ]);
        let stored = create(&RESOURCE, set);
        assert_eq!(
            (row(&RESOURCE, &stored).as_str(), stored.label("app")),
            ("a|1|0|0|5m|c|nginx|app=web", Some("web"))
        );
    }
}
