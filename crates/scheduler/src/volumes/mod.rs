//! The volume plugins: VolumeRestrictions, NodeVolumeLimits, VolumeBinding and VolumeZone.

mod binding;
mod csi;
mod filters;
mod inventory;
mod promises;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{ClaimView, NodeView, PodView, VolumeView};
use keelson_reconcile::{Caches, Key, View};

use self::binding::Wants;
use self::inventory::{Inventory, Objects};
use self::promises::Promises;
use crate::driver::Feed;
use crate::planner::Planner;
use crate::plugin::Plugin::{NodeVolumeLimits, VolumeBinding, VolumeRestrictions, VolumeZone};
use crate::plugin::{Extension, NodeCheck, Plugin, PreBind, Rejection};
use crate::profile::Profile;

const PLUGINS: [Plugin; 4] = [VolumeRestrictions, NodeVolumeLimits, VolumeBinding, VolumeZone];
const CLAIM_IN_USE: &str =
    "node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use by another pod";

#[derive(Default)]
struct Volumes {
    inventory: Inventory,
    promises: Promises,
    /// The uids of the pods on nodes that use each claim.
    users: HashMap<Key, HashSet<CompactString>>,
}

pub fn plug_in(planner: &mut Planner, feed: &mut Feed, caches: &Caches) {
    planner.cluster.extend(Box::<Volumes>::default());
    feed.follow(caches.get(), claim_changed);
    feed.follow(caches.get(), volume_changed);
    feed.follow(caches.get(), |planner, old, new| changed(planner, |known| &mut known.classes, old, new));
    feed.follow(caches.get(), |planner, old, new| changed(planner, |known| &mut known.drivers, old, new));
    feed.follow(caches.get(), |planner, old, new| changed(planner, |known| &mut known.capacities, old, new));
    feed.follow(caches.get(), |planner, old, new| changed(planner, |known| &mut known.limits, old, new));
}

fn claim_changed(planner: &mut Planner, old: Option<&Arc<ClaimView>>, new: Option<&Arc<ClaimView>>) {
    let (Some(volumes), Some(claim)) = (planner.cluster.extension_mut::<Volumes>(), new.or(old)) else { return };
    let key = claim.meta.key();
    volumes.inventory.claims.change(old, new);
    volumes.promises.review(Some(&key), "", &volumes.inventory);
    planner.wake(|pod, rejected_by| rejected_by.contains_any(&PLUGINS) && uses(pod, &key));
}

fn volume_changed(planner: &mut Planner, old: Option<&Arc<VolumeView>>, new: Option<&Arc<VolumeView>>) {
    let (Some(volumes), Some(volume)) = (planner.cluster.extension_mut::<Volumes>(), new.or(old)) else { return };
    let claim = volume.claim.as_ref().map(|claim| &claim.key);
    volumes.inventory.change_volume(old, new);
    volumes.promises.review(claim, &volume.meta.name, &volumes.inventory);
    // A volume that names one claim before and after can help only the users of that claim.
    let only = claim.filter(|key| old.is_none_or(|old| old.claim.as_ref().is_none_or(|named| named.key == **key)));
    planner.wake(|pod, rejected_by| rejected_by.contains_any(&PLUGINS) && only.is_none_or(|key| uses(pod, key)));
}

fn changed<V: View>(
    planner: &mut Planner,
    objects: fn(&mut Inventory) -> &mut Objects<V>,
    old: Option<&Arc<V>>,
    new: Option<&Arc<V>>,
) {
    let Some(volumes) = planner.cluster.extension_mut::<Volumes>() else { return };
    objects(&mut volumes.inventory).change(old, new);
    planner.wake(|_, rejected_by| rejected_by.contains_any(&[VolumeBinding, NodeVolumeLimits]));
}

fn uses(pod: &PodView, claim: &Key) -> bool {
    pod.meta.namespace == claim.namespace && pod.claims().iter().any(|used| used.name == claim.name)
}

impl Extension for Volumes {
    fn concerns(&self, pod: &PodView) -> bool {
        pod.volumes.is_some()
    }

    fn prepare<'a>(&'a self, pod: &'a PodView, profile: &'a Profile) -> Result<NodeCheck<'a>, Rejection> {
        let inventory = &self.inventory;
        let wants = profile.filters(VolumeBinding).then(|| Wants::of(pod, inventory, &self.promises)).transpose();
        let wants = wants.map_err(|why| Rejection::unresolvable(VolumeBinding, why))?.unwrap_or_default();
        let claims = || filters::claims_of(pod, inventory);
        let mut users = claims()
            .filter(|claim| claim.access_modes.is_single_pod())
            .flat_map(|claim| self.users.get(&claim.meta.key()).into_iter().flatten());
        let is_in_use = users.any(|user| *user != pod.meta.uid);
        let bound: Vec<_> = claims().filter_map(|claim| inventory.volume(&claim.volume_name)).collect();
        Ok(Box::new(move |node| {
            if profile.filters(VolumeRestrictions) && filters::has_disk_conflict(pod, node) {
                return Err(Rejection::resolvable(VolumeRestrictions, "node(s) had no available disk"));
            }
            if profile.filters(VolumeRestrictions) && is_in_use {
                return Err(Rejection::resolvable(VolumeRestrictions, CLAIM_IN_USE));
            }
            if profile.filters(NodeVolumeLimits) && filters::exceeds_limit(pod, node, inventory) {
                return Err(Rejection::resolvable(NodeVolumeLimits, "node(s) exceed max volume count"));
            }
            wants.choose(node.view).map_err(|why| Rejection::unresolvable(VolumeBinding, why))?;
            let is_in_zone =
                |volume: &&Arc<VolumeView>| filters::is_in_zone(&volume.meta.labels, &node.view.meta.labels);
            if profile.filters(VolumeZone) && !bound.iter().all(is_in_zone) {
                return Err(Rejection::unresolvable(VolumeZone, "node(s) had no available volume zone"));
            }
            Ok(())
        }))
    }

    fn pod_added(&mut self, pod: &PodView, _: &str) {
        for claim in pod.claims() {
            self.users.entry(Key::new(&pod.meta.namespace, &claim.name)).or_default().insert(pod.meta.uid.clone());
        }
    }

    fn pod_removed(&mut self, pod: &PodView, _: &str) {
        for claim in pod.claims().iter().map(|claim| Key::new(&pod.meta.namespace, &claim.name)) {
            if self.users.get_mut(&claim).is_some_and(|users| users.remove(&pod.meta.uid) && users.is_empty()) {
                self.users.remove(&claim);
            }
        }
    }

    fn reserve(&mut self, pod: &PodView, node: &NodeView, profile: &Profile) -> Option<Box<dyn PreBind>> {
        let choices = Wants::of(pod, &self.inventory, &self.promises).ok()?.choose(node).ok()?;
        if choices.is_empty() || !profile.filters(VolumeBinding) {
            return None;
        }
        Some(Box::new(self.promises.make(&pod.meta.uid, node, choices, profile.bind_timeout)))
    }

    fn unreserve(&mut self, pod: &PodView) {
        self.promises.release(&pod.meta.uid);
    }
}
