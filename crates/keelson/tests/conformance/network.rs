//! Services, endpoints, ingresses and addresses.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;

use keelson_e2e::{Scene, skip, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{api_server, assert_holds, condition, with};
use crate::lifecycle::Kind;

const NETWORKING: &str = "networking.k8s.io/v1";

fn load_balancer(address: &str) -> Value {
    json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}})
}

/// A prefix of the range for documentation that no other test has.
fn unique_prefix() -> String {
    // The high bit keeps each group from being zero, which would not be the canonical form.
    let group = || RandomState::new().hash_one(0) as u16 | 0x8000;
    format!("2001:db8:{:x}:{:x}::", group(), group())
}

/// Covers: should provide secure master service
/// Covers: should find a service from listing all namespaces
#[test]
fn the_api_server_has_a_service() {
    let scene = api_server();
    let service = json!({
        "metadata": {"name": "kubernetes", "namespace": "default"},
        "spec": {"ports": [{"name": "https", "port": 443}]},
    });
    assert_holds(&scene.api.get("/api/v1/namespaces/default/services/kubernetes"), &service);
    assert_holds(&scene.api.get("/api/v1/services"), &json!({"items": [service]}));
}

/// Covers: should have Endpoints and EndpointSlices pointing to API Server
#[test]
fn the_api_server_has_endpoints() {
    // No endpoint may be a loopback address, and it is the node that gives a lone Keelson another.
    let Some(scene) = Scene::with_node(env!("CARGO_BIN_EXE_keelson")) else { return };
    let versions = scene.api.get("/api");
    let own: SocketAddr =
        versions["serverAddressByClientCIDRs"][0].str_at("serverAddress").parse().expect("an address");
    if own.ip().is_loopback() {
        return skip("needs a server that advertises more than loopback");
    }
    let own = (own.ip().to_string(), own.port().into());
    let endpoints = until("endpoints", || scene.api.find("/api/v1/namespaces/default/endpoints/kubernetes"));
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    let slices = until("slices", || {
        let found = scene.api.list(&format!("{slices}?labelSelector=kubernetes.io/service-name=kubernetes"));
        Some(found).filter(|found| !found.is_empty())
    });
    let target = |address: &str, holder: &Value| (address.to_owned(), holder["ports"][0].int_at("port"));
    let (mut plain, mut sliced) = (BTreeSet::new(), BTreeSet::new());
    for subset in endpoints.items_at("subsets") {
        plain.extend(subset.items_at("addresses").iter().map(|address| target(address.str_at("ip"), subset)));
    }
    for slice in &slices {
        let addresses = slice.items_at("endpoints").iter().flat_map(|endpoint| endpoint.strings_at("addresses"));
        sliced.extend(addresses.map(|address| target(address, slice)));
    }
    assert_eq!(plain, sliced);
    assert!(plain.contains(&own), "{own:?} is not among {plain:?}");
}

/// Covers: should delete a collection of services
/// Covers: should complete a service status lifecycle
#[test]
fn services() {
    let scene = api_server();
    let port = |port: u16| json!({"spec": {"ports": [{"name": "http", "port": port}]}});
    Kind::new(&scene, "v1", "services", port(80)).lives_with(port(81), port(82));
    // No cloud provider serves this class.
    let balanced = json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": "example.com/nobody"}});
    Kind::new(&scene, "v1", "services", with(port(80), &balanced))
        .has_status(load_balancer("203.0.113.1"), condition("Updated"));
}

/// Covers: should test the lifecycle of an Endpoint
#[test]
fn endpoints() {
    let at = |ip: &str, port: u16| json!({"subsets": [{"addresses": [{"ip": ip}], "ports": [{"port": port}]}]});
    Kind::new(&api_server(), "v1", "endpoints", at("192.0.2.1", 80))
        .lives_with(at("192.0.2.2", 81), at("192.0.2.3", 82));
}

/// Covers: should support creating EndpointSlice API operations
#[test]
fn endpoint_slices() {
    let at = |ip: &str| json!({"addressType": "IPv4", "endpoints": [{"addresses": [ip]}], "ports": [{"port": 80}]});
    Kind::new(&api_server(), "discovery.k8s.io/v1", "endpointslices", at("192.0.2.1"))
        .lives_with(at("192.0.2.2"), at("192.0.2.3"));
}

/// Covers: should support creating Ingress API operations
#[test]
fn ingresses() {
    let ingress = |host: &str| {
        let backend = json!({"service": {"name": "sample", "port": {"number": 80}}});
        let http = json!({"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]});
        json!({"spec": {"ingressClassName": "nobody", "rules": [{"host": host, "http": http}]}})
    };
    Kind::new(&api_server(), NETWORKING, "ingresses", ingress("a.example.com"))
        .lives_with(ingress("b.example.com"), ingress("c.example.com"))
        .has_status(load_balancer("203.0.113.1"), load_balancer("203.0.113.2"));
}

/// Covers: should support creating IngressClass API operations
#[test]
fn ingress_classes() {
    Kind::new(&api_server(), NETWORKING, "ingressclasses", json!({"spec": {"controller": "example.com/test"}})).lives();
}

/// Covers: should support IPAddress API operations
#[test]
fn ip_addresses() {
    let sample = json!({"spec": {"parentRef": {"group": "example.com", "resource": "things", "name": "sample"}}});
    Kind::new(&api_server(), NETWORKING, "ipaddresses", sample)
        .distinguished_by(|number| json!({"metadata": {"name": format!("{}{number}", unique_prefix())}}))
        .lives();
}

/// Covers: should support ServiceCIDR API operations
#[test]
fn service_cidrs() {
    Kind::new(&api_server(), NETWORKING, "servicecidrs", json!({}))
        .distinguished_by(|_| json!({"spec": {"cidrs": [format!("{}/112", unique_prefix())]}}))
        .lives()
        .has_status(condition("Patched"), condition("Updated"));
}
