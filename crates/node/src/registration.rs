//! The Node object and its Lease. An idle node renews the Lease and writes nothing else.

use std::cmp::Reverse;
use std::time::Duration;

use keelson_client::{Patch, Resource, Result};
use keelson_primitives::{JsonExt, time};
use keelson_reconcile::{Backoff, Cache, Meta, ObjectRef, View};
use keelson_rules::Taint;
use keelson_runtime::Image;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::context::Context;
use crate::machine::{self, OPERATING_SYSTEM};

const LEASE_SECONDS: u64 = 40;
const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(7) };
/// Failures in a row that are worth a warning, where fewer are a passing outage.
const LASTING_FAILURE: u32 = 6;

/// The status lists this many of the largest images, each under this many names at most.
const IMAGES_LISTED: usize = 50;
const NAMES_LISTED: usize = 5;

/// Type, status, reason and message.
const CONDITIONS: [[&str; 4]; 4] = [
    ["MemoryPressure", "False", "KubeletHasSufficientMemory", "kubelet has sufficient memory available"],
    ["DiskPressure", "False", "KubeletHasNoDiskPressure", "kubelet has no disk pressure"],
    ["PIDPressure", "False", "KubeletHasSufficientPID", "kubelet has sufficient PID available"],
    ["Ready", "True", "KubeletReady", "kubelet is posting ready status"],
];

/// This node's own object.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub taints: Vec<Taint>,
}

impl View for NodeRecord {
    const RESOURCE: Resource = Resource::NODES;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// Creates the Node, already Ready, or takes over the one of that name. Returns a cache that holds it.
pub async fn register(context: &Context) -> Cache<NodeRecord> {
    let name = &context.config.name;
    let nodes = context.client.api(&Resource::NODES, "");
    let labels = json!({
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": OPERATING_SYSTEM,
        "kubernetes.io/arch": machine::architecture(),
        "beta.kubernetes.io/os": OPERATING_SYSTEM,
        "beta.kubernetes.io/arch": machine::architecture(),
    });
    let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    // The network has already been programmed with this range.
    let range = context.network.pod_range().to_string();
    let (spec, status) = (json!({"podCIDR": range, "podCIDRs": [range]}), status(context, &Value::Null));
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status});
    let (nodes, node, metadata) = (&nodes, &node, &metadata);
    persist("register the node", || async move {
        match nodes.create(node).await {
            Err(error) if error.is_already_exists() => {
                match nodes.patch(name, Patch::Merge, &json!({"metadata": metadata, "spec": node["spec"]})).await {
                    // A Node's range cannot change, but the flag can while there are no pods.
                    Err(error) if error.code() == Some(422) => {
                        tracing::warn!("the Node {name} names another pod range; delete it and restart to renew it");
                        nodes.patch(name, Patch::Merge, &json!({"metadata": metadata})).await
                    }
                    result => result,
                }
            }
            result => result,
        }
    })
    .await;
    // Upstream gives a node's events its name for a uid, and `kubectl describe` looks for that.
    context.recorder.normal(ObjectRef::new(&Resource::NODES, "", name, name), "Starting", "Starting kubelet.");
    let record = context.watch(format!("metadata.name={name}"));
    record.synced().await;
    record
}

/// Puts the status right whenever it differs from the truth, as after a restart or after the node was thought lost.
pub async fn keep_status(context: &Context, record: &Cache<NodeRecord>) {
    let notify = context.status_due.clone();
    record.subscribe(move |_, _| notify.notify_one());
    let (name, api) = (&context.config.name, &context.client.api(&Resource::NODES, "").subresource("status"));
    loop {
        context.status_due.notified().await;
        persist("update the node's status", || async move {
            let Some(node) = record.get("", name) else { return Ok(()) };
            let mut wanted = status(context, &node.status);
            let images =
                context.runtime.images().await.inspect_err(|error| tracing::debug!("cannot list images: {error}"));
            let images = images.ok().map(image_list).filter(|images| images != node.status.items_at("images"));
            if images.is_some() || !contains(&node.status, &wanted) {
                if let Some(images) = images {
                    wanted["images"] = images.into();
                }
                wanted["addresses"].as_array_mut().into_iter().for_each(|list| list.push(json!({"$patch": "replace"})));
                api.patch(name, Patch::Strategic, &json!({"status": wanted})).await?;
            }
            Ok(())
        })
        .await;
    }
}

