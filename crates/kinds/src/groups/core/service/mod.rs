//! Service. The API server allocates cluster IPs and node ports before these rules see an object.

mod cluster_ips;
mod columns;
mod validate;

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

pub use self::cluster_ips::validate_cluster_ips;
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::{Context, Field, Resource, SelectableField, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    short_names: &["svc"],
    categories: &["all"],
    subresources: &[Subresource::proxy("ServiceProxyOptions"), Subresource::STATUS],
    returns_deleted_object: true,
    allow_create_on_update: true,
    name_format: names::dns_label,
    selectable_fields: &[SelectableField::at(&["spec.clusterIP"]), SelectableField::at(&["spec.type"])],
    columns: columns::COLUMNS,
    ..Resource::new(super::V1, "Service", "services", &Service)
};

fn is_headless(spec: &Value) -> bool {
    spec.items_at("clusterIPs") == ["None"]
}

fn is_load_balancer(spec: &Value) -> bool {
    spec.str_at("type") == "LoadBalancer"
}

fn has_cluster_ip(spec: &Value) -> bool {
    spec.str_at("type") != "ExternalName"
}

fn has_node_ports(spec: &Value) -> bool {
    matches!(spec.str_at("type"), "NodePort" | "LoadBalancer")
}

fn has_health_check(spec: &Value) -> bool {
    is_load_balancer(spec) && spec.str_at("externalTrafficPolicy") == "Local"
}

fn is_reachable_from_outside(spec: &Value) -> bool {
    has_node_ports(spec) || (spec.str_at("type") == "ClusterIP" && spec.has("externalIPs"))
}

struct Service;

impl Strategy for Service {
    fn default(&self, service: &mut Value) {
        let spec = service.ensure("spec").or_set_text("type", "ClusterIP").or_set_text("sessionAffinity", "None");
        match spec.str_at("sessionAffinity") {
            "None" => _ = spec.remove_at("sessionAffinityConfig"),
            "ClientIP" => _ = spec.or_set("sessionAffinityConfig.clientIP.timeoutSeconds", 3 * 3600),
            _ => {}
        }
        spec.each("ports", |port| {
            port.or_set_text("protocol", "TCP");
            if port.int_at("targetPort") == 0 && port.str_at("targetPort").is_empty() {
                port.set_at("targetPort", port.int_at("port"));
            }
        });
        if is_reachable_from_outside(spec) {
            spec.or_set_text("externalTrafficPolicy", "Cluster");
        }
        if has_node_ports(spec) || spec.str_at("type") == "ClusterIP" {
            spec.or_set("internalTrafficPolicy", "Cluster");
        }
        if is_load_balancer(spec) {
            spec.or_set("allocateLoadBalancerNodePorts", true);
            service.each("status.loadBalancer.ingress", |ingress| {
                if ingress.has("ip") {
                    ingress.or_set("ipMode", "VIP");
                }
            });
        }
    }

    fn prepare_update(&self, service: &mut Value, old: &Value, context: Context) {
        if context.subresource.is_empty() {
            drop_fields_of_old_type(service.ensure("spec"), old.at("spec"));
            if !is_load_balancer(service.at("spec")) {
                service.ensure_object("status.loadBalancer").clear();
            }
        }
    }

    fn validate(&self, service: Field, context: Context) {
        if !context.gates.enabled("RelaxedServiceNameValidation") {
            service.optional("metadata.name").format(names::dns_1035_label);
        }
        validate::service(service, &Value::Null, context);
    }

    fn validate_update(&self, service: Field, old: &Value, context: Context) {
        validate::change(service.field("spec"), old.at("spec"));
        validate::service(service, old, context);
    }

    fn validate_subresource(&self, service: Field, _: &Value, context: Context) {
        validate::status(service, context);
    }

    fn warn(&self, service: Field, _: &Value) {
        if service.annotation(validate::TOPOLOGY_HINTS).is_some() {
            let (old, new) = (validate::TOPOLOGY_HINTS, validate::TOPOLOGY_MODE);
            service.warn(&format!("annotation {old} is deprecated, please use {new} instead"));
        }
        let spec = service.field("spec");
        let addresses = spec.each("clusterIPs").chain(spec.each("externalIPs"));
        addresses.chain(spec.child("loadBalancerIP")).for_each(Field::warn_of_ip);
        spec.each("loadBalancerSourceRanges").for_each(Field::warn_of_range);

        let if_set = |name, remark: &str| {
            service.when(spec.has(name)).check(|service| service.warn(&format!("spec.{name} is {remark}")));
        };
        if is_headless(&spec) {
            if_set("loadBalancerIP", "ignored for headless services");
            if_set("externalIPs", "ignored for headless services");
            let is_sticky = spec.str_at("sessionAffinity") != "None";
            service.when(is_sticky).warn("spec.SessionAffinity is ignored for headless services");
        } else if has_cluster_ip(&spec) {
            if_set("externalIPs", "deprecated and may no longer be implemented in some clusters");
        }
        if has_cluster_ip(&spec) {
            if_set("externalName", "ignored when spec.type is not \"ExternalName\"");
        } else {
            if_set("externalIPs", "ignored when spec.type is \"ExternalName\"");
        }
        let distribution = spec.field("trafficDistribution");
        distribution
            .when(distribution.str() == "PreferClose")
            .warn("\"PreferClose\" is deprecated; use \"PreferSameZone\"");
    }

