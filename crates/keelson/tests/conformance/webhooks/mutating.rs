//! Webhooks that patch.

use serde_json::json;

use super::*;
use crate::fixtures::{IMAGE, assert_holds, pod, template};

/// Covers: should mutate configmap
#[test]
fn each_webhook_sees_the_work_of_those_before_it() {
    let bench = Bench::new();
    bench.register(MUTATING, &["first", "second"].map(|name| bench.hook(name, &["configmaps"], json!({}))));
    let created = bench.scene.create(&bench.scene.core("configmaps"), &config_map("a"));
    assert_eq!(created["data"], json!({"start": "yes", "first": "yes", "second": "yes"}));
}

#[test]
fn a_webhook_that_asks_for_it_runs_again_after_a_later_change() {
    let bench = Bench::new();
    let again = json!({"reinvocationPolicy": "IfNeeded"});
    let hooks = [("allow", json!({})), ("second", again), ("first", json!({}))];
    bench.register(MUTATING, &hooks.map(|(name, change)| bench.hook(name, &["configmaps"], change)));
    assert_eq!(bench.rehearse().ok()["data"]["second"], "yes");
    let paths: Vec<_> = bench.take_calls().into_iter().map(|(path, _)| path).collect();
    assert_eq!(paths, ["/allow", "/second", "/first", "/second"]);
}

/// Covers: should mutate pod and apply defaults after mutation
#[test]
fn what_a_webhook_adds_gets_defaults_and_meets_the_plugins() {
    let bench = Bench::new();
    bench.register(MUTATING, &[bench.hook("sidecar", &["pods"], json!({"rules": rules(&["CREATE"], &["pods"])}))]);
    let created = bench.scene.create(&bench.scene.core("pods"), &pod("a", json!({})));
    let token = json!({"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"});
    let added = json!({"name": "added", "terminationMessagePolicy": "File", "volumeMounts": [token]});
    assert_holds(&created, &json!({"spec": {"initContainers": [added]}}));
}

/// Covers: should mutate everything except
#[test]
fn a_match_condition_spares_an_object() {
    let bench = Bench::new();
    let conditions = json!([{"name": "skip", "expression": "object.metadata.name != 'skip-me'"}]);
    bench.register(MUTATING, &[bench.hook("first", &["configmaps"], json!({"matchConditions": conditions}))]);
    let create = |name| bench.scene.create(&bench.scene.core("configmaps"), &config_map(name));
    assert_eq!(["skip-me", "other"].map(|name| create(name).has("data.first")), [false, true]);
}

#[test]
fn only_a_patch_that_cannot_be_read_is_ignored_by_the_failure_policy() {
    let bench = Bench::new();
    for (name, code) in [("undecodable", 201), ("misfit", 500), ("mistyped", 500)] {
        let path = bench.register(MUTATING, &[bench.hook(name, &["configmaps"], json!({"failurePolicy": "Ignore"}))]);
        assert_eq!(bench.rehearse().code, code, "{name}");
        bench.scene.api.delete(&path);
    }
}

#[test]
fn an_equivalent_version_is_converted_both_ways() {
    let bench = Bench::new();
    let rule = json!({
        "operations": ["CREATE"], "apiGroups": ["autoscaling"], "apiVersions": ["v1"], "resources": ["horizontalpodautoscalers"],
    });
    let exact = bench.hook("deny", &[], json!({"rules": [rule], "matchPolicy": "Exact"}));
    bench.register(MUTATING, &[exact, bench.hook("target", &[], json!({"rules": [rule]}))]);
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"});
    let scaler = json!({"metadata": {"name": "a"}, "spec": {"scaleTargetRef": target, "maxReplicas": 2}});
    let created = bench.scene.create(&bench.scene.path("autoscaling/v2", "horizontalpodautoscalers"), &scaler);
    assert_eq!(created["spec"]["metrics"][0]["resource"]["target"]["averageUtilization"], 42);
    let seen = json!({
        "kind": {"version": "v1"}, "resource": {"version": "v1"}, "object": {"apiVersion": "autoscaling/v1"},
        "requestKind": {"version": "v2"}, "requestResource": {"version": "v2"},
    });
    assert_holds(&bench.take_calls()[0].1, &seen);
}

#[test]
fn a_scale_is_patched_as_a_scale() {
    let bench = Bench::new();
    let (scene, spec) = (&bench.scene, json!({"replicas": 1, "template": template(IMAGE)}));
    scene.create(&scene.core("replicationcontrollers"), &json!({"metadata": {"name": "a"}, "spec": spec}));
    bench.register(MUTATING, &[bench.hook("replicas", &["*/scale"], json!({}))]);
    scene.api.patch(&scene.core("replicationcontrollers/a/scale"), &json!({"spec": {"replicas": 2}}));
    assert_eq!(scene.api.get(&scene.core("replicationcontrollers/a")).int_at("spec.replicas"), 7);
    let seen = json!({"kind": {"group": "autoscaling", "kind": "Scale"}, "oldObject": {"spec": {"replicas": 1}}});
    assert_holds(&bench.take_calls()[0].1, &seen);
}
