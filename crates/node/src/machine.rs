//! What this machine has, and how it describes itself.

use std::fs;
use std::io;
use std::path::Path;

use keelson_primitives::{GIT_VERSION, Quantity, VERSION};
use keelson_rules::Resources;
use serde_json::{Value, json};

pub const OPERATING_SYSTEM: &str = "linux";

pub struct Machine {
    /// Nothing is reserved, so all of it is allocatable.
    pub capacity: Resources,
}

impl Machine {
    pub fn measure(pods_dir: &Path, max_pods: u32) -> io::Result<Self> {
        let (system, disk) = (rustix::system::sysinfo(), rustix::fs::statvfs(pods_dir)?);
        let mut capacity = Resources::default();
        capacity.milli_cpu = i64::from(rustix::thread::sched_getaffinity(None)?.count()) * 1000;
        capacity.memory = system.totalram as i64 * i64::from(system.mem_unit);
        capacity.ephemeral_storage = (disk.f_blocks * disk.f_frsize) as i64;
        capacity.pods = max_pods.into();
        Ok(Self { capacity })
    }

    /// The capacity as a resource list, in canonical form.
    pub fn resource_list(&self) -> Value {
        let capacity = &self.capacity;
        json!({
            "cpu": Quantity::from_milli(capacity.milli_cpu),
            "memory": Quantity::from_bytes(capacity.memory),
            "ephemeral-storage": Quantity::from_bytes(capacity.ephemeral_storage),
            "pods": Quantity::from_value(capacity.pods),
        })
    }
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
pub fn node_info(runtime: &str) -> Value {
    let read = |path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let release = read("/etc/os-release");
    let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Unknown");
    json!({
        "architecture": architecture(),
        "bootID": read("/proc/sys/kernel/random/boot_id"),
        "containerRuntimeVersion": format!("{runtime}://{VERSION}"),
        "kernelVersion": rustix::system::uname().release().to_string_lossy(),
        "kubeProxyVersion": "",
        "kubeletVersion": GIT_VERSION,
        "machineID": read("/etc/machine-id"),
        "operatingSystem": OPERATING_SYSTEM,
        "osImage": os_image.trim_matches('"'),
        "systemUUID": read("/sys/class/dmi/id/product_uuid"),
    })
}
