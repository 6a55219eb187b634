//! The views that several components share, so that a process caches each of these resources once.

mod endpoint_slice;
mod node;
mod pod;
mod service;

pub use endpoint_slice::{
    Endpoint, EndpointConditions, EndpointHints, EndpointPort, EndpointSliceView, EndpointTarget, Hint,
};
pub use node::{NodeCondition, NodeSpec, NodeStatus, NodeView};
pub use pod::{DnsName, NamedPort, PodPhase, PodView, Unscheduled};
pub use service::{
    LoadBalancerIngress, LoadBalancerStatus, ServicePort, ServiceSpec, ServiceStatus, ServiceType, ServiceView,
    TrafficPolicy,
};
