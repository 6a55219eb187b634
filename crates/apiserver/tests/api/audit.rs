//! Audit events, as they reach the log.

use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_apiserver::Options;
use keelson_apiserver::audit::{Delivery, LogSettings, Mode, Policy, Settings};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, JSON, MERGE, PODS, PROTOBUF, config_map, pod};

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

/// A server that audits its test's user by one rule.
async fn audited(path: PathBuf, mode: Mode, mut rule: Value) -> Api {
    rule.set_at("users", json!(["admin"]));
    let rules = json!([{"level": "None", "resources": [{"resources": ["serviceaccounts"]}]}, rule]);
    let policy = Policy::parse(json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})).unwrap();
    let delivery = Delivery {
        mode,
        max_queued: 1000,
        max_batch_events: 1000,
        max_batch_bytes: usize::MAX,
        max_wait: Duration::from_secs(3600),
        throttle: None,
        max_event_bytes: 50_000,
    };
    let log = Some((LogSettings { path, ..LogSettings::default() }, delivery));
    Api::with_options(Options { audit: Some(Settings { policy, log, webhook: None }), ..Options::default() }).await
}

struct Audited {
    api: Api,
    log: tempfile::NamedTempFile,
}

impl Audited {
    async fn by(rule: Value) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        Self { api: audited(log.path().to_owned(), Mode::Blocking, rule).await, log }
    }

    /// The events since the last call.
    async fn events(&self) -> Vec<Value> {
        self.api.server.flush_audit().await;
        let text = std::fs::read_to_string(self.log.path()).unwrap();
        self.log.as_file().set_len(0).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    async fn stages(&self) -> Vec<String> {
        let stage = |event: &Value| format!("{} {}", event.str_at("stage"), event.int_at("responseStatus.code"));
        self.events().await.iter().map(stage).collect()
    }
}

#[tokio::test]
async fn an_event_says_who_did_what() {
    let audit = Audited::by(json!({"level": "Metadata", "omitStages": ["RequestReceived"]})).await;
    let headers = [("content-type", JSON), ("audit-id", "mine"), ("x-forwarded-for", "192.0.2.1")];
    audit.api.raw("POST", CONFIG_MAPS, &headers, config_map("a").to_string()).await.expect(201);
    audit.api.raw("GET", CONFIG_MAPS, &[("impersonate-user", "jane")], "").await.expect(403);

    let [mut created, refused] = audit.events().await.try_into().unwrap();
    assert!(created.remove_at("requestReceivedTimestamp").unwrap().as_str() <= created["stageTimestamp"].as_str());
    created.remove_at("stageTimestamp");
    let expected = json!({
        "kind": "Event", "apiVersion": "audit.k8s.io/v1", "level": "Metadata", "auditID": "mine",
        "stage": "ResponseComplete", "requestURI": CONFIG_MAPS, "verb": "create",
        "user": {"username": "admin", "groups": ["system:masters", "system:authenticated"]},
        "sourceIPs": ["192.0.2.1", "127.0.0.1"], "userAgent": "test",
        "objectRef": {"resource": "configmaps", "namespace": "default", "name": "a", "apiVersion": "v1"},
        "responseStatus": {"metadata": {}, "code": 201},
        "annotations": {"authorization.k8s.io/decision": "allow", "authorization.k8s.io/reason": ""},
    });
    assert_eq!(created, expected);
    let facts = ["user.username", "impersonatedUser.username", "responseStatus.reason"].map(|it| refused.str_at(it));
    assert_eq!(facts, ["admin", "jane", "Forbidden"]);
    assert_eq!(refused["annotations"]["authorization.k8s.io/decision"], "forbid");
}

#[tokio::test]
async fn watches_and_panics_have_their_own_stages() {
    let audit = Audited::by(json!({"level": "RequestResponse"})).await;
    let watch = audit.api.watch(CONFIG_MAPS, "", JSON).await;
    assert_eq!(audit.stages().await, ["RequestReceived 0", "ResponseStarted 200"]);
    drop(watch);
    assert_eq!(audit.stages().await, ["ResponseComplete 200"]);

    audit.api.create(PODS, pod("p", Some("buggy"))).await;
    let events = audit.events().await;
    assert_eq!(events[1]["annotations"]["pod-security.kubernetes.io/enforce-policy"], "privileged:latest");
    audit.api.create("/api/v1/nodes", json!({"metadata": {"name": "buggy"}})).await;
    audit.events().await;
    audit.api.get(&format!("{PODS}/p/log")).await.expect(500);
    assert_eq!(audit.stages().await, ["RequestReceived 0", "Panic 500"]);
}

