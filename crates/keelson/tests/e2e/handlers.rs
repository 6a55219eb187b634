//! RuntimeClass handlers that name an outside OCI runtime.

use keelson_e2e::until;
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::*;

const CLASSES: &str = "/apis/node.k8s.io/v1/runtimeclasses";

#[test]
#[ignore = "needs runc"]
fn runc_runs_a_pod_across_a_restart() {
    let Some((mut cluster, api)) = running_node() else { return };
    for handler in ["runc", "unheard-of"] {
        api.create(CLASSES, &json!({"metadata": {"name": handler}, "handler": handler}));
    }
    let of_class = |class| pod(class, json!({"runtimeClassName": class, "containers": [server("outside")]}));
    api.create(PODS, &of_class("unheard-of"));
    let path = start_pod(&api, &of_class("runc"));
    until("the unknown handler to be reported", || {
        let events = api.list("/api/v1/namespaces/default/events");
        events.into_iter().find(|event| event.str_at("message").contains("no runtime for \"unheard-of\" is configured"))
    });

    let container = api.get(&path)["status"]["containerStatuses"][0]["containerID"].clone();
    let id = container.as_str().unwrap().trim_start_matches("keelson://");
    let mut sandboxes = cluster.data_dir().join("runtime/sandboxes").read_dir().unwrap().flatten();
    assert!(sandboxes.any(|sandbox| sandbox.path().join(format!("{id}/state/{id}/state.json")).exists()));
    assert_eq!(api.run_tool(&path, &["write", "/mark", "kept"]).0, 0);

    cluster.kill();
    let api = cluster.up(&[]);
    assert_eq!(api.wait_for(&path, is_ready)["status"]["containerStatuses"][0]["containerID"], container);
    assert_eq!(api.run_tool(&path, &["cat", "/mark"]).1.trim(), "kept");
    api.delete(&path);
    api.wait_until_gone(&path);
}