    fn warn_of_status(&self, status: Field) {
        status.each("loadBalancer.ingress").for_each(|ingress| ingress.field("ip").reported_at(ingress).warn_of_ip());
    }

    /// The policy means nothing without a cluster IP, so it is accepted but not kept.
    fn canonicalize(&self, service: &mut Value) {
        if !has_cluster_ip(service.at("spec")) {
            service.remove_at("spec.internalTrafficPolicy");
        }
    }
}

/// When the type changes, clears what only the old type could have, unless the client changed that too. This lets a
/// client change the type without knowing every field that the server filled in.
fn drop_fields_of_old_type(spec: &mut Value, old: &Value) {
    type Dependent = (fn(&Value) -> bool, &'static [&'static str]);
    const DEPENDENTS: [Dependent; 8] = [
        (has_cluster_ip, &["clusterIP", "clusterIPs"]),
        (has_cluster_ip, &["ipFamilies"]),
        (has_cluster_ip, &["ipFamilyPolicy"]),
        (has_cluster_ip, &["internalTrafficPolicy"]),
        (has_health_check, &["healthCheckNodePort"]),
        (is_load_balancer, &["allocateLoadBalancerNodePorts"]),
        (is_load_balancer, &["loadBalancerClass"]),
        (is_reachable_from_outside, &["externalTrafficPolicy"]),
    ];
    for (applies, fields) in DEPENDENTS {
        if applies(old) && !applies(spec) && fields.iter().all(|field| spec.at(field) == old.at(field)) {
            fields.iter().for_each(|field| _ = spec.remove_at(field));
        }
    }
    if has_node_ports(old) && !has_node_ports(spec) {
        let known: Seen<_> = old.items_at("ports").iter().filter_map(|port| port.i64_at("nodePort")).collect();
        if spec.items_at("ports").iter().filter_map(|port| port.i64_at("nodePort")).all(|port| known.contains(port)) {
            spec.each("ports", |port| _ = port.remove_at("nodePort"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};
    use serde_json::json;

    fn node_port_service() -> Value {
        json!({"spec": {
            "type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}], "selector": {"app": "web"},
            "clusterIP": "10.96.0.9", "clusterIPs": ["10.96.0.9"], "ipFamilies": ["IPv4"],
            "ipFamilyPolicy": "SingleStack",
        }})
    }

    #[test]
    fn create_rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCE, node_port_service(), &[
            ("/spec/ports",               json!([]),                        &["spec.ports Required"]),
            ("/spec/ports/0/port",        json!(0),                         &["spec.ports[0].port Invalid", "spec.ports[0].targetPort Invalid"]),
            ("/spec/ports/1",             json!({"name": "b", "port": 80}), &["spec.ports[0].name Required", "spec.ports[1] Duplicate"]),
            ("/spec/type",                json!("ClusterIP"),               &["spec.ports[0].nodePort Forbidden"]),
            ("/spec/ipFamilies",          json!(["IPv6"]),                  &["spec.clusterIPs[0] Invalid"]),
            ("/spec/externalIPs",         json!(["127.0.0.1"]),             &["spec.externalIPs[0] Invalid"]),
            ("/spec/healthCheckNodePort", json!(30000),                     &["spec.healthCheckNodePort Invalid"]),
            ("/spec/loadBalancerClass",   json!("a.io/b"),                  &["spec.loadBalancerClass Forbidden"]),
            ("/spec",                     json!({"type": "ExternalName"}),  &["spec.externalName Required"]),
        ]);
    }

    #[test]
    fn update_rules() {
        let stored = create(&RESOURCE, node_port_service());
        assert_eq!(row(&RESOURCE, &stored), "a|NodePort|10.96.0.9|<none>|80:30080/TCP|5m|app=web");
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/clusterIPs/0", json!("10.96.0.8"), &["spec.clusterIPs Invalid", "spec.clusterIPs[0] Invalid"]),
        ]);
        let ingress = json!([{"hostname": "a.io"}]);
        let forbidden = ["status.loadBalancer.ingress Forbidden"];
        check_updates(&RESOURCE, &stored, "status", &[("/status/loadBalancer/ingress", ingress, &forbidden)]);
    }

    #[test]
    fn a_new_type_drops_the_fields_of_the_old() {
        let changed = update(&RESOURCE, &create(&RESOURCE, node_port_service()), "", "/spec/type", json!("ClusterIP"));
        assert_eq!(changed.at("spec.ports"), &json!([{"port": 80, "targetPort": 80, "protocol": "TCP"}]));
        assert!(!changed.has("spec.externalTrafficPolicy") && changed.has("spec.clusterIP"));
    }
}
