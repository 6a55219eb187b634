//! Webhooks that refuse, fail or take too long.

use keelson_e2e::becomes;
use serde_json::json;

use super::*;
use crate::fixtures::{pod, try_edit};

/// Covers: should be able to deny pod and configmap creation
#[test]
fn a_webhook_judges_creates_updates_and_patches_in_its_namespaces() {
    let bench = Bench::new();
    let (scene, api) = (&bench.scene, &bench.scene.api);
    bench.register(VALIDATING, &[bench.hook("judge", &["pods", "configmaps"], json!({"timeoutSeconds": 2}))]);
    for (resource, object) in [("pods", pod("a", json!({}))), ("configmaps", config_map("a"))] {
        let refusal = bench.post(resource, &judged(object.clone(), "bad"));
        refusal.refused(403, &format!("admission webhook \"judge.example.com\" {DENIED}"));
        assert_eq!(refusal.headers["warning"], "299 - \"beware\"");
        scene.create(&scene.core(resource), &object);
        let path = scene.core(&format!("{resource}/a"));
        try_edit(api, &path, &|object| judged(object, "bad")).refused(403, DENIED);
        let patch = judged(json!({}), "bad").to_string();
        api.call("PATCH", &path).body("application/merge-patch+json", patch).send().refused(403, DENIED);
    }
    bench.post("pods", &judged(pod("b", json!({})), "hang")).refused(500, "deadline exceeded");
    assert_eq!(api.find(&scene.core("pods/b")), None);
    let elsewhere = format!("/api/v1/namespaces/{}/configmaps", scene.another_namespace());
    scene.create(&elsewhere, &judged(config_map("a"), "bad"));
}

/// Covers: should be able to deny attaching pod
#[test]
fn a_webhook_refuses_an_attach() {
    let bench = Bench::new();
    bench.scene.create(&bench.scene.core("pods"), &pod("a", json!({})));
    bench.register(VALIDATING, &[bench.hook("deny", &["pods/attach"], json!({}))]);
    let attach = bench.scene.core("pods/a/attach?stdin=true&container=main");
    bench.scene.api.call("POST", &attach).send().refused(403, DENIED);
    let options = json!({"apiVersion": "v1", "kind": "PodAttachOptions", "stdin": true, "container": "main"});
    let (_, request) = &bench.take_calls()[0];
    assert_eq!((request.str_at("operation"), request.at("object")), ("CONNECT", &options));
}

/// Covers: should unconditionally reject operations on fail closed webhook
#[test]
fn a_webhook_that_cannot_be_trusted_or_found_fails_closed() {
    let bench = Bench::new();
    let broken = [json!({"caBundle": null}), json!({"service": {"name": "absent"}})];
    for client_config in broken {
        let path =
            bench.register(VALIDATING, &[bench.hook("allow", &["configmaps"], json!({"clientConfig": client_config}))]);
        bench.rehearse().refused(500, "failed calling webhook \"allow.example.com\"");
        bench.scene.api.delete(&path);
        becomes(|| bench.rehearse().code, 201);
    }
    assert_eq!(bench.take_calls(), []);
}

/// Covers: should honor timeout
#[test]
fn a_slow_webhook_has_its_timeout_and_its_failure_policy() {
    let bench = Bench::new();
    for (seconds, policy, passes) in
        [(Some(1), "Fail", false), (Some(1), "Ignore", true), (Some(30), "Fail", true), (None, "Fail", true)]
    {
        let hook = bench.hook("slow", &["configmaps"], json!({"timeoutSeconds": seconds, "failurePolicy": policy}));
        let path = bench.register(VALIDATING, &[hook]);
        match passes {
            true => drop(bench.rehearse().ok()),
            false => bench.rehearse().refused(500, "/slow?timeout=1s"),
        }
        bench.scene.api.delete(&path);
    }
}

#[test]
fn match_conditions_may_ask_the_authorizer_and_fail_by_the_policy() {
    let bench = Bench::new();
    let (broken, is_admin) = ("object.data.absent == ''", "authorizer.requestResource.check('purge').allowed()");
    let is_powerless = "!authorizer.serviceAccount('a', 'b').group('').resource('secrets').check('get').allowed()";
    #[rustfmt::skip]
    let cases = [
        ([is_admin, is_powerless], "Fail",   Some(DENIED)),
        ([broken, "true"],         "Fail",   Some("resulted in error: no such key: absent")),
        ([broken, "true"],         "Ignore", None),
        ([broken, "false"],        "Fail",   None),
    ];
    for ([a, b], policy, refusal) in cases {
        let conditions = json!([{"name": "a", "expression": a}, {"name": "b", "expression": b}]);
        let hook = bench.hook("deny", &["configmaps"], json!({"matchConditions": conditions, "failurePolicy": policy}));
        let path = bench.register(VALIDATING, &[hook]);
        match refusal {
            Some(phrase) => bench.rehearse().refused(403, phrase),
            None => drop(bench.rehearse().ok()),
        }
        bench.scene.api.delete(&path);
    }
    let metrics = bench.scene.api.call("GET", "/metrics").send().text();
    let rejections = r#"apiserver_admission_webhook_rejection_count{error_type="no_error",name="deny.example.com""#;
    assert!(metrics.contains(rejections), "{metrics}");
}
