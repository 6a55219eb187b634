//! Control groups, version 1 and 2 alike: a cgroup is one directory in each hierarchy that the machine mounts.

mod devices;
mod root;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

pub use root::{check_controllers, establish_root, is_root_of, likely_roots, recorded_root, remove_root};

use crate::api::Resources;
use crate::error::{Context, Result, fail};
use crate::files::{self, configure};

const CPU_PERIOD_MICROS: u64 = 100_000;
/// How long killed processes may take to go.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// The leaf of the root that holds the shims.
pub const SHIMS: &str = "shims";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroup(pub Vec<Directory>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    pub path: PathBuf,
    /// The controllers of a version 1 hierarchy, or `name=NAME`; empty in the unified one.
    pub controllers: Vec<String>,
}

impl Cgroup {
    pub fn child(&self, name: &str) -> Self {
        let child = |dir: &Directory| Directory { path: dir.path.join(name), controllers: dir.controllers.clone() };
        Self(self.0.iter().map(child).collect())
    }

    pub fn parent(&self) -> Self {
        let mut parent = self.clone();
        for dir in &mut parent.0 {
            dir.path.pop();
        }
        parent
    }

    /// The directory in the version 1 hierarchy that has a controller.
    fn legacy(&self, controller: &str) -> Option<&Path> {
        self.0.iter().find(|dir| dir.controllers.iter().any(|name| name == controller)).map(|dir| &*dir.path)
    }

    pub fn unified(&self) -> Option<&Path> {
        self.0.iter().find(|dir| dir.controllers.is_empty()).map(|dir| &*dir.path)
    }

    /// Whether the controllers are in the unified hierarchy. Beside version 1 it only tracks processes.
    pub fn is_v2(&self) -> bool {
        self.legacy("memory").is_none()
    }

    pub fn create(&self) -> Result<()> {
        self.0.iter().try_for_each(|dir| match fs::create_dir(&dir.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made.context(format_args!("cannot create the cgroup {}", dir.path.display())),
        })
    }

    /// Lets children have limits. On version 2 this cgroup can then hold no process itself.
    pub fn delegate(&self) -> Result<()> {
        let Some(dir) = self.unified().filter(|_| self.is_v2()) else { return Ok(()) };
        let available = fs::read_to_string(dir.join("cgroup.controllers")).unwrap_or_default();
        let wanted = available.split_whitespace().filter(|name| ["cpu", "memory", "pids"].contains(name));
        configure(&dir.join("cgroup.subtree_control"), &wanted.map(|name| format!("+{name} ")).collect::<String>())
    }

    pub fn limit(&self, resources: &Resources) -> Result<()> {
        for Setting { controller, file, value, optional } in settings(resources, self.is_v2()) {
            let Some(dir) = self.legacy(controller).or(self.unified()) else {
                fail!("cannot set {file}: the {controller} cgroup controller is not mounted");
            };
            if !optional || dir.join(file).exists() {
                configure(&dir.join(file), &value)?;
            }
        }
        Ok(())
    }

    /// Makes running out of memory end all of a container's processes, where the kernel can.
    pub fn kill_together(&self) -> Result<()> {
        match self.unified().filter(|_| self.is_v2()) {
            Some(dir) => configure(&dir.join("memory.oom.group"), "1"),
            None => Ok(()),
        }
    }

    /// Denies every device but the harmless ones that all containers have.
    pub fn restrict_devices(&self) -> Result<()> {
        match (self.legacy("devices"), self.unified()) {
            (Some(dir), _) => devices::restrict_v1(dir),
            (None, Some(dir)) => devices::restrict_v2(dir),
            (None, None) => fail!("cannot restrict devices: the devices cgroup controller is not mounted"),
        }
    }

    /// Moves the calling thread, which must be its process's only one, in the version 1 hierarchies.
    /// Moving a whole process through `cgroup.procs` would wait milliseconds for an RCU grace period.
    pub fn enter_legacy(&self) -> Result<()> {
        let mut legacy = self.0.iter().filter(|dir| !dir.controllers.is_empty());
        legacy.try_for_each(|dir| configure(&dir.path.join("tasks"), "0"))
    }

