//! The part of a PersistentVolume's spec that a VolumeAttachment may hold too: its source and access modes.

use keelson_primitives::{JsonExt, names};

use super::{claim_spec, pod};
use crate::Field;

/// The kinds of source. Of several, the first is checked and the rest are refused.
#[rustfmt::skip]
pub const SOURCES: &[&str] = &[
    "hostPath", "gcePersistentDisk", "awsElasticBlockStore", "glusterfs", "flocker", "nfs", "rbd", "quobyte", "cephfs",
    "iscsi", "cinder", "fc", "flexVolume", "azureFile", "vsphereVolume", "photonPersistentDisk", "portworxVolume",
    "azureDisk", "scaleIO", "local", "storageos", "csi",
];

const CSI_SECRETS: [&str; 4] =
    ["controllerPublishSecretRef", "controllerExpandSecretRef", "nodePublishSecretRef", "nodeExpandSecretRef"];

/// Checks the spec of the volume with this name.
pub fn validate(spec: Field, name: &str) {
    claim_spec::validate_access_modes(spec.required("accessModes"));
    let mut sources = SOURCES.iter().filter_map(|&kind| Some((kind, spec.child(kind)?)));
    match sources.next() {
        Some((kind, source)) => validate_source(kind, source, spec, name),
        None => spec.missing("must specify a volume type"),
    }
    for (kind, extra) in sources {
        match kind {
            // Upstream lets this one stand beside an earlier source.
            "flexVolume" => validate_source(kind, extra, spec, name),
            _ => extra
                .renamed(if kind == "cephfs" { "cephFS" } else { kind })
                .forbidden("may not specify more than 1 volume type"),
        }
    }
    let policy = spec.field("persistentVolumeReclaimPolicy");
    let wipes_the_node = policy.str() == "Recycle" && is_root(spec.str_at("hostPath.path"));
    policy.when(wipes_the_node).forbidden("may not be 'recycle' for a hostPath mount of '/'");
    if let Some(class) = spec.child("volumeAttributesClassName") {
        class.require("an empty string is disallowed").dns_subdomain();
        spec.field("csi").require_set("has to be specified when using volumeAttributesClassName");
    }
}

/// Checks the name of a CSI driver, in which case does not count.
pub fn validate_driver_name(name: Field) {
    name.require("");
    name.max_bytes(63).format(|name| names::dns_subdomain(&name.to_lowercase()));
}

fn is_root(path: &str) -> bool {
    let descend = |depth: usize, part| match part {
        "" | "." => depth,
        ".." => depth.saturating_sub(1),
        _ => depth + 1,
    };
    path.starts_with('/') && path.split('/').fold(0, descend) == 0
}

/// A persistent source has the rules of its twin in a pod, and its secrets name a namespace.
fn validate_source(kind: &str, source: Field, spec: Field, name: &str) {
    if !matches!(kind, "csi" | "local") {
        pod::validate_volume_source(kind, source, spec.when(false));
    }
    match kind {
        "csi" => {
            validate_driver_name(source.field("driver"));
            source.required("volumeHandle");
            for secret in CSI_SECRETS.into_iter().filter_map(|name| source.child(name)) {
                secret.required("name").dns_subdomain();
                secret.required("namespace").dns_label();
            }
        }
        "local" => {
            source.required("path").no_backsteps();
            spec.field("nodeAffinity").require_set("Local volume requires node affinity");
        }
        "cinder" | "storageos" => _ = source.optional("secretRef").required("namespace"),
        "azureFile" => _ = source.optional("secretNamespace").require(""),
        "glusterfs" => _ = source.optional("endpointsNamespace").dns_label(),
        "iscsi" => {
            source.optional("secretRef").required("name");
            let portal = source.field("targetPortal").renamed("targetportal");
            let fits = !source.has("initiatorName") || name.len() + portal.len() < 64;
            portal.must(fits, "with an `initiatorName`, <volume name>:<targetPortal> must be under 64 characters");
        }
        _ => {}
    }
}
