//! The `v1` shape of a HorizontalPodAutoscaler. It has fields for CPU alone, and carries the rest in annotations.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::annotation::{self, Spelling};
use super::{DEFAULT_CPU_PERCENT, KIND, SOURCES, V2, cpu_metric};
use crate::defaults::{Defaults, conform};
use crate::{Context, Field, Strategy};

const PREFIX: &str = "autoscaling.alpha.kubernetes.io/";
/// Each annotation, after the prefix, and the `v2` field that it carries.
const CARRIED: [(&str, &str); 4] =
    [("metrics", METRICS), ("behavior", BEHAVIOR), ("current-metrics", READINGS), ("conditions", "status.conditions")];
const METRICS: &str = "spec.metrics";
const BEHAVIOR: &str = "spec.behavior";
const READINGS: &str = "status.currentMetrics";
const CPU_TARGET: &str = "spec.targetCPUUtilizationPercentage";
const CPU_READING: &str = "status.currentCPUUtilizationPercentage";

/// Where a source of a metric keeps a value in `v2` and in `v1`. A `*` is `target` in a spec and `current` in a status.
fn renames(source: &str) -> &'static [(&'static str, &'static str)] {
    const NAME: (&str, &str) = ("metric.name", "metricName");
    const SELECTOR: (&str, &str) = ("metric.selector", "selector");
    const VALUE: (&str, &str) = ("*.value", "*Value");
    const AVERAGE: (&str, &str) = ("*.averageValue", "*AverageValue");
    match source {
        "object" => &[NAME, SELECTOR, VALUE, ("*.averageValue", "averageValue"), ("describedObject", "target")],
        "pods" => &[NAME, SELECTOR, AVERAGE],
        "external" => &[NAME, ("metric.selector", "metricSelector"), VALUE, AVERAGE],
        _ => &[("name", "name"), ("container", "container"), ("*.averageUtilization", "*AverageUtilization"), AVERAGE],
    }
}

