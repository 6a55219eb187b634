//! Gives Services their cluster IPs and node ports.
//!
//! What is in use follows from the stored objects alone, so nothing can leak: an address is an IPAddress that is
//! committed together with its Service, and the ports in use are kept current by observing the store.

mod addresses;
mod carry_over;
mod families;
mod node_ports;

use std::ops::RangeInclusive;

use ipnet::IpNet;
use keelson_primitives::{FieldErrors, JsonExt, Status};
use keelson_store::{Collection, Op};
use serde_json::Value;

use addresses::Addresses;
use node_ports::NodePorts;
pub use node_ports::Reservation;

/// The collections that allocation reads and writes.
pub struct Collections<'a> {
    pub services: &'a Collection,
    pub addresses: &'a Collection,
    pub ranges: &'a Collection,
}

pub struct Allocator {
    addresses: Addresses,
    node_ports: NodePorts,
}

impl Allocator {
    pub fn new(ranges: Vec<IpNet>, node_port_range: RangeInclusive<u16>, collections: &Collections<'_>) -> Self {
        Self {
            addresses: Addresses::new(ranges, collections),
            node_ports: NodePorts::new(node_port_range, collections.services),
        }
    }

    /// Fills in what `service` lacks, and checks that what it asks for is free.
    /// The reservation must be held until the commit has ended.
    pub fn allocate(&self, service: &mut Value, old: Option<&Value>, dry_run: bool) -> Result<Reservation, Status> {
        carry_over::fill(service, old);
        if has_cluster_ip(service) {
            families::settle(service, old, &self.addresses.families()).map_err(|errors| invalid(service, errors))?;
            self.addresses.assign(service, old, dry_run)?;
        }
        self.node_ports.assign(service, old, dry_run)
    }

    /// The IPAddress writes that go with replacing `old` by `new`; either may be missing.
    pub fn address_writes(&self, new: Option<&Value>, old: Option<&Value>) -> Vec<Op> {
        self.addresses.writes(new, old)
    }

    /// The writes that bring back IPAddress objects which someone deleted while their Service lives.
    pub fn repairs(&self) -> Vec<Op> {
        self.addresses.repairs()
    }
}

fn has_cluster_ip(service: &Value) -> bool {
    service.str_at("spec.type") != "ExternalName"
}

fn is_headless(service: &Value) -> bool {
    service.str_at("spec.clusterIP") == "None"
}

/// Whether ports that name no node port are given one.
fn gets_node_ports(service: &Value) -> bool {
    match service.str_at("spec.type") {
        "NodePort" => true,
        "LoadBalancer" => service.at("spec.allocateLoadBalancerNodePorts") != false,
        _ => false,
    }
}

fn has_health_check(service: &Value) -> bool {
    service.str_at("spec.type") == "LoadBalancer" && service.str_at("spec.externalTrafficPolicy") == "Local"
}

fn invalid(service: &Value, errors: FieldErrors) -> Status {
    Status::invalid("Service", service.name(), errors)
}
