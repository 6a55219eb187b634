//! Cluster IPs, each recorded as an IPAddress object that points at its Service.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use keelson_primitives::{FieldErrors, JsonExt, Status};
use keelson_store::{Collection, Op};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::families::{FAMILIES, IPS, family_of};
use super::{Collections, has_cluster_ip, invalid, is_headless};
use crate::write::stamp_new;

const DEFAULT_RANGE: &str = "kubernetes";

pub struct Addresses {
    configured: Vec<IpNet>,
    services: Collection,
    addresses: Collection,
    ranges: Collection,
    /// The addresses of stored Services: a second opinion, because anyone with the right may delete an IPAddress.
    held: Arc<Mutex<HashSet<IpAddr>>>,
}

impl Addresses {
    pub fn new(configured: Vec<IpNet>, collections: &Collections<'_>) -> Self {
        let Collections { services, addresses, ranges } = *collections;
        let held = Arc::new(Mutex::new(HashSet::new()));
        let observed = held.clone();
        services.observe(move |old, new| {
            let [before, now] = [old, new].map(|service| held_by(service.map(|it| it.to_value()).as_ref()));
            let mut held = observed.lock();
            before.iter().for_each(|address| _ = held.remove(address));
            held.extend(now);
        });
        Self { configured, services: services.clone(), addresses: addresses.clone(), ranges: ranges.clone(), held }
    }

    /// The cluster's families, the default one first.
    pub fn families(&self) -> Vec<&'static str> {
        self.configured.iter().map(|range| family_of(range.addr())).collect()
    }

    /// Gives `service` an address of each family for which it had none. Validation guards the ones that it had.
    pub fn assign(&self, service: &mut Value, old: Option<&Value>, dry_run: bool) -> Result<(), Status> {
        let old = old.filter(|old| has_cluster_ip(old));
        if is_headless(service) || old.is_some_and(is_headless) {
            return Ok(());
        }
        for i in old.map_or(0, |old| old.items_at(IPS).len())..service.items_at(FAMILIES).len() {
            let ranges = self.ranges_of(service.items_at(FAMILIES)[i].as_str().unwrap_or_default());
            if let Some(requested) = service.items_at(IPS).get(i).and_then(Value::as_str) {
                self.check(requested, &ranges, dry_run).map_err(|why| {
                    let mut errors = FieldErrors::new();
                    errors.invalid(IPS, service.at(IPS).clone(), format!("failed to allocate IP {requested}: {why}"));
                    invalid(service, errors)
                })?;
                continue;
            }
            // As upstream, a dry run shows an address that no Service can have.
            let chosen = if dry_run { ranges.first().map(IpNet::network) } else { self.choose(&ranges) };
            let chosen = chosen.ok_or_else(|| Status::internal("failed to allocate a serviceIP: range is full"))?;
            service.ensure_array(IPS).push(chosen.to_string().into());
            if i == 0 {
                service.set_at("spec.clusterIP", chosen.to_string());
            }
        }
        Ok(())
    }

    /// The ranges of `family` in the ServiceCIDRs that are ready, the configured one first.
    fn ranges_of(&self, family: &str) -> Vec<IpNet> {
        // The default ServiceCIDR is missing only until it has been restored.
        let mut ranges =
            if self.ranges.get("", DEFAULT_RANGE).is_none() { self.configured.clone() } else { Vec::new() };
        for object in self.ranges.snapshot().iter().map(|object| object.to_value()).filter(is_ready) {
            ranges.extend(object.strings_at("spec.cidrs").filter_map(|text| text.parse::<IpNet>().ok()));
        }
        ranges.retain(|range| family_of(range.addr()) == family);
        ranges.sort_by_key(|range| !self.configured.contains(range));
        ranges
    }

    fn check(&self, requested: &str, ranges: &[IpNet], dry_run: bool) -> Result<(), &'static str> {
        let address: IpAddr = requested.parse().map_err(|_| "not an IP address")?;
        if !ranges.iter().any(|range| usable(range).contains(&number_of(address))) {
            Err("the provided network does not match the current range")
        } else if !dry_run && self.is_taken(address) {
            Err("provided IP is already allocated")
        } else {
            Ok(())
        }
    }

    fn is_recorded(&self, address: IpAddr) -> bool {
        self.addresses.get("", &address.to_string()).is_some()
    }

    fn is_taken(&self, address: IpAddr) -> bool {
        self.is_recorded(address) || self.held.lock().contains(&address)
    }

    fn choose(&self, ranges: &[IpNet]) -> Option<IpAddr> {
        ranges.iter().find_map(|range| {
            let size = 1_u128.checked_shl((range.max_prefix_len() - range.prefix_len()).into()).unwrap_or(u128::MAX);
            let hand_picked = if size <= 16 { 0 } else { (size / 16).clamp(16, 256) };
            let mut candidates = in_allocation_order(usable(range), hand_picked).map(|number| match range {
                IpNet::V4(_) => IpAddr::from(Ipv4Addr::from_bits(number as u32)),
                IpNet::V6(_) => IpAddr::from(Ipv6Addr::from_bits(number)),
            });
            candidates.find(|address| !self.is_taken(*address))
        })
    }

    pub fn writes(&self, new: Option<&Value>, old: Option<&Value>) -> Vec<Op> {
        let (now, before) = (held_by(new), held_by(old));
        let mut writes = Vec::new();
        if let Some(service) = new {
            writes.extend(now.iter().filter(|ip| !before.contains(ip)).map(|ip| self.record(*ip, service)));
        }
        if let Some(service) = old {
            let released = before.iter().filter(|ip| !now.contains(ip));
            let records = released.filter_map(|ip| self.addresses.get("", &ip.to_string()));
            let own = records.filter(|record| *record.to_value().at("spec.parentRef") == parent(service));
            writes.extend(own.map(|record| self.addresses.delete(&record)));
        }
        writes
    }

    pub fn repairs(&self) -> Vec<Op> {
        let mut writes = Vec::new();
        for service in self.services.snapshot().iter().map(|service| service.to_value()) {
            let missing = held_by(Some(&service)).into_iter().filter(|ip| !self.is_recorded(*ip));
            writes.extend(missing.map(|ip| self.record(ip, &service)));
        }
        writes
    }

    fn record(&self, address: IpAddr, service: &Value) -> Op {
        let labels = json!({
            "ipaddress.kubernetes.io/ip-family": family_of(address),
            "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        });
        let mut record = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "IPAddress",
            "metadata": {"name": address.to_string(), "labels": labels},
            "spec": {"parentRef": parent(service)},
        });
        stamp_new(&mut record);
        self.addresses.create(&record)
    }
}

