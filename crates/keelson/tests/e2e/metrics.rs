//! What pods use: the kubelet's figures, `metrics.k8s.io`, and the autoscaler that acts on them.

use keelson_e2e::{find_condition, until};
use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use crate::fixtures::*;

const METRICS: &str = "/apis/metrics.k8s.io/v1beta1";
const AUTOSCALERS: &str = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers";

fn bytes(quantity: &Value) -> i64 {
    Quantity::from_json(quantity).unwrap().value()
}

#[test]
fn usage_is_reported_in_every_format() {
    let Some((_cluster, api)) = running_node() else { return };
    deploy_web(&api, "measured");
    let pod = web_pods(&api, 2).remove(0);
    let (name, node) = (pod.name(), pod.str_at("spec.nodeName"));
    api.call("GET", &format!("{PODS}/{name}:8080/proxy/")).send();

    let summary = api.get(&format!("/api/v1/nodes/{node}/proxy/stats/summary"));
    let entry = summary.items_at("pods").iter().find(|entry| entry["podRef"]["name"] == name).unwrap();
    for path in ["cpu.usageCoreNanoSeconds", "memory.workingSetBytes"] {
        let [container, whole_node] = [&entry["containers"][0], &summary["node"]].map(|it| it.int_at(path));
        assert!(0 < container && container < whole_node, "{path} in {summary:#}");
    }
    for path in ["network.rxBytes", "ephemeral-storage.usedBytes", "process_stats.process_count"] {
        assert!(entry.int_at(path) > 0, "{path} in {entry:#}");
    }
    assert!(summary.int_at("node.fs.capacityBytes") > 0 && summary.int_at("node.runtime.imageFs.usedBytes") > 0);

    for (page, series) in [
        ("resource", "container_cpu_usage_seconds_total{container=\"web\""),
        ("resource", "pod_memory_working_set_bytes{"),
        ("cadvisor", "container_memory_working_set_bytes{container=\"web\""),
        ("cadvisor", "container_network_receive_bytes_total{"),
    ] {
        let text = api.call("GET", &format!("/api/v1/nodes/{node}/proxy/metrics/{page}")).send().text();
        assert!(text.lines().any(|line| line.starts_with(series) && line.contains(name)), "{series} in {text}");
    }

    let own = until("the pod's metrics", || api.find(&format!("{METRICS}/namespaces/default/pods/{name}")));
    let whole = api.get(&format!("{METRICS}/nodes/{node}"));
    assert!((1..bytes(whole.at("usage.memory"))).contains(&bytes(own["containers"][0].at("usage.memory"))));
    assert_eq!(own.at("metadata.labels"), pod.at("metadata.labels"));
    assert_eq!(api.list(&format!("{METRICS}/pods?labelSelector=app%3Dweb")).len(), 2);
    assert_eq!(api.list(&format!("{METRICS}/pods?labelSelector=app%3Dother")).len(), 0);
}

#[test]
fn an_autoscaler_follows_a_container_metric_and_explains_a_missing_request() {
    let Some((_cluster, api)) = running_node() else { return };
    deploy_web(&api, "scaled");
    web_pods(&api, 2);
    let memory = |target: Value| json!([{"type": "ContainerResource", "containerResource": {"name": "memory", "container": "web", "target": target}}]);
    let average = |bytes| memory(json!({"type": "AverageValue", "averageValue": bytes}));
    let spec = json!({
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
        "maxReplicas": 3, "metrics": average("1Ki"), "behavior": {"scaleDown": {"stabilizationWindowSeconds": 0}},
    });
    api.create(AUTOSCALERS, &json!({"metadata": {"name": "web"}, "spec": spec}));
    let path = format!("{AUTOSCALERS}/web");
    let says = |kind: &str, reason: &str| {
        api.wait_for(&path, |it| find_condition(it, kind).is_some_and(|condition| condition["reason"] == reason))
    };
    web_pods(&api, 3);
    let status = &says("ScalingLimited", "TooManyReplicas")["status"];
    assert!(bytes(status["currentMetrics"][0].at("containerResource.current.averageValue")) > 1024);

    let utilization = memory(json!({"type": "Utilization", "averageUtilization": 50}));
    api.patch(&path, &json!({"spec": {"metrics": utilization}}));
    assert!(
        says("ScalingActive", "FailedGetContainerResourceMetric").to_string().contains("missing request for memory")
    );

    api.patch(&path, &json!({"spec": {"metrics": average("1Ti")}}));
    web_pods(&api, 1);
}
