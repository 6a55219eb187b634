//! Describes a container to an outside OCI runtime. The shim adds the root and any PID namespace to join.

use std::path::{Path, PathBuf};

use rustix::process::Pid;
use serde_json::{Value, json};

use crate::api::SandboxConfig;
use crate::cgroup::Cgroup;
use crate::error::{Result, fail};
use crate::files;
use crate::spec::{Filesystem, Process, Spec};

const OCI_VERSION: &str = "1.0.2";
const UNIFIED_MOUNT: &str = "/sys/fs/cgroup";

/// The contents of `config.json`. It names no limits, so the runtime leaves those of the cgroup as they are.
pub fn config(spec: &Spec, privileged: bool, pod: &SandboxConfig, shim: Pid) -> Result<Value> {
    let filesystem = &spec.filesystem;
    let root_is_sealed = filesystem.sealed.iter().any(|path| path == Path::new("/"));
    let sealed = filesystem.sealed.iter().filter(|path| *path != Path::new("/"));
    let mut config = json!({
        "ociVersion": OCI_VERSION,
        "process": process(&spec.process, spec.tty),
        "root": {"readonly": root_is_sealed},
        "mounts": mounts(filesystem),
        "linux": {
            "namespaces": namespaces(spec, pod, shim),
            "cgroupsPath": cgroup_path(&spec.cgroup)?,
            // The runtime adds the devices that every container has.
            "resources": {"devices": [{"allow": privileged, "access": "rwm"}]},
            "devices": devices(filesystem),
            "rootfsPropagation": if filesystem.mounts.iter().any(|point| point.shared) { "rshared" } else { "rslave" },
            "readonlyPaths": sealed.chain(&filesystem.read_only_paths).collect::<Vec<_>>(),
            "maskedPaths": filesystem.masked_paths,
            "seccomp": spec.process.seccomp.as_ref().map(|filter| &filter.profile),
            "mountLabel": filesystem.label,
        },
    });
    for section in ["process", "linux"] {
        config[section].as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    }
    Ok(config)
}

fn process(process: &Process, tty: bool) -> Value {
    let capabilities = &process.capabilities;
    json!({
        "terminal": tty,
        "args": process.args,
        "env": process.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
        "cwd": process.working_dir,
        "user": {"uid": process.user.uid, "gid": process.user.gid, "additionalGids": process.user.groups},
        "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
        "noNewPrivileges": process.no_new_privileges,
        "oomScoreAdj": process.oom_score_adj.max(lowest_oom_score()),
        "apparmorProfile": process.app_armor,
        "selinuxLabel": process.se_linux,
    })
}

/// Without `CAP_SYS_RESOURCE` a score cannot go below the node's own, and a runtime fails if it is asked to.
fn lowest_oom_score() -> i32 {
    let may_lower =
        |sets: rustix::thread::CapabilitySets| sets.effective.contains(rustix::thread::CapabilitySet::SYS_RESOURCE);
    if rustix::thread::capabilities(None).is_ok_and(may_lower) {
        return -1000;
    }
    std::fs::read_to_string("/proc/self/oom_score_adj").ok().and_then(|own| own.trim().parse().ok()).unwrap_or(0)
}

fn mounts(filesystem: &Filesystem) -> Vec<Value> {
    let mounts = filesystem.mounts.iter().map(|point| {
        let propagation = match (point.shared, point.follows_host) {
            (true, _) => Some("rshared"),
            (false, true) => Some("rslave"),
            (false, false) => (point.kind == "bind").then_some("rprivate"),
        };
        let options: Vec<_> = point.options.split(',').chain(propagation).collect();
        json!({"type": point.kind, "source": point.source, "destination": point.target, "options": options})
    });
    mounts.collect()
}

fn devices(filesystem: &Filesystem) -> Vec<Value> {
    let devices = filesystem.devices.iter().flatten().map(|device| {
        json!({
            "path": device.path,
            "type": if device.block { "b" } else { "c" },
            "major": rustix::fs::major(device.number),
            "minor": rustix::fs::minor(device.number),
            "fileMode": device.mode,
            "gid": device.gid,
        })
    });
    devices.collect()
}

fn namespaces(spec: &Spec, pod: &SandboxConfig, shim: Pid) -> Vec<Value> {
    let own = [("mount", true), ("pid", spec.own_pid_namespace), ("cgroup", spec.own_cgroup_namespace)];
    let own = own.into_iter().filter(|(_, wanted)| *wanted).map(|(kind, _)| json!({"type": kind}));
    let shared = [("network", "net", pod.host_network), ("uts", "uts", pod.host_network), ("ipc", "ipc", pod.host_ipc)];
    let shared = shared.into_iter().filter(|(.., is_hosts)| !is_hosts);
    let path = |file| format!("/proc/{}/ns/{file}", shim.as_raw_pid());
    own.chain(shared.map(|(kind, file, _)| json!({"type": kind, "path": path(file)}))).collect()
}

/// On version 1 the path differs between hierarchies, so it is given from the pod's cgroup, where the runtime is run.
fn cgroup_path(cgroup: &Cgroup) -> Result<PathBuf> {
    match cgroup.0.first().map(|dir| (&dir.path, dir.path.strip_prefix(UNIFIED_MOUNT))) {
        Some((path, _)) if !cgroup.is_v2() => Ok(files::file_name(path).into()),
        Some((_, Ok(below))) => Ok(Path::new("/").join(below)),
        _ => fail!("an outside runtime needs the cgroup file system mounted at {UNIFIED_MOUNT}"),
    }
}
