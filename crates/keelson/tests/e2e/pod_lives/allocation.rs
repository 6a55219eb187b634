//! The resources that a node has granted, across its restarts.

use keelson_e2e::{find_condition, has_condition};
use keelson_primitives::Quantity;

use super::*;

#[test]
fn a_deferred_resize_outlasts_the_node_and_is_granted_when_room_is_made() {
    let Some((mut cluster, api)) = running_node() else { return };
    let whole: Quantity = api.list("/api/v1/nodes")[0].str_at("status.allocatable.cpu").parse().unwrap();
    let asking = |milli: i64| json!({"name": "web", "resources": {"requests": {"cpu": format!("{milli}m")}}});
    let [path, other] = [("app", 100), ("other", whole.milli_value() - 300)]
        .map(|(name, milli)| start_pod(&api, &pod(name, json!({"containers": [with(server("ok"), asking(milli))]}))));
    let resize = |api: &Api, milli| {
        let change = json!({"spec": {"containers": [asking(milli)]}}).to_string();
        api.call("PATCH", &format!("{path}/resize")).body("application/strategic-merge-patch+json", change).send().ok();
    };
    let has = |pod: &Value, cpu: &str| {
        let status = &pod["status"]["containerStatuses"][0];
        [status.str_at("allocatedResources.cpu"), status.str_at("resources.requests.cpu")] == [cpu; 2]
            && !has_condition(pod, "PodResizeInProgress")
    };
    resize(&api, 200);
    api.wait_for(&path, |pod| has(pod, "200m"));
    resize(&api, 400);
    api.wait_for_condition(&path, "PodResizePending");

    cluster.stop();
    let api = cluster.up(&[]);
    resize(&api, 500);
    let pod = api.wait_for(&path, |pod| pod.int_at("status.observedGeneration") == 4 && has(pod, "200m"));
    assert_eq!(find_condition(&pod, "PodResizePending").unwrap()["reason"], "Deferred");

    api.delete(&other);
    let pod = api.wait_for(&path, |pod| has(pod, "500m") && !has_condition(pod, "PodResizePending"));
    assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
}
