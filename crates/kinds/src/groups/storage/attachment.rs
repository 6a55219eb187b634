//! VolumeAttachment.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::groups::core::volume_spec;
use crate::validation::metadata;
use crate::{Column, Context, Field, Resource, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    subresources: &[Subresource::STATUS],
    returns_deleted_object: true,
    allow_unconditional_update: false,
    columns: &[
        Column::NAME,
        Column::string("Attacher", "The driver that attaches the volume.", "spec.attacher").naming(),
        Column::string("PV", "The volume.", "spec.source.persistentVolumeName"),
        Column::string("Node", "The node that it is attached to.", "spec.nodeName"),
        Column::boolean("Attached", "Whether that is done.", "status.attached"),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "VolumeAttachment", "volumeattachments", &Attachment)
};

struct Attachment;

impl Strategy for Attachment {
    fn prepare_update(&self, attachment: &mut Value, old: &Value, context: Context) {
        if context.subresource == "status" {
            metadata::keep_for_status(attachment, old);
        }
    }

    fn validate(&self, attachment: Field, _: Context) {
        let spec = attachment.field("spec").check(validate_target);
        volume_spec::validate_driver_name(spec.field("attacher"));
        spec.optional("source.persistentVolumeName").dns_subdomain();
    }

    fn validate_update(&self, attachment: Field, old: &Value, _: Context) {
        attachment.field("spec").immutable(old.at("spec")).check(validate_target);
    }

    fn validate_subresource(&self, attachment: Field, _: &Value, _: Context) {
        super::validate_map_size(attachment.field("status.attachmentMetadata"));
        for error in [attachment.optional("status.attachError"), attachment.optional("status.detachError")] {
            error.field("message").max_bytes(1024);
            error.optional("errorCode").range(0..=i32::MAX.into());
        }
    }

    fn reset_fields(&self, subresource: &str) -> Option<&'static [&'static str]> {
        (subresource == "status").then_some(&["metadata", "spec"])
    }
}

fn validate_target(spec: Field) {
    const ONE_SOURCE: &str = "must specify exactly one of inlineVolumeSpec and persistentVolumeName";
    spec.required("attacher");
    spec.field("nodeName").dns_subdomain();
    let source = spec.field("source");
    match (source.child("persistentVolumeName"), source.child("inlineVolumeSpec")) {
        (None, None) => source.missing(ONE_SOURCE),
        (Some(_), Some(_)) => source.forbidden(ONE_SOURCE),
        (Some(name), None) => _ = name.require("must specify non empty persistentVolumeName"),
        (None, Some(inline)) => validate_inline(inline),
    }
}

/// An inline volume is a pod's own, translated for a CSI driver, so nothing about claims applies to it.
fn validate_inline(spec: Field) {
    volume_spec::validate(spec, "");
    spec.field("csi").require_set("has to be specified in the context of inline volumes");
    for name in ["claimRef", "capacity", "nodeAffinity", "storageClassName"] {
        spec.optional(name).forbidden("may not be specified in the context of inline volumes");
    }
    for (name, only) in [("persistentVolumeReclaimPolicy", "Retain"), ("volumeMode", "Filesystem")] {
        let field = spec.optional(name);
        field.when(field.str() != only).forbidden(&format!("may only be {only} in the context of inline volumes"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};
    use serde_json::json;

    #[test]
    fn rules() {
        let attachment =
            json!({"spec": {"attacher": "disk", "nodeName": "n", "source": {"persistentVolumeName": "v"}}});
        let csi = json!({"driver": "disk", "volumeHandle": "1"});
        let inline = json!({"accessModes": ["ReadWriteOnce"], "csi": csi, "volumeMode": "Block"});
        #[rustfmt::skip]
        check_creates(&RESOURCE, attachment.clone(), &[
            ("/spec/source",                  json!({}),                           &["spec.source Required"]),
            ("/spec/source/inlineVolumeSpec", json!({}),                           &["spec.source Forbidden"]),
            ("/spec/source",                  json!({"inlineVolumeSpec": inline}), &["spec.source.inlineVolumeSpec.volumeMode Forbidden"]),
        ]);
        let stored = create(&RESOURCE, attachment);
        check_updates(&RESOURCE, &stored, "", &[("/spec/nodeName", json!("m"), &["spec Invalid"])]);
        assert_eq!(update(&RESOURCE, &stored, "status", "/metadata/labels", json!({"a": "b"})), stored);
        assert_eq!(row(&RESOURCE, &stored), "a|disk|v|n|false|5m");
    }
}
