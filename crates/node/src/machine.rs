//! What this machine has, and how it describes itself.

use std::fs;
use std::path::Path;

use keelson_primitives::{GIT_VERSION, Quantity};
use keelson_rules::Resources;
use serde_json::{Value, json};

use crate::Config;
use crate::eviction::Signal;

pub const OPERATING_SYSTEM: &str = "linux";

pub struct Machine {
    pub capacity: Resources,
    /// What all pods together are limited to: the capacity, less reservations and the memory in huge pages.
    pub unreserved: Resources,
    /// What pods may request: that, less the hard eviction thresholds.
    pub allocatable: Resources,
    /// The sizes of huge page that the kernel knows, in bytes.
    pub page_sizes: Vec<u64>,
    /// The most processes and threads that can exist.
    pub max_pids: i64,
    /// Whether the `MemoryQoS` gate is on, and the machine has the cgroup v2 that it needs.
    pub memory_qos: bool,
}

impl Machine {
    /// Fails if the settings contradict each other, or ask for more than there is.
    pub fn measure(pods_dir: &Path, config: &Config) -> Result<Self, String> {
        let wants_memory_qos = config.gates.enabled("MemoryQoS");
        config.resources.check(wants_memory_qos)?;
        config.eviction.check()?;
        let memory_qos = wants_memory_qos && Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
        if wants_memory_qos && !memory_qos {
            tracing::warn!("MemoryQoS has no effect, since this machine does not use cgroup v2");
        }

        let unknown = |error| format!("cannot measure this machine's capacity: {error}");
        let (system, disk) = (rustix::system::sysinfo(), rustix::fs::statvfs(pods_dir).map_err(unknown)?);
        let mut capacity = Resources::default();
        capacity.milli_cpu = i64::from(rustix::thread::sched_getaffinity(None).map_err(unknown)?.count()) * 1000;
        capacity.memory = system.totalram as i64 * i64::from(system.mem_unit);
        capacity.ephemeral_storage = (disk.f_blocks * disk.f_frsize) as i64;
        capacity.pods = config.max_pods.into();
        let pools = hugepage_pools();
        pools.iter().for_each(|&(size, pages)| capacity.set(&hugepages_name(size), size as i64 * pages));
        let (unreserved, allocatable) = share_out(&capacity, config)?;

        let limits = ["pid_max", "threads-max"].map(|name| read_number(&Path::new("/proc/sys/kernel").join(name)));
        let max_pids = limits.into_iter().flatten().min().unwrap_or(i64::MAX);
        if config.resources.reserved().pids >= max_pids {
            return Err(format!("the reservations leave pods none of this machine's {max_pids} process ids"));
        }
        let page_sizes = pools.iter().map(|pool| pool.0).collect();
        Ok(Self { capacity, unreserved, allocatable, page_sizes, max_pids, memory_qos })
    }

    /// Amounts of this machine's resources as a resource list, in canonical form.
    pub fn resource_list(&self, amounts: &Resources) -> Value {
        let mut list = json!({
            "cpu": Quantity::from_milli(amounts.milli_cpu),
            "memory": Quantity::from_bytes(amounts.memory),
            "ephemeral-storage": Quantity::from_bytes(amounts.ephemeral_storage),
            "pods": Quantity::from_value(amounts.pods),
        });
        for name in self.page_sizes.iter().copied().map(hugepages_name) {
            list[&name] = Quantity::from_bytes(amounts.get(&name)).into();
        }
        list
    }

    #[cfg(test)]
    pub fn example() -> Self {
        let capacity: Resources = serde_json::from_value(json!({"cpu": "4", "memory": "8Gi"})).unwrap();
        let (unreserved, allocatable, page_sizes) = (capacity.clone(), capacity.clone(), vec![2 << 20, 1 << 30]);
        Self { capacity, unreserved, allocatable, page_sizes, max_pids: 1000, memory_qos: false }
    }
}

/// What is unreserved of `capacity`, and what is allocatable.
fn share_out(capacity: &Resources, config: &Config) -> Result<(Resources, Resources), String> {
    let mut unreserved = capacity.clone();
    unreserved.subtract(&config.resources.reserved().amounts);
    unreserved.memory = capacity.other().fold(unreserved.memory, |left, (_, pool)| left.saturating_sub(pool));
    let mut allocatable = unreserved.clone();
    for signal in [Signal::Memory, Signal::NodeBytes] {
        let name = signal.resource();
        allocatable.set(name, unreserved.get(name).saturating_sub(config.eviction.margin(signal, capacity.get(name))));
    }
    let overdrawn = allocatable.iter().find(|(_, amount)| *amount < 0).map(|(name, _)| name.to_owned());
    match overdrawn {
        Some(name) => Err(format!("the reservations and the hard eviction threshold exceed this machine's {name}")),
        None => Ok((unreserved, allocatable)),
    }
}

/// The name of the resource for pages of this many bytes.
pub fn hugepages_name(page_bytes: u64) -> String {
    format!("hugepages-{}", Quantity::from_bytes(page_bytes as i64))
}

/// Each size of huge page in bytes, with the number of such pages that the kernel has set aside.
fn hugepage_pools() -> Vec<(u64, i64)> {
    let pools = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten().filter_map(|entry| {
        let size: u64 = entry.file_name().to_str()?.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some((size * 1024, read_number(&entry.path().join("nr_hugepages"))?))
    });
    pools.collect()
}

fn read_number(path: &Path) -> Option<i64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The processor architecture, as Go names it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

/// A Node's `status.nodeInfo`.
pub fn node_info(runtime: &str, runtime_version: &str) -> Value {
    let read = |path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let release = read("/etc/os-release");
    let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Unknown");
    json!({
        "architecture": architecture(),
        "bootID": read("/proc/sys/kernel/random/boot_id"),
        "containerRuntimeVersion": format!("{runtime}://{runtime_version}"),
        "kernelVersion": rustix::system::uname().release().to_string_lossy(),
        "kubeProxyVersion": "",
        "kubeletVersion": GIT_VERSION,
        "machineID": read("/etc/machine-id"),
        "operatingSystem": OPERATING_SYSTEM,
        "osImage": os_image.trim_matches('"'),
        "systemUUID": read("/sys/class/dmi/id/product_uuid"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_pages_and_thresholds_are_not_allocatable() {
        let list = |value| serde_json::from_value::<Resources>(value).unwrap();
        let capacity =
            list(json!({"cpu": "2", "memory": "1000Mi", "hugepages-2Mi": "10Mi", "ephemeral-storage": "100"}));
        let mut config = Config::new("node", "", [10, 0, 0, 1]);
        config.resources.kube_reserved = "cpu=100m,memory=200Mi".parse().unwrap();
        config.resources.system_reserved = "cpu=400m".parse().unwrap();
        let (unreserved, allocatable) = share_out(&capacity, &config).unwrap();
        assert_eq!(unreserved.memory, 790 << 20);
        let expected = json!({"cpu": "1500m", "memory": "690Mi", "hugepages-2Mi": "10Mi", "ephemeral-storage": "90"});
        assert_eq!(allocatable, list(expected));
        config.resources.system_reserved = "cpu=2".parse().unwrap();
        assert!(share_out(&capacity, &config).unwrap_err().ends_with("this machine's cpu"));
    }
}
