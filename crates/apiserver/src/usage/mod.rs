//! `metrics.k8s.io`, worked out from what nodes report. They are asked only while somebody reads.

mod rates;
mod readings;

use std::collections::BTreeSet;
use std::sync::Arc;

use http::StatusCode;
use keelson_primitives::{JsonExt, Status, time};
use keelson_store::Object;
use serde_json::{Value, json};

use self::rates::{Rate, Rates};
pub use self::readings::Readings;
use crate::call::Call;
use crate::read::{Item, ListOptions, Renderer, object_response};
use crate::registry::Served;
use crate::wire::body::Response;

pub fn serves(served: &Served) -> bool {
    served.resource.group == "metrics.k8s.io"
}

/// Answers a get or a list. The resource's collection is that of the pods or nodes themselves.
pub async fn read(call: &Call<'_>) -> Result<Response, Status> {
    if call.target.name.is_empty() {
        let (filter, snapshot) = (ListOptions::parse(call, false)?.filter, call.served.collection.snapshot());
        let subjects: Vec<_> = snapshot.select(&filter, None).cloned().collect();
        let metrics = measure(call, &subjects).await;
        return Renderer::new(call)?.unstored_list(metrics);
    }
    let metrics = measure(call, &[call.stored()?]).await.pop().ok_or_else(|| call.not_found())?;
    object_response(call, StatusCode::OK, Item::Tree(metrics))
}

/// Leaves out what is not running, or is on a node that does not answer.
async fn measure(call: &Call<'_>, subjects: &[Arc<Object>]) -> Vec<Value> {
    let nodes: BTreeSet<_> = subjects.iter().map(|subject| node_of(subject)).filter(|node| !node.is_empty()).collect();
    let rates = call.server.usage.of(call.server, nodes.into_iter().map(str::to_owned).collect()).await;
    subjects.iter().filter_map(|subject| render(call.served, subject, rates.get(node_of(subject))?)).collect()
}

fn node_of(subject: &Object) -> &str {
    if subject.namespace().is_empty() { subject.name() } else { subject.field("spec.nodeName").unwrap_or_default() }
}

fn render(served: &Served, subject: &Object, rates: &Rates) -> Option<Value> {
    let metadata = json!({"name": subject.name(), "creationTimestamp": time::now()});
    let mut metrics = json!({"kind": served.resource.kind, "apiVersion": served.api_version, "metadata": metadata});
    let shortest = if served.resource.namespaced {
        let containers = rates.pods.get(subject.uid())?;
        let entry = |(name, rate): &(String, Rate)| json!({"name": name, "usage": rate.usage()});
        metrics.set_at("metadata.namespace", subject.namespace());
        metrics.set_at("containers", containers.iter().map(entry).collect::<Value>());
        containers.iter().map(|(_, rate)| *rate).min_by_key(|rate| rate.window)?
    } else {
        metrics.set_at("usage", rates.node?.usage());
        rates.node?
    };
    if !subject.labels().is_empty() {
        metrics.set_at("metadata.labels", subject.labels().to_json());
    }
    metrics.set_at("timestamp", time::format(shortest.at));
    metrics.set_at("window", format!("{}s", shortest.window.as_millis() as f64 / 1000.0));
    Some(metrics)
}
