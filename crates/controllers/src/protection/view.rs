//! What is read of a VolumeAttributesClass.

use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use serde::Deserialize;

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
