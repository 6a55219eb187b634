//! The classes that a PersistentVolumeClaim refers to.

use keelson_primitives::JsonExt;
use serde_json::Value;

/// The older way for a claim to name its storage class, which wins over the field.
pub const STORAGE_CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// The name of a claim's StorageClass, or `""`.
pub fn storage_class_of(claim: &Value) -> &str {
    claim.annotation(STORAGE_CLASS_ANNOTATION).unwrap_or(claim.str_at("spec.storageClassName"))
}

/// The VolumeAttributesClasses that a claim or a volume wants, has, or is being changed to.
pub fn attributes_classes_of(object: &Value) -> impl Iterator<Item = &str> {
    let paths = [
        "spec.volumeAttributesClassName",
        "status.currentVolumeAttributesClassName",
        "status.modifyVolumeStatus.targetVolumeAttributesClassName",
    ];
    paths.into_iter().map(|path| object.str_at(path)).filter(|name| !name.is_empty())
}
