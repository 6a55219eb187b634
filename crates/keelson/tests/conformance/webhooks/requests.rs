//! What a webhook is told about each kind of request.

use serde_json::json;

use super::*;
use crate::fixtures::{IMAGE, assert_holds, pod};

#[test]
fn both_phases_see_every_operation_and_subresource() {
    let bench = Bench::new();
    let (scene, api) = (&bench.scene, &bench.scene.api);
    for (collection, version) in [(MUTATING, "v1beta1"), (VALIDATING, "v1")] {
        let resources = ["pods/*", "serviceaccounts/token", "configmaps"];
        bench.register(collection, &[bench.hook("allow", &resources, json!({"admissionReviewVersions": [version]}))]);
    }
    let saw = |expected: Value| {
        let calls = bench.take_calls();
        assert_eq!(calls.len(), 2, "{calls:?}");
        calls.iter().for_each(|(_, request)| assert_holds(request, &expected));
    };
    let about = |operation, subresource, kind| json!({"operation": operation, "subResource": subresource, "kind": {"kind": kind}, "object": {"kind": kind}});

    bench.post("pods?fieldManager=me", &pod("a", json!({}))).ok();
    saw(json!({
        "operation": "CREATE", "name": "a", "namespace": scene.namespace, "dryRun": false, "oldObject": null,
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "options": {"apiVersion": "meta.k8s.io/v1", "kind": "CreateOptions", "fieldManager": "me"},
    }));
    api.patch(&scene.core("pods/a/status?dryRun=All"), &json!({"status": {"message": "hello"}}));
    let options = json!({"dryRun": true, "options": {"kind": "UpdateOptions", "dryRun": ["All"]}});
    saw(with(about("UPDATE", "status", "Pod"), &options));
    let debugger = json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": IMAGE}]}});
    api.patch(&scene.core("pods/a/ephemeralcontainers"), &debugger);
    saw(about("UPDATE", "ephemeralcontainers", "Pod"));
    bench.post("pods/a/binding?dryRun=All", &json!({"metadata": {"name": "a"}, "target": {"name": "node"}})).ok();
    saw(about("CREATE", "binding", "Binding"));
    api.call("GET", &scene.core("pods/a/proxy/some/page")).send();
    saw(with(about("CONNECT", "proxy", "PodProxyOptions"), &json!({"object": {"path": "/some/page"}})));
    bench
        .post("pods/a/eviction", &json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "a"}}))
        .ok();
    saw(about("CREATE", "eviction", "Eviction"));
    bench.post("serviceaccounts/default/token", &json!({"spec": {}})).ok();
    saw(with(about("CREATE", "token", "TokenRequest"), &json!({"name": "default"})));

    bench.post("configmaps", &judged(config_map("a"), "good")).ok();
    bench.take_calls();
    api.delete(&scene.core("configmaps?labelSelector=verdict&propagationPolicy=Background"));
    saw(json!({
        "operation": "DELETE", "object": null, "oldObject": {"metadata": {"name": "a"}},
        "options": {"kind": "DeleteOptions", "propagationPolicy": "Background"},
    }));
}

#[test]
fn an_object_selector_looks_at_the_old_object_too() {
    let bench = Bench::new();
    let (api, path) = (&bench.scene.api, bench.scene.core("configmaps/a"));
    bench.post("configmaps", &judged(config_map("a"), "kept")).ok();
    let selector = json!({"objectSelector": {"matchLabels": {"verdict": "kept"}}});
    bench.register(VALIDATING, &[bench.hook("deny", &["configmaps"], selector)]);
    bench.rehearse().ok();
    api.call("PUT", &path).json(&config_map("a")).send().refused(403, DENIED);
    api.call("DELETE", &path).send().refused(403, DENIED);
}
