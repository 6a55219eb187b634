//! What the EndpointSlice controller and the node's network read of a Service.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::{IntOrString, Labels};
use keelson_rules::Protocol;
use serde::Deserialize;

use crate::{Meta, View};

/// A Service.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceView {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

/// A Service's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    pub r#type: ServiceType,
    /// `None` if the endpoints are managed by someone else.
    pub selector: Option<Labels>,
    /// One address for each family, or `None` as text for a headless Service.
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<CompactString>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<CompactString>,
    pub ip_families: Vec<CompactString>,
    pub ports: Vec<ServicePort>,
    pub publish_not_ready_addresses: bool,
    pub session_affinity: CompactString,
    pub internal_traffic_policy: TrafficPolicy,
    pub external_traffic_policy: TrafficPolicy,
    pub traffic_distribution: Option<CompactString>,
    pub health_check_node_port: Option<u16>,
    pub load_balancer_source_ranges: Vec<CompactString>,
}

/// How a Service is exposed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
    ExternalName,
}

/// Which endpoints a node may send traffic to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum TrafficPolicy {
    /// Any.
    #[default]
    Cluster,
    /// Only its own.
    Local,
}

/// An entry of `spec.ports`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: CompactString,
    pub protocol: Protocol,
    pub app_protocol: Option<CompactString>,
    pub port: u16,
    /// The server defaults this to `port`.
    pub target_port: Option<IntOrString>,
    pub node_port: Option<u16>,
}

/// A Service's `status`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancerStatus,
}

/// Where a Service's load balancer receives traffic.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LoadBalancerStatus {
    pub ingress: Vec<LoadBalancerIngress>,
}

/// One address of a load balancer.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LoadBalancerIngress {
    pub ip: CompactString,
    /// `Proxy` if packets reach nodes with another destination than `ip`.
    pub ip_mode: CompactString,
}

impl ServiceView {
    /// Whether the Service has endpoints but no address of its own.
    pub fn is_headless(&self) -> bool {
        self.spec.cluster_ips.first().is_some_and(|address| address == "None")
    }
}

impl View for ServiceView {
    const RESOURCE: Resource = Resource::SERVICES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
