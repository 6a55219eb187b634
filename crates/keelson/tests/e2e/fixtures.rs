//! Clusters and objects that several tests start from.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use keelson_e2e::{Api, Cluster, Process, skip, until};
pub use keelson_e2e::{is_ready, server, tool};
use keelson_pki::{Authority, Kubeconfig};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
pub const API_ONLY: [&str; 2] = ["--components", "api"];

pub fn cluster() -> Cluster {
    Cluster::new(env!("CARGO_BIN_EXE_keelson"))
}

/// A cluster that can run containers, or `None` after saying that the test is skipped.
pub fn cluster_with_root() -> Option<Cluster> {
    let cluster = cluster();
    if !cluster.is_isolated() {
        skip("needs root to run containers");
    }
    cluster.is_isolated().then_some(cluster)
}

/// A running cluster with a node, ready for pods.
pub fn running_node() -> Option<(Cluster, Api)> {
    let mut cluster = cluster_with_root()?;
    let api = cluster.up(&[]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    Some((cluster, api))
}

/// `base` with further top-level fields.
pub fn with(mut base: Value, fields: Value) -> Value {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    base
}

pub fn pod(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// Starts the Deployment and NodePort Service `web` with two replicas, and returns the Service's address.
pub fn deploy_web(api: &Api, text: &str) -> SocketAddr {
    let labels = json!({"app": "web"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [server(text)]}});
    let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
    api.create(DEPLOYMENTS, &json!({"metadata": {"name": "web"}, "spec": spec}));
    let spec = json!({"type": "NodePort", "selector": labels, "ports": [{"port": 80, "targetPort": 8080}]});
    let service = api.create(SERVICES, &json!({"metadata": {"name": "web"}, "spec": spec}));
    SocketAddr::new(service.str_at("spec.clusterIP").parse().unwrap(), 80)
}

/// Creates a pod, waits for it to be ready, and returns its path.
pub fn start_pod(api: &Api, pod: &Value) -> String {
    let path = format!("{PODS}/{}", api.create(PODS, pod).name());
    until("the pod to be ready", || api.find(&path).filter(is_ready));
    path
}

/// Waits for exactly `count` pods of `web`, all ready.
pub fn web_pods(api: &Api, count: usize) -> Vec<Value> {
    api.ready_pods(&format!("{PODS}?labelSelector=app%3Dweb"), count)
}

/// Writes a kubeconfig by which `user` reaches the usual port of an API server.
pub fn kubeconfig(folder: &Path, authority: &Authority, user: &str, group: Option<&str>) -> PathBuf {
    let identity = authority.issue_client(user, group, Duration::from_hours(1)).unwrap();
    let file = folder.join(user.replace(':', "-"));
    fs::write(&file, Kubeconfig::render("https://127.0.0.1:6443", authority.certificate(), user, &identity)).unwrap();
    file
}

/// Runs a program to its successful end, and returns what it printed. Spaces separate the words.
#[track_caller]
pub fn run_line(line: &str) -> String {
    let words: Vec<_> = line.split(' ').collect();
    Process::spawn(Command::new(words[0]).args(&words[1..])).finish().succeeded()
}
