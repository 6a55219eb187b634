//! The objects that every cluster has: system namespaces, default roles, and the `kubernetes` Service.
//!
//! They are written through the ordinary pipeline, many at a time so that they share a flush.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use futures_util::future::try_join_all;
use http::Method;
use http::header::USER_AGENT;
use http_body_util::BodyExt;
use ipnet::IpNet;
use keelson_auth::{MASTERS_GROUP, UserInfo, default_policy};
use keelson_primitives::{JsonExt, Status};
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::registry::Served;
use crate::server::Shared;
use crate::{ApiServer, Config, StartError};

const NAMESPACES: [&str; 4] = ["default", "kube-node-lease", "kube-public", "kube-system"];
const KUBERNETES: &str = "kubernetes";
const SERVICE_RANGES: &str = "servicecidrs.networking.k8s.io";
const SLICES: &str = "endpointslices.discovery.k8s.io";

/// What happens to an object that is already there.
#[derive(Clone, Copy)]
enum Existing {
    Stays,
    /// These paths are set to what is wanted.
    Takes(&'static [&'static str]),
    /// The list at this path gains the items that it lacks, unless the object has opted out.
    Gains(&'static str),
    /// The binding loses this group, to which an earlier release gave it, unless it has opted out.
    LosesGroup(&'static str),
}

struct Wanted {
    resource: &'static str,
    object: Value,
    existing: Existing,
}

pub async fn run(server: &ApiServer) -> Result<(), StartError> {
    check_ranges(&server.0)?;
    let repaired = server.0.store.commit(server.0.services.repairs()).await;
    repaired
        .map_err(|error| StartError::Bootstrap { object: "ipaddresses".into(), source: Status::internal(error) })?;
    let policy = default_policy(&|gate| server.0.config.feature_gates.enabled(gate));
    let (cluster_roles, local_roles) =
        policy.into_iter().map(role_or_binding).partition(|wanted| wanted.object.namespace().is_empty());
    tokio::try_join!(
        ensure_all(server, cluster_roles),
        ensure_all(server, priority_classes()),
        ensure_all(server, api_services(&server.0)),
        ensure_system_objects(server)
    )?;
    ensure_all(server, local_roles).await?;

    let deleted = Arc::new(Notify::new());
    for resource in ["namespaces", SERVICE_RANGES, "services", "endpoints", SLICES] {
        let deleted = deleted.clone();
        server.0.registry.builtin(resource).collection.observe(move |old, new| {
            if new.is_none() && old.is_some_and(|old| is_system_name(old.name())) {
                deleted.notify_one();
            }
        });
    }
    let restoring = restore_when(deleted, Arc::downgrade(&server.0));
    tokio::spawn(server.0.stopping.clone().run_until_cancelled_owned(restoring));
    Ok(())
}

fn is_system_name(name: &str) -> bool {
    name == KUBERNETES || NAMESPACES.contains(&name)
}

async fn restore_when(deleted: Arc<Notify>, server: Weak<Shared>) {
    loop {
        deleted.notified().await;
        let Some(server) = server.upgrade().map(ApiServer) else { return };
        if let Err(StartError::Bootstrap { object, source }) = ensure_system_objects(&server).await {
            tracing::warn!("cannot restore {object}: {source}");
        }
    }
}

fn check_ranges(server: &Shared) -> Result<(), StartError> {
    let ranges = &server.config.service_ranges;
    let one_per_family = match ranges[..] {
        [_] => true,
        [first, second] => first.addr().is_ipv4() != second.addr().is_ipv4(),
        _ => false,
    };
    if !one_per_family || ranges.iter().any(|range| range.max_prefix_len() - range.prefix_len() < 2) {
        return Err(StartError::ServiceRanges);
    }
    let Some(stored) = server.registry.builtin(SERVICE_RANGES).collection.get("", KUBERNETES) else { return Ok(()) };
    let (stored, configured) = (stored.to_value(), range_names(ranges));
    let stored: Vec<_> = stored.strings_at("spec.cidrs").map(str::to_owned).collect();
    // A second family may be added.
    if configured.starts_with(&stored) {
        Ok(())
    } else {
        Err(StartError::ServiceRangeChanged { stored: stored.join(",") })
    }
}

fn range_names(ranges: &[IpNet]) -> Vec<String> {
    ranges.iter().map(|range| range.trunc().to_string()).collect()
}

async fn ensure_system_objects(server: &ApiServer) -> Result<(), StartError> {
    let config = &server.0.config;
    let namespace = |name| Wanted {
        resource: "namespaces",
        object: json!({"metadata": {"name": name}}),
        existing: Existing::Stays,
    };
    let ranges = json!({"metadata": {"name": KUBERNETES}, "spec": {"cidrs": range_names(&config.service_ranges)}});
    let ranges = Wanted { resource: SERVICE_RANGES, object: ranges, existing: Existing::Takes(&["spec"]) };
    ensure_all(server, NAMESPACES.map(namespace).into_iter().chain([ranges]).collect()).await?;
    tokio::try_join!(ensure_all(server, kubernetes_service(config)), mark_default_range_ready(server)).map(drop)
}

/// A controller looks after the status of other ServiceCIDRs, and of this one once it has a condition.
async fn mark_default_range_ready(server: &ApiServer) -> Result<(), StartError> {
    let served = server.0.registry.builtin(SERVICE_RANGES);
    let stored = served.collection.get("", KUBERNETES).map(|stored| served.read(&stored));
    let Some(mut range) = stored.filter(|range| !range.has("status.conditions")) else { return Ok(()) };
    let mut ready = json!({"type": "Ready", "status": "True", "message": "Kubernetes default Service CIDR is ready"});
    ready.set_at("lastTransitionTime", keelson_primitives::time::now());
    range.set_at("status.conditions", vec![ready]);
    let path = format!("{}/{KUBERNETES}/status", collection_path(served, ""));
    let outcome = send(server, Method::PUT, &path, &range).await;
    outcome.map_err(|source| StartError::Bootstrap { object: format!("the status of {SERVICE_RANGES}"), source })
}

fn role_or_binding(object: Value) -> Wanted {
    let (resource, list) = match object.str_at("kind") {
        "ClusterRole" => ("clusterroles.rbac.authorization.k8s.io", "rules"),
        "Role" => ("roles.rbac.authorization.k8s.io", "rules"),
        "ClusterRoleBinding" => ("clusterrolebindings.rbac.authorization.k8s.io", "subjects"),
        _ => ("rolebindings.rbac.authorization.k8s.io", "subjects"),
    };
    let existing = match object.name() {
        // From its creation on, the rules of an aggregated role belong to the aggregation controller.
        _ if object.has("aggregationRule") => Existing::Stays,
        "system:node" if list == "subjects" => Existing::LosesGroup(keelson_auth::node::GROUP),
        _ => Existing::Gains(list),
    };
    Wanted { resource, object, existing }
}

fn api_services(server: &Shared) -> Vec<Wanted> {
    let wanted = |object| Wanted { resource: "apiservices.apiregistration.k8s.io", object, existing: Existing::Stays };
    crate::local_apis::api_services(&server.registry).map(wanted).collect()
}

fn priority_classes() -> Vec<Wanted> {
    let wanted = |object| Wanted { resource: "priorityclasses.scheduling.k8s.io", object, existing: Existing::Stays };
    keelson_kinds::system_priority_classes().map(wanted).into()
}

/// The Service through which pods reach this server, and its endpoints in both forms.
fn kubernetes_service(config: &Config) -> Vec<Wanted> {
    let object = |labels: Value| json!({"metadata": {"name": KUBERNETES, "namespace": "default", "labels": labels}});
    let (address, port) = (config.advertise_address.ip(), config.advertise_address.port());
    let range = config.service_ranges[0];
    let first_address = range.hosts().find(|host| *host != range.network());

    let mut service = object(json!({"component": "apiserver", "provider": KUBERNETES}));
    service.set_at("spec.clusterIP", first_address.as_ref().map(IpAddr::to_string));
    service.set_at("spec.ports", json!([{"name": "https", "protocol": "TCP", "port": 443, "targetPort": port}]));
    let mut wanted = vec![Wanted { resource: "services", object: service, existing: Existing::Takes(&["spec.ports"]) }];
    // No pod could reach such an address, and validation refuses it.
    if address.is_loopback() || address.is_unspecified() {
        return wanted;
    }

    let ports = json!([{"name": "https", "protocol": "TCP", "port": port}]);
    let mut endpoints = object(json!({"endpointslice.kubernetes.io/skip-mirror": "true"}));
    endpoints.set_at("subsets", json!([{"addresses": [{"ip": address}], "ports": ports}]));
    let mut slice = object(json!({"kubernetes.io/service-name": KUBERNETES}));
    slice.set_at("addressType", if address.is_ipv4() { "IPv4" } else { "IPv6" });
    slice.set_at("endpoints", json!([{"addresses": [address], "conditions": {"ready": true}}]));
    slice.set_at("ports", ports);
    wanted.push(Wanted { resource: "endpoints", object: endpoints, existing: Existing::Takes(&["subsets"]) });
    wanted.push(Wanted { resource: SLICES, object: slice, existing: Existing::Takes(&["endpoints", "ports"]) });
    wanted
}

async fn ensure_all(server: &ApiServer, wanted: Vec<Wanted>) -> Result<(), StartError> {
    try_join_all(wanted.into_iter().map(|wanted| ensure(server, wanted))).await.map(drop)
}

async fn ensure(server: &ApiServer, Wanted { resource, object, existing }: Wanted) -> Result<(), StartError> {
    let served = server.0.registry.builtin(resource);
    let (path, name) = (collection_path(served, object.namespace()), object.name());
    let outcome = match served.collection.get(object.namespace(), name).map(|stored| served.read(&stored)) {
        None => send(server, Method::POST, &path, &object).await,
        Some(stored) => match updated(&stored, &object, existing) {
            updated if updated == stored => Ok(()),
            updated => send(server, Method::PUT, &format!("{path}/{name}"), &updated).await,
        },
    };
    outcome.map_err(|source| StartError::Bootstrap { object: format!("{resource} {name:?}"), source })
}

fn updated(stored: &Value, wanted: &Value, existing: Existing) -> Value {
    let mut updated = stored.clone();
    match existing {
        Existing::Takes(paths) => paths.iter().for_each(|path| updated.copy_from(wanted, path)),
        _ if stored.annotation("rbac.authorization.kubernetes.io/autoupdate") == Some("false") => {}
        Existing::LosesGroup(group) => {
            if let Some(Value::Array(subjects)) = updated.at_mut("subjects") {
                subjects.retain(|subject| subject.str_at("kind") != "Group" || subject.str_at("name") != group);
            }
        }
        Existing::Gains(path) => {
            let missing = wanted.items_at(path).iter().filter(|item| !stored.items_at(path).contains(item));
            updated.ensure_array(path).extend(missing.cloned());
        }
        Existing::Stays => {}
    }
    updated
}

fn collection_path(served: &Served, namespace: &str) -> String {
    let root = if served.resource.group.is_empty() { "api" } else { "apis" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    format!("/{root}/{}{scope}/{}", served.api_version, served.resource.plural)
}

async fn send(server: &ApiServer, method: Method, path: &str, object: &Value) -> Result<(), Status> {
    let request = http::Request::builder().method(method).uri(path).header(USER_AGENT, "kube-apiserver");
    let request = request.body(object.to_string().into()).map_err(Status::internal)?;
    let response = server.call(UserInfo::new("system:apiserver", &[MASTERS_GROUP]), request).await;
    if response.status().is_success() {
        return Ok(());
    }
    let body = response.into_body().collect().await.map_err(Status::internal)?.to_bytes();
    Err(serde_json::from_slice(&body).unwrap_or_else(Status::internal))
}
