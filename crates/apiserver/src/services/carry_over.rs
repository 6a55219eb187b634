//! Keeps allocated values when a client leaves them out, and keeps `clusterIP` and `clusterIPs` in step.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{gets_node_ports, has_cluster_ip, has_health_check};

const IP: &str = "spec.clusterIP";
const IPS: &str = "spec.clusterIPs";

pub fn fill(service: &mut Value, old: Option<&Value>) {
    let Some(old) = old else {
        if service.has(IP) && !service.has(IPS) {
            service.set_at(IPS, json!([service.at(IP)]));
        }
        return;
    };
    if has_cluster_ip(old) && has_cluster_ip(service) {
        keep(service, old, IP);
        keep(service, old, IPS);
    }
    if gets_node_ports(old) && gets_node_ports(service) {
        keep_node_ports(service, old);
    }
    if has_health_check(old) && has_health_check(service) {
        keep(service, old, "spec.healthCheckNodePort");
    }

    // A client that knows only the singular field speaks for both.
    if service.at(IP) == old.at(IP) {
        keep(service, old, IPS);
    } else if service.at(IPS) == old.at(IPS) {
        match service.opt_at(IP) {
            Some(ip) => service.set_at(IPS, json!([ip])),
            None => drop(service.remove_at(IPS)),
        }
    }
}

fn keep(service: &mut Value, old: &Value, path: &str) {
    if !service.has(path) {
        service.copy_from(old, path);
    }
}

/// A port gets back the node port of its namesake, unless the client has moved that to another port.
fn keep_node_ports(service: &mut Value, old: &Value) {
    let taken: Vec<_> = service.items_at("spec.ports").iter().filter_map(|port| port.i64_at("nodePort")).collect();
    for port in service.items_at_mut("spec.ports").iter_mut().filter(|port| !port.has("nodePort")) {
        let namesake = old.items_at("spec.ports").iter().find(|old| old.at("name") == port.at("name"));
        if let Some(number) = namesake.and_then(|old| old.i64_at("nodePort")).filter(|number| !taken.contains(number)) {
            port.set_at("nodePort", number);
        }
    }
}
