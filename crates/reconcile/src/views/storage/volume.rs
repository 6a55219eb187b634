//! What is read of a PersistentVolume.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::{JsonExt, Labels, Quantity};
use keelson_rules::{NodeSelector, STORAGE_CLASS_ANNOTATION};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AccessModes, ClaimView, Written};
use crate::{Annotated, Cache, Index, Key, Meta, View};

/// A persistent volume.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Written")]
pub struct VolumeView {
    pub meta: Meta,
    pub class: CompactString,
    pub capacity: Quantity,
    pub access_modes: AccessModes,
    /// Whether it is a raw device rather than a file system.
    pub is_block: bool,
    pub attributes_class: CompactString,
    /// The claim that it is bound to or reserved for.
    pub claim: Option<ClaimRef>,
    /// Whether the binder or the scheduler chose that claim, rather than a user.
    pub bound_by_controller: bool,
    /// Who made it and is to delete it, or empty.
    pub provisioner: CompactString,
    pub reclaim_policy: ReclaimPolicy,
    /// The nodes that can reach it; `None` for all.
    pub node_affinity: Option<NodeSelector>,
    pub source: VolumeSource,
    pub phase: VolumePhase,
}

/// A volume's `spec.claimRef`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClaimRef {
    pub key: Key,
    /// Empty while the volume is only reserved.
    pub uid: CompactString,
}

/// What becomes of a volume once its claim is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ReclaimPolicy {
    #[default]
    Retain,
    Delete,
    Recycle,
}

/// Where a volume's data is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum VolumeSource {
    HostPath(String),
    Local(String),
    /// With a CSI driver, which knows it by `handle`.
    Csi {
        driver: CompactString,
        handle: String,
    },
    #[default]
    Other,
}

/// A volume's `status.phase`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum VolumePhase {
    #[default]
    Pending,
    Available,
    Bound,
    /// Its claim has been deleted.
    Released,
    /// It could not be reclaimed.
    Failed,
}

impl VolumeView {
    /// The annotation behind `bound_by_controller`. On a claim it says that the binder chose the volume.
    pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
    /// The annotation behind `provisioner`.
    pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

    /// Whether the node with this name and these labels can reach it.
    pub fn is_reachable_from(&self, node: &str, labels: &Labels) -> bool {
        self.node_affinity.as_ref().is_none_or(|affinity| affinity.matches(node, labels))
    }

    /// The `spec.claimRef` that binds a volume to `claim`.
    pub fn reference_to(claim: &ClaimView) -> Value {
        let Meta { namespace, name, uid, resource_version, .. } = &claim.meta;
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": uid,
            "resourceVersion": resource_version.to_string()})
    }
}

impl Cache<VolumeView> {
    /// An index by the `[namespace, name]` of the claim that a volume names, and of the others by `[class]`.
    pub fn by_claim_or_class(&self) -> Index<VolumeView> {
        self.index("claim or class", |volume, emit| match &volume.claim {
            Some(claim) => emit(&[&claim.key.namespace, &claim.key.name]),
            None => emit(&[&volume.class]),
        })
    }
}

impl View for VolumeView {
    const RESOURCE: Resource = Resource::cluster("v1", "persistentvolumes", "PersistentVolume");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl From<Written> for VolumeView {
    fn from(Written { metadata: Annotated { meta, annotations }, spec, status }: Written) -> Self {
        let claim = || ClaimRef {
            key: Key::new(spec.str_at("claimRef.namespace"), spec.str_at("claimRef.name")),
            uid: spec.str_at("claimRef.uid").into(),
        };
        let source = if spec.has("hostPath") {
            VolumeSource::HostPath(spec.str_at("hostPath.path").into())
        } else if spec.has("local") {
            VolumeSource::Local(spec.str_at("local.path").into())
        } else if spec.has("csi") {
            VolumeSource::Csi {
                driver: spec.str_at("csi.driver").into(),
                handle: spec.str_at("csi.volumeHandle").into(),
            }
        } else {
            VolumeSource::Other
        };
        // An affinity that cannot be read selects no node.
        let affinity = || NodeSelector::deserialize(&spec["nodeAffinity"]["required"]).unwrap_or_default();
        Self {
            meta,
            class: annotations.get(STORAGE_CLASS_ANNOTATION).unwrap_or(spec.str_at("storageClassName")).into(),
            capacity: Quantity::from_json(&spec["capacity"]["storage"]).unwrap_or_default(),
            access_modes: AccessModes::of(&spec),
            is_block: spec["volumeMode"] == "Block",
            attributes_class: spec.str_at("volumeAttributesClassName").into(),
            claim: spec.has("claimRef").then(claim),
            bound_by_controller: annotations.contains_key(Self::BOUND_BY_CONTROLLER),
            provisioner: annotations.get(Self::PROVISIONED_BY).unwrap_or_default().into(),
            reclaim_policy: ReclaimPolicy::deserialize(&spec["persistentVolumeReclaimPolicy"]).unwrap_or_default(),
            node_affinity: spec.has("nodeAffinity.required").then(affinity),
            source,
            phase: VolumePhase::deserialize(&status["phase"]).unwrap_or_default(),
        }
    }
}
