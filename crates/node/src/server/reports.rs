//! What the node says about itself: `/pods`, `/runningpods`, `/configz` and `/metrics`.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_metrics::Page;
use keelson_runtime::{ContainerState, ContainerStatus};
use serde_json::{Value, json};

use super::access::CACHE_LIFETIME;
use super::messages::Failure;
use crate::context::Context;
use crate::worker::Snapshot;

/// The node's pods, with their status as the node knows it, which may be ahead of the API.
pub fn pods(context: &Context) -> Value {
    let describe = |snapshot: &Snapshot| {
        let mut pod: Value = serde_json::from_str(&snapshot.pod.json).ok()?;
        let fields = pod.as_object_mut()?;
        fields.retain(|name, _| name == "metadata" || name == "spec");
        fields.insert("status".to_owned(), without_blanks(json!(*snapshot.status)));
        Some(pod)
    };
    pod_list(snapshots(context).iter().filter_map(describe).collect())
}

/// What the runtime really runs.
pub async fn running_pods(context: &Context) -> Result<Value, Failure> {
    let sandboxes = context.runtime.sandboxes().await.map_err(Failure::internal)?;
    let containers = context.runtime.containers(None).await.map_err(Failure::internal)?;
    let pods = sandboxes.iter().filter(|sandbox| sandbox.ready).map(|sandbox| {
        let running = containers.iter().filter(|it| it.sandbox == sandbox.id && it.state == ContainerState::Running);
        let running: Vec<_> = running.map(|it| json!({"name": it.name, "image": it.image, "resources": {}})).collect();
        let pod = &sandbox.metadata;
        let metadata = json!({"name": pod.name, "namespace": pod.namespace, "uid": pod.uid});
        json!({"metadata": metadata, "spec": {"containers": running}, "status": {}})
    });
    Ok(pod_list(pods.collect()))
}

/// The main settings in force, under the names of upstream's `KubeletConfiguration`.
pub fn configuration(context: &Context) -> Value {
    let seconds = |duration: Duration| format!("{}s", duration.as_secs_f64());
    let (config, lifetime) = (&context.config, seconds(CACHE_LIFETIME));
    let gates: BTreeMap<_, _> = config.gates.iter().map(|(name, _, is_enabled)| (name, is_enabled)).collect();
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": config.api.address,
        "port": config.api.port,
        "authentication": {"anonymous": {"enabled": false}, "webhook": {"enabled": true, "cacheTTL": lifetime}},
        "authorization": {
            "mode": "Webhook",
            "webhook": {"cacheAuthorizedTTL": lifetime, "cacheUnauthorizedTTL": lifetime},
        },
        "featureGates": gates,
        "maxPods": config.max_pods,
        "podPidsLimit": config.resources.pod_max_pids.map_or(-1, u64::cast_signed),
        "memoryThrottlingFactor": config.resources.memory_throttling_factor,
        "staticPodPath": config.pods.static_pod_path.as_ref().map(|path| path.to_string_lossy()),
        "crashLoopBackOff": {"maxContainerRestartPeriod": seconds(config.pods.longest_back_off)},
        "imageGCHighThresholdPercent": config.images.gc_high_threshold_percent,
        "imageGCLowThresholdPercent": config.images.gc_low_threshold_percent,
        "imageMinimumGCAge": seconds(config.images.minimum_gc_age),
        "imageMaximumGCAge": seconds(config.images.maximum_gc_age),
        "evictionMaxPodGracePeriod": config.eviction.max_pod_grace_seconds,
        "evictionPressureTransitionPeriod": seconds(config.eviction.pressure_transition_period),
    });
    json!({"kubeletconfig": without_blanks(settings)})
}

pub async fn metrics(context: &Context) -> Result<String, Failure> {
    let sandboxes = context.runtime.sandboxes().await.map_err(Failure::internal)?;
    let containers = context.runtime.containers(None).await.map_err(Failure::internal)?;
    let (pods, mut page) = (snapshots(context), Page::default());

    page.family("kubelet_node_name", "gauge", "Always 1, with the node's name as a label.");
    page.sample(&[("node", &context.config.name)], 1);
    page.family("kubelet_running_pods", "gauge", "Pods whose sandbox runs.");
    page.sample(&[], sandboxes.iter().filter(|sandbox| sandbox.ready).count());
    page.family("kubelet_running_containers", "gauge", "Containers that the runtime has, by state.");
    for state in ["created", "exited", "running"] {
        page.sample(&[("container_state", state)], containers.iter().filter(|it| state_name(it) == state).count());
    }
    let families = [
        ("kubelet_desired_pods", "Pods that the node is told to run.", true),
        ("kubelet_active_pods", "Those of them that have not finished.", false),
    ];
    for (name, help, with_finished) in families {
        page.family(name, "gauge", help);
        for (label, is_static) in [("", false), ("true", true)] {
            let counts =
                |it: &&Snapshot| it.pod.is_static() == is_static && (with_finished || !it.status.phase.is_terminal());
            page.sample(&[("static", label)], pods.iter().filter(counts).count());
        }
    }
    Ok(page.into())
}

fn state_name(container: &ContainerStatus) -> &'static str {
    match container.state {
        ContainerState::Created => "created",
        ContainerState::Running => "running",
        ContainerState::Exited(_) => "exited",
    }
}

fn snapshots(context: &Context) -> Vec<Snapshot> {
    context.workers.lock().values().map(|worker| worker.snapshot.borrow().clone()).collect()
}

fn pod_list(mut items: Vec<Value>) -> Value {
    items.sort_by_cached_key(|pod| ["namespace", "name"].map(|field| pod["metadata"][field].to_string()));
    json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items})
}

/// Leaves out nulls and empty lists, as upstream's objects do.
fn without_blanks(value: Value) -> Value {
    let is_blank = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    match value {
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(_, field)| !is_blank(field));
            kept.map(|(name, field)| (name, without_blanks(field))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        other => other,
    }
}