/// The `v2` path of the quantity that `v1` cannot leave out, and so has as zero.
fn always_present(source: &str, side: &str) -> Option<&'static str> {
    match (source, side) {
        ("object", _) => Some("*.value"),
        ("external", "current") => Some("*.value"),
        ("pods", _) | (_, "current") => Some("*.averageValue"),
        _ => None,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Towards {
    V1,
    V2,
}

fn convert_metric(metric: &Value, side: &str, towards: Towards) -> Value {
    let mut converted = json!({"type": metric.opt_at("type").unwrap_or(&"".into())});
    for (_, name) in SOURCES.into_iter().filter(|(_, name)| metric.has(name)) {
        let source = converted.or_set(name, json!({})).ensure(name);
        for (v2, v1) in renames(name) {
            let (from, to) = if towards == Towards::V1 { (v2, v1) } else { (v1, v2) };
            let zero = (always_present(name, side) == Some(v2)).then(|| "0".into());
            if let Some(value) = metric.at(name).opt_at(&from.replace('*', side)).cloned().or(zero) {
                source.set_at(&to.replace('*', side), value);
            }
        }
        if towards == Towards::V2 && side == "target" {
            infer_target_type(name, source);
        }
    }
    converted
}

fn infer_target_type(name: &str, source: &mut Value) {
    let target = source.ensure("target");
    let measure = match name {
        "object" if !target.has("averageValue") => "Value",
        "external" if target.has("value") => "Value",
        _ if target.has("averageUtilization") => "Utilization",
        _ => "AverageValue",
    };
    if name == "object" && measure == "AverageValue" && target.at("value") == "0" {
        target.remove_at("value");
    }
    target.set_at("type", measure);
}

fn cpu_percent(metric: &Value, side: &str) -> Option<i64> {
    let is_cpu = metric.str_at("type") == "Resource" && metric.str_at("resource.name") == "cpu";
    metric.at("resource").at(side).i64_at("averageUtilization").filter(|_| is_cpu)
}

/// Removes the annotations that stand for fields, and returns them with the paths of those fields.
pub fn take_annotations(autoscaler: &mut Value) -> Vec<(&'static str, Value)> {
    let Some(Value::Object(annotations)) = autoscaler.at_mut("metadata.annotations") else { return Vec::new() };
    let taken = CARRIED.iter().filter_map(|(key, path)| Some((*path, annotations.remove(&format!("{PREFIX}{key}"))?)));
    let taken = taken.collect();
    if annotations.is_empty() {
        autoscaler.remove_at("metadata.annotations");
    }
    taken
}

/// The `v2` value of an annotation. One that cannot be read counts as absent, as it does upstream.
fn read_annotation(path: &str, text: &str) -> Option<Value> {
    let given = annotation::read(text)?;
    let metrics = |side| Some(given.as_array()?.iter().map(|it| convert_metric(it, side, Towards::V2)).collect());
    let value = match path {
        METRICS => metrics("target")?,
        READINGS => metrics("current")?,
        _ => given,
    };
    let mut holder = json!({});
    holder.set_at(path, value);
    conform(V2, KIND, &mut holder)
        .then(|| holder.remove_at(path))?
        .filter(|value| !value.is_null() && *value != json!({}))
}

/// The rules of `v2`, applied to the converted object.
pub struct Autoscaler;

impl Autoscaler {
    fn as_v2(&self, autoscaler: &Value) -> Value {
        let mut converted = autoscaler.clone();
        if !converted.is_null() {
            self.to_storage(&mut converted);
        }
        converted
    }

    fn edit_as_v2(&self, autoscaler: &mut Value, edit: impl FnOnce(&mut Value)) {
        self.to_storage(autoscaler);
        edit(autoscaler);
        self.to_served(autoscaler);
    }
}

impl Strategy for Autoscaler {
    fn default(&self, autoscaler: &mut Value) {
        self.edit_as_v2(autoscaler.or_set("spec.minReplicas", 1), |_| {});
    }

    fn prepare_create(&self, autoscaler: &mut Value, context: Context) {
        self.prepare_update(autoscaler, &Value::Null, context);
    }

    fn prepare_update(&self, autoscaler: &mut Value, old: &Value, context: Context) {
        let old = self.as_v2(old);
        self.edit_as_v2(autoscaler, |autoscaler| {
            // Part of each half is in the annotations, which a write to the other half must not change either.
            autoscaler.copy_from(&old, if context.subresource == "status" { "spec" } else { "status" });
            super::Autoscaler.prepare_update(autoscaler, &old, context);
        });
    }

    fn validate(&self, autoscaler: Field, context: Context) {
        self.validate_update(autoscaler, &Value::Null, context);
    }

    fn validate_update(&self, autoscaler: Field, old: &Value, context: Context) {
        super::Autoscaler.validate_update(autoscaler.holding(&self.as_v2(&autoscaler)), &self.as_v2(old), context);
    }

    fn validate_subresource(&self, autoscaler: Field, old: &Value, context: Context) {
        super::Autoscaler.validate_subresource(autoscaler, old, context);
    }

    fn canonicalize(&self, autoscaler: &mut Value) {
        self.edit_as_v2(autoscaler, |autoscaler| super::Autoscaler.default(autoscaler));
    }

    fn to_storage(&self, autoscaler: &mut Value) {
        if let Some(percent) = autoscaler.remove_at(CPU_READING) {
            let cpu = json!({"name": "cpu", "current": {"averageUtilization": percent}});
            autoscaler.set_at(READINGS, json!([{"type": "Resource", "resource": cpu}]));
        }
        for (path, text) in take_annotations(autoscaler) {
            if let Some(value) = read_annotation(path, text.str_at("")) {
                autoscaler.set_at(path, value);
            }
        }
        let percent = autoscaler.remove_at(CPU_TARGET).and_then(|percent| percent.as_i64());
        let metrics = autoscaler.ensure_array(METRICS);
        metrics.extend(percent.or(metrics.is_empty().then_some(DEFAULT_CPU_PERCENT)).map(cpu_metric));
        conform(V2, KIND, autoscaler);
    }

    fn to_served(&self, autoscaler: &mut Value) {
        take_annotations(autoscaler);
        for (key, path) in CARRIED {
            let Some(value) = autoscaler.remove_at(path) else { continue };
            let items = value.items_at("").iter();
            let carried = match path {
                METRICS => {
                    autoscaler.set_at(CPU_TARGET, items.clone().find_map(|metric| cpu_percent(metric, "target")));
                    let others = items.filter(|metric| cpu_percent(metric, "target").is_none());
                    others.map(|metric| convert_metric(metric, "target", Towards::V1)).collect()
                }
                READINGS => {
                    autoscaler.set_at(CPU_READING, items.clone().rev().find_map(|it| cpu_percent(it, "current")));
                    items.map(|metric| convert_metric(metric, "current", Towards::V1)).collect()
                }
                _ => value,
            };
            if !carried.is_null() && carried != json!([]) {
                let text =
                    annotation::write(&carried, if path == BEHAVIOR { Spelling::Behavior } else { Spelling::Api });
                autoscaler.ensure_object("metadata.annotations").insert(format!("{PREFIX}{key}"), text.into());
            }
        }
        conform(("autoscaling", "v1"), KIND, autoscaler);
    }
}

#[cfg(test)]
mod tests {
    use super::super::{RESOURCES, example};
    use super::*;
    use crate::testing::{check_creates, create, update, with};

    #[test]
    fn what_v1_lacks_survives_in_annotations() {
        let (metric, about) = (json!({"name": "m"}), json!({"kind": "Service", "name": "s"}));
        let average = json!({"type": "AverageValue", "averageValue": "5"});
        let metrics = json!([
            {"type": "Object", "object": {"metric": metric, "describedObject": about, "target": average}},
            {"type": "External", "external": {"metric": metric, "target": {"type": "Value", "value": "1k"}}},
            cpu_metric(50),
        ]);
        let v2 = with(&with(&example(), "/spec/metrics", metrics), "/spec/behavior", json!({}));
        let v2 = create(&RESOURCES[0], v2);
        let mut v1 = v2.clone();
        Autoscaler.to_served(&mut v1);
        assert_eq!(v1.i64_at(CPU_TARGET), Some(50));
        let expected = concat!(
            r#"[{"type":"Object","object":{"target":{"kind":"Service","name":"s"},"metricName":"m","targetValue":"0","#,
            r#""averageValue":"5"}},{"type":"External","external":{"metricName":"m","targetValue":"1k"}}]"#,
        );
        assert_eq!(v1.annotation(&format!("{PREFIX}metrics")), Some(expected));
        let behavior = v1.annotation(&format!("{PREFIX}behavior")).unwrap();
        assert!(behavior.contains(r#""ScaleDown":{"StabilizationWindowSeconds":null,"SelectPolicy":"Max","#));
        assert_eq!(Autoscaler.as_v2(&v1), v2);
        assert_eq!(update(&RESOURCES[1], &v1, "status", "/metadata/annotations", json!(null)), v1);
    }

    #[test]
    fn faults_are_reported_in_the_v2_shape() {
        #[rustfmt::skip]
        check_creates(&RESOURCES[1], example(), &[
            ("/spec/targetCPUUtilizationPercentage", json!(0), &["spec.metrics[0].resource.target.averageUtilization Invalid"]),
            ("/metadata/annotations/autoscaling.alpha.kubernetes.io~1metrics", json!("[{"), &[]),
        ]);
    }
}
