//! Decides where a Service's traffic goes from this node.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use keelson_reconcile::views::{Endpoint, EndpointSliceView, ServicePort, ServiceView, TrafficPolicy};

use crate::Config;
use crate::forwarding::{Backends, Frontend};

/// Hands a Service to another implementation.
const PROXY_NAME_LABEL: &str = "service.kubernetes.io/service-proxy-name";

/// The Service's IPv4 address, unless it has none or is not ours to serve.
fn cluster_address(service: &ServiceView) -> Option<Ipv4Addr> {
    let address = service.spec.cluster_ips.iter().find_map(|address| address.parse().ok());
    address.filter(|_| !service.meta.labels.contains_key(PROXY_NAME_LABEL))
}

/// Every frontend of `service`, with its backends.
pub fn frontends(
    service: &ServiceView,
    slices: &[Arc<EndpointSliceView>],
    node_name: &str,
    config: &Config,
) -> Vec<(Frontend, Backends)> {
    let Some(cluster_address) = cluster_address(service) else { return Vec::new() };
    let spec = &service.spec;
    let mut frontends = Vec::new();
    for port in &spec.ports {
        let frontend = |address, number| Frontend { address, protocol: port.protocol, port: number };
        let endpoints = |policy| endpoints(port, slices, (policy == TrafficPolicy::Local).then_some(node_name));
        let internal = Backends { endpoints: endpoints(spec.internal_traffic_policy), masquerade: false };
        frontends.push((frontend(Some(cluster_address), port.port), internal));

        // An endpoint on another node must answer through this one, which costs the client its address.
        let policy = spec.external_traffic_policy;
        let external = || Backends { endpoints: endpoints(policy), masquerade: policy == TrafficPolicy::Cluster };
        let by_address = external_addresses(service, config).map(|address| frontend(Some(address), port.port));
        let by_port = port.node_port.map(|number| frontend(None, number));
        frontends.extend(by_address.chain(by_port).map(|frontend| (frontend, external())));
    }
    frontends
}

fn external_addresses(service: &ServiceView, config: &Config) -> impl Iterator<Item = Ipv4Addr> {
    // Source ranges are not enforced, so an address that they should guard stays closed.
    let open = service.spec.load_balancer_source_ranges.is_empty();
    let ingress = service.status.load_balancer.ingress.iter().filter(move |ingress| open && ingress.ip_mode != "Proxy");
    let listed = service.spec.external_ips.iter().chain(ingress.map(|ingress| &ingress.ip));
    // No Service may take over the traffic of another Service, or of a pod.
    listed.filter_map(|address| address.parse::<Ipv4Addr>().ok()).filter(|address| {
        *address == config.cluster_address()
            || !(address.is_loopback() || config.ranges().iter().any(|(_, range)| range.contains(address)))
    })
}

/// The ready endpoints of a port. Failing those, ones that are shutting down but still serve.
fn endpoints(port: &ServicePort, slices: &[Arc<EndpointSliceView>], only_on: Option<&str>) -> Vec<SocketAddrV4> {
    let select = |usable: fn(&Endpoint) -> bool| {
        let mut selected = Vec::new();
        for slice in slices.iter().filter(|slice| slice.address_type == "IPv4") {
            let target = slice.ports.iter().find(|target| target.name == port.name && target.protocol == port.protocol);
            let Some(number @ 1..) = target.and_then(|target| u16::try_from(target.port?).ok()) else { continue };
            let in_reach = |endpoint: &&Endpoint| only_on.is_none() || endpoint.node_name.as_deref() == only_on;
            let candidates = slice.endpoints.iter().filter(in_reach).filter(|endpoint| usable(endpoint));
            let addresses = candidates.filter_map(|endpoint| endpoint.addresses.first()?.parse().ok());
            selected.extend(addresses.map(|address| SocketAddrV4::new(address, number)));
        }
        // An endpoint is in two slices while it moves between them.
        selected.sort_unstable();
        selected.dedup();
        selected
    };
    let ready = select(|endpoint| endpoint.conditions.ready);
    if ready.is_empty() {
        select(|endpoint| endpoint.conditions.serving && endpoint.conditions.terminating)
    } else {
        ready
    }
}

