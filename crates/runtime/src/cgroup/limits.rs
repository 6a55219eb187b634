//! Writes resource limits to a cgroup's files, which each version names differently.

use std::fs;
use std::path::Path;

use super::Cgroup;
use crate::api::Resources;
use crate::error::{Result, fail};
use crate::files::{self, configure};

pub const CPU_PERIOD_MICROS: u64 = 100_000;
const LEGACY_QUOTA: &str = "cpu.cfs_quota_us";
const LEGACY_MEMORY: &str = "memory.limit_in_bytes";

impl Cgroup {
    /// Sets or changes the limits that `resources` names, and leaves the others as they are.
    pub fn limit(&self, resources: &Resources) -> Result<()> {
        let mut settings = settings(resources, self.is_v2());
        // On version 1 the limit on memory and swap together may at no time be below that on memory.
        let current =
            self.legacy("memory").and_then(|dir| fs::read_to_string(dir.join(LEGACY_MEMORY)).ok()?.trim().parse().ok());
        if current.is_some() && resources.memory_limit_bytes > current {
            settings.reverse();
        }
        for Setting { file, value } in settings {
            let controller = file.split('.').next().unwrap_or_default();
            let dir = self.legacy(controller).or(self.unified().filter(|_| self.is_v2()));
            // Not every kernel accounts for swap or huge pages.
            let is_optional = controller == "hugetlb" || file.contains("sw");
            if is_optional && !dir.is_some_and(|dir| dir.join(&file).exists()) {
                continue;
            }
            let Some(dir) = dir else { fail!("cannot set {file}: the {controller} cgroup controller is not mounted") };
            let path = dir.join(&file);
            if files::set(&path, &value).is_err() {
                if file == LEGACY_QUOTA {
                    lift_idle_quotas(dir);
                }
                configure(&path, &value)?;
            }
        }
        Ok(())
    }
}

/// Version 1 refuses a quota below that of a child, even one whose container has exited.
fn lift_idle_quotas(dir: &Path) {
    let is_idle = |child: &Path| fs::read(child.join("tasks")).is_ok_and(|tasks| tasks.is_empty());
    for child in files::subdirectories(dir).iter().filter(|child| is_idle(child)) {
        // If the child is still in the way, the parent's write says so.
        let _ = files::set(&child.join(LEGACY_QUOTA), "-1");
    }
}

struct Setting {
    file: String,
    value: String,
}

fn settings(resources: &Resources, v2: bool) -> Vec<Setting> {
    let mut settings = Vec::new();
    let mut set = |file: &str, value: String| settings.push(Setting { file: file.to_owned(), value });
    match resources.cpu_shares.map(|shares| shares.clamp(2, 262_144)) {
        Some(shares) if v2 => set("cpu.weight", cpu_weight(shares).to_string()),
        Some(shares) => set("cpu.shares", shares.to_string()),
        None => {}
    }
    // The kernel's least quota is a millisecond.
    match resources.cpu_quota_micros.map(|quota| quota.max(1_000)) {
        Some(quota) if v2 => set("cpu.max", format!("{quota} {CPU_PERIOD_MICROS}")),
        Some(quota) => set(LEGACY_QUOTA, quota.to_string()),
        None => {}
    }
    match resources.memory_limit_bytes {
        Some(limit) if v2 => {
            set("memory.max", limit.to_string());
            set("memory.swap.max", "0".into());
        }
        Some(limit) => {
            set(LEGACY_MEMORY, limit.to_string());
            set("memory.memsw.limit_in_bytes", limit.to_string());
        }
        None => {}
    }
    if let Some(limit) = resources.pids_limit {
        // The kernel refuses a limit above the most process ids that it can ever have.
        set("pids.max", limit.min(1 << 22).to_string());
    }
    for (&page_bytes, limit) in &resources.hugepage_limits {
        let (size, name) = (page_size_name(page_bytes), if v2 { "max" } else { "limit_in_bytes" });
        set(&format!("hugetlb.{size}.{name}"), limit.to_string());
        // A limit on reservations fails `mmap`, where one on faults alone sends SIGBUS.
        set(&format!("hugetlb.{size}.rsvd.{name}"), limit.to_string());
    }
    if v2 {
        resources.unified.iter().for_each(|(file, value)| set(file, value.clone()));
    }
    settings
}

/// A page size as the kernel's file names spell it, such as `2MB`.
pub fn page_size_name(bytes: u64) -> String {
    match bytes {
        0x4000_0000.. => format!("{}GB", bytes >> 30),
        0x10_0000.. => format!("{}MB", bytes >> 20),
        _ => format!("{}KB", bytes >> 10),
    }
}

/// The curve, quadratic in the logarithms, that maps the least, default and greatest shares (2, 1,024 and 262,144)
/// to the least, default and greatest weights (1, 100 and 10,000).
pub fn cpu_weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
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
            pids_limit: Some(9),
            hugepage_limits: [(2 << 20, 0)].into(),
            unified: [("memory.low".to_owned(), "7".to_owned())].into(),
        };
        let written = |v2| {
            let lines = settings(&resources, v2).into_iter().map(|s| format!("{}={}", s.file, s.value));
            lines.collect::<Vec<_>>().join(", ")
        };
        assert_eq!(
            written(true),
            "cpu.weight=100, cpu.max=1000 100000, memory.max=4096, memory.swap.max=0, pids.max=9, hugetlb.2MB.max=0, \
             hugetlb.2MB.rsvd.max=0, memory.low=7"
        );
        assert_eq!(
            written(false),
            "cpu.shares=1024, cpu.cfs_quota_us=1000, memory.limit_in_bytes=4096, memory.memsw.limit_in_bytes=4096, \
             pids.max=9, hugetlb.2MB.limit_in_bytes=0, hugetlb.2MB.rsvd.limit_in_bytes=0"
        );
    }
}
