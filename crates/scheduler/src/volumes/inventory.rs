//! The storage objects that the volume plugins know of.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::views::{ClaimView, StorageClassView, VolumeSource, VolumeView};
use keelson_reconcile::{Key, View};

use super::csi::{Capacity, Driver, NodeLimits};

/// The objects of one resource.
pub struct Objects<V>(HashMap<Key, Arc<V>>);

impl<V> Default for Objects<V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<V: View> Objects<V> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<&Arc<V>> {
        self.0.get(&Key::new(namespace, name))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<V>> {
        self.0.values()
    }

    pub fn change(&mut self, old: Option<&Arc<V>>, new: Option<&Arc<V>>) {
        old.and_then(|old| self.0.remove(&old.meta().key()));
        self.0.extend(new.map(|new| (new.meta().key(), new.clone())));
    }
}

#[derive(Default)]
pub struct Inventory {
    pub claims: Objects<ClaimView>,
    pub classes: Objects<StorageClassView>,
    pub drivers: Objects<Driver>,
    pub capacities: Objects<Capacity>,
    pub limits: Objects<NodeLimits>,
    volumes: Objects<VolumeView>,
    /// By the claim that they name, which is the empty key for free volumes, and then by name.
    by_claim: BTreeMap<(Key, CompactString), Arc<VolumeView>>,
}

impl Inventory {
    pub fn change_volume(&mut self, old: Option<&Arc<VolumeView>>, new: Option<&Arc<VolumeView>>) {
        let place = |volume: &VolumeView| {
            (volume.claim.as_ref().map(|claim| claim.key.clone()).unwrap_or_default(), volume.meta.name.clone())
        };
        self.volumes.change(old, new);
        old.and_then(|old| self.by_claim.remove(&place(old)));
        self.by_claim.extend(new.map(|new| (place(new), new.clone())));
    }

    pub fn volume(&self, name: &str) -> Option<&Arc<VolumeView>> {
        self.volumes.get("", name)
    }

    /// The volumes that name this claim. The empty key finds those that name none.
    pub fn volumes_naming(&self, claim: Key) -> impl Iterator<Item = &Arc<VolumeView>> {
        let rest = self.by_claim.range((claim.clone(), CompactString::default())..);
        rest.take_while(move |((named, _), _)| *named == claim).map(|(_, volume)| volume)
    }

    pub fn class_of(&self, claim: &ClaimView) -> Option<&StorageClassView> {
        self.classes.get("", claim.class_name()).map(Arc::as_ref)
    }

    /// The CSI driver that a claim would take an attachment of, and what tells that attachment from others.
    pub fn attachment<'a>(&'a self, claim: &'a ClaimView) -> Option<(&'a str, &'a str)> {
        match self.volume(&claim.volume_name).map(|volume| &volume.source) {
            Some(VolumeSource::Csi { driver, handle }) => Some((driver, handle)),
            Some(_) => None,
            None => Some((&self.class_of(claim)?.provisioner, &claim.meta.uid)),
        }
    }
}
