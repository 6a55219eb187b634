//! The `networking.k8s.io` group.

mod ingress;
mod ingress_class;
mod ip_address;
mod network_policy;
mod service_cidr;

use crate::Resource;

const V1: (&str, &str) = ("networking.k8s.io", "v1");

pub const RESOURCES: &[Resource] = &[
    ingress_class::RESOURCE,
    ingress::RESOURCE,
    ip_address::RESOURCE,
    network_policy::RESOURCE,
    service_cidr::RESOURCE,
];
