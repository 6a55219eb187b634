//! The rules for how a container uses its pod's volumes.

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::spec::Scope;
use crate::Field;
use crate::validation::Seen;

/// Checks `volumeMounts`, `volumeDevices` and the volumes that variables are read from.
pub fn validate(container: Field, scope: &Scope) {
    let set = |list, field| container.value.items_at(list).iter().map(|item| item.str_at(field)).collect::<Seen<_>>();
    let (device_names, device_paths) = (set("volumeDevices", "name"), set("volumeDevices", "devicePath"));
    let mounts = container.optional("volumeMounts");
    let mut mount_paths = Seen::new();
    for mount in mounts.items() {
        let name = validate_volume_name(mount, scope);
        name.must(!device_names.contains(name.str()), "must not already exist in volumeDevices");
        let path = mount.field("mountPath");
        path.require("");
        path.must(mount_paths.insert(path.str()), "must be unique");
        path.must(!device_paths.contains(path.str()), "must not already exist as a path in volumeDevices");
        mount.optional("subPathExpr").must(!mount.has("subPath"), "subPathExpr and subPath are mutually exclusive");
        // Upstream leaves the index out of the paths of these.
        validate_mount_options(mount.reported_at(mounts), container.bool_at("securityContext.privileged"));
    }
    if let Some(devices) = container.child("volumeDevices") {
        let (mount_names, mut names, mut paths) = (set("volumeMounts", "name"), Seen::new(), Seen::new());
        for device in devices.items() {
            let name = validate_volume_name(device, scope);
            let claimed =
                volume(scope, name.str()).is_none_or(|v| v.has("persistentVolumeClaim") || v.has("ephemeral"));
            name.must(names.insert(name.str()), "must be unique")
                .must(claimed, "can only use volume source type of PersistentVolumeClaim or Ephemeral for block mode")
                .must(!mount_names.contains(name.str()), "must not already exist in volumeMounts");
            let path = device.field("devicePath");
            path.require("").no_backsteps();
            path.must(paths.insert(path.str()), "must be unique");
            path.must(!mount_paths.contains(path.str()), "must not already exist as a path in volumeMounts");
        }
    }
    for name in container.each("env").filter_map(|variable| variable.child("valueFrom.fileKeyRef.volumeName")) {
        match volume(scope, name.str()) {
            Some(volume) => _ = name.must(volume.has("emptyDir"), "referenced volume must be of type emptyDir"),
            None => name.not_found(),
        }
    }
}

fn volume<'a>(scope: &Scope<'a>, name: &str) -> Option<&'a Value> {
    scope
        .spec
        .items_at("volumes")
        .iter()
        .find(|volume| volume.str_at("name") == name)
        .filter(|_| scope.volumes.contains(name))
}

fn validate_volume_name<'a>(user: Field<'a>, scope: &Scope) -> Field<'a> {
    let name = user.field("name");
    name.require("");
    name.when(!scope.volumes.contains(name.str())).not_found();
    name
}

fn validate_mount_options(mount: Field, privileged: bool) {
    mount.optional("subPath").descending_path();
    mount.optional("subPathExpr").descending_path();
    let propagation = mount.optional("mountPropagation").one_of(&["Bidirectional", "HostToContainer", "None"]);
    propagation
        .when(propagation.str() == "Bidirectional" && !privileged)
        .forbidden("Bidirectional mount propagation is available only to privileged containers");
    let recursive = mount.optional("recursiveReadOnly").one_of(&["Disabled", "Enabled", "IfPossible"]);
    if matches!(recursive.str(), "Enabled" | "IfPossible") {
        recursive.when(!mount.bool_at("readOnly")).forbidden("may only be specified when readOnly is true");
        recursive
            .when(propagation.is_live() && propagation.str() != "None")
            .forbidden("may only be specified when mountPropagation is None or not specified");
    }
}
