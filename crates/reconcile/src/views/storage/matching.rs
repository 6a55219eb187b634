//! Which volume a claim gets. The binder and the scheduler must agree on this.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{ClaimView, VolumePhase, VolumeView};

/// A set of access modes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AccessModes(u8);

impl AccessModes {
    const NAMES: [&str; 4] = ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"];

    /// Reads the `accessModes` of a spec or a status.
    pub(super) fn of(parent: &Value) -> Self {
        let position = |mode: &Value| Self::NAMES.iter().position(|name| mode == name);
        Self(parent.items_at("accessModes").iter().filter_map(position).fold(0, |set, bit| set | 1 << bit))
    }

    /// The modes, as the API spells them.
    pub fn names(self) -> Vec<&'static str> {
        let present = Self::NAMES.into_iter().enumerate().filter(|(bit, _)| self.0 & 1 << bit != 0);
        present.map(|(_, name)| name).collect()
    }

    /// Whether they include ReadWriteOncePod.
    pub fn is_single_pod(self) -> bool {
        self.0 & 0b1000 != 0
    }

    fn cover(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

impl ClaimView {
    /// Why the claim cannot have `volume` even by asking for it by name.
    pub fn mismatch(&self, volume: &VolumeView) -> Option<&'static str> {
        let faults = [
            (volume.meta.is_terminating(), "the volume is marked for deletion"),
            (volume.capacity < self.request, "requested PV is too small"),
            (volume.class != self.class_name(), "storageClassName does not match"),
            (volume.attributes_class != self.attributes_class, "volumeAttributesClassName does not match"),
            (volume.is_block != self.is_block, "incompatible volumeMode"),
            (!volume.access_modes.cover(self.access_modes), "incompatible accessMode"),
        ];
        faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault))
    }

    /// Whether `volume` is reserved for the claim and will do. A reservation overrides class and selector.
    pub fn has_reserved(&self, volume: &VolumeView) -> bool {
        self.is_named_by(volume)
            && !volume.meta.is_terminating()
            && volume.capacity >= self.request
            && volume.is_block == self.is_block
            && volume.attributes_class == self.attributes_class
            && volume.access_modes.cover(self.access_modes)
    }

    /// Whether `volume` is free and is all that the claim asks for.
    pub fn accepts(&self, volume: &VolumeView) -> bool {
        (volume.claim.is_none() && volume.phase == VolumePhase::Available)
            && self.mismatch(volume).is_none()
            && self.selector.as_ref().is_none_or(|selector| selector.matches(&volume.meta.labels))
    }

    /// The free volume that wastes least: the one with the fewest access modes, and among those the smallest.
    pub fn best_fit<'a>(&self, volumes: impl Iterator<Item = &'a VolumeView>) -> Option<&'a VolumeView> {
        let fitting = volumes.filter(|volume| self.accepts(volume));
        fitting.min_by_key(|volume| (volume.access_modes.0.count_ones(), volume.capacity, &volume.meta.name))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn volume(name: &str, size: &str, extra: &Value) -> VolumeView {
        let mut spec = json!({"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"]});
        extra.as_object().into_iter().flatten().for_each(|(field, value)| spec[field] = value.clone());
        let metadata = json!({"name": name, "labels": {"disk": name}});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": {"phase": "Available"}})).unwrap()
    }

    #[test]
    fn a_claim_takes_the_free_volume_that_wastes_least() {
        let claim = json!({"metadata": {"name": "c"}, "spec": {"accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "2Gi"}},
            "selector": {"matchExpressions": [{"key": "disk", "operator": "NotIn", "values": ["slow"]}]}}});
        let claim: ClaimView = serde_json::from_value(claim).unwrap();
        let large = volume("large", "9Gi", &Value::Null);
        #[rustfmt::skip]
        let cases = [
            ("smaller",         "a",    "2Gi", json!({}),                                                  "a"),
            ("too small",       "a",    "2G",  json!({}),                                                  "large"),
            ("not selected",    "slow", "2Gi", json!({}),                                                  "large"),
            ("another class",   "a",    "2Gi", json!({"storageClassName": "x"}),                           "large"),
            ("other qualities", "a",    "2Gi", json!({"volumeAttributesClassName": "x"}),                  "large"),
            ("a device",        "a",    "2Gi", json!({"volumeMode": "Block"}),                             "large"),
            ("lacks the mode",  "a",    "2Gi", json!({"accessModes": ["ReadWriteMany"]}),                  "large"),
            ("has spare modes", "a",    "2Gi", json!({"accessModes": ["ReadWriteOnce", "ReadWriteMany"]}), "large"),
            ("reserved",        "a",    "2Gi", json!({"claimRef": {"name": "other"}}),                     "large"),
        ];
        for (rule, name, size, extra, expected) in cases {
            let rival = volume(name, size, &extra);
            assert_eq!(claim.best_fit([&large, &rival].into_iter()).unwrap().meta.name, expected, "{rule}");
        }
    }
}
