//! Decides a ServiceCIDR's next write.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use serde::Deserialize;

use crate::condition::{Condition, Conditions, Truth};

pub const FINALIZER: &str = "networking.k8s.io/service-cidr-finalizer";
/// Time for an allocation that began before the deletion to show up as an IPAddress.
const GRACE: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ServiceCidr {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    cidrs: Vec<IpNet>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Conditions,
}

impl View for ServiceCidr {
    const RESOURCE: Resource = Resource::cluster("networking.k8s.io/v1", "servicecidrs", "ServiceCIDR");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl ServiceCidr {
    /// Whether a Service could get `address` from here: a network or IPv4 broadcast address is never given out.
    fn offers(&self, address: IpAddr) -> bool {
        let is_reserved = |net: &IpNet| address == net.network() || (address.is_ipv4() && address == net.broadcast());
        self.spec.cidrs.iter().any(|net| net.contains(&address) && !is_reserved(net))
    }

    /// The step that sets `ready`, unless the status already says as much.
    fn report(&self, ready: Condition) -> Option<Step> {
        let old = self.status.conditions.get(&ready.kind);
        old.is_none_or(|old| old.status != ready.status || old.reason != ready.reason).then_some(Step::Report(ready))
    }
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Protect,
    Report(Condition),
    Wait(Duration),
    Release,
}

/// `all` is every ServiceCIDR, and `allocated` gives every Service's address.
pub fn plan<'a>(
    range: &ServiceCidr,
    all: impl Iterator<Item = &'a ServiceCidr>,
    allocated: impl FnOnce() -> Vec<IpAddr>,
    now: Timestamp,
) -> Option<Step> {
    let is_protected = range.metadata.has_finalizer(FINALIZER);
    let Some(deletion) = range.metadata.deletion else {
        if !is_protected {
            return Some(Step::Protect);
        }
        return range.report(Condition::new("Ready", Truth::True, "", "Kubernetes Service CIDR is ready", now));
    };
    if !is_protected {
        return None;
    }
    let staying: Vec<_> = all.filter(|other| !other.metadata.is_terminating()).collect();
    let depends = |address| range.offers(address) && !staying.iter().any(|other| other.offers(address));
    if allocated().into_iter().any(depends) {
        let message = "There are still IPAddresses referencing the ServiceCIDR; delete their Services, or add a \
                       ServiceCIDR that covers them";
        return range.report(Condition::new("Ready", Truth::False, "Terminating", message, now));
    }
    let left = GRACE - now.duration_since(deletion);
    Some(if left.is_positive() { Step::Wait(left.unsigned_abs()) } else { Step::Release })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    fn range(cidr: &str, deleted: Option<i64>) -> ServiceCidr {
        let metadata = Meta { deletion: deleted.map(at), finalizers: [FINALIZER.into()].into(), ..Meta::default() };
        ServiceCidr { metadata, spec: Spec { cidrs: vec![cidr.parse().unwrap()] }, status: Status::default() }
    }

    fn next(range: &ServiceCidr, others: &[ServiceCidr], address: &str, now: i64) -> Option<Step> {
        plan(range, others.iter().chain([range]), || vec![address.parse().unwrap()], at(now))
    }

    /// Carries out a report, checks that nothing follows it, and returns its status and reason.
    fn reported(mut range: ServiceCidr, others: &[ServiceCidr], address: &str) -> [String; 2] {
        let Some(Step::Report(ready)) = next(&range, others, address, 100) else { panic!("no report for {address}") };
        range.status.conditions.set(ready.clone());
        assert_eq!(next(&range, others, address, 200), None);
        [ready.status, ready.reason]
    }

    #[test]
    fn a_new_range_is_protected_and_then_ready() {
        assert_eq!(next(&ServiceCidr::default(), &[], "10.0.0.1", 0), Some(Step::Protect));
        assert_eq!(reported(range("10.0.0.0/24", None), &[], "10.0.0.1"), ["True", ""]);
    }

    #[test]
    fn a_range_stays_while_an_address_has_no_other() {
        for (cidr, other, address) in [
            ("10.0.0.0/24", range("10.1.0.0/24", None), "10.0.0.1"),
            ("10.0.0.0/24", range("10.0.0.0/16", Some(0)), "10.0.0.1"),
            ("10.0.0.0/16", range("10.0.0.0/24", None), "10.0.0.255"),
            ("fd00::/112", range("10.0.0.0/24", None), "fd00::ffff"),
        ] {
            assert_eq!(reported(range(cidr, Some(0)), &[other], address), ["False", "Terminating"]);
        }
    }

    #[test]
    fn an_unneeded_range_goes_after_the_grace_period() {
        let (dying, wider) = (range("10.0.0.0/24", Some(0)), [range("10.0.0.0/16", None)]);
        assert_eq!(next(&dying, &[], "10.9.0.1", 3), Some(Step::Wait(Duration::from_secs(7))));
        assert_eq!(next(&dying, &[], "10.9.0.1", 10), Some(Step::Release));
        assert_eq!(next(&dying, &wider, "10.0.0.1", 10), Some(Step::Release));
    }
}
