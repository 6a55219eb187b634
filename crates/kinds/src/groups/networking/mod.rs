//! The `networking.k8s.io` group.

mod ip_address;
mod service_cidr;

use crate::Resource;

const V1: (&str, &str) = ("networking.k8s.io", "v1");

pub const RESOURCES: &[Resource] = &[ip_address::RESOURCE, service_cidr::RESOURCE];
