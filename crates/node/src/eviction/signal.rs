//! The things that a node can run out of, and how much of each is left.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use keelson_runtime::{PodCgroups, machine_usage};

use crate::machine::Machine;

/// In the order in which shortages are dealt with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    NodeBytes,
    NodeInodes,
    ImageBytes,
    ImageInodes,
    Pids,
}

/// A condition of the Node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Memory,
    Disk,
    Pid,
}

impl Signal {
    const ALL: [Self; 6] =
        [Self::Memory, Self::NodeBytes, Self::NodeInodes, Self::ImageBytes, Self::ImageInodes, Self::Pids];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::NodeBytes => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageBytes => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
            Self::Pids => "pid.available",
        }
    }

    pub fn named(name: &str) -> Result<Self, String> {
        let unknown =
            || format!("unsupported eviction signal {name:?}; choose {}", Self::ALL.map(Self::name).join(", "));
        Self::ALL.into_iter().find(|signal| signal.name() == name).ok_or_else(unknown)
    }

    /// The name of what is short, in messages and in requests.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::NodeBytes | Self::ImageBytes => "ephemeral-storage",
            Self::NodeInodes | Self::ImageInodes => "inodes",
            Self::Pids => "pids",
        }
    }

    pub fn is_in_bytes(self) -> bool {
        matches!(self, Self::Memory | Self::NodeBytes | Self::ImageBytes)
    }

    pub fn pressure(self) -> Pressure {
        match self {
            Self::Memory => Pressure::Memory,
            Self::Pids => Pressure::Pid,
            _ => Pressure::Disk,
        }
    }
}

impl Pressure {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::Pid];

    /// The type of its condition.
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::Pid => "PIDPressure",
        }
    }

    /// How reasons end, and the message, for when the condition holds or does not.
    pub fn wording(self, holds: bool) -> (&'static str, &'static str) {
        match (self, holds) {
            (Self::Memory, true) => ("HasInsufficientMemory", "kubelet has insufficient memory available"),
            (Self::Memory, false) => ("HasSufficientMemory", "kubelet has sufficient memory available"),
            (Self::Disk, true) => ("HasDiskPressure", "kubelet has disk pressure"),
            (Self::Disk, false) => ("HasNoDiskPressure", "kubelet has no disk pressure"),
            (Self::Pid, true) => ("HasInsufficientPID", "kubelet has insufficient PID available"),
            (Self::Pid, false) => ("HasSufficientPID", "kubelet has sufficient PID available"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Level {
    pub available: i64,
    pub capacity: i64,
}

/// A signal that cannot be read is absent.
pub type Levels = BTreeMap<Signal, Level>;

/// Where the levels are read from.
#[derive(Clone)]
pub struct Gauges {
    memory: i64,
    pods_memory: i64,
    max_pids: i64,
    pods_dir: PathBuf,
    /// Unknown until the runtime has answered.
    pub images_dir: Option<PathBuf>,
}

impl Gauges {
    pub fn new(machine: &Machine, pods_dir: &Path) -> Self {
        let (memory, pods_memory) = (machine.capacity.memory, machine.unreserved.memory);
        Self { memory, pods_memory, max_pids: machine.max_pids, pods_dir: pods_dir.to_owned(), images_dir: None }
    }

    /// Blocks.
    pub fn read(&self, cgroups: &PodCgroups) -> Levels {
        let mut levels = Levels::new();
        let left =
            |capacity: i64, used: u64| Level { available: capacity.saturating_sub_unsigned(used).max(0), capacity };
        if let Ok(machine) = machine_usage() {
            let whole = left(self.memory, machine.working_set_bytes);
            // Pods can run out of their share while the machine has more.
            let pods = (self.pods_memory < self.memory).then(|| cgroups.total_usage()).flatten();
            let pods = pods.map_or(i64::MAX, |usage| left(self.pods_memory, usage.working_set_bytes).available);
            levels.insert(Signal::Memory, Level { available: whole.available.min(pods), ..whole });
            levels.extend(machine.tasks.map(|tasks| (Signal::Pids, left(self.max_pids, tasks))));
        }
        let disks = [
            (Some(&self.pods_dir), Signal::NodeBytes, Signal::NodeInodes),
            (self.images_dir.as_ref(), Signal::ImageBytes, Signal::ImageInodes),
        ];
        for (dir, bytes, inodes) in disks {
            let Some(disk) = dir.and_then(|dir| rustix::fs::statvfs(dir).ok()) else { continue };
            let level =
                |available: u64, capacity: u64| Level { available: available as i64, capacity: capacity as i64 };
            levels.insert(bytes, level(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize));
            levels.insert(inodes, level(disk.f_ffree, disk.f_files));
        }
        // Some file systems make inodes as they need them, and count none.
        levels.retain(|_, level| level.capacity > 0);
        levels
    }

    /// Whether images and writable layers are on another file system than logs and volumes.
    pub fn has_image_disk(&self) -> bool {
        let device = |dir: &Path| rustix::fs::stat(dir).ok().map(|stat| stat.st_dev);
        self.images_dir.as_deref().and_then(device).is_some_and(|images| Some(images) != device(&self.pods_dir))
    }
}
