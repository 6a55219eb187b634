//! The `autoscaling` group: HorizontalPodAutoscaler, stored as `v2`.

mod annotation;
mod columns;
mod v1;
mod validate;

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::defaults::Defaults;
use crate::{Context, Field, Resource, Strategy, Subresource};

const KIND: &str = "HorizontalPodAutoscaler";
const V2: (&str, &str) = ("autoscaling", "v2");

const RESOURCE: Resource = Resource {
    short_names: &["hpa"],
    categories: &["all"],
    subresources: &[Subresource::STATUS],
    columns: columns::COLUMNS,
    ..Resource::new(V2, KIND, "horizontalpodautoscalers", &Autoscaler)
};

pub const RESOURCES: &[Resource] =
    &[RESOURCE, Resource { version: "v1", stored_as: Some("autoscaling/v2"), strategy: &v1::Autoscaler, ..RESOURCE }];

/// Each type of metric and the field that describes it.
const SOURCES: [(&str, &str); 5] = [
    ("Object", "object"),
    ("External", "external"),
    ("Pods", "pods"),
    ("Resource", "resource"),
    ("ContainerResource", "containerResource"),
];
const DEFAULT_CPU_PERCENT: i64 = 80;

fn cpu_metric(percent: i64) -> Value {
    let target = json!({"type": "Utilization", "averageUtilization": percent});
    json!({"type": "Resource", "resource": {"name": "cpu", "target": target}})
}

struct Autoscaler;

impl Strategy for Autoscaler {
    fn default(&self, autoscaler: &mut Value) {
        v1::take_annotations(autoscaler);
        let spec = autoscaler.ensure("spec");
        spec.or_set("minReplicas", 1).or_set("metrics", json!([cpu_metric(DEFAULT_CPU_PERCENT)]));
        spec.within("behavior", |behavior| {
            let policy = |unit, value| json!({"type": unit, "value": value, "periodSeconds": 15});
            let up = behavior.ensure("scaleUp").or_set("stabilizationWindowSeconds", 0).or_set("selectPolicy", "Max");
            up.or_set("policies", json!([policy("Pods", 4), policy("Percent", 100)]));
            let down = behavior.ensure("scaleDown").or_set("selectPolicy", "Max");
            down.or_set("policies", json!([policy("Percent", 100)]));
        });
    }

    fn prepare_create(&self, autoscaler: &mut Value, context: Context) {
        self.prepare_update(autoscaler, &Value::Null, context);
    }

    fn prepare_update(&self, autoscaler: &mut Value, old: &Value, context: Context) {
        for path in ["spec.behavior.scaleUp.tolerance", "spec.behavior.scaleDown.tolerance"] {
            context.drop_gated("HPAConfigurableTolerance", path, autoscaler, old);
        }
    }

    fn validate(&self, autoscaler: Field, context: Context) {
        self.validate_update(autoscaler, &Value::Null, context);
    }

    fn validate_update(&self, autoscaler: Field, old: &Value, context: Context) {
        validate::spec(autoscaler.field("spec"), old.at("spec"), context);
    }

    fn validate_subresource(&self, autoscaler: Field, _: &Value, _: Context) {
        for count in ["status.currentReplicas", "status.desiredReplicas"] {
            autoscaler.optional(count).non_negative();
        }
    }
}

#[cfg(test)]
fn example() -> Value {
    json!({"spec": {"maxReplicas": 3, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "d"}}})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};

    #[test]
    fn rules() {
        let pods = json!({"metric": {"name": "m"}, "target": {"type": "Value", "value": "1"}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, example(), &[
            ("/spec/minReplicas",                json!(0),                              &["spec.metrics Forbidden", "spec.minReplicas Invalid"]),
            ("/spec/minReplicas",                json!(4),                              &["spec.maxReplicas Invalid"]),
            ("/spec/scaleTargetRef/apiVersion",  json!("v1"),                           &["spec.scaleTargetRef.apiVersion Invalid"]),
            ("/spec/metrics",                    json!([{"type": "Object"}]),           &["spec.metrics[0].object Required"]),
            ("/spec/metrics",                    json!([{"type": "Pods", "pods": pods}]), &["spec.metrics[0].pods.target.averageValue Required"]),
            ("/spec/behavior/scaleUp/tolerance", json!("-1"),                           &["spec.behavior.scaleUp.tolerance Invalid"]),
        ]);
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, example())), "a|Deployment/d|cpu: <unknown>/80%|1|3|0|5m");
    }
}
