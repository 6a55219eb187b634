//! What sandboxes, containers and images use. A figure that the kernel or the runtime does not give is `None`.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::api::{ContainerId, SandboxId};

/// The counters of one cgroup, or of the whole machine.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub cpu_user_nanos: Option<u64>,
    pub cpu_system_nanos: Option<u64>,
    pub throttling: Option<Throttling>,
    /// Page cache included.
    pub memory_bytes: u64,
    /// What is in use, less the inactive page cache.
    pub working_set_bytes: u64,
    pub rss_bytes: u64,
    pub cache_bytes: Option<u64>,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub oom_kills: Option<u64>,
    /// Processes and threads.
    pub tasks: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub cpu_pressure: Option<Pressure>,
    pub memory_pressure: Option<Pressure>,
    pub io_pressure: Option<Pressure>,
}

/// How often a CPU limit has held a cgroup back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_nanos: u64,
}

/// The kernel's pressure stall information for one resource.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Pressure {
    /// While at least one task waited.
    pub some: Stall,
    /// While every task did.
    pub full: Stall,
}

/// Time spent waiting: in all, and as a percentage of the last 10, 60 and 300 seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Stall {
    pub total_micros: u64,
    pub avg10: f64,
    pub avg60: f64,
    pub avg300: f64,
}

/// The space that a directory tree takes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub inodes: u64,
}

/// Measures a file or a tree, without following links or entering other file systems. What vanishes meanwhile is left
/// out, and a file with several names counts once. Blocks.
pub fn disk_usage(path: &Path) -> DiskUsage {
    let (mut usage, mut linked) = (DiskUsage::default(), HashSet::new());
    let Ok(top) = path.symlink_metadata() else { return usage };
    let mut count = |file: &fs::Metadata| {
        if file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()) {
            usage.bytes += file.blocks() * 512;
            usage.inodes += 1;
        }
    };
    count(&top);
    let mut pending = Vec::from_iter(top.is_dir().then(|| path.to_owned()));
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            // On an overlay, only directories have the device of the file system.
            let Some(file) = entry.metadata().ok().filter(|file| !file.is_dir() || file.dev() == top.dev()) else {
                continue;
            };
            count(&file);
            pending.extend(file.is_dir().then(|| entry.path()));
        }
    }
    usage
}

/// A ready sandbox and its running containers.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SandboxStats {
    pub id: SandboxId,
    pub pod_uid: String,
    /// That of the pod's cgroup.
    pub usage: Usage,
    /// A process in the sandbox's network namespace, whose `/proc/PID/net/dev` counts its traffic.
    pub network_pid: Option<u32>,
    pub containers: Vec<ContainerStats>,
}

/// A running container.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ContainerStats {
    pub id: ContainerId,
    pub name: String,
    pub usage: Usage,
    pub writable_layer: Option<DiskUsage>,
}

/// The file system that holds images.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ImageFilesystem {
    /// A path on it.
    pub path: PathBuf,
    /// What images take of it.
    pub used: DiskUsage,
}