#[tokio::test]
async fn objects_are_recorded_as_json_within_limits() {
    let rule = json!({"level": "RequestResponse", "omitStages": ["RequestReceived"], "omitManagedFields": true});
    let audit = Audited::by(rule).await;
    let (api, patch) = (&audit.api, json!({"data": {"b": "2"}}));
    api.create(CONFIG_MAPS, config_map("a")).await;
    api.patch(&format!("{CONFIG_MAPS}/a"), MERGE, patch.clone()).await.expect(200);
    api.get_as(CONFIG_MAPS, PROTOBUF).await;
    let [created, patched, listed] = audit.events().await.try_into().unwrap();
    assert_eq!((created.at("requestObject.data"), &patched["requestObject"]), (&json!({"a": "1"}), &patch));
    assert_eq!(listed["responseObject"]["items"][0]["data"], json!({"a": "1", "b": "2"}));
    assert!(![created, patched, listed].iter().any(|event| event.to_string().contains("managedFields")));

    for name in ["b", "c", "d", "e", "f"] {
        api.create(CONFIG_MAPS, json!({"metadata": {"name": name}, "data": {"a": "x".repeat(1_000_000)}})).await;
    }
    assert_eq!(api.get(CONFIG_MAPS).await.expect(200).items_at("items").len(), 6);
    let events = audit.events().await;
    let is_cut = |it: &Value| it["annotations"]["audit.k8s.io/truncated"] == "true" && !it.has("responseObject");
    assert_eq!(events.iter().filter(|event| is_cut(event)).count(), 6);
}

#[tokio::test]
async fn no_secret_value_or_token_is_recorded() {
    const VALUE: &str = "hunter2-hunter2";
    let audit = Audited::by(json!({"level": "RequestResponse", "omitStages": ["RequestReceived"]})).await;
    let (api, encoded, url) = (&audit.api, BASE64_STANDARD.encode(VALUE), format!("{SECRETS}/s"));
    let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": VALUE});
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s", "annotations": annotations},
        "data": {"a": encoded}, "stringData": {"b": VALUE},
    });
    api.create(SECRETS, secret.clone()).await;
    api.send("PUT", &url, &secret).await.expect(200);
    let patches = [
        (MERGE, json!({"stringData": {"c": VALUE}, "Data": VALUE})),
        (MERGE, json!({"data": {"c": VALUE}})),
        ("application/json-patch+json", json!([{"op": "add", "path": "/data/d", "value": encoded}])),
        ("application/json-patch+json", json!([{"op": "test", "path": "/data/d", "value": VALUE}])),
        ("application/apply-patch+yaml", secret.clone()),
    ];
    for (media_type, patch) in patches {
        api.patch(&format!("{url}?fieldManager=m"), media_type, patch).await;
    }
    api.patch(&format!("{CONFIG_MAPS}/s?fieldManager=m"), "application/apply-patch+yaml", secret.clone()).await;
    for accept in [JSON, PROTOBUF, "application/yaml", "application/json;as=Table;v=v1;g=meta.k8s.io"] {
        assert_eq!(api.get_as(&format!("{SECRETS}?includeObject=Object"), accept).await.code, 200);
    }
    api.send("DELETE", &url, &secret).await;
    let issued = api.create("/api/v1/namespaces/default/serviceaccounts/default/token", json!({"spec": {}})).await;
    let token = issued.str_at("status.token");
    api.create("/apis/authentication.k8s.io/v1/tokenreviews", json!({"spec": {"token": token}})).await;
    api.get(&format!("/version?access_token={token}")).await;

    let events = audit.events().await;
    assert_eq!(events.len(), 16);
    assert_eq!(events[0]["responseObject"]["data"], json!({"a": "[redacted]", "b": "[redacted]"}));
    for event in events.iter().map(Value::to_string) {
        assert!(![VALUE, &encoded, token].iter().any(|secret| event.contains(secret)), "{event}");
    }
}

#[tokio::test]
async fn only_a_strict_backend_that_fails_refuses_requests() {
    for (mode, code, read_back) in
        [(Mode::Batch, 201, 200), (Mode::Blocking, 201, 200), (Mode::BlockingStrict, 500, 404)]
    {
        let api = audited("/dev/full".into(), mode, json!({"level": "Metadata", "verbs": ["create"]})).await;
        api.send("POST", CONFIG_MAPS, &config_map("a")).await.expect(code);
        api.get(&format!("{CONFIG_MAPS}/a")).await.expect(read_back);
    }
}
