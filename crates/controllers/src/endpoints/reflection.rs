//! The EndpointSlices that mirror an Endpoints object, and the writes that bring them about.

use std::collections::BTreeMap;
use std::net::IpAddr;

use compact_str::{CompactString, ToCompactString};
use keelson_client::Resource;
use keelson_primitives::Labels;
use keelson_reconcile::views::{Endpoint, EndpointConditions, EndpointPort, EndpointSliceView, ServiceView};
use keelson_reconcile::{Annotated, Meta, OwnerReference, View};
use keelson_rules::null_as_default;
use serde::Deserialize;

use super::view::{Annotations, EndpointsView};
use crate::endpoint_slice::{MANAGED_BY_LABEL, TRIGGER_TIME};

pub const MANAGER: &str = "endpointslicemirroring-controller.k8s.io";
/// The most addresses that are mirrored of a subset, and the most that a slice can hold.
pub const CAPACITY: usize = 1000;
const SKIP_LABEL: &str = "endpointslice.kubernetes.io/skip-mirror";
/// Marks Endpoints that serve as a lock, and change every few seconds.
const LEADER_ANNOTATION: &str = "control-plane.alpha.kubernetes.io/leader";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A slice of this controller's. Unlike the shared view it has annotations, which are mirrored too.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mirror {
    pub metadata: Annotated<Annotations>,
    pub address_type: CompactString,
    #[serde(deserialize_with = "null_as_default")]
    pub ports: Vec<EndpointPort>,
    #[serde(deserialize_with = "null_as_default")]
    pub endpoints: Vec<Endpoint>,
}

impl View for Mirror {
    const RESOURCE: Resource = Resource::ENDPOINT_SLICES;

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Mirror {
    fn content(&self) -> impl PartialEq {
        let Annotated { meta, annotations } = &self.metadata;
        (&meta.labels, &meta.owners, annotations, &self.address_type, &self.ports, &self.endpoints)
    }
}

/// The slices that an Endpoints object calls for, and the addresses that they leave out.
#[derive(Debug, Default)]
pub struct Reflection {
    pub slices: Vec<Mirror>,
    pub invalid: Vec<CompactString>,
    pub excess: usize,
}

/// Whether nothing else publishes slices for these Endpoints.
pub fn is_mirrored(source: &EndpointsView, service: &ServiceView) -> bool {
    service.spec.selector.as_ref().is_none_or(Labels::is_empty)
        && source.meta().labels.get(SKIP_LABEL) != Some("true")
        && !source.metadata.annotations.contains_key(LEADER_ANNOTATION)
        && !source.meta().is_terminating()
}

pub fn reflect(source: &EndpointsView) -> Reflection {
    let mut reflection = Reflection::default();
    let mut groups: BTreeMap<_, BTreeMap<_, Endpoint>> = BTreeMap::new();
    for subset in &source.subsets {
        let mut ports = subset.ports.clone();
        ports.sort();
        let ready = subset.addresses.iter().map(|address| (address, true));
        let addresses = ready.chain(subset.not_ready_addresses.iter().map(|address| (address, false)));
        reflection.excess += addresses.clone().count().saturating_sub(CAPACITY);
        for (address, ready) in addresses.take(CAPACITY) {
            let Ok(ip) = address.ip.parse::<IpAddr>().map(|ip| ip.to_canonical()) else {
                reflection.invalid.push(address.ip.clone());
                continue;
            };
            let group = groups.entry((if ip.is_ipv6() { "IPv6" } else { "IPv4" }, ports.clone())).or_default();
            group.entry((ip, &address.hostname)).or_insert_with(|| Endpoint {
                addresses: vec![ip.to_compact_string()],
                conditions: EndpointConditions { ready, serving: ready, terminating: false },
                hostname: address.hostname.clone(),
                node_name: address.node_name.clone(),
                target_ref: address.target_ref.clone(),
                ..Endpoint::default()
            });
        }
    }
    for ((address_type, ports), endpoints) in groups {
        let endpoints: Vec<_> = endpoints.into_values().collect();
        reflection.slices.extend(endpoints.chunks(CAPACITY).map(|endpoints| Mirror {
            metadata: metadata(source),
            address_type: address_type.into(),
            ports: ports.clone(),
            endpoints: endpoints.to_vec(),
        }));
    }
    reflection
}

fn metadata(source: &EndpointsView) -> Annotated<Annotations> {
    let mut labels: BTreeMap<_, _> = source.meta().labels.iter().collect();
    labels.extend([(EndpointSliceView::SERVICE_NAME_LABEL, source.meta().name.as_str()), (MANAGED_BY_LABEL, MANAGER)]);
    let mut annotations = source.metadata.annotations.clone();
    annotations.retain(|name, _| name != TRIGGER_TIME && name != LAST_APPLIED);
    let owners = [OwnerReference::controller(&EndpointsView::RESOURCE, source.meta())].into();
    Annotated { meta: Meta { labels: labels.into_iter().collect(), owners, ..Meta::default() }, annotations }
}

#[derive(Debug)]
pub struct Plan<'a> {
    /// Each with the slice that it replaces, if any.
    pub write: Vec<(Mirror, Option<&'a Mirror>)>,
    pub delete: Vec<&'a Mirror>,
}

pub fn plan<'a>(mut wanted: Vec<Mirror>, mut unused: Vec<&'a Mirror>) -> Plan<'a> {
    unused.retain(|slice| !slice.meta().is_terminating());
    unused.sort_by_key(|slice| &slice.meta().name);
    let mut take = |fits: &dyn Fn(&Mirror) -> bool| unused.iter().position(|it| fits(it)).map(|at| unused.remove(at));
    wanted.retain(|slice| take(&|old| old.content() == slice.content()).is_none());
    let with_spare = |slice: Mirror| {
        let spare = take(&|old| old.address_type == slice.address_type);
        (slice, spare)
    };
    let write = wanted.into_iter().map(with_spare).collect();
    Plan { write, delete: unused }
}
