//! Eviction. Thresholds are set so that crossing one takes little from the machine.

use keelson_e2e::{Api, find_condition, has_condition, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::resources::{amount, node, node_with};

/// Waits for a pod to fail as evicted, with a message that has `phrase`.
#[track_caller]
fn evicted(api: &Api, name: &str, phrase: &str) -> Value {
    let pod = api.wait_for(&format!("{PODS}/{name}"), |pod| pod["status"]["phase"] == "Failed");
    assert!(pod["status"]["reason"] == "Evicted" && pod.str_at("status.message").contains(phrase), "{}", pod["status"]);
    pod
}

#[test]
fn storage_limits_are_enforced() {
    let Some((_cluster, api)) = running_node() else { return };
    let filling = |name, file, mebibytes, limit: &str| {
        let container = tool(name, &["steps", "fill", file, mebibytes, "&&", "serve"]);
        let mounts = json!([{"name": "scratch", "mountPath": "/scratch"}]);
        with(container, json!({"volumeMounts": mounts, "resources": {"limits": {"ephemeral-storage": limit}}}))
    };
    let create = |name, containers: Value| {
        let volumes = json!([{"name": "scratch", "emptyDir": {"sizeLimit": "3Mi"}}]);
        api.create(PODS, &pod(name, json!({"containers": containers, "volumes": volumes})));
    };
    let roomy =
        with(tool("roomy", &["serve", "--port", "81"]), json!({"resources": {"limits": {"ephemeral-storage": "9Mi"}}}));
    create("modest", json!([filling("main", "/scratch/a", "2", "3Mi")]));
    create("volume", json!([filling("main", "/scratch/a", "4", "9Mi")]));
    create("whole", json!([filling("main", "/scratch/a", "2", "1Mi")]));
    create("layer", json!([filling("main", "/a", "2", "1Mi"), roomy]));
    let pod = evicted(&api, "volume", "Usage of EmptyDir volume \"scratch\" exceeds the limit \"3Mi\"");
    assert_eq!(find_condition(&pod, "DisruptionTarget"), None);
    evicted(&api, "whole", "exceeds the total limit of containers 1Mi");
    evicted(&api, "layer", "Container main exceeded its local ephemeral storage limit \"1Mi\"");
    assert!(is_ready(&api.get(&format!("{PODS}/modest"))));
}

#[test]
fn memory_pressure_evicts_the_pod_that_is_over_its_request() {
    let Some((mut cluster, api)) = running_node() else { return };
    // Pods are left 300 MiB, of which the last 200 count as too little.
    let unreserved = amount(&node(&api), "status.allocatable.memory").value() + (100 << 20);
    let reserved = format!("--system-reserved=memory={}", unreserved - (300 << 20));
    cluster.stop();
    let api = cluster.up(&[&reserved, "--eviction-hard=memory.available<200Mi"]);
    let modest = with(tool("main", &["serve"]), json!({"resources": {"requests": {"memory": "90Mi"}}}));
    let modest = start_pod(&api, &pod("modest", json!({"containers": [modest]})));
    api.create(PODS, &pod("hog", json!({"containers": [tool("main", &["steps", "hoard", "120", "&&", "serve"])]})));
    let hog = evicted(&api, "hog", "The node was low on resource: memory. Threshold quantity: 200Mi");
    assert!(has_condition(&hog, "DisruptionTarget") && is_ready(&api.get(&modest)));

    let node = until("memory pressure", || Some(node(&api)).filter(|node| has_condition(node, "MemoryPressure")));
    api.create(PODS, &pod("late", json!({"nodeName": node.name(), "containers": [tool("main", &["serve"])]})));
    evicted(&api, "late", "The node had condition: [MemoryPressure]");
}

#[test]
fn disk_and_pid_pressure_spare_only_critical_pods() {
    let Some((mut cluster, api)) = node_with(&[]) else { return };
    let containers = json!([tool("main", &["serve"])]);
    start_pod(&api, &pod("plain", json!({"containers": containers})));
    let vital = pod("vital", json!({"priorityClassName": "system-cluster-critical", "containers": containers}));
    let vital = start_pod(&api, &vital);
    cluster.stop();
    let soft = ["--eviction-soft=nodefs.available<1Ei,pid.available<1G", "--eviction-max-pod-grace-period=5"];
    let api = cluster.up(&[soft[0], soft[1], "--eviction-soft-grace-period=nodefs.available=1s,pid.available=1h"]);
    evicted(&api, "plain", "The node was low on resource: ephemeral-storage");
    until("both conditions", || {
        ["DiskPressure", "PIDPressure"].iter().all(|it| has_condition(&node(&api), it)).then_some(())
    });
    assert!(is_ready(&api.get(&vital)));
}
