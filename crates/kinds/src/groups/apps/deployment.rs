//! Deployment.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::groups::core::pod;
use crate::{Column, Context, Field, Resource, Scalable, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    short_names: &["deploy"],
    categories: &["all"],
    subresources: &[Subresource::SCALE, Subresource::STATUS],
    scale: Some(Scalable::WORKLOAD),
    // Annotations count because the controller copies them to ReplicaSets.
    generation_tracks: &["spec", "metadata.annotations"],
    columns: &[
        Column::NAME,
        Column::text("Ready", "Ready pods, out of those wanted.", |deployment| {
            format!("{}/{}", deployment.int_at("status.readyReplicas"), deployment.int_at("spec.replicas"))
        }),
        Column::integer("Up-to-date", "Pods that have the current template.", "status.updatedReplicas").typed("string"),
        Column::integer("Available", "Pods that have been ready for long enough.", "status.availableReplicas")
            .typed("string"),
        Column::AGE,
        super::CONTAINERS,
        super::IMAGES,
        super::SELECTOR,
    ],
    ..Resource::new(super::V1, "Deployment", "deployments", &Deployment)
};

struct Deployment;

impl Strategy for Deployment {
    fn default(&self, deployment: &mut Value) {
        let spec = deployment.ensure("spec");
        spec.or_set("replicas", 1).or_set("revisionHistoryLimit", 10).or_set("progressDeadlineSeconds", 600);
        if spec.or_set_text("strategy.type", "RollingUpdate").str_at("strategy.type") == "RollingUpdate" {
            spec.ensure("strategy.rollingUpdate").or_set("maxUnavailable", "25%").or_set("maxSurge", "25%");
        }
        spec.within("template", pod::default_template);
    }

    fn prepare_create(&self, deployment: &mut Value, context: Context) {
        pod::drop_gated_template_fields(deployment, &Value::Null, "spec.template", context);
    }

    fn prepare_update(&self, deployment: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            deployment.copy_from(old, "metadata.labels");
            context.drop_gated(
                "DeploymentReplicaSetTerminatingReplicas",
                "status.terminatingReplicas",
                deployment,
                old,
            );
        } else {
            pod::drop_gated_template_fields(deployment, old, "spec.template", context);
        }
    }

    fn validate(&self, deployment: Field, context: Context) {
        let spec = deployment.field("spec");
        super::validate_replicated(spec, context);
        validate_strategy(spec.field("strategy"));
        spec.optional("revisionHistoryLimit").non_negative();
        let deadline = spec.optional("progressDeadlineSeconds").non_negative();
        deadline.must(deadline.int() > spec.int_at("minReadySeconds"), "must be greater than minReadySeconds");
    }

    fn validate_update(&self, deployment: Field, old: &Value, context: Context) {
        self.validate(deployment.keeps("spec.selector", old), context);
    }

    fn validate_subresource(&self, deployment: Field, old: &Value, _: Context) {
        let status = deployment.field("status");
        super::validate_replica_counts(status, &["updatedReplicas", "readyReplicas", "availableReplicas"]);
        status.optional("unavailableReplicas").non_negative();
        super::validate_collisions(deployment, old);
    }

    fn warn(&self, deployment: Field, old: &Value) {
        deployment.when(old.is_null()).check(super::warn_of_name);
        pod::warn_of_template(deployment.field("spec").if_changed(old.at("spec")).field("template"));
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["spec", "metadata.labels"])
    }
}

fn validate_strategy(strategy: Field) {
    let rolling = strategy.optional("rollingUpdate");
    match strategy.str_at("type") {
        "Recreate" => rolling.forbidden("may not be specified when strategy `type` is 'Recreate'"),
        "RollingUpdate" => {
            let unavailable = rolling.field("maxUnavailable").count_or_percent().at_most_100_percent();
            let surge = rolling.field("maxSurge").count_or_percent();
            unavailable.must(
                super::amount(unavailable) != 0 || super::amount(surge) != 0,
                "may not be 0 when `maxSurge` is 0",
            );
        }
        _ => strategy.field("type").reported_at(strategy).not_supported(&["Recreate", "RollingUpdate"]),
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};
    use serde_json::json;

    #[test]
    fn rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCE, example(), &[
            ("/spec/replicas",                    json!(-1),      &["spec.replicas Invalid"]),
            ("/spec/selector",                    json!(null),    &["spec.selector Required", "spec.template.metadata.labels Invalid"]),
            ("/spec/selector",                    json!({}),      &["spec.selector Invalid"]),
            ("/spec/template/spec/restartPolicy", json!("Never"), &["spec.template.spec.restartPolicy NotSupported"]),
            ("/spec/template/spec/containers",    json!([]),      &["spec.template.spec.containers Required"]),
            ("/spec/minReadySeconds",             json!(600),     &["spec.progressDeadlineSeconds Invalid"]),
            ("/spec/strategy/type",               json!("Fast"),  &["spec.strategy NotSupported"]),
            ("/spec/strategy/rollingUpdate",      json!({"maxSurge": 0, "maxUnavailable": "0%"}), &["spec.strategy.rollingUpdate.maxUnavailable Invalid"]),
        ]);
        let stored = create(&RESOURCE, example());
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/selector/matchExpressions", json!([{"key": "app", "operator": "Exists"}]), &["spec.selector Invalid"]),
            ("/spec/strategy/type",             json!("Recreate"), &["spec.strategy.rollingUpdate Forbidden"]),
        ]);
        check_updates(
            &RESOURCE,
            &stored,
            "status",
            &[("/status/readyReplicas", json!(1), &["status.readyReplicas Invalid"])],
        );
    }

    #[test]
    fn spec_and_status_are_written_apart() {
        let stored = create(&RESOURCE, example());
        assert_eq!(update(&RESOURCE, &stored, "", "/status/replicas", json!(3)), stored);
        assert_eq!(update(&RESOURCE, &stored, "status", "/spec/replicas", json!(3)), stored);
        assert_eq!(update(&RESOURCE, &stored, "", "/spec/replicas", json!(0)).int_at("metadata.generation"), 2);
        assert_eq!(row(&RESOURCE, &stored), "a|0/1|0|0|5m|c|nginx|app=web");
    }

    #[test]
    fn scale_is_a_view_of_the_replicas() {
        let mut stored = create(&RESOURCE, example());
        let mut scale = Scalable::WORKLOAD.read(&stored);
        assert_eq!(scale.at("status"), &json!({"replicas": 0, "selector": "app=web"}));
        scale.set_at("spec.replicas", -1);
        assert!(Scalable::WORKLOAD.write(&mut stored, &scale).unwrap_err().is_invalid());
        scale.remove_at("spec.replicas");
        Scalable::WORKLOAD.write(&mut stored, &scale).unwrap();
        assert_eq!(stored.i64_at("spec.replicas"), Some(0));
    }
}
