//! The controllers that undo what admission does to nodes and storage, and the service ranges.

use keelson_e2e::{Api, becomes, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
const VOLUMES: &str = "/api/v1/persistentvolumes";
const CLASSES: &str = "/apis/storage.k8s.io/v1/volumeattributesclasses";

fn named(name: &str, fields: Value) -> Value {
    with(json!({"metadata": {"name": name}}), fields)
}

fn goes(api: &Api, path: &str) {
    until(&format!("{path} to go"), || api.find(path).is_none().then_some(()));
}

#[test]
fn a_node_is_tainted_as_its_conditions_say() {
    let mut cluster = cluster();
    let api = cluster.up(&["--components", "api,controllers"]);
    api.create("/api/v1/nodes", &named("n", json!({})));
    for (ready, taint) in [("True", ""), ("Unknown", "node.kubernetes.io/unreachable"), ("True", "")] {
        api.patch("/api/v1/nodes/n/status", &json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}}));
        let keys = |node: Value| node.items_at("spec.taints").iter().map(|it| it.str_at("key")).collect::<String>();
        becomes(|| keys(api.get("/api/v1/nodes/n")), taint);
    }
}

#[test]
fn storage_outlasts_its_users() {
    let mut cluster = cluster();
    // The test sets the volumes' phases itself.
    let api = cluster.up(&["--components", "api,controllers", "--disable", "persistentvolume-binder"]);
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let used = "used";
    for name in ["idle", used] {
        api.create(CLASSES, &named(name, json!({"driverName": "example.com", "parameters": {"a": "b"}})));
        let volume = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/data"}});
        api.create(VOLUMES, &named(name, json!({"spec": volume})));
        let claim = json!({"accessModes": modes, "resources": {"requests": size}, "volumeAttributesClassName": name});
        api.create(CLAIMS, &named(name, json!({"spec": claim})));
    }
    api.patch(&format!("{VOLUMES}/{used}/status"), &json!({"status": {"phase": "Bound"}}));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": used}}]);
    api.create(PODS, &pod("user", json!({"nodeName": "n", "containers": [server("")], "volumes": volumes})));

    for collection in [CLAIMS, VOLUMES, CLASSES] {
        api.delete(&format!("{collection}/{used}"));
        api.delete(&format!("{collection}/idle"));
        goes(&api, &format!("{collection}/idle"));
        assert!(api.find(&format!("{collection}/{used}")).is_some(), "{collection}");
    }
    api.delete(&format!("{PODS}/user?gracePeriodSeconds=0"));
    api.patch(&format!("{VOLUMES}/{used}/status"), &json!({"status": {"phase": "Released"}}));
    for collection in [CLAIMS, VOLUMES, CLASSES] {
        goes(&api, &format!("{collection}/{used}"));
    }
}

#[test]
fn a_range_of_each_family_makes_services_dual_stack() {
    let mut cluster = cluster();
    let api = cluster.up(&["--components", "api", "--service-range", "fd00::/112,10.96.0.0/24"]);
    let spec = json!({"ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 80}]});
    assert_eq!(api.create(SERVICES, &named("a", json!({"spec": spec})))["spec"]["ipFamilies"], json!(["IPv6", "IPv4"]));
}
