//! What a container's file system is made of.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags};
use serde::{Deserialize, Serialize};

use super::{Surroundings, selinux};
use crate::api::{ContainerConfig, Mount, Propagation};
use crate::cgroup::Cgroup;
use crate::error::{Context, Result, fail};

/// The directory, in a sandbox's, that its containers see as `/dev/shm`.
pub const SHM_DIR: &str = "shm";
const CGROUP_VIEW: &str = "/sys/fs/cgroup";

/// The paths that upstream's kubelet has runtimes hide or protect.
const MASKED: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filesystem {
    /// From the top down.
    pub layers: Vec<PathBuf>,
    /// Parents come before what is mounted inside them.
    pub mounts: Vec<MountPoint>,
    /// Beyond the standard ones; `None` if a volume supplies `/dev`, which is then left as it is.
    pub devices: Option<Vec<Device>>,
    /// Mounts that become read-only once everything is mounted inside them.
    pub sealed: Vec<PathBuf>,
    pub read_only_paths: Vec<PathBuf>,
    pub masked_paths: Vec<PathBuf>,
    /// The SELinux label of the files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MountPoint {
    /// A file system type, or `bind`.
    pub kind: String,
    pub source: PathBuf,
    pub target: PathBuf,
    /// Separated by commas.
    pub options: String,
    /// Whether the host's later mounts below the source appear.
    pub follows_host: bool,
    /// Whether the container's mounts below the target appear on the host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// Whether owners are shifted into the pod's user namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub id_mapped: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Device {
    pub path: PathBuf,
    pub block: bool,
    pub number: u64,
    pub mode: u32,
    pub gid: u32,
}

