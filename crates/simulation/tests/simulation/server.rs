//! The API server, and a way to it that never fails.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use http::Request;
use http_body_util::BodyExt;
use keelson_apiserver::{ApiServer, Config, NodeDialer, NodeStream, UserInfo};
use keelson_client::Client;
use keelson_pki::{Authority, ClusterPki};
use keelson_primitives::FeatureGates;
use keelson_store::Store;
use serde_json::{Value, json};

use crate::workloads::PODS;

struct NoNodes;

#[async_trait]
impl NodeDialer for NoNodes {
    async fn dial(&self, _: &str) -> io::Result<Box<dyn NodeStream>> {
        Err(io::ErrorKind::NotConnected.into())
    }
}

pub fn feature_gates() -> FeatureGates {
    FeatureGates::parse("GenericWorkload=true,GangScheduling=true").unwrap()
}

pub async fn start(store: Store) -> ApiServer {
    let config = Config {
        service_ranges: vec!["10.96.0.0/24".parse().unwrap()],
        node_port_range: 30000..=32767,
        advertise_address: "10.244.0.1:6443".parse().unwrap(),
        client_ca_pem: Authority::generate("simulation").unwrap().certificate().to_owned(),
        service_account_key_pem: ClusterPki::open(tempfile::tempdir().unwrap().path()).unwrap().service_account_key,
        service_account_issuer: "https://issuer.test".to_owned(),
        feature_gates: feature_gates(),
        nodes: Arc::new(NoNodes),
        build: Default::default(),
    };
    ApiServer::start(config, store).await.unwrap()
}

/// How the user, the kubelets and the record of history reach the server.
#[derive(Clone)]
pub struct Admin {
    server: ApiServer,
    user: UserInfo,
}

impl Admin {
    pub fn new(server: ApiServer) -> Self {
        Self { server, user: UserInfo::new("admin", &["system:masters"]) }
    }

    pub fn client(&self) -> Client {
        let Self { server, user } = self.clone();
        Client::new(move |request| server.call(user.clone(), request))
    }

    pub async fn evict(&self, name: &str) {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
        self.send("POST", &format!("{PODS}/{name}/eviction"), &eviction).await;
    }

    /// Writes once. It may lose a race or be refused by a budget; any other failure is a mistake in the simulation.
    pub async fn send(&self, method: &str, path: &str, body: &Value) {
        let media_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(method).uri(path).header("content-type", media_type);
        let response = self.server.call(self.user.clone(), request.body(body.to_string().into()).unwrap()).await;
        if !matches!(response.status().as_u16(), 200..300 | 404 | 409 | 429) {
            let answer = response.into_body().collect().await.unwrap().to_bytes();
            panic!("{method} {path}: {}", String::from_utf8_lossy(&answer));
        }
    }
}
