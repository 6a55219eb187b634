//! What is read of a PersistentVolumeClaim.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::{JsonExt, Quantity, Selector};
use keelson_rules::STORAGE_CLASS_ANNOTATION;
use serde::Deserialize;

use super::{AccessModes, VolumeView, Written};
use crate::{Annotated, Cache, Index, Meta, View};

/// A claim on a persistent volume.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Written")]
pub struct ClaimView {
    pub meta: Meta,
    /// `None` waits for a default class, whereas an empty name asks for no class.
    pub class: Option<CompactString>,
    /// Empty until the claim is bound, unless its author chose a volume.
    pub volume_name: CompactString,
    pub access_modes: AccessModes,
    pub request: Quantity,
    pub selector: Option<Selector>,
    /// Whether it wants a raw device rather than a file system.
    pub is_block: bool,
    pub attributes_class: CompactString,
    /// Whether its volume must start as a copy of something.
    pub has_data_source: bool,
    /// Where the scheduler wants the volume to be provisioned, or empty.
    pub selected_node: CompactString,
    /// Who has been asked to provision the volume, or empty.
    pub provisioner: CompactString,
    /// Whether it has ever been bound.
    pub bind_completed: bool,
    pub status: ClaimStatus,
}

/// A claim's `status`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClaimStatus {
    pub phase: ClaimPhase,
    pub access_modes: AccessModes,
    pub attributes_class: CompactString,
    /// The VolumeAttributesClass that the volume is being changed to.
    pub target_attributes_class: CompactString,
}

/// A claim's `status.phase`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ClaimPhase {
    #[default]
    Pending,
    Bound,
    /// Its volume has gone, or belongs to another claim.
    Lost,
}

impl ClaimView {
    /// The annotation that marks a claim which has been bound.
    pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
    /// The annotation behind `selected_node`.
    pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
    /// The annotation behind `provisioner`, and its older name.
    pub const PROVISIONER: [&str; 2] =
        ["volume.kubernetes.io/storage-provisioner", "volume.beta.kubernetes.io/storage-provisioner"];

    /// The name of its StorageClass, or `""`.
    pub fn class_name(&self) -> &str {
        self.class.as_deref().unwrap_or_default()
    }

    /// Whether the binder has given it a volume.
    pub fn is_bound(&self) -> bool {
        self.bind_completed && !self.volume_name.is_empty()
    }

    /// The VolumeAttributesClasses that it wants, has, or is being changed to.
    pub fn attributes_classes(&self) -> [&str; 3] {
        [&self.attributes_class, &self.status.attributes_class, &self.status.target_attributes_class]
    }

    /// Whether `volume` names this claim, and not an earlier one of the same name.
    pub fn is_named_by(&self, volume: &VolumeView) -> bool {
        volume.claim.as_ref().is_some_and(|named| {
            (named.key.namespace == self.meta.namespace && named.key.name == self.meta.name)
                && (named.uid.is_empty() || named.uid == self.meta.uid)
        })
    }
}

impl Cache<ClaimView> {
    /// An index by `[name of the volume]`. Claims without one have an empty name.
    pub fn by_volume(&self) -> Index<ClaimView> {
        self.index("volume", |claim, emit| emit(&[&claim.volume_name]))
    }
}

impl View for ClaimView {
    const RESOURCE: Resource = Resource::namespaced("v1", "persistentvolumeclaims", "PersistentVolumeClaim");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl From<Written> for ClaimView {
    fn from(Written { metadata: Annotated { meta, annotations }, spec, status }: Written) -> Self {
        let selector = || Selector::from_json(&spec["selector"]).unwrap_or_else(|_| Selector::nothing());
        Self {
            meta,
            class: annotations.get(STORAGE_CLASS_ANNOTATION).or(spec["storageClassName"].as_str()).map(Into::into),
            volume_name: spec.str_at("volumeName").into(),
            access_modes: AccessModes::of(&spec),
            request: Quantity::from_json(&spec["resources"]["requests"]["storage"]).unwrap_or_default(),
            selector: spec.has("selector").then(selector),
            is_block: spec["volumeMode"] == "Block",
            attributes_class: spec.str_at("volumeAttributesClassName").into(),
            has_data_source: spec.has("dataSource") || spec.has("dataSourceRef"),
            selected_node: annotations.get(Self::SELECTED_NODE).unwrap_or_default().into(),
            provisioner: Self::PROVISIONER.iter().find_map(|name| annotations.get(name)).unwrap_or_default().into(),
            bind_completed: annotations.contains_key(Self::BIND_COMPLETED),
            status: ClaimStatus {
                phase: ClaimPhase::deserialize(&status["phase"]).unwrap_or_default(),
                access_modes: AccessModes::of(&status),
                attributes_class: status.str_at("currentVolumeAttributesClassName").into(),
                target_attributes_class: status.str_at("modifyVolumeStatus.targetVolumeAttributesClassName").into(),
            },
        }
    }
}
