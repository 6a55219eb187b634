//! `metrics.k8s.io`: what pods and nodes use now. Nothing of it is stored.

use keelson_primitives::{JsonExt, Quantity};
use serde_json::Value;

use crate::{Column, Context, Field, Resource, Strategy};

const V1BETA1: (&str, &str) = ("metrics.k8s.io", "v1beta1");

const PODS: Resource = Resource {
    verbs: &["get", "list"],
    columns: &[
        Column::NAME,
        Column::text("cpu", "The cores in use.", |metrics| total(metrics, "usage.cpu")),
        Column::text("memory", "The working set.", |metrics| total(metrics, "usage.memory")),
        Column::string("Window", "The time over which CPU use is averaged.", "window"),
    ],
    ..Resource::new(V1BETA1, "PodMetrics", "pods", &Metrics)
};

/// Not among [`resources`](crate::resources), since upstream leaves these to an add-on.
pub const RESOURCE_METRICS: [Resource; 2] =
    [Resource { kind: "NodeMetrics", plural: "nodes", namespaced: false, ..PODS }, PODS];

fn total(metrics: &Value, path: &str) -> String {
    let parts = metrics.items_at("containers").iter().chain([metrics]);
    parts.filter_map(|part| Quantity::from_json(part.at(path))).sum::<Quantity>().to_string()
}

struct Metrics;

impl Strategy for Metrics {
    fn validate(&self, metrics: Field, _: Context) {
        metrics.forbidden("metrics cannot be written");
    }
}
