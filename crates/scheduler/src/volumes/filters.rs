//! The volume filters that only look: zones, disks that cannot be shared, and the limits of CSI drivers.

use std::collections::HashSet;
use std::sync::Arc;

use keelson_primitives::Labels;
use keelson_reconcile::views::{ClaimView, Disk, PodView};

use super::inventory::Inventory;
use crate::node::Node;

/// Each label's older name, and its present one.
const TOPOLOGY: [[&str; 2]; 2] = [
    ["failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"],
    ["failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"],
];

/// Those of the pod's claims that exist.
pub fn claims_of<'a>(pod: &'a PodView, inventory: &'a Inventory) -> impl Iterator<Item = &'a ClaimView> {
    pod.claims().iter().filter_map(|claim| inventory.claims.get(&pod.meta.namespace, &claim.name)).map(Arc::as_ref)
}

/// Whether a volume with these labels can be used from a node with those. A node without any zone can use all.
pub fn is_in_zone(volume: &Labels, node: &Labels) -> bool {
    let agrees = |label: &str, present_name: &str| {
        let own = node.get(label).or(node.get(present_name));
        // A volume that spans zones lists them all in one value.
        volume.get(label).is_none_or(|zones| zones.split("__").any(|zone| Some(zone.trim()) == own))
    };
    !TOPOLOGY.as_flattened().iter().any(|label| node.contains_key(label))
        || TOPOLOGY.iter().all(|[older, present]| agrees(older, present) && agrees(present, present))
}

pub fn has_disk_conflict(pod: &PodView, node: Node<'_>) -> bool {
    fn disks(pod: &PodView) -> &[Disk] {
        pod.volumes.as_ref().map_or(&[], |volumes| &volumes.disks)
    }
    let others = || node.pods.iter().filter(|other| other.meta.uid != pod.meta.uid).flat_map(|other| disks(other));
    disks(pod).iter().any(|disk| others().any(|used| disk.conflicts_with(used)))
}

pub fn exceeds_limit(pod: &PodView, node: Node<'_>, inventory: &Inventory) -> bool {
    let Some(limits) = inventory.limits.get("", &node.view.meta.name) else { return false };
    let attachments = |pod| claims_of(pod, inventory).filter_map(|claim| inventory.attachment(claim));
    let mut attached: HashSet<_> = node.pods.iter().flat_map(|other| attachments(other.as_ref())).collect();
    // A volume that the node already has costs nothing more.
    let added: Vec<_> = attachments(pod).filter(|attachment| attached.insert(*attachment)).collect();
    added.iter().any(|(driver, _)| {
        limits.of(driver).is_some_and(|limit| attached.iter().filter(|(used, _)| used == driver).count() > limit)
    })
}
