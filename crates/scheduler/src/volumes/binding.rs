//! VolumeBinding: whether a node can reach a pod's volumes, and can supply those that its claims still lack.

use std::sync::Arc;

use compact_str::CompactString;
use keelson_primitives::Selector;
use keelson_reconcile::Key;
use keelson_reconcile::views::{ClaimPhase, ClaimView, NodeView, PodClaim, PodView, StorageClassView, VolumeView};

use super::inventory::Inventory;
use super::promises::{Promises, Supply};

const OUT_OF_REACH: &str = "node(s) didn't match PersistentVolume's node affinity";
const NO_VOLUME: &str = "node(s) didn't find available persistent volumes to bind";
const NO_ROOM: &str = "node(s) did not have enough free storage";
const VOLUME_MISSING: &str = "node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)";

/// A pod's claims, with all that can be worked out before looking at a node.
#[derive(Default)]
pub struct Wants<'a> {
    bound: Vec<Option<&'a Arc<VolumeView>>>,
    /// Smallest first, so that a small claim does not take what only a large one can use.
    unbound: Vec<Unbound<'a>>,
}

struct Unbound<'a> {
    claim: &'a Arc<ClaimView>,
    /// Smallest first.
    candidates: Vec<Arc<VolumeView>>,
    /// Its class, if a volume may be made for it.
    provisioning: Option<&'a StorageClassView>,
    /// The node that its volume is already being made for, or empty.
    selected_node: CompactString,
    /// The nodes with room for it, if its driver says.
    room: Option<Vec<Selector>>,
}

/// The claim, or why the pod cannot use it on any node.
fn usable<'a>(pod: &PodView, wanted: &PodClaim, inventory: &'a Inventory) -> Result<&'a Arc<ClaimView>, String> {
    let name = &wanted.name;
    match inventory.claims.get(&pod.meta.namespace, name) {
        None if wanted.is_ephemeral => {
            Err(format!("waiting for ephemeral volume controller to create the persistentvolumeclaim {name:?}"))
        }
        None => Err(format!("persistentvolumeclaim {name:?} not found")),
        Some(claim) if claim.status.phase == ClaimPhase::Lost => Err(format!(
            "persistentvolumeclaim {name:?} bound to non-existent persistentvolume {:?}",
            claim.volume_name
        )),
        Some(claim) if claim.meta.is_terminating() => Err(format!("persistentvolumeclaim {name:?} is being deleted")),
        Some(claim) if wanted.is_ephemeral && claim.meta.controller().is_none_or(|owner| owner.uid != pod.meta.uid) => {
            Err(format!("PVC {} was not created for pod {} (pod is not owner)", claim.meta.key(), pod.meta.key()))
        }
        Some(claim) => Ok(claim),
    }
}

impl<'a> Wants<'a> {
    pub fn of(pod: &PodView, inventory: &'a Inventory, promises: &Promises) -> Result<Self, String> {
        let claims = pod.claims().iter().map(|wanted| usable(pod, wanted, inventory));
        let mut claims = claims.collect::<Result<Vec<_>, _>>()?;
        claims.sort_by_key(|claim| (claim.request, &claim.meta.name));
        claims.dedup_by_key(|claim| &claim.meta.name);
        let mut wants = Self::default();
        for claim in claims {
            match inventory.class_of(claim) {
                _ if claim.is_bound() => wants.bound.push(inventory.volume(&claim.volume_name)),
                Some(class) if class.waits_for_consumer && claim.volume_name.is_empty() => {
                    wants.unbound.push(Unbound::new(claim, class, inventory, promises));
                }
                _ => return Err("pod has unbound immediate PersistentVolumeClaims".into()),
            }
        }
        Ok(wants)
    }

    /// Where each unbound claim would get its volume if the pod ran on `node`.
    pub fn choose(&self, node: &NodeView) -> Result<Vec<(Arc<ClaimView>, Supply)>, &'static str> {
        let (name, labels) = (&node.meta.name, &node.meta.labels);
        for volume in &self.bound {
            if !volume.ok_or(VOLUME_MISSING)?.is_reachable_from(name, labels) {
                return Err(OUT_OF_REACH);
            }
        }
        let mut choices = Vec::new();
        for unbound in &self.unbound {
            let is_chosen = |volume: &Arc<VolumeView>| {
                choices.iter().any(|(_, supply)| matches!(supply, Supply::Existing(it) if Arc::ptr_eq(it, volume)))
            };
            let existing = unbound.candidates.iter().find(|it| it.is_reachable_from(name, labels) && !is_chosen(it));
            let supply = match existing {
                Some(volume) => Supply::Existing(volume.clone()),
                None => unbound.provision_for(node)?,
            };
            choices.push((unbound.claim.clone(), supply));
        }
        Ok(choices)
    }
}

impl<'a> Unbound<'a> {
    fn new(claim: &'a Arc<ClaimView>, class: &'a StorageClassView, inventory: &Inventory, promises: &Promises) -> Self {
        let reserved = || inventory.volumes_naming(claim.meta.key()).find(|volume| claim.has_reserved(volume));
        let settled = promises
            .supply_of(claim)
            .or_else(|| reserved().cloned().map(Supply::Existing))
            .or_else(|| (!claim.selected_node.is_empty()).then(|| Supply::Provisioned(claim.selected_node.clone())));
        let provisioning = class.provisions().then_some(class);
        let mut unbound =
            Self { claim, candidates: Vec::new(), provisioning, selected_node: CompactString::default(), room: None };
        match settled {
            Some(Supply::Existing(volume)) => (unbound.candidates, unbound.provisioning) = (vec![volume], None),
            Some(Supply::Provisioned(node)) => unbound.selected_node = node,
            None => {
                let free = inventory.volumes_naming(Key::default());
                unbound.candidates = free.filter(|it| claim.accepts(it) && !promises.is_taken(it)).cloned().collect();
                unbound.candidates.sort_by_key(|volume| volume.capacity);
                if inventory.drivers.get("", &class.provisioner).is_some_and(|driver| driver.publishes_capacity()) {
                    unbound.room = Some(inventory.capacities.iter().filter_map(|it| it.nodes_for(claim)).collect());
                }
            }
        }
        unbound
    }

    fn provision_for(&self, node: &NodeView) -> Result<Supply, &'static str> {
        let (name, labels) = (&node.meta.name, &node.meta.labels);
        let is_elsewhere = !self.selected_node.is_empty() && self.selected_node != name;
        if is_elsewhere || !self.provisioning.is_some_and(|class| class.allows_topology(labels)) {
            Err(NO_VOLUME)
        } else if self.room.as_ref().is_some_and(|room| !room.iter().any(|nodes| nodes.matches(labels))) {
            Err(NO_ROOM)
        } else {
            Ok(Supply::Provisioned(name.clone()))
        }
    }
}