impl Filesystem {
    pub(super) fn new(
        config: &ContainerConfig,
        layers: Vec<PathBuf>,
        label: Option<String>,
        place: &Surroundings,
    ) -> Result<Self> {
        let security = &config.security;
        let users = place.sandbox.user_namespace;
        let volumes = config.mounts.iter().map(|mount| volume(mount, label.as_deref(), place));
        let mut volumes = volumes.collect::<Result<Vec<_>>>()?;
        volumes.sort_by_key(|volume| volume.target.components().count());
        let covered = |path: &Path| volumes.iter().any(|volume| path.starts_with(&volume.target));
        let sys_access = if security.privileged { "rw" } else { "ro" };
        let shm = if place.sandbox.host_ipc { "/dev/shm".into() } else { place.sandbox_dir.join(SHM_DIR) };
        let hostname = place.sandbox_dir.join("hostname");
        if let Some(label) = &label {
            [&hostname]
                .into_iter()
                .chain((!place.sandbox.host_ipc).then_some(&shm))
                .try_for_each(|path| selinux::relabel(path, label))?;
        }
        let of_pod = |point| MountPoint { id_mapped: users.is_some(), ..point };
        let terminal_group = 5 + users.map_or(0, |range| range.first);
        let mut mounts = vec![
            special("proc", "/proc", "nosuid,noexec,nodev"),
            special("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
            special(
                "devpts",
                "/dev/pts",
                &format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid={terminal_group}"),
            ),
            special("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
            of_pod(bind(&shm, "/dev/shm".as_ref(), "rbind,nosuid,noexec,nodev")),
            special("sysfs", "/sys", &format!("nosuid,noexec,nodev,{sys_access}")),
        ];
        mounts.extend(cgroup_view(&place.cgroup, sys_access));
        let hostname_options = if security.read_only_root { "bind,ro" } else { "bind" };
        mounts.push(of_pod(bind(&hostname, "/etc/hostname".as_ref(), hostname_options)));
        mounts.retain(|mount| !covered(&mount.target));

        let mut filesystem = Self { layers, label, ..Self::default() };
        if !covered("/dev".as_ref()) {
            let mut devices = Vec::new();
            if security.privileged {
                host_devices("/dev".as_ref(), &mut devices);
                devices.retain(|device| !covered(&device.path));
            }
            filesystem.devices = Some(devices);
        }
        if !security.privileged && !covered(CGROUP_VIEW.as_ref()) {
            filesystem.sealed.push(CGROUP_VIEW.into());
        }
        if security.read_only_root {
            filesystem.sealed.push("/".into());
        }
        if !security.privileged && !security.unmasked_proc {
            filesystem.read_only_paths = read_only_paths();
            filesystem.masked_paths = masked_paths();
        }
        filesystem.mounts = mounts.into_iter().chain(volumes).collect();
        Ok(filesystem)
    }
}

/// What a container cannot see unless it is privileged or its `/proc` is unmasked.
pub fn masked_paths() -> Vec<PathBuf> {
    MASKED.split(' ').map(PathBuf::from).chain(thermal_counters()).collect()
}

/// What such a container cannot write.
pub fn read_only_paths() -> Vec<PathBuf> {
    READ_ONLY.split(' ').map(PathBuf::from).collect()
}

fn special(kind: &str, target: &str, options: &str) -> MountPoint {
    MountPoint { kind: kind.into(), ..bind(kind.as_ref(), target.as_ref(), options) }
}

fn bind(source: &Path, target: &Path, options: &str) -> MountPoint {
    let (source, target) = (source.to_owned(), target.to_owned());
    MountPoint { kind: "bind".into(), source, target, options: options.into(), ..Default::default() }
}

fn volume(mount: &Mount, label: Option<&str>, place: &Surroundings) -> Result<MountPoint> {
    let mut target = PathBuf::from("/");
    for component in mount.container_path.components() {
        match component {
            Component::Normal(name) => target.push(name),
            Component::ParentDir => drop(target.pop()),
            _ => {}
        }
    }
    if target == Path::new("/") || target.starts_with("/proc") {
        fail!("cannot mount a volume at {}", target.display());
    }
    let step = format!("cannot mount {} at {}", mount.host_path.display(), target.display());
    let source = mount.host_path.canonicalize().context(&step)?;
    let options = match (mount.read_only, mount.recursive_read_only) {
        (true, true) if mount.propagation == Propagation::Private => "rbind,ro,rro",
        (_, true) => fail!("{step}: a recursive read-only mount must be read-only, and without propagation"),
        (true, false) => "rbind,ro",
        (false, false) => "rbind",
    };
    let shared = mount.propagation == Propagation::Bidirectional;
    if shared && !is_on_shared_mount(&source).context(&step)? {
        fail!("{step}: it is not a shared mount, which Bidirectional propagation needs; see `mount --make-rshared`");
    }
    if let Some(label) = label.filter(|_| mount.relabel) {
        selinux::relabel(&source, label)?;
    }
    Ok(MountPoint {
        follows_host: mount.propagation != Propagation::Private,
        shared,
        id_mapped: place.sandbox.user_namespace.is_some(),
        ..bind(&source, &target, options)
    })
}

fn is_on_shared_mount(path: &Path) -> std::io::Result<bool> {
    let id = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
    let (mounts, prefix) = (fs::read("/proc/thread-self/mountinfo")?, format!("{id} "));
    Ok(String::from_utf8_lossy(&mounts).lines().any(|line| line.starts_with(&prefix) && line.contains(" shared:")))
}

/// Shows the container its own cgroup, where language runtimes look for their limits.
fn cgroup_view(cgroup: &Cgroup, access: &str) -> Vec<MountPoint> {
    let options = format!("nosuid,noexec,nodev,{access}");
    // Mounting it afresh from the host's cgroup namespace would reset the host's options, such as `nsdelegate`.
    if cgroup.is_v2() && access == "rw" {
        return vec![bind(CGROUP_VIEW.as_ref(), CGROUP_VIEW.as_ref(), &format!("bind,{options}"))];
    } else if cgroup.is_v2() {
        return vec![special("cgroup2", CGROUP_VIEW, &options)];
    }
    let mut view = vec![special("tmpfs", CGROUP_VIEW, "nosuid,noexec,nodev,mode=755")];
    for dir in &cgroup.0 {
        // Controllers that share a hierarchy appear under their joint name and under each one's own.
        let joint = (dir.controllers.len() > 1).then(|| dir.controllers.join(","));
        for name in joint.iter().chain(&dir.controllers) {
            let target = Path::new(CGROUP_VIEW).join(name.trim_start_matches("name="));
            view.push(bind(&dir.path, &target, &format!("bind,{options}")));
        }
    }
    view
}

/// They leak what other workloads on a processor are doing.
fn thermal_counters() -> impl Iterator<Item = PathBuf> {
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    cpus.map(|cpu| cpu.path().join("thermal_throttle")).filter(|path| path.exists())
}

fn host_devices(dir: &Path, devices: &mut Vec<Device>) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let (path, Ok(file)) = (entry.path(), entry.metadata()) else { continue };
        let block = file.file_type().is_block_device();
        if ["/dev/pts", "/dev/ptmx", "/dev/shm", "/dev/mqueue", "/dev/console"].iter().any(|own| path == Path::new(own))
        {
            continue;
        }
        if file.is_dir() {
            host_devices(&path, devices);
        } else if block || file.file_type().is_char_device() {
            devices.push(Device { path, block, number: file.rdev(), mode: file.mode() & 0o777, gid: file.gid() });
        }
    }
}
