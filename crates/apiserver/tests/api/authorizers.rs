//! Authorization webhooks and the configuration of the chain, against a webhook on loopback.

use std::convert::Infallible;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keelson_apiserver::{ApiServer, AuthorizationMode, AuthorizationSettings, AuthorizationWebhook, Options};
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::support::*;

/// Answers as the user's name says: `allowed`, `denied`, `broken`, or else with no opinion.
struct Webhook {
    folder: tempfile::TempDir,
    questions: Arc<Mutex<Vec<Value>>>,
}

impl Webhook {
    async fn start() -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), tempfile::tempdir().unwrap());
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}/", listener.local_addr().unwrap())}}],
            "users": [{"name": "c", "user": {}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        });
        fs::write(folder.path().join("kubeconfig"), kubeconfig.to_string()).unwrap();
        let questions = Arc::<Mutex<Vec<Value>>>::default();
        let seen = questions.clone();
        let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
            let seen = seen.clone();
            async move {
                let review: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
                let answer = match review.str_at("spec.user") {
                    "broken" => "not JSON".to_owned(),
                    user => json!({"status": {user: true, "reason": "the webhook says so"}}).to_string(),
                };
                seen.lock().push(review);
                Ok::<_, Infallible>(http::Response::new(answer))
            }
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let http = hyper::server::conn::http1::Builder::new();
                tokio::spawn(http.serve_connection(TokioIo::new(socket), service.clone()));
            }
        });
        Self { folder, questions }
    }

    /// Writes a configuration with this webhook before RBAC.
    fn configure(&self, failure_policy: &str, conditions: &[&str]) -> std::path::PathBuf {
        let webhook = json!({
            "timeout": "20s", "subjectAccessReviewVersion": "v1", "failurePolicy": failure_policy,
            "connectionInfo": {"type": "KubeConfigFile", "kubeConfigFile": self.folder.path().join("kubeconfig")},
            "matchConditionSubjectAccessReviewVersion": "v1",
            "matchConditions": Vec::from_iter(conditions.iter().map(|it| json!({"expression": it}))),
        });
        let authorizers =
            json!([{"type": "Webhook", "name": "guard", "webhook": webhook}, {"type": "RBAC", "name": "rbac"}]);
        let configuration = json!({
            "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthorizationConfiguration", "authorizers": authorizers,
        });
        let path = self.folder.path().join("authorization.yaml");
        fs::write(&path, configuration.to_string()).unwrap();
        path
    }
}

async fn server(authorization: AuthorizationSettings) -> Api {
    let (mut api, options) = (Api::start().await, Options { authorization, ..Options::default() });
    api.server = ApiServer::start_with(config(), options, api.store.clone()).await.unwrap();
    api
}

/// The codes for a path that RBAC gives to everyone, and for one that it gives to no one.
async fn codes(api: &Api, user: &str) -> [u16; 2] {
    [api.as_user(user).get("/api").await.code, api.as_user(user).get(PODS).await.code]
}

/// Moves the clock of a test that otherwise runs in real time, as its sockets need.
async fn let_a_second_pass() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn the_first_opinion_counts_and_a_failure_follows_the_policy_in_the_file() {
    let webhook = Webhook::start().await;
    let file = webhook.configure("NoOpinion", &[]);
    let api = server(AuthorizationSettings::from_file(&file).unwrap()).await;
    for (user, expected) in [("allowed", [200, 200]), ("denied", [403, 403]), ("x", [200, 403]), ("broken", [200, 500])]
    {
        assert_eq!(codes(&api, user).await, expected, "{user}");
    }
    api.as_user("system:node:a").get("/api/v1/nodes/a").await.expect(404);
    let review = json!({"spec": {"user": "denied", "nonResourceAttributes": {"verb": "get", "path": "/api"}}});
    let review = api.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review).await;
    assert_eq!(review["status"], json!({"allowed": false, "denied": true, "reason": "the webhook says so"}));

    webhook.configure("Deny", &[]);
    let_a_second_pass().await;
    assert_eq!(codes(&api, "broken").await, [500, 500]);

    let open = "{apiVersion: apiserver.config.k8s.io/v1, kind: AuthorizationConfiguration, authorizers: [{type: AlwaysAllow, name: a}]}";
    for unusable in ["kind: [", open] {
        fs::write(&file, unusable).unwrap();
        let_a_second_pass().await;
        assert_eq!(codes(&api, "denied").await, [403, 403]);
    }
}

#[tokio::test]
async fn a_webhook_sees_selectors_and_is_asked_once_while_its_answer_lasts() {
    let webhook = Webhook::start().await;
    let settings = AuthorizationWebhook::new(webhook.folder.path().join("kubeconfig"));
    let settings = AuthorizationWebhook { unauthorized_ttl: Duration::ZERO, ..settings };
    let modes = [AuthorizationMode::Rbac, AuthorizationMode::Webhook];
    let api = server(AuthorizationSettings::from_modes(&modes, Some(settings)).unwrap()).await;
    for user in ["allowed", "allowed", "denied", "denied"] {
        api.as_user(user).get(&format!("{PODS}?fieldSelector=spec.nodeName!%3Da&labelSelector=app")).await;
    }
    let questions = webhook.questions.lock();
    assert_eq!(Vec::from_iter(questions.iter().map(|it| it.str_at("spec.user"))), ["allowed", "denied", "denied"]);
    assert_eq!(questions[0]["apiVersion"], "authorization.k8s.io/v1beta1");
    let attributes = json!({
        "verb": "list", "version": "v1", "resource": "pods", "namespace": "default",
        "fieldSelector": {"requirements": [{"key": "spec.nodeName", "operator": "NotIn", "values": ["a"]}]},
        "labelSelector": {"requirements": [{"key": "app", "operator": "Exists"}]},
    });
    let spec = json!({"user": "allowed", "group": ["system:authenticated"], "resourceAttributes": attributes});
    assert_eq!(questions[0]["spec"], spec);
}

#[tokio::test]
async fn match_conditions_choose_what_a_webhook_is_asked() {
    let webhook = Webhook::start().await;
    let load = |conditions: &[&str]| AuthorizationSettings::from_file(&webhook.configure("Deny", conditions));
    for (wrong, phrase) in [("request.user", "must evaluate to bool"), ("request.usr == ''", "compilation failed")] {
        assert!(load(&[wrong]).err().unwrap().to_string().contains(phrase), "{wrong}");
    }
    // For a path the first cannot be evaluated, which counts unless another is false.
    let api = server(load(&["request.resourceAttributes.group == ''", "request.user != 'allowed'"]).unwrap()).await;
    assert_eq!(codes(&api, "allowed").await, [200, 403]);
    assert_eq!(codes(&api, "denied").await, [500, 403]);
    assert_eq!(webhook.questions.lock().len(), 1);
}

#[tokio::test]
async fn validation_waits_for_a_webhook_about_a_further_permission() {
    let webhook = Webhook::start().await;
    let api = server(AuthorizationSettings::from_file(&webhook.configure("Deny", &[])).unwrap()).await;
    let claims = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";
    api.create(claims, json!({"metadata": {"name": "gpu"}, "spec": {}})).await;
    let allocation = json!({"status": {"allocation": {}}});
    api.as_user("allowed").patch(&format!("{claims}/gpu/status"), MERGE, allocation).await.expect(200);
    let questions = webhook.questions.lock();
    let asked = questions.iter().map(|it| it.str_at("spec.resourceAttributes.subresource"));
    assert_eq!(Vec::from_iter(asked), ["status", "binding"]);
}
