//! Pod groups, which exist only with their feature gates.

use keelson_e2e::{find_condition, has_condition, ready_node, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{API_ONLY, PODS, cluster, pod, with};

const API: &str = "/apis/scheduling.k8s.io/v1alpha2";
const GROUPS: &str = "/apis/scheduling.k8s.io/v1alpha2/namespaces/default/podgroups";
const GATES: &str = "GenericWorkload=true,GangScheduling=true,TopologyAwareWorkloadScheduling=true,\
                     WorkloadAwarePreemption=true";

fn group(name: &str, min_count: u32, spec: Value) -> Value {
    let spec = with(json!({"schedulingPolicy": {"gang": {"minCount": min_count}}}), spec);
    json!({"metadata": {"name": name}, "spec": spec})
}

/// A pod that fills a node, and that no kubelet has to end.
fn member(group: &str, index: u32) -> Value {
    let container = json!({"name": "main", "image": "example.com/worker:1", "resources": {"requests": {"cpu": "4"}}});
    let spec = json!({
        "schedulingGroup": {"podGroupName": group}, "containers": [container],
        "terminationGracePeriodSeconds": 0, "tolerations": [{"operator": "Exists"}],
    });
    pod(&format!("{group}-{index}"), spec)
}

#[test]
fn groups_are_not_served_by_default() {
    let mut cluster = cluster();
    assert_eq!(cluster.up(&API_ONLY).call("GET", API).send().code, 404);
}

#[test]
fn a_gang_is_placed_in_one_rack_and_preempted_as_a_whole() {
    let mut cluster = cluster();
    let api = cluster.up(&["--components", "api,controllers,scheduler", "--feature-gates", GATES]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    assert!(api.call("GET", &format!("/openapi/v3{API}")).send().text().contains("minCount"));
    let add_node = |name: &str| {
        let mut node = ready_node(name);
        node["metadata"]["labels"]["rack"] = name[..1].into();
        api.create("/api/v1/nodes", &node);
    };
    let hosts = || {
        let mut hosts: Vec<_> = api.list(PODS).iter().map(|pod| pod.str_at("spec.nodeName").to_owned()).collect();
        hosts.sort();
        hosts
    };
    ["a1", "b1"].into_iter().for_each(add_node);

    let template = json!({"workload": {"workloadName": "training", "podGroupTemplateName": "workers"}});
    let spec = json!({
        "podGroupTemplateRef": template, "disruptionMode": "PodGroup",
        "schedulingConstraints": {"topology": [{"key": "rack"}]},
    });
    let (low, low_path) = (group("low", 2, spec), format!("{GROUPS}/low"));
    api.call("POST", GROUPS).json(&low).send().refused(403, "Workload \"training\" not found");
    let templates = json!([{"name": "workers", "schedulingPolicy": low["spec"]["schedulingPolicy"]}]);
    let workload = json!({"metadata": {"name": "training"}, "spec": {"podGroupTemplates": templates}});
    api.create(&format!("{API}/namespaces/default/workloads"), &workload);
    api.create(GROUPS, &low);
    (0..2).for_each(|index| _ = api.create(PODS, &member("low", index)));
    api.wait_for(&low_path, |low| find_condition(low, "PodGroupScheduled").is_some_and(|it| it["status"] == "False"));
    assert_eq!(hosts(), ["", ""]);
    add_node("b2");
    api.wait_for_condition(&low_path, "PodGroupScheduled");
    assert_eq!(hosts(), ["b1", "b2"]);

    // Its pods keep the group from going.
    api.delete(&low_path);
    api.patch(&low_path, &json!({"metadata": {"labels": {"still": "here"}}}));
    let mut changes = api.call("GET", &format!("{GROUPS}?watch=1&fieldSelector=metadata.name%3Dlow")).events();

    api.create("/apis/scheduling.k8s.io/v1/priorityclasses", &json!({"metadata": {"name": "high"}, "value": 9}));
    assert_eq!(api.create(GROUPS, &group("high", 2, json!({"priorityClassName": "high"})))["spec"]["priority"], 9);
    (0..2).for_each(|index| _ = api.create(PODS, &member("high", index)));
    api.wait_for_condition(&format!("{GROUPS}/high"), "PodGroupScheduled");
    api.wait_until_gone(&low_path);
    assert_eq!(api.list(PODS).iter().map(JsonExt::name).collect::<Vec<_>>(), ["high-0", "high-1"]);
    assert!(changes.any(|change| has_condition(&change["object"], "DisruptionTarget")));
}
