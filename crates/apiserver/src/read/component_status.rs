//! ComponentStatus, worked out for each read.
//!
//! Upstream probes fixed ports of its own machine. Here a component is healthy if it runs in this process, which
//! ends when a component does, or if it holds its leader lease from elsewhere.

use http::StatusCode;
use keelson_primitives::time::{self, Timestamp};
use keelson_primitives::{JsonExt, Status};
use serde_json::{Value, json};

use super::{Item, ListOptions, Renderer, object_response};
use crate::call::Call;
use crate::server::Shared;
use crate::wire::body::Response;
use crate::{ApiServer, health};

impl ApiServer {
    /// Records that `scheduler` or `controller-manager` runs in this process for as long as the server does.
    pub fn add_local_component(&self, name: &'static str) {
        self.0.local_components.lock().push(name);
    }
}

/// Answers a get or a list.
pub async fn component_statuses(call: &Call<'_>) -> Result<Response, Status> {
    let server = call.server;
    let store = if health::passes(server, "etcd").await { Ok(()) } else { Err("the store does not answer".to_owned()) };
    let all = [elected(server, "controller-manager"), report("etcd-0", store), elected(server, "scheduler")];
    let name = call.target.name;
    if !name.is_empty() {
        let found = all.into_iter().find(|component| component.name() == name);
        let found = found.ok_or_else(|| Status::not_found("componentstatus", name))?;
        return object_response(call, StatusCode::OK, Item::Tree(found));
    }
    let filter = ListOptions::parse(call, false)?.filter;
    let is_selected = |component: &Value| {
        let identity = json!({"metadata.name": component.name()});
        filter.labels.as_ref().is_none_or(|labels| labels.matches(component.at("metadata.labels")))
            && filter.fields.as_ref().is_none_or(|fields| fields.matches(&identity))
    };
    Renderer::new(call)?.unstored_list(all.into_iter().filter(is_selected).collect())
}

fn elected(server: &Shared, name: &str) -> Value {
    let (leases, lease) = (&server.registry.builtin("leases.coordination.k8s.io").collection, format!("kube-{name}"));
    let is_held = leases.get("kube-system", &lease).is_some_and(|lease| is_held(&lease.to_value(), Timestamp::now()));
    let runs = is_held || server.local_components.lock().contains(&name);
    let fault = format!("it does not run in this server, and nobody holds the lease kube-system/{lease}");
    report(name, runs.then_some(()).ok_or(fault))
}

fn is_held(lease: &Value, now: Timestamp) -> bool {
    let silence_seconds = time::parse(lease.str_at("spec.renewTime")).map(|then| now.duration_since(then).as_secs());
    !lease.str_at("spec.holderIdentity").is_empty()
        && silence_seconds.is_some_and(|seconds| seconds < lease.int_at("spec.leaseDurationSeconds"))
}

fn report(name: &str, health: Result<(), String>) -> Value {
    let (status, message) = health.map_or_else(|fault| ("False", fault), |()| ("True", "ok".to_owned()));
    let condition = json!({"type": "Healthy", "status": status, "message": message});
    json!({"kind": "ComponentStatus", "apiVersion": "v1", "metadata": {"name": name}, "conditions": [condition]})
}