    /// Whether the kernel has killed a process here for want of memory.
    pub fn ran_out_of_memory(&self) -> bool {
        let legacy = self.legacy("memory").map(|dir| dir.join("memory.oom_control"));
        let file = legacy.or_else(|| Some(self.unified()?.join("memory.events")));
        let counters = file.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        counters.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    /// Sends SIGKILL to every process here and below.
    pub fn kill(&self) {
        self.0.iter().for_each(|dir| kill_tree(&dir.path));
    }

    /// Removes the cgroup and those below it, killing what is in them. It may be gone already.
    pub fn destroy(&self) -> Result<()> {
        let deadline = Instant::now() + KILL_TIMEOUT;
        for dir in &self.0 {
            while let Err(error) = remove_tree(&dir.path) {
                if error.kind() != ErrorKind::ResourceBusy || Instant::now() > deadline {
                    return Err(error).context(format_args!("cannot remove the cgroup {}", dir.path.display()));
                }
                kill_tree(&dir.path);
                // Version 1 has no way to wait for a cgroup to empty.
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }
}

fn kill_tree(dir: &Path) {
    if files::set(&dir.join("cgroup.kill"), "1").is_ok() {
        return;
    }
    let members = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
        let _ = rustix::process::kill_process(pid, Signal::KILL);
    }
    files::subdirectories(dir).iter().for_each(|child| kill_tree(child));
}

fn remove_tree(dir: &Path) -> std::io::Result<()> {
    let remove = || match fs::remove_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed,
    };
    remove().or_else(|_| {
        files::subdirectories(dir).iter().try_for_each(|child| remove_tree(child))?;
        remove()
    })
}

struct Setting {
    controller: &'static str,
    file: &'static str,
    value: String,
    /// The file is absent when the kernel does not account for swap.
    optional: bool,
}

fn settings(resources: &Resources, v2: bool) -> Vec<Setting> {
    let mut settings = Vec::new();
    let mut set = |file: &'static str, value: String| {
        let controller = file.split('.').next().unwrap_or(file);
        settings.push(Setting { controller, file, value, optional: file.contains("sw") });
    };
    match resources.cpu_shares.map(|shares| shares.clamp(2, 262_144)) {
        Some(shares) if v2 => set("cpu.weight", cpu_weight(shares).to_string()),
        Some(shares) => set("cpu.shares", shares.to_string()),
        None => {}
    }
    // The kernel's least quota is a millisecond.
    match resources.cpu_quota_micros.map(|quota| quota.max(1_000)) {
        Some(quota) if v2 => set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
        Some(quota) => set("cpu.cfs_quota_us", quota.to_string()),
        None => {}
    }
    match resources.memory_limit_bytes {
        Some(limit) if v2 => {
            set("memory.max", limit.to_string());
            set("memory.swap.max", "0".into());
        }
        Some(limit) => {
            set("memory.limit_in_bytes", limit.to_string());
            set("memory.memsw.limit_in_bytes", limit.to_string());
        }
        None => {}
    }
    settings
}

/// The curve, quadratic in the logarithms, that maps the least, default and greatest shares (2, 1,024 and 262,144)
/// to the least, default and greatest weights (1, 100 and 10,000).
fn cpu_weight(shares: u64) -> u64 {
    let log = (shares as f64).log2();
    let exponent = (log - 1.0) * (log + 126.0) / 612.0;
    (10f64.powf(exponent) - 1e-9).ceil() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_map_to_weights() {
        assert_eq!([2, 102, 1024, 2048, 262_144].map(cpu_weight), [1, 17, 100, 174, 10_000]);
    }

    #[test]
    fn each_version_has_its_files() {
        let resources = Resources {
            cpu_shares: Some(1024),
            cpu_quota_micros: Some(100),
            memory_limit_bytes: Some(4096),
            ..Default::default()
        };
        let written = |v2| {
            let lines = settings(&resources, v2).into_iter().map(|s| format!("{}={}", s.file, s.value));
            lines.collect::<Vec<_>>().join(", ")
        };
        assert_eq!(written(true), "cpu.weight=100, cpu.max=1000 100000, memory.max=4096, memory.swap.max=0");
        assert_eq!(
            written(false),
            "cpu.shares=1024, cpu.cfs_quota_us=1000, memory.limit_in_bytes=4096, memory.memsw.limit_in_bytes=4096"
        );
    }
}
