//! The table of HorizontalPodAutoscalers.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::{Column, table};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::text("Reference", "What it scales.", |autoscaler| {
        let target = autoscaler.at("spec.scaleTargetRef");
        format!("{}/{}", target.str_at("kind"), target.str_at("name"))
    }),
    Column::text("Targets", "Each metric's reading and target.", targets),
    Column::text("MinPods", "The fewest replicas.", |autoscaler| autoscaler.int_at("spec.minReplicas").to_string()),
    Column::integer("MaxPods", "The most replicas.", "spec.maxReplicas").typed("string"),
    Column::integer("Replicas", "The replicas that there are.", "status.currentReplicas").typed("string"),
    Column::AGE,
];

fn targets(autoscaler: &Value) -> String {
    const SHOWN: usize = 2;
    let (metrics, readings) = (autoscaler.items_at("spec.metrics"), autoscaler.at("status.currentMetrics"));
    let cells = metrics.iter().enumerate().take(SHOWN).map(|(index, metric)| target(metric, &readings[index]));
    let shown = table::join(cells, ", ");
    match metrics.len().saturating_sub(SHOWN) {
        0 => table::or(shown, "<none>"),
        more => format!("{shown} + {more} more..."),
    }
}

fn target(metric: &Value, reading: &Value) -> String {
    let Some(&(_, field)) = super::SOURCES.iter().find(|source| source.0 == metric.str_at("type")) else {
        return "<unknown type>".to_owned();
    };
    let (source, current) = (metric.at(field), reading.at(field).at("current"));
    let is_resource = source.has("name");
    let is_average = source.has("target.averageValue");
    let measure = match is_resource {
        _ if is_average => "averageValue",
        true => "averageUtilization",
        false => "value",
    };
    let show = |amounts: &Value| match amounts.at(measure) {
        Value::Number(percent) => format!("{percent}%"),
        amount => table::or(amount.str_at(""), "<unknown>"),
    };
    let both = format!("{}/{}", show(current), show(source.at("target")));
    match field {
        _ if is_resource => format!("{}: {both}", source.str_at("name")),
        "object" | "external" if is_average => format!("{both} (avg)"),
        _ => both,
    }
}
