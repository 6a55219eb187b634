//! The subsets that a Service's pods call for.

use std::collections::BTreeMap;

use keelson_reconcile::views::{EndpointPort, PodView, ServiceView};

use super::view::{Address, Subset};
use crate::endpoint_slice::{endpoint, is_addressable, resolve};

/// The most addresses in one object. EndpointSlices have the rest.
const CAPACITY: usize = 1000;

/// Ports that the same pods serve share a subset.
pub fn subsets(service: &ServiceView, pods: &[&PodView]) -> Vec<Subset> {
    let is_ipv6 = service.spec.ip_families.first().is_some_and(|family| family == "IPv6");
    let is_listed =
        |pod: &PodView| is_addressable(pod) && (service.spec.publish_not_ready_addresses || !pod.meta.is_terminating());
    let address = |pod: &PodView| pod.addresses.iter().copied().find(|address| address.is_ipv6() == is_ipv6);
    let listed = pods.iter().filter(|pod| is_listed(pod));
    let mut members: Vec<_> = listed.filter_map(|pod| Some((address(pod)?, *pod))).collect();
    members.sort_by_key(|&(address, pod)| (address, &pod.meta.uid));

    let mut by_port: BTreeMap<Option<EndpointPort>, Vec<usize>> = BTreeMap::new();
    for (index, (_, pod)) in members.iter().enumerate() {
        let ports = service.spec.ports.iter().filter_map(|port| resolve(port, pod)).map(Some);
        let portless = (service.spec.ports.is_empty() && service.is_headless()).then_some(None);
        ports.chain(portless).for_each(|port| by_port.entry(port).or_default().push(index));
    }
    let mut by_members: BTreeMap<Vec<usize>, Vec<EndpointPort>> = BTreeMap::new();
    by_port.into_iter().for_each(|(port, indexes)| by_members.entry(indexes).or_default().extend(port));

    let subset = |(indexes, ports): (Vec<usize>, _)| {
        let mut subset = Subset { ports, ..Subset::default() };
        for (address, pod) in indexes.into_iter().map(|index| members[index]) {
            let it = endpoint(service, pod, address, None);
            let list = if it.conditions.ready { &mut subset.addresses } else { &mut subset.not_ready_addresses };
            let ip = it.addresses.into_iter().next().unwrap_or_default();
            list.push(Address { ip, hostname: it.hostname, node_name: it.node_name, target_ref: it.target_ref });
        }
        subset
    };
    by_members.into_iter().map(subset).collect()
}

/// Cuts each subset in proportion, keeping ready addresses first. Returns whether any address was cut.
pub fn truncate(subsets: &mut Vec<Subset>) -> bool {
    let size = |subset: &Subset| subset.addresses.len() + subset.not_ready_addresses.len();
    if subsets.iter().map(size).sum::<usize>() <= CAPACITY {
        return false;
    }
    let mut room = CAPACITY;
    let lists: [fn(&mut Subset) -> &mut Vec<Address>; 2] = [|it| &mut it.addresses, |it| &mut it.not_ready_addresses];
    for list in lists {
        let mut wanting: usize = subsets.iter_mut().map(|subset| list(subset).len()).sum();
        for addresses in subsets.iter_mut().map(list).filter(|addresses| !addresses.is_empty()) {
            let share = (addresses.len() * room).div_ceil(wanting);
            wanting -= addresses.len();
            addresses.truncate(share);
            room -= addresses.len();
        }
    }
    subsets.retain(|subset| size(subset) > 0);
    true
}
