//! A server to test, and shorthands for talking to it.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use keelson_apiserver::{ApiServer, Body, Config, NodeDialer, NodeStream, UserInfo};
use keelson_pki::{Authority, ClusterPki};
use keelson_primitives::{FeatureGates, JsonExt};
use keelson_store::Store;
use serde_json::{Value, json};

pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const JSON: &str = "application/json";
pub const MERGE: &str = "application/merge-patch+json";
pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub static AUTHORITY: LazyLock<Authority> = LazyLock::new(|| Authority::generate("test").unwrap());

struct NoNodes;

#[async_trait]
impl NodeDialer for NoNodes {
    async fn dial(&self, node: &str) -> io::Result<Box<dyn NodeStream>> {
        assert_ne!(node, "buggy", "a deliberate panic");
        Err(io::ErrorKind::NotConnected.into())
    }
}

/// Small ranges, so that tests can fill them: 14 addresses and 3 ports.
pub fn config() -> Config {
    Config {
        service_ranges: vec!["10.96.0.0/28".parse().unwrap()],
        node_port_range: 30000..=30002,
        advertise_address: "10.244.0.1:6443".parse().unwrap(),
        client_ca_pem: AUTHORITY.certificate().to_owned(),
        service_account_key_pem: ClusterPki::open(tempfile::tempdir().unwrap().path()).unwrap().service_account_key,
        service_account_issuer: "https://issuer.test".to_owned(),
        feature_gates: FeatureGates::default(),
        nodes: Arc::new(NoNodes),
        build: Default::default(),
    }
}

pub fn config_map(name: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"a": "1"}})
}

pub fn pod(name: &str, node: Option<&str>) -> Value {
    json!({"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app"}]}})
}

pub fn names(list: &Value) -> Vec<&str> {
    list.items_at("items").iter().map(JsonExt::name).collect()
}

pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub bytes: Bytes,
}

impl Reply {
    /// The body of a reply that must have this code.
    #[track_caller]
    pub fn expect(&self, code: u16) -> Value {
        assert_eq!(self.code, code, "{}", String::from_utf8_lossy(&self.bytes));
        serde_json::from_slice(&self.bytes).unwrap()
    }
}

/// A server, as one user sees it.
#[derive(Clone)]
pub struct Api {
    pub server: ApiServer,
    pub store: Store,
    user: UserInfo,
}

impl Api {
    pub async fn start() -> Self {
        Self::start_with(config(), Store::in_memory()).await
    }

    pub async fn start_with(config: Config, store: Store) -> Self {
        Self::launch(config, Default::default(), store).await
    }

    pub async fn with_options(options: keelson_apiserver::Options) -> Self {
        Self::launch(config(), options, Store::in_memory()).await
    }

    async fn launch(config: Config, options: keelson_apiserver::Options, store: Store) -> Self {
        let server = ApiServer::start_with(config, options, store.clone()).await.unwrap();
        let api = Self { server, store, user: UserInfo::new("admin", &["system:masters"]) };
        // Pods need it, and no controller runs here. After a restart it is there already.
        api.send("POST", "/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "default"}})).await;
        api
    }

    pub fn as_user(&self, name: &str) -> Self {
        Self { user: UserInfo::named(name), ..self.clone() }
    }

    pub async fn open(&self, method: &str, path: &str, headers: &[(&str, &str)], body: Bytes) -> http::Response<Body> {
        let mut request = Request::builder().method(method).uri(path).header("user-agent", "test");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        self.server.call(self.user.clone(), request.body(body).unwrap()).await
    }

    pub async fn raw(&self, method: &str, path: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Reply {
        let (head, body) = self.open(method, path, headers, body.into()).await.into_parts();
        Reply { code: head.status.as_u16(), headers: head.headers, bytes: body.collect().await.unwrap().to_bytes() }
    }

    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        self.raw(method, path, &[("content-type", JSON)], body.to_string()).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.raw("GET", path, &[], "").await
    }

    pub async fn get_as(&self, path: &str, accept: &str) -> Reply {
        self.raw("GET", path, &[("accept", accept)], "").await
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.send("POST", path, &object).await.expect(201)
    }

    pub async fn patch(&self, path: &str, media_type: &str, patch: Value) -> Reply {
        self.raw("PATCH", path, &[("content-type", media_type)], patch.to_string()).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.raw("DELETE", path, &[], "").await
    }

    pub async fn watch(&self, path: &str, query: &str, accept: &str) -> Events {
        let response = self.open("GET", &format!("{path}?watch=1&{query}"), &[("accept", accept)], Bytes::new()).await;
        assert_eq!(response.status(), 200);
        Events { body: response.into_body(), ready: VecDeque::new() }
    }
}

/// The events of a JSON watch.
pub struct Events {
    body: Body,
    ready: VecDeque<Value>,
}

impl Events {
    /// `None` once the watch has ended.
    pub async fn next(&mut self) -> Option<Value> {
        if self.ready.is_empty() {
            let chunk = tokio::time::timeout(PATIENCE, self.body.frame()).await.unwrap()?.unwrap().into_data().unwrap();
            let lines = std::str::from_utf8(&chunk).unwrap().lines();
            self.ready.extend(lines.map(|line| serde_json::from_str::<Value>(line).unwrap()));
        }
        self.ready.pop_front()
    }

    /// The next events, each as its type and its object's name.
    pub async fn take(&mut self, count: usize) -> Vec<String> {
        let mut seen = Vec::new();
        while seen.len() < count {
            let event = self.next().await.unwrap();
            seen.push(format!("{} {}", event.str_at("type"), event.at("object").name()));
        }
        seen
    }
}
