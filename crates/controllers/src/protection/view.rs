//! What the protection controllers read of storage objects.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use serde::Deserialize;

/// The fields that claims and volumes have in common.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Storage {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    volume_attributes_class_name: CompactString,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: CompactString,
    current_volume_attributes_class_name: CompactString,
    modify_volume_status: Modification,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Modification {
    target_volume_attributes_class_name: CompactString,
}

impl Storage {
    pub fn is_bound(&self) -> bool {
        self.status.phase == "Bound"
    }

    /// The VolumeAttributesClasses that it wants, has, or is being changed to.
    pub fn attributes_classes(&self) -> impl Iterator<Item = &str> {
        let target = &self.status.modify_volume_status.target_volume_attributes_class_name;
        let names =
            [&self.spec.volume_attributes_class_name, &self.status.current_volume_attributes_class_name, target];
        names.into_iter().map(CompactString::as_str).filter(|name| !name.is_empty())
    }
}

#[derive(Deserialize)]
pub struct Claim(pub Storage);

impl View for Claim {
    const RESOURCE: Resource = Resource::namespaced("v1", "persistentvolumeclaims", "PersistentVolumeClaim");

    fn meta(&self) -> &Meta {
        &self.0.metadata
    }
}

#[derive(Deserialize)]
pub struct Volume(pub Storage);

impl View for Volume {
    const RESOURCE: Resource = Resource::cluster("v1", "persistentvolumes", "PersistentVolume");

    fn meta(&self) -> &Meta {
        &self.0.metadata
    }
}

#[derive(Deserialize)]
pub struct AttributesClass {
    metadata: Meta,
}

impl View for AttributesClass {
    const RESOURCE: Resource =
        Resource::cluster("storage.k8s.io/v1", "volumeattributesclasses", "VolumeAttributesClass");
    const METADATA_ONLY: bool = true;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
