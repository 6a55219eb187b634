//! What a dead webhook does to the server.

use keelson_apiserver::{AdmissionSettings, LimitSettings, Options};
use keelson_primitives::JsonExt;
use serde_json::json;
use tokio::net::TcpListener;

use crate::support::*;

const CONFIGURATIONS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";

async fn register(api: &Api, url: String, resource: &str) {
    let rule = json!({"operations": ["*"], "apiGroups": ["*"], "apiVersions": ["*"], "resources": [resource]});
    let hook = json!({
        "name": "dead.example.com", "clientConfig": {"url": url}, "rules": [rule], "timeoutSeconds": 30,
        "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    api.create(CONFIGURATIONS, json!({"metadata": {"name": "dead"}, "webhooks": [hook]})).await;
}

/// A URL whose port is ours and refuses, for as long as the socket is kept.
fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("https://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[tokio::test]
async fn a_request_that_waits_for_a_webhook_leaves_its_seat_to_others() {
    let limits =
        LimitSettings { priority_and_fairness: false, max_mutating_requests_inflight: 1, ..LimitSettings::default() };
    let api = Api::with_options(Options { limits, ..Options::default() }).await;
    let binding = json!({
        "metadata": {"name": "ann"}, "subjects": [{"kind": "User", "name": "ann"}],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
    });
    api.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    register(&api, format!("https://{}", silent.local_addr().unwrap()), "configmaps").await;

    let (ann, waiter) = (api.as_user("ann"), api.as_user("ann"));
    let waiting = tokio::spawn(async move { waiter.send("POST", CONFIG_MAPS, &config_map("a")).await });
    let connection = silent.accept().await.unwrap();
    let other_write = async {
        while ann.send("POST", PODS, &pod("a", None)).await.code != 201 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(PATIENCE, other_write).await.unwrap();
    assert!(!waiting.is_finished());
    drop((connection, silent));
    assert!(waiting.await.unwrap().expect(500).str_at("message").contains("failed calling webhook"));
}

#[tokio::test]
async fn a_dead_webhook_for_everything_holds_at_once_and_can_be_removed_after_a_restart() {
    let (api, (_socket, url)) = (Api::start().await, closed_port());
    register(&api, url, "*/*").await;
    api.send("POST", CONFIG_MAPS, &config_map("a")).await.expect(500);
    let api = Api::start_with(config(), api.store.clone()).await;
    api.send("POST", CONFIG_MAPS, &config_map("a")).await.expect(500);
    api.delete(&format!("{CONFIGURATIONS}/dead")).await.expect(200);
    api.create(CONFIG_MAPS, config_map("a")).await;
}

#[tokio::test]
async fn a_disabled_plugin_calls_nobody() {
    let mut admission = AdmissionSettings::default();
    admission.switch("MutatingAdmissionWebhook", false).unwrap();
    let (api, (_socket, url)) = (Api::with_options(Options { admission, ..Options::default() }).await, closed_port());
    register(&api, url, "*/*").await;
    api.create(CONFIG_MAPS, config_map("a")).await;
}