/// What the Service asks for and does not get, in words for its owner.
pub fn unsupported(service: &ServiceView) -> Vec<&'static str> {
    let spec = &service.spec;
    if service.meta.labels.contains_key(PROXY_NAME_LABEL) {
        return Vec::new();
    }
    let proxied = cluster_address(service).is_some();
    let ipv6 = spec.cluster_ips.iter().chain(&spec.external_ips).any(|address| address.contains(':'));
    let asked = [
        (ipv6, "IPv6 is not supported yet: the Service does not answer on its IPv6 addresses"),
        (
            proxied && spec.session_affinity == "ClientIP",
            "sessionAffinity is not supported yet: each connection picks an endpoint at random",
        ),
        (
            proxied && spec.traffic_distribution.is_some(),
            "trafficDistribution is not supported yet: near endpoints are not preferred",
        ),
        (spec.health_check_node_port.is_some(), "healthCheckNodePort is not supported yet: nothing answers on it"),
        (
            !spec.load_balancer_source_ranges.is_empty(),
            "loadBalancerSourceRanges is not supported yet: nodes do not forward the load balancer's addresses",
        ),
    ];
    asked.into_iter().filter_map(|(asked, message)| asked.then_some(message)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn service(mut spec: Value) -> ServiceView {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("clusterIPs").or_insert(json!(["10.96.0.9"]));
        fields.entry("ports").or_insert(json!([{"port": 80}]));
        let status = json!({"loadBalancer": {"ingress": fields.remove("ingress").unwrap_or(json!([]))}});
        serde_json::from_value(json!({"spec": spec, "status": status})).unwrap()
    }

    fn endpoint(host: u8, conditions: Value) -> Value {
        let node = if host < 10 { "here" } else { "there" };
        json!({"addresses": [format!("10.244.0.{host}")], "conditions": conditions, "nodeName": node})
    }

    fn slice(port: Value, endpoints: Value) -> Arc<EndpointSliceView> {
        Arc::new(
            serde_json::from_value(json!({"addressType": "IPv4", "ports": [port], "endpoints": endpoints})).unwrap(),
        )
    }

    /// Such as `10.96.0.9:80>2:8080,3:8080`, with `>>` for masquerade and `*` for the node's addresses.
    fn plan(service: &ServiceView, slices: &[Arc<EndpointSliceView>]) -> String {
        let describe = |(frontend, backends): (Frontend, Backends)| {
            let address = frontend.address.map_or("*".into(), |address| address.to_string());
            let ends: Vec<_> =
                backends.endpoints.iter().map(|to| format!("{}:{}", to.ip().octets()[3], to.port())).collect();
            format!("{address}:{}{}{}", frontend.port, if backends.masquerade { ">>" } else { ">" }, ends.join(","))
        };
        frontends(service, slices, "here", &Config::new("data")).into_iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn endpoints_are_chosen_by_condition_and_port() {
        let ready = |host| endpoint(host, json!({}));
        let unready = endpoint(4, json!({"ready": false, "serving": false}));
        let draining = endpoint(5, json!({"ready": false, "serving": true, "terminating": true}));
        let on = |port: i32, endpoints| slice(json!({"port": port}), endpoints);
        #[rustfmt::skip]
        let cases = [
            ("no slice",                  vec![], ""),
            ("null endpoints",            vec![on(1, json!(null))], ""),
            ("ready ones only",           vec![on(1, json!([ready(3), unready, draining, ready(2)]))], "2:1,3:1"),
            ("draining as a last resort", vec![on(1, json!([unready, draining]))], "5:1"),
            ("repeats count once",        vec![on(1, json!([ready(2)])), on(1, json!([ready(2)]))], "2:1"),
            ("ports differ by slice",     vec![on(1, json!([ready(2)])), on(7, json!([ready(3)]))], "2:1,3:7"),
            ("a port out of range",       vec![on(65_537, json!([ready(2)]))], ""),
            ("another port's name",       vec![slice(json!({"name": "x", "port": 1}), json!([ready(2)]))], ""),
            ("another protocol",          vec![slice(json!({"protocol": "UDP", "port": 1}), json!([ready(2)]))], ""),
        ];
        for (rule, slices, expected) in cases {
            assert_eq!(plan(&service(json!({})), &slices), format!("10.96.0.9:80>{expected}"), "{rule}");
        }
    }

    #[test]
    fn frontends_follow_the_spec() {
        let slices = [slice(json!({"port": 1}), json!([endpoint(2, json!({})), endpoint(12, json!({}))]))];
        let node_port = json!([{"port": 80, "nodePort": 30000}]);
        let balancer = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}]);
        #[rustfmt::skip]
        let cases = [
            ("headless",       json!({"clusterIPs": ["None"]}), ""),
            ("node port",      json!({"ports": node_port}), "10.96.0.9:80>2:1,12:1 *:30000>>2:1,12:1"),
            ("external Local", json!({"ports": node_port, "externalTrafficPolicy": "Local"}), "10.96.0.9:80>2:1,12:1 *:30000>2:1"),
            ("internal Local", json!({"ports": node_port, "internalTrafficPolicy": "Local"}), "10.96.0.9:80>2:1 *:30000>>2:1,12:1"),
            ("external IP",    json!({"externalIPs": ["192.0.2.1"]}), "10.96.0.9:80>2:1,12:1 192.0.2.1:80>>2:1,12:1"),
            ("no take-over",   json!({"externalIPs": ["10.96.0.1", "10.244.0.7"]}), "10.96.0.9:80>2:1,12:1"),
            ("load balancer",  json!({"ingress": balancer}), "10.96.0.9:80>2:1,12:1 192.0.2.1:80>>2:1,12:1"),
            ("source ranges",  json!({"ingress": balancer, "loadBalancerSourceRanges": ["10.0.0.0/8"]}), "10.96.0.9:80>2:1,12:1"),
        ];
        for (rule, spec, expected) in cases {
            assert_eq!(plan(&service(spec), &slices), expected, "{rule}");
        }
    }

    #[test]
    fn what_is_not_acted_on_is_named() {
        assert!(unsupported(&service(json!({"sessionAffinity": "None"}))).is_empty());
        let warnings = unsupported(&service(json!({"sessionAffinity": "ClientIP", "healthCheckNodePort": 30001})));
        let fields: Vec<_> = warnings.iter().filter_map(|warning| warning.split(' ').next()).collect();
        assert_eq!(fields, ["sessionAffinity", "healthCheckNodePort"]);
    }
}
