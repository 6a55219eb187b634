//! What workloads need of the server itself: evictions, bindings, and kinds with two shapes.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, MERGE, PODS, names, pod};

const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

async fn evict(api: &Api, name: &str, options: Value) -> u16 {
    let eviction = json!({"apiVersion": "policy/v1beta1", "metadata": {"name": name}, "deleteOptions": options});
    api.send("POST", &format!("{PODS}/{name}/eviction"), &eviction).await.code
}

#[tokio::test]
async fn racing_evictions_spend_a_budget_once() {
    let api = Api::start().await;
    for name in ["a", "b"] {
        api.create(PODS, pod(name, Some("node"))).await;
        let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        api.patch(&format!("{PODS}/{name}/status"), MERGE, ready).await.expect(200);
    }
    api.create(BUDGETS, json!({"metadata": {"name": "all"}, "spec": {"minAvailable": 1, "selector": {}}})).await;
    assert_eq!(evict(&api, "a", Value::Null).await, 429);
    let allowance = json!({"status": {"observedGeneration": 1, "disruptionsAllowed": 1}});
    api.patch(&format!("{BUDGETS}/all/status"), MERGE, allowance).await.expect(200);
    assert_eq!(evict(&api, "a", json!({"dryRun": ["All"]})).await, 201);
    assert_eq!(evict(&api, "a", json!({"preconditions": {"uid": "another"}})).await, 409);

    let options = json!({"gracePeriodSeconds": 7});
    let evicted = match tokio::join!(evict(&api, "a", options.clone()), evict(&api, "b", options)) {
        (201, 429) => "a",
        (429, 201) => "b",
        codes => panic!("{codes:?}"),
    };
    let pod = api.get(&format!("{PODS}/{evicted}")).await.expect(200);
    assert_eq!(pod.int_at("metadata.deletionGracePeriodSeconds"), 7);
    assert_eq!(pod.items_at("status.conditions").last().unwrap().str_at("type"), "DisruptionTarget");
    let budget = api.get(&format!("{BUDGETS}/all")).await.expect(200);
    assert!(budget.at("status.disruptedPods").has(evicted) && budget.int_at("status.disruptionsAllowed") == 0);
}

#[tokio::test]
async fn the_bindings_resource_assigns_a_pod() {
    let api = Api::start().await;
    api.create(PODS, pod("a", None)).await;
    api.create("/api/v1/namespaces/default/bindings", json!({"metadata": {"name": "a"}, "target": {"name": "n"}}))
        .await;
    assert_eq!(api.get(&format!("{PODS}/a")).await.expect(200).str_at("spec.nodeName"), "n");
}

#[tokio::test]
async fn an_event_is_found_in_its_other_shape() {
    let api = Api::start().await;
    let event = json!({"metadata": {"name": "e"}, "involvedObject": {"name": "p"}, "message": "hello"});
    api.create("/api/v1/namespaces/default/events", event).await;
    let list = api.get("/apis/events.k8s.io/v1/events?fieldSelector=regarding.name=p").await.expect(200);
    assert_eq!(list.items_at("items")[0].str_at("note"), "hello");
}

#[tokio::test]
async fn only_a_job_without_labels_gets_the_generated_ones() {
    const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
    let api = Api::start().await;
    let spec = json!({"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]});
    let template = json!({"metadata": {"labels": {"app": "x"}}, "spec": spec});
    for (name, labels) in [("bare", Value::Null), ("labelled", json!({"app": "x"}))] {
        api.create(JOBS, json!({"metadata": {"name": name, "labels": labels}, "spec": {"template": template}})).await;
    }
    assert_eq!(names(&api.get(&format!("{JOBS}?labelSelector=job-name")).await.expect(200)), ["bare"]);
    api.patch(&format!("{JOBS}/bare/status"), MERGE, json!({"status": {"succeeded": 1}})).await.expect(200);
    assert_eq!(names(&api.get(&format!("{JOBS}?fieldSelector=status.successful=1")).await.expect(200)), ["bare"]);
}

#[tokio::test]
async fn the_system_priority_classes_stay() {
    let api = Api::start().await;
    let path = "/apis/scheduling.k8s.io/v1/priorityclasses/system-node-critical";
    api.delete(path).await.expect(403);
    assert_eq!(api.get(path).await.expect(200).int_at("value"), 2_000_001_000);
}

#[tokio::test]
async fn empty_scaling_policies_are_refused_rather_than_defaulted() {
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "d"});
    let spec = json!({"maxReplicas": 2, "scaleTargetRef": target, "behavior": {"scaleUp": {"policies": []}}});
    let path = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers";
    let reply = Api::start().await.send("POST", path, &json!({"metadata": {"name": "a"}, "spec": spec})).await;
    assert!(reply.expect(422).str_at("message").contains("spec.behavior.scaleUp.policies: Required value"));
}
