//! Cluster IPs, node ports and the `kubernetes` Service.

use std::collections::BTreeSet;

use futures_util::FutureExt;
use futures_util::future::join_all;
use keelson_apiserver::{ApiServer, Config, StartError};
use keelson_primitives::JsonExt;
use keelson_store::Store;
use serde_json::{Value, json};

use crate::support::{Api, JSON, MERGE, config, config_map, names};

pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const ADDRESSES: &str = "/apis/networking.k8s.io/v1/ipaddresses";

pub fn service(name: &str, mut spec: Value) -> Value {
    if !spec.has("ports") {
        spec.set_at("ports", json!([{"port": 80}]));
    }
    json!({"metadata": {"name": name}, "spec": spec})
}

pub fn on_node_port(name: &str, port: u16) -> Value {
    service(name, json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]}))
}

#[tokio::test]
async fn the_kubernetes_service_leads_to_this_server_and_comes_back() {
    let api = Api::start().await;
    assert_eq!(api.get(&format!("{SERVICES}/kubernetes")).await.expect(200).str_at("spec.clusterIP"), "10.96.0.1");
    let slice = api.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes").await.expect(200);
    assert_eq!(
        (&slice["endpoints"][0]["addresses"], &slice["ports"][0]["port"]),
        (&json!(["10.244.0.1"]), &json!(6443))
    );

    let mut events = api.watch(SERVICES, "", JSON).await;
    api.delete(&format!("{SERVICES}/kubernetes")).await.expect(200);
    assert_eq!(events.take(3).await, ["ADDED kubernetes", "DELETED kubernetes", "ADDED kubernetes"]);
}

#[tokio::test]
async fn a_restart_writes_only_what_changed() {
    let api = Api::start().await;
    let revision = api.store.revision();
    Api::start_with(config(), api.store.clone()).await;
    assert_eq!(api.store.revision(), revision);

    Api::start_with(Config { advertise_address: "10.0.0.9:443".parse().unwrap(), ..config() }, api.store.clone()).await;
    let endpoints = api.get("/api/v1/namespaces/default/endpoints/kubernetes").await.expect(200);
    assert_eq!(endpoints["subsets"][0]["addresses"], json!([{"ip": "10.0.0.9"}]));

    let moved = Config { service_ranges: vec!["10.97.0.0/16".parse().unwrap()], ..config() };
    assert!(matches!(ApiServer::start(moved, api.store).await, Err(StartError::ServiceRangeChanged { .. })));
}

#[tokio::test]
async fn racing_creates_fill_the_range_without_doubles() {
    let api = Api::start().await;
    let created = join_all((0..13).map(|i| api.create(SERVICES, service(&format!("s{i}"), json!({}))))).await;
    let addresses: BTreeSet<_> = created.iter().map(|service| service.str_at("spec.clusterIP")).collect();
    assert_eq!(addresses.len(), 13);
    let full = api.send("POST", SERVICES, &service("more", json!({}))).await.expect(500);
    assert!(full.str_at("message").contains("range is full"));

    api.delete(&format!("{SERVICES}/s0")).await.expect(200);
    let reused = api.create(SERVICES, service("more", json!({}))).await;
    assert_eq!(reused.at("spec.clusterIP"), created[0].at("spec.clusterIP"));
}

#[tokio::test]
async fn allocations_survive_updates_and_end_with_the_type() {
    let api = Api::start().await;
    let balanced = service("a", json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"}));
    let (created, path) = (api.create(SERVICES, balanced.clone()).await, format!("{SERVICES}/a"));
    assert!(created.has("spec.healthCheckNodePort") && created["spec"]["ports"][0].has("nodePort"));
    assert_eq!(api.send("PUT", &path, &balanced).await.expect(200)["spec"], created["spec"]);
    api.patch(&path, MERGE, json!({"spec": {"clusterIP": "10.96.0.1"}})).await.expect(422);
    assert_eq!(names(&api.get(ADDRESSES).await.expect(200)).len(), 2);

    api.patch(&path, MERGE, json!({"spec": {"type": "ExternalName", "externalName": "example.com"}})).await.expect(200);
    assert_eq!(names(&api.get(ADDRESSES).await.expect(200)), ["10.96.0.1"]);
    for port in 30000..=30002 {
        api.create(SERVICES, on_node_port(&format!("p{port}"), port)).await;
    }
}

#[tokio::test]
async fn what_is_taken_or_out_of_range_is_refused_also_after_a_restart() {
    let api = Api::start().await;
    let twins = json!([{"name": "t", "port": 53, "nodePort": 30000}, {"name": "u", "port": 53, "protocol": "UDP"}]);
    let created = api.create(SERVICES, service("a", json!({"type": "NodePort", "ports": twins}))).await;
    assert_eq!(created["spec"]["ports"][1]["nodePort"], 30000);
    let address = created.str_at("spec.clusterIP");
    api.delete(&format!("{ADDRESSES}/{address}")).await.expect(200);
    api.send("POST", SERVICES, &service("b", json!({"clusterIP": address}))).await.expect(422);

    let api = Api::start_with(config(), api.store).await;
    assert_eq!(api.get(&format!("{ADDRESSES}/{address}")).await.expect(200).str_at("spec.parentRef.name"), "a");
    for (wanted, phrase) in [
        (on_node_port("b", 30000), "port is already allocated"),
        (on_node_port("b", 80), "not in the valid range"),
        (service("b", json!({"clusterIP": address})), "IP is already allocated"),
        (service("b", json!({"clusterIP": "10.96.0.15"})), "does not match the current range"),
    ] {
        let status = api.send("POST", SERVICES, &wanted).await.expect(422);
        assert!(status.str_at("message").contains(phrase), "{status}");
    }
}

#[tokio::test]
async fn refused_and_abandoned_requests_neither_leak_nor_double() {
    let api = Api::start().await;
    api.send("POST", SERVICES, &on_node_port("Invalid", 30000)).await.expect(422);
    api.create(&format!("{SERVICES}?dryRun=All"), on_node_port("dry", 30000)).await;

    // One poll takes a request as far as its commit.
    api.send("POST", SERVICES, &on_node_port("abandoned", 30000)).now_or_never();
    api.send("POST", SERVICES, &on_node_port("rival", 30000)).await.expect(422);
    // Commits finish in order, so this one waits for the abandoned one.
    api.create("/api/v1/namespaces/default/configmaps", config_map("later")).await;
    // Its reservation ends in a task of its own.
    tokio::task::yield_now().await;
    api.delete(&format!("{SERVICES}/abandoned")).await.expect(200);
    api.create(SERVICES, on_node_port("rival", 30000)).await;
}

#[tokio::test]
async fn a_service_gains_and_loses_its_second_family() {
    let service_ranges = vec!["10.96.0.0/28".parse().unwrap(), "fd00::/112".parse().unwrap()];
    let api = Api::start_with(Config { service_ranges, ..config() }, Store::in_memory()).await;
    api.create(SERVICES, service("a", json!({}))).await;
    for (policy, count) in [("RequireDualStack", 2), ("SingleStack", 1)] {
        let changed = api.patch(&format!("{SERVICES}/a"), MERGE, json!({"spec": {"ipFamilyPolicy": policy}})).await;
        assert_eq!(changed.expect(200).items_at("spec.clusterIPs").len(), count);
        assert_eq!(names(&api.get(ADDRESSES).await.expect(200)).len(), count + 1);
    }
}
