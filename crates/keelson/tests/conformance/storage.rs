//! Volumes, claims and the storage group.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{api_server, condition, control_plane};
use crate::lifecycle::Kind;

const STORAGE: &str = "storage.k8s.io/v1";

/// Covers: should run through the lifecycle of a PV and a PVC
/// Covers: should apply changes to a pv/pvc status
#[test]
fn volumes_and_claims() {
    let scene = control_plane();
    // Their classes differ, so that they are never bound.
    let volume = json!({"spec": {
        "storageClassName": "one", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"},
        "csi": {"driver": "test.example.com", "volumeHandle": "sample"},
    }});
    let claim = json!({"spec": {
        "storageClassName": "two", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}},
    }});
    let explained = |reason: &str| json!({"status": {"reason": reason, "message": format!("{reason} by a test")}});
    let volumes = Kind::new(&scene, "v1", "persistentvolumes", volume);
    let claims = Kind::new(&scene, "v1", "persistentvolumeclaims", claim);
    for (kind, status) in [(volumes, explained as fn(&str) -> Value), (claims, condition)] {
        let path = kind.lives().create(4, "status");
        let read = scene.api.get(&format!("{path}/status"));
        assert!(matches!(read.str_at("status.phase"), "Pending" | "Available"), "{read}");
        kind.write_through(&path, "status", &status("Patched"), &status("Updated"));
    }
}

/// Covers: should run through the lifecycle of a VolumeAttributesClass
#[test]
fn volume_attributes_classes() {
    let sample = json!({"driverName": "test.example.com", "parameters": {"speed": "high"}});
    Kind::new(&control_plane(), STORAGE, "volumeattributesclasses", sample).lives();
}

/// Covers: should run through the lifecycle of a StorageClass
#[test]
fn storage_classes() {
    let expansion = |allowed: bool| json!({"provisioner": "example.com/test", "allowVolumeExpansion": allowed});
    Kind::new(&api_server(), STORAGE, "storageclasses", expansion(false)).lives_with(expansion(true), expansion(false));
}

/// Covers: should run through the lifecycle of a CSIDriver
#[test]
fn csi_drivers() {
    let sample = json!({"spec": {"volumeLifecycleModes": ["Persistent", "Ephemeral"]}});
    Kind::new(&api_server(), STORAGE, "csidrivers", sample).lives();
}

/// Covers: should run through the lifecycle of a csinode
#[test]
fn csi_nodes() {
    let sample = json!({"spec": {"drivers": [{"name": "test.example.com", "nodeID": "one"}]}});
    Kind::new(&api_server(), STORAGE, "csinodes", sample).lives();
}

/// Covers: should support CSIStorageCapacities API operations
#[test]
fn csi_storage_capacities() {
    let capacity = |size: &str| json!({"storageClassName": "sample", "capacity": size});
    Kind::new(&api_server(), STORAGE, "csistoragecapacities", capacity("1Gi"))
        .lives_with(capacity("2Gi"), capacity("3Gi"));
}

/// Covers: should run through the lifecycle of a VolumeAttachment
/// Covers: should apply changes to a volumeattachment status
#[test]
fn volume_attachments() {
    let scene = api_server();
    let source = json!({"persistentVolumeName": scene.namespace});
    let sample = json!({"spec": {"attacher": "test.example.com", "nodeName": scene.namespace, "source": source}});
    let attachments = Kind::new(&scene, STORAGE, "volumeattachments", sample);
    let path = attachments.lives().create(4, "status");
    let attached = |value: bool| json!({"status": {"attached": value}});
    assert_eq!(scene.api.get(&format!("{path}/status"))["status"], attached(false)["status"]);
    attachments.write_through(&path, "status", &attached(true), &attached(false));
    scene.api.delete(&path);
    assert_eq!(scene.api.find(&path), None);
}
