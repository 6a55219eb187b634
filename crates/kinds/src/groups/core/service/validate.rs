//! The rules for a Service.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::{cluster_ips, has_health_check, has_node_ports, is_headless, is_load_balancer, is_reachable_from_outside};
use crate::validation::metadata::validate_labels;
use crate::validation::{Seen, ip};
use crate::{Context, Field};

pub const TOPOLOGY_HINTS: &str = "service.kubernetes.io/topology-aware-hints";
pub const TOPOLOGY_MODE: &str = "service.kubernetes.io/topology-mode";
const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
const ONLY_LOAD_BALANCER: &str = "may only be used when `type` is 'LoadBalancer'";

/// Checks a Service. `old` is `null` on create.
pub fn service(service: Field, old: &Value, context: Context) {
    let annotations = service.field("metadata.annotations");
    if let (Some(hints), Some(mode)) = (service.annotation(TOPOLOGY_HINTS), service.annotation(TOPOLOGY_MODE)) {
        annotations
            .key(TOPOLOGY_MODE)
            .must(hints == mode, &format!("must match annotations[{TOPOLOGY_HINTS}] when both are specified"));
    }
    let spec = service.field("spec");
    match spec.field("type").one_of(&["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"]).str() {
        "ExternalName" => external_name(spec),
        kind if has_node_ports(&spec) && is_headless(&spec) => {
            spec.field("clusterIPs").index(0).invalid(&format!("may not be set to 'None' for {kind} services"));
        }
        _ => _ = spec.when(!is_headless(&spec)).required("ports"),
    }
    ports(spec);
    spec.optional("selector").check(validate_labels);
    if spec.field("sessionAffinity").one_of(&["ClientIP", "None"]).str() == "ClientIP" {
        let timeout = spec.field("sessionAffinityConfig.clientIP.timeoutSeconds");
        timeout.must((1..=86_400).contains(&timeout.int()), "must be greater than 0 and less than 86400");
    }
    cluster_ips::validate(spec, Some(context).filter(|_| spec.at("clusterIPs") != old.at("spec.clusterIPs")));
    for address in spec.optional("externalIPs").if_changed(old.at("spec.externalIPs")).items() {
        address.legacy_ip(context).inspect(|&parsed| address.routable(parsed));
    }
    load_balancer(spec, annotations.key(SOURCE_RANGES), context);
    traffic_policies(spec);
}

fn external_name(spec: Field) {
    for name in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
        spec.optional(name).forbidden("may not be set for ExternalName services");
    }
    let name = spec.field("externalName");
    match name.str().strip_suffix('.').unwrap_or(name.str()) {
        "" => name.missing(""),
        relative => _ = name.text_format(relative, names::dns_subdomain),
    }
}

fn ports(spec: Field) {
    let (mut names, mut numbers, mut node_ports) = (Seen::new(), Seen::new(), Seen::new());
    for port in spec.each("ports") {
        port.when(spec.items_at("ports").len() > 1).required("name");
        port.optional("name").dns_label().unique(&mut names);
        let protocol = port.field("protocol").protocol().str();
        port.when(!numbers.insert((protocol, port.field("port").port().int()))).duplicate();
        port.field("targetPort").port_or_name();
        port.optional("appProtocol").qualified_name();
        if let Some(node_port) = port.child("nodePort") {
            node_port.when(spec.str_at("type") == "ClusterIP").forbidden("may not be used when `type` is 'ClusterIP'");
            node_port.when(!node_ports.insert((protocol, node_port.int()))).duplicate();
        }
    }
}

fn load_balancer(spec: Field, ranges_annotation: Field, context: Context) {
    let balanced = is_load_balancer(&spec);
    if let Some(ranges) =
        spec.child("loadBalancerSourceRanges").map(|ranges| ranges.renamed("LoadBalancerSourceRanges"))
    {
        ranges.when(!balanced).forbidden(ONLY_LOAD_BALANCER);
        ranges.items().for_each(|range| _ = range.legacy_range(range.str().trim(), context));
    } else if let Some(ranges) = ranges_annotation.as_str().map(str::trim) {
        ranges_annotation.when(!balanced).forbidden(ONLY_LOAD_BALANCER);
        for range in ranges.split(',').filter(|_| !ranges.is_empty()) {
            ranges_annotation.legacy_range(range.trim(), context);
        }
    }
    for name in ["allocateLoadBalancerNodePorts", "loadBalancerClass"] {
        spec.optional(name).when(!balanced).forbidden(ONLY_LOAD_BALANCER);
    }
    spec.optional("loadBalancerClass").when(balanced).qualified_name();
}

fn traffic_policies(spec: Field) {
    if is_reachable_from_outside(&spec) {
        spec.required("externalTrafficPolicy").one_of(&["Cluster", "Local"]);
    } else {
        spec.optional("externalTrafficPolicy").invalid("may only be set for externally-accessible services");
    }
    if has_health_check(&spec) {
        spec.required("healthCheckNodePort").port();
    } else {
        let rule = "may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'";
        spec.optional("healthCheckNodePort").invalid(rule);
    }
    spec.optional("internalTrafficPolicy").one_of(&["Cluster", "Local"]);
    spec.optional("trafficDistribution").one_of(&["PreferClose", "PreferSameZone", "PreferSameNode"]);
}

/// Checks what may not change in a spec.
pub fn change(spec: Field, old: &Value) {
    cluster_ips::validate_change(spec, old);
    if is_load_balancer(&spec) && is_load_balancer(old) {
        spec.field("loadBalancerClass").if_changed(old.at("loadBalancerClass")).invalid("may not change once set");
    }
    if has_health_check(&spec) && has_health_check(old) {
        spec.field("healthCheckNodePort").if_changed(old.at("healthCheckNodePort")).forbidden("field is immutable");
    }
}

/// Checks the status of a Service.
pub fn status(service: Field, context: Context) {
    let ingresses = service.optional("status.loadBalancer.ingress");
    if !is_load_balancer(service.at("spec")) {
        return ingresses.forbidden("may only be used when `spec.type` is 'LoadBalancer'");
    }
    for ingress in ingresses.items() {
        ingress.optional("ip").legacy_ip(context);
        if ingress.has("ip") {
            ingress.field("ipMode").require_set("must be specified when `ip` is set").one_of(&["Proxy", "VIP"]);
        } else {
            ingress.optional("ipMode").forbidden("may not be specified when `ip` is not set");
        }
        let hostname = ingress.optional("hostname").dns_subdomain();
        hostname.must(ip::parse(hostname.str()).is_none(), "must be a DNS name, not an IP address");
    }
}
