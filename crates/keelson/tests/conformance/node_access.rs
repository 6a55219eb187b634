//! The Node authorizer and the reviews that callers make about themselves. Upstream tests these beside conformance.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::api_server;

#[test]
fn a_node_reads_a_secret_only_once_its_pod_uses_it() {
    let scene = api_server();
    let node = format!("{}-node", scene.namespace);
    let get = |name: &str| {
        let call = scene.api.call("GET", &scene.core(&format!("secrets/{name}")));
        call.header("impersonate-user", &format!("system:node:{node}"))
            .header("impersonate-group", "system:nodes")
            .send()
            .code
    };
    for name in ["used", "unused"] {
        scene.create(&scene.core("secrets"), &json!({"metadata": {"name": name}}));
    }
    assert_eq!(["used", "unused", "absent"].map(get), [403; 3]);

    scene.create(&scene.core("serviceaccounts"), &json!({"metadata": {"name": "robot"}}));
    let spec = json!({
        "nodeName": node, "serviceAccountName": "robot", "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "app", "image": "app", "envFrom": [{"secretRef": {"name": "used"}}]}],
    });
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": "app"}, "spec": spec}));
    keelson_e2e::becomes(|| ["used", "unused", "absent"].map(get), [200, 403, 403]);
}

#[test]
fn a_node_learns_who_it_is_and_what_it_may_do() {
    let scene = api_server();
    let review = |path: &str, spec: Value| {
        let call = scene.api.call("POST", &format!("/apis/{path}")).header("impersonate-user", "system:node:a");
        let body = if spec.is_null() { json!({}) } else { json!({"spec": spec}) };
        call.header("impersonate-group", "system:nodes").json(&body).send().ok()["status"].take()
    };
    let user = json!({"username": "system:node:a", "groups": ["system:nodes", "system:authenticated"]});
    assert_eq!(review("authentication.k8s.io/v1/selfsubjectreviews", Value::Null)["userInfo"], user);

    let on_node = |node| json!({"requirements": [{"key": "spec.nodeName", "operator": "In", "values": [node]}]});
    let raw = json!({"rawSelector": "spec.nodeName=a"});
    for (selector, expected) in [(on_node("a"), true), (raw, true), (on_node("b"), false), (Value::Null, false)] {
        let asked = json!({"resourceAttributes": {"verb": "list", "resource": "pods", "fieldSelector": selector}});
        let status = review("authorization.k8s.io/v1/selfsubjectaccessreviews", asked);
        assert_eq!(status.bool_at("allowed"), expected, "{selector}");
    }

    let rules = review("authorization.k8s.io/v1/selfsubjectrulesreviews", json!({"namespace": "default"}));
    assert!(rules.bool_at("incomplete") && !rules.items_at("resourceRules").is_empty(), "{rules}");
}
