//! Allocation across ServiceCIDRs, and a seeded search for cluster IPs and node ports that leak or double.

use std::collections::BTreeMap;

use fastrand::Rng;
use futures_util::future::join_all;
use keelson_apiserver::Config;
use keelson_primitives::JsonExt;
use keelson_store::Store;
use serde_json::{Value, json};

use crate::services::{ADDRESSES, SERVICES, on_node_port, service};
use crate::support::{Api, MERGE, config};

const RANGES: &str = "/apis/networking.k8s.io/v1/servicecidrs";
const PORTS: std::ops::RangeInclusive<u16> = 30000..=30005;

/// Room for five Services beside `kubernetes`.
fn cramped() -> Config {
    let service_ranges = vec!["10.96.0.0/29".parse().unwrap(), "fd00::/125".parse().unwrap()];
    Config { service_ranges, node_port_range: PORTS, ..config() }
}

async fn fill_first_range(api: &Api) {
    join_all((0..5).map(|i| api.create(SERVICES, service(&format!("fill{i}"), json!({}))))).await;
    api.send("POST", SERVICES, &service("more", json!({}))).await.expect(500);
}

#[tokio::test]
async fn a_further_range_serves_only_while_it_is_ready() {
    let api = Api::start_with(cramped(), Store::in_memory()).await;
    let default = api.get(&format!("{RANGES}/kubernetes")).await.expect(200);
    assert_eq!(default["status"]["conditions"][0]["status"], "True");
    fill_first_range(&api).await;

    let metadata = json!({"name": "extra", "finalizers": ["example.com/hold"]});
    api.create(RANGES, json!({"metadata": metadata, "spec": {"cidrs": ["10.97.0.0/24"]}})).await;
    let attempt = async |name| api.send("POST", SERVICES, &service(name, json!({}))).await;
    assert!(attempt("a").await.expect(201).str_at("spec.clusterIP").starts_with("10.97.0."));
    for (name, status, code) in [("b", "False", 500), ("c", "True", 201)] {
        let ready =
            json!({"type": "Ready", "status": status, "reason": "Test", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        api.patch(&format!("{RANGES}/extra/status"), MERGE, json!({"status": {"conditions": [ready]}}))
            .await
            .expect(200);
        attempt(name).await.expect(code);
    }
    api.delete(&format!("{RANGES}/extra")).await.expect(200);
    attempt("d").await.expect(500);
}

#[tokio::test]
async fn a_second_address_stays_taken_without_its_record() {
    let api = Api::start_with(cramped(), Store::in_memory()).await;
    let created = api.create(SERVICES, service("a", json!({"ipFamilyPolicy": "RequireDualStack"}))).await;
    let address = created["spec"]["clusterIPs"][1].str_at("");
    api.delete(&format!("{ADDRESSES}/{address}")).await.expect(200);
    api.send("POST", SERVICES, &service("b", json!({"clusterIP": address}))).await.expect(422);
}

/// A method, a path and a body. Names and numbers are few, so that requests collide.
fn random_request(rng: &mut Rng) -> (&'static str, String, Value) {
    let name = format!("s{}", rng.u8(..8));
    let kind = rng.choice(["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]).unwrap();
    let mut spec = json!({"type": kind, "ports": [{"name": "a", "port": 80}, {"name": "b", "port": 81}]});
    spec.ensure_array("ports").truncate(rng.usize(1..=2));
    match rng.u8(..8) {
        _ if kind == "ExternalName" => spec.set_at("externalName", "example.com"),
        0 => spec.set_at("clusterIP", format!("10.96.0.{}", rng.u8(..8))),
        1 => spec["ports"][0].set_at("nodePort", rng.u16(PORTS)),
        2 => spec.set_at("externalTrafficPolicy", "Local"),
        3 => spec.set_at("ipFamilyPolicy", "RequireDualStack"),
        4 => spec.set_at("ipFamilyPolicy", "SingleStack"),
        // Refused only after it has been given its numbers.
        5 => spec.set_at("sessionAffinity", "Invalid"),
        _ => {}
    }
    let query = if rng.u8(..8) == 0 { "?dryRun=All" } else { "" };
    match rng.u8(..5) {
        0 => ("DELETE", format!("{SERVICES}/{name}{query}"), json!({})),
        1 | 2 => ("PUT", format!("{SERVICES}/{name}{query}"), service(&name, spec)),
        _ => ("POST", format!("{SERVICES}{query}"), service(&name, spec)),
    }
}

/// Each address and port has one owner, and the IPAddresses say the same. Returns the ports in use.
async fn check_books(api: &Api, seed: u64) -> Vec<i64> {
    let (mut owners, mut ports) = (BTreeMap::new(), Vec::new());
    let (services, records) = (api.get(SERVICES).await.expect(200), api.get(ADDRESSES).await.expect(200));
    for service in services.items_at("items") {
        for address in service.strings_at("spec.clusterIPs") {
            assert_eq!(owners.insert(address, service.name()), None, "seed {seed}: {address} is doubled");
        }
        let node_ports = service.items_at("spec.ports").iter().filter_map(|port| port.i64_at("nodePort"));
        for port in node_ports.chain(service.i64_at("spec.healthCheckNodePort")) {
            assert!(!ports.contains(&port), "seed {seed}: {port} is doubled");
            ports.push(port);
        }
    }
    let recorded = records.items_at("items").iter().map(|record| (record.name(), record.str_at("spec.parentRef.name")));
    assert_eq!(recorded.collect::<BTreeMap<_, _>>(), owners, "seed {seed}");
    ports
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn addresses_and_ports_neither_leak_nor_double() {
    for seed in 0..3 {
        let mut rng = Rng::with_seed(seed);
        let mut api = Api::start_with(cramped(), Store::in_memory()).await;
        let mut stored = 0;
        for round in 1..=25 {
            let requests = (0..12).map(|_| {
                let (api, (method, path, body)) = (api.clone(), random_request(&mut rng));
                tokio::spawn(async move { api.send(method, &path, &body).await.code })
            });
            stored += join_all(requests).await.into_iter().filter(|code| *code.as_ref().unwrap() < 300).count();
            let used = check_books(&api, seed).await;
            // A dry run sees reservations too, so it finds a port that is held by nothing.
            for port in PORTS {
                let probe = api.send("POST", &format!("{SERVICES}?dryRun=All"), &on_node_port("probe", port)).await;
                assert_eq!(probe.code == 201, !used.contains(&port.into()), "seed {seed}: port {port}");
            }
            if round % 10 == 0 {
                api = Api::start_with(cramped(), api.store).await;
            }
        }
        assert!(stored > 30, "seed {seed}: only {stored} requests succeeded");
        for name in 0..8 {
            api.delete(&format!("{SERVICES}/s{name}")).await;
        }
        fill_first_range(&api).await;
    }
}