/// A ServiceCIDR is ready unless it is being deleted or its status says otherwise.
fn is_ready(range: &Value) -> bool {
    let ready = range.items_at("status.conditions").iter().find(|condition| condition.str_at("type") == "Ready");
    !range.has("metadata.deletionTimestamp") && ready.is_none_or(|ready| ready.str_at("status") == "True")
}

fn parent(service: &Value) -> Value {
    json!({"resource": "services", "namespace": service.namespace(), "name": service.name()})
}

fn held_by(service: Option<&Value>) -> Vec<IpAddr> {
    service.into_iter().flat_map(|service| service.strings_at(IPS)).filter_map(|ip| ip.parse().ok()).collect()
}

fn number_of(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// All of a range but its network address and, in IPv4, its broadcast address.
fn usable(range: &IpNet) -> RangeInclusive<u128> {
    let broadcasts = u128::from(range.addr().is_ipv4());
    number_of(range.network()).saturating_add(1)..=number_of(range.broadcast()).saturating_sub(broadcasts)
}

/// Every number of `all` once, from a random place. The first `hand_picked` come last: people choose from those.
pub fn in_allocation_order(all: RangeInclusive<u128>, hand_picked: u128) -> impl Iterator<Item = u128> {
    let (first, last) = all.into_inner();
    let automatic = first.saturating_add(hand_picked).min(last.saturating_add(1));
    let start = if automatic <= last { fastrand::u128(automatic..=last) } else { automatic };
    (start..=last).chain(automatic..start).chain(first..automatic)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_is_offered_once_and_the_low_ones_last() {
        for hand_picked in [0, 4, 10, 16] {
            let mut offered: Vec<_> = in_allocation_order(1..=10, hand_picked).collect();
            assert!(offered.ends_with(&(1..=hand_picked.min(10)).collect::<Vec<_>>()), "{offered:?}");
            offered.sort_unstable();
            assert_eq!(offered, (1..=10).collect::<Vec<_>>());
        }
    }
}
