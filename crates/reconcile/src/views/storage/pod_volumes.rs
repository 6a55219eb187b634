//! The volumes of a pod that concern anyone but its node.

use compact_str::{CompactString, format_compact};
use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::views::PodView;
use crate::{Cache, Index};

/// A pod's claims, and the network disks that its spec names directly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodVolumes {
    pub claims: Box<[PodClaim]>,
    pub disks: Box<[Disk]>,
}

/// A claim in the pod's namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodClaim {
    pub name: CompactString,
    /// Whether the claim is made for the pod, and so must be owned by it.
    pub is_ephemeral: bool,
}

/// A disk that two pods on one node can share only if neither writes to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Disk {
    identity: String,
    is_shareable: bool,
}

impl Disk {
    /// Whether the two uses cannot be on one node.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.identity == other.identity && !(self.is_shareable && other.is_shareable)
    }
}

/// An element of a pod's `spec.volumes`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(in crate::views) struct PodVolume {
    name: CompactString,
    ephemeral: Option<IgnoredAny>,
    persistent_volume_claim: Value,
    aws_elastic_block_store: Value,
    gce_persistent_disk: Value,
    iscsi: Value,
    rbd: Value,
}

impl PodVolume {
    fn claim(&self, pod: &str) -> Option<PodClaim> {
        let named = self.persistent_volume_claim["claimName"].as_str().map(CompactString::from);
        let name = named.or_else(|| self.ephemeral.map(|_| format_compact!("{pod}-{}", self.name)))?;
        Some(PodClaim { name, is_ephemeral: self.ephemeral.is_some() })
    }

    fn add_disks(&self, disks: &mut Vec<Disk>) {
        let mut add = |source: &Value, kind: &str, field: &str| {
            let is_shareable = source["readOnly"] == true && kind != "ebs";
            let identity = |name| format!("{kind} {name}");
            disks.extend(source[field].as_str().map(|name| Disk { identity: identity(name), is_shareable }));
        };
        add(&self.aws_elastic_block_store, "ebs", "volumeID");
        add(&self.gce_persistent_disk, "gce", "pdName");
        add(&self.iscsi, "iscsi", "iqn");
        // Two Ceph clusters are the same if they have any monitor in common.
        for monitor in self.rbd.items_at("monitors") {
            add(&self.rbd, &format!("rbd {monitor} {}", self.rbd["pool"]), "image");
        }
    }
}

impl Cache<PodView> {
    /// An index by `[namespace, name of a claim]`.
    pub fn by_claim(&self) -> Index<PodView> {
        self.index("claim", |pod, emit| pod.claims().iter().for_each(|claim| emit(&[&pod.meta.namespace, &claim.name])))
    }
}

impl PodVolumes {
    /// Reads the volumes of the pod called `pod`; `None` if none is a claim or a disk.
    pub(in crate::views) fn read(pod: &str, volumes: &[PodVolume]) -> Option<Box<Self>> {
        let claims: Box<[_]> = volumes.iter().filter_map(|volume| volume.claim(pod)).collect();
        let mut disks = Vec::new();
        volumes.iter().for_each(|volume| volume.add_disks(&mut disks));
        (!claims.is_empty() || !disks.is_empty()).then(|| Box::new(Self { claims, disks: disks.into() }))
    }
}
