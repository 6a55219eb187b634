//! Service-account tokens and their review.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, PODS, Reply, pod};

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const NODES: &str = "/api/v1/nodes";

/// A server with the account `bot`, and a pod, a Secret and a node that are all named `a`.
async fn start() -> Api {
    let api = Api::start().await;
    let mut pod = pod("a", Some("a"));
    pod.set_at("spec.serviceAccountName", "bot");
    for (path, name) in [(ACCOUNTS, "bot"), (SECRETS, "a"), (NODES, "a")] {
        api.create(path, json!({"metadata": {"name": name}})).await;
    }
    api.create(PODS, pod).await;
    api
}

async fn request(api: &Api, account: &str, spec: Value) -> Reply {
    api.send("POST", &format!("{ACCOUNTS}/{account}/token"), &json!({"spec": spec})).await
}

async fn issue(api: &Api, spec: Value) -> String {
    request(api, "bot", spec).await.expect(201).str_at("status.token").to_owned()
}

async fn review(api: &Api, token: &str, audiences: &[&str]) -> Value {
    let review = json!({"spec": {"token": token, "audiences": audiences}});
    api.create("/apis/authentication.k8s.io/v1/tokenreviews", review).await["status"].take()
}

fn part(token: &str, index: usize) -> Value {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(index).unwrap()).unwrap()).unwrap()
}

fn bound(kind: &str) -> Value {
    json!({"boundObjectRef": {"apiVersion": "v1", "kind": kind, "name": "a"}})
}

#[tokio::test]
async fn a_token_dies_with_its_own_objects_only() {
    let api = start().await;
    let mut tokens = Vec::new();
    for spec in [bound("Node"), bound("Secret"), bound("Pod"), json!({})] {
        tokens.push(issue(&api, spec).await);
    }
    for (index, (path, name)) in [(NODES, "a"), (SECRETS, "a"), (PODS, "a"), (ACCOUNTS, "bot")].into_iter().enumerate()
    {
        api.delete(&format!("{path}/{name}?gracePeriodSeconds=0")).await.expect(200);
        if path != PODS {
            // A new object of the same name revives nothing.
            api.create(path, json!({"metadata": {"name": name}})).await;
        }
        for (other, token) in tokens.iter().enumerate() {
            assert_eq!(review(&api, token, &[]).await.bool_at("authenticated"), other > index, "{path} {other}");
        }
    }
}

#[tokio::test]
async fn a_token_serves_its_audiences_only() {
    let api = start().await;
    let token = issue(&api, json!({"audiences": ["vault", "mesh"]})).await;
    assert!(review(&api, &token, &[]).await.str_at("error").contains("is invalid for the target audiences"));
    let status = review(&api, &token, &["vault", "other"]).await;
    assert_eq!(status["audiences"], json!(["vault"]));
    assert_eq!(review(&api, &token, &["mesh", "vault"]).await["audiences"], json!(["mesh", "vault"]));
    assert_eq!(status.str_at("user.username"), "system:serviceaccount:default:bot");
}

#[tokio::test]
async fn only_the_automounted_token_outlasts_its_request() {
    let api = start().await;
    for (kind, audience, seconds) in [("Pod", None, 31_536_000), ("Pod", Some(["vault"]), 3607), ("Node", None, 3607)] {
        let mut spec = bound(kind);
        spec.set_at("expirationSeconds", 3607);
        spec.set_at("audiences", json!(audience));
        let claims = part(&issue(&api, spec).await, 1);
        assert_eq!(claims.int_at("exp") - claims.int_at("iat"), seconds, "{kind} {audience:?}");
    }
}

#[tokio::test]
async fn a_token_is_bound_only_to_what_exists_and_fits() {
    let api = start().await;
    api.create(ACCOUNTS, json!({"metadata": {"name": "other"}})).await;
    let cases = [
        ("nobody", json!({}), 404),
        ("other", bound("Pod"), 400),
        ("bot", bound("ConfigMap"), 400),
        ("bot", json!({"boundObjectRef": {"kind": "Pod", "name": "b"}}), 404),
        ("bot", json!({"boundObjectRef": {"kind": "Pod", "name": "a", "uid": "old"}}), 409),
    ];
    for (account, spec, code) in cases {
        request(&api, account, spec).await.expect(code);
    }
}

#[tokio::test]
async fn service_accounts_can_discover_the_issuer_and_its_key() {
    let api = start().await;
    let token = issue(&api, json!({})).await;
    let bot = api.as_user("system:serviceaccount:default:bot");
    assert_eq!(bot.get("/.well-known/openid-configuration").await.expect(200)["issuer"], part(&token, 1)["iss"]);
    assert_eq!(bot.get("/openid/v1/jwks").await.expect(200)["keys"][0]["kid"], part(&token, 0)["kid"]);
    api.as_user("ada").get("/openid/v1/jwks").await.expect(403);
}