/// The node's own part of its status. A condition that `known` has right keeps its times.
fn status(context: &Context, known: &Value) -> Value {
    let now = time::now();
    let conditions = CONDITIONS.map(|[kind, status, reason, message]| {
        let mut condition = json!({"type": kind, "status": status, "reason": reason, "message": message});
        let same = known["conditions"].as_array().into_iter().flatten().find(|old| contains(old, &condition));
        for field in ["lastHeartbeatTime", "lastTransitionTime"] {
            condition[field] = same.map_or_else(|| json!(now), |old| old[field].clone());
        }
        condition
    });
    let capacity = context.machine.resource_list();
    let mut allocatable = capacity.clone();
    // Others advertise an extended resource by adding it to the capacity, and withdraw it by removing it.
    let advertised = ["capacity", "allocatable"].into_iter().filter_map(|list| known[list].as_object()).flatten();
    for (name, _) in advertised.filter(|(name, _)| name.contains('/')) {
        allocatable[name] = known["capacity"][name].clone();
    }
    json!({
        "addresses": [
            {"type": "InternalIP", "address": context.config.address},
            {"type": "Hostname", "address": context.config.name},
        ],
        "allocatable": allocatable,
        "capacity": capacity,
        "conditions": conditions,
        "nodeInfo": machine::node_info(context.runtime.name()),
    })
}

/// `status.images`, from which the scheduler learns where a pod would need no pull.
fn image_list(mut images: Vec<Image>) -> Vec<Value> {
    images.retain(|image| image.size_bytes > 0 && !(image.digests.is_empty() && image.tags.is_empty()));
    images.sort_by_key(|image| Reverse(image.size_bytes));
    let entry = |image: &Image| {
        let names: Vec<_> = image.digests.iter().chain(&image.tags).take(NAMES_LISTED).collect();
        json!({"names": names, "sizeBytes": image.size_bytes})
    };
    images.iter().take(IMAGES_LISTED).map(entry).collect()
}

/// Whether `whole` has everything that `part` has.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Object(fields)) => fields.iter().all(|(name, part)| contains(&whole[name], part)),
        (Value::Array(all), Value::Array(some)) => {
            some.iter().all(|part| all.iter().any(|whole| contains(whole, part)))
        }
        _ => whole == part,
    }
}

pub async fn renew_lease(context: &Context, record: &Cache<NodeRecord>) {
    let (name, leases) = (&context.config.name, &context.client.api(&Resource::LEASES, "kube-node-lease"));
    loop {
        persist("renew the node's lease", || async move {
            let Some(node) = record.get("", name) else { return Ok(()) };
            let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid});
            let lease = json!({
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": {"name": name, "ownerReferences": [owner]},
                "spec": {"holderIdentity": name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": time::now_micro()},
            });
            match leases.patch(name, Patch::Merge, &lease).await {
                Err(error) if error.is_not_found() => leases.create(&lease).await.map(drop),
                result => result.map(drop),
            }
        })
        .await;
        tokio::time::sleep(Duration::from_secs(LEASE_SECONDS / 4)).await;
        // Another process may have imported an image, and says nothing of it.
        context.status_due.notify_one();
    }
}

/// Repeats a request until it succeeds.
pub async fn persist<T, F: Future<Output = Result<T>>>(what: &str, attempt: impl Fn() -> F) -> T {
    let mut failures = 0;
    loop {
        match attempt().await {
            Ok(result) => return result,
            Err(error) if failures == LASTING_FAILURE => tracing::warn!("cannot {what}, still trying: {error}"),
            Err(error) => tracing::debug!("cannot {what}: {error}"),
        }
        failures += 1;
        tokio::time::sleep(RETRY.delay(failures)).await;
    }
}
