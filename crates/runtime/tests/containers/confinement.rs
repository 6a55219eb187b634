//! What a container can see and do, asked from inside it.

mod filters;
mod launch;
mod mounts;
mod users;

use std::fs;
use std::path::Path;

use keelson_runtime::*;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::CapabilitySet;

pub use self::{filters::*, launch::*, mounts::*, users::*};
use crate::fixture::*;

fn is_cgroup_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

fn steps<'a>(table: &[(&'a str, &str)]) -> Vec<&'a str> {
    table.iter().map(|(step, _)| *step).collect()
}

/// Each step's output, where an empty expectation means that it prints nothing and `!` marks an error.
fn expected(table: &[(&str, &str)]) -> Vec<String> {
    let printing = table.iter().filter(|(_, output)| !output.is_empty());
    printing
        .map(|(step, output)| output.strip_prefix('!').map_or(output.to_string(), |kind| format!("{step}: {kind}")))
        .collect()
}

pub async fn defaults_confine(node: &mut Node) {
    let limit = if is_cgroup_v2() {
        "open /sys/fs/cgroup/memory.max"
    } else {
        "open /sys/fs/cgroup/memory/memory.limit_in_bytes"
    };
    let table = [
        ("status CapEff", "00000000a80425fb"),
        ("status CapBnd", "00000000a80425fb"),
        ("status CapInh", "0000000000000000"),
        ("status SigBlk", "0000000000000000"),
        ("ls /proc/self/fd", "0 1 2 3"),
        ("ls /sys/class/net", "lo"),
        ("cat /sys/class/net/lo/flags", "0x9"),
        ("open /proc/sys/kernel/hostname", "!ReadOnlyFilesystem"),
        ("open /sys/class/net/lo/mtu", "!ReadOnlyFilesystem"),
        (limit, "!ReadOnlyFilesystem"),
        ("touch /sys/fs/cgroup/new", "!ReadOnlyFilesystem"),
        ("touch /sys/firmware/new", "!ReadOnlyFilesystem"),
        ("mknod /dev/made", ""),
        ("open /dev/made", "!PermissionDenied"),
        ("open /dev/null", ""),
        ("touch /new", ""),
    ];
    let sandbox = node.sandbox().await;
    assert_eq!(node.output_in(&sandbox, node.config(&steps(&table))).await, expected(&table));
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    assert_eq!(node.exec(&id, &steps(&table)).await, expected(&table), "an exec is confined alike");

    let output = node
        .output_in(&sandbox, node.config(&["status Pid", "cat /proc/interrupts", "ls /sys/firmware", "stat /new"]))
        .await;
    assert_eq!(output, ["1", "", "", "stat /new: NotFound"]);
    assert_eq!(node.output_in(&sandbox, node.config(&["become 65534", "touch /dev/stdout"])).await, ["touched"]);

    // Without CAP_SYS_RESOURCE the score stays the node's own, and the container starts all the same.
    let critical = ContainerConfig { oom_score_adj: -997, ..node.config(&["cat /proc/self/oom_score_adj"]) };
    let may_lower = rustix::thread::capabilities(None).unwrap().effective.contains(CapabilitySet::SYS_RESOURCE);
    let own = fs::read_to_string("/proc/self/oom_score_adj").unwrap();
    assert_eq!(node.output_in(&sandbox, critical).await, [if may_lower { "-997" } else { own.trim() }]);

    // This is what /proc/self/exe leads to while a process is on its way into a container.
    let executable = fs::File::open(format!("/proc/{}/exe", shim(&sandbox))).unwrap();
    assert!(rustix::fs::fstatvfs(&executable).unwrap().f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY));
}

pub async fn the_security_context_is_applied(node: &mut Node) {
    let table = [
        ("status Uid", "1000 1000 1000 1000"),
        ("status Groups", "7 2000"),
        ("status CapEff", "0000000000000000"),
        ("status CapBnd", "0000000000000400"),
        ("status NoNewPrivs", "1"),
        ("cat /proc/self/oom_score_adj", "1000"),
        ("touch /tmp/new", "!ReadOnlyFilesystem"),
        ("touch /dev/shm/new", ""),
    ];
    let security = Security {
        run_as_user: Some(1000),
        run_as_group: Some(2000),
        supplemental_groups: vec![7],
        add_capabilities: vec!["NET_BIND_SERVICE".into()],
        drop_capabilities: vec!["ALL".into()],
        read_only_root: true,
        no_new_privileges: true,
        ..Default::default()
    };
    let config = ContainerConfig { security, oom_score_adj: 1000, ..node.config(&steps(&table)) };
    assert_eq!(node.output(config).await, expected(&table));

    let own = format!("{:016x}", rustix::thread::capabilities(None).unwrap().permitted.bits());
    let table = [("status CapEff", &*own), ("open /proc/sys/kernel/hostname", ""), ("open /sys/class/net/lo/mtu", "")];
    let mut config = node.config(&steps(&table));
    config.security.privileged = true;
    assert_eq!(node.output(config).await, expected(&table));

    let table = [("open /proc/sys/kernel/hostname", ""), ("open /sys/class/net/lo/mtu", "!ReadOnlyFilesystem")];
    let mut config = node.config(&steps(&table));
    config.security.unmasked_proc = true;
    assert_eq!(node.output(config).await, expected(&table));
}

pub async fn a_pod_shares_namespaces(node: &mut Node) {
    let links =
        ["link /proc/self/ns/net", "link /proc/self/ns/ipc", "link /proc/self/ns/uts", "link /proc/self/ns/pid"];
    let host = links.map(|step| fs::read_link(&step[5..]).unwrap().display().to_string());
    let sysctls = [("net.core.somaxconn".into(), "77".into())].into();
    let sandbox = node
        .runtime
        .run_sandbox(SandboxConfig { hostname: "web".into(), sysctls, ..Default::default() })
        .await
        .unwrap();
    let first = node.start_waiting(&sandbox, node.config(&["touch /dev/shm/shared"])).await;
    let (first, second) = (node.exec(&first, &links).await, node.output_in(&sandbox, node.config(&links)).await);
    assert_eq!(first[..3], second[..3]);
    assert!(first[3] != second[3] && first.iter().all(|namespace| !host.contains(namespace)));
    assert_eq!(fs::read_link(sandbox.netns.as_ref().unwrap()).unwrap(), Path::new(&first[0]));
    let table = [
        ("cat /dev/shm/shared", "touched"),
        ("cat /proc/sys/kernel/hostname", "web"),
        ("cat /etc/hostname", "web"),
        ("cat /proc/sys/net/core/somaxconn", "77"),
    ];
    assert_eq!(node.output_in(&sandbox, node.config(&steps(&table))).await, expected(&table));

    let config = SandboxConfig { host_network: true, host_ipc: true, pid: PidMode::Host, ..Default::default() };
    let sandbox = node.runtime.run_sandbox(config).await.unwrap();
    assert_eq!((node.output_in(&sandbox, node.config(&links)).await, sandbox.netns), (host.to_vec(), None));
}

pub async fn volumes_are_mounted(node: &mut Node) {
    let [outer, inner, late] = ["outer", "inner", "outer/late"].map(|name| node.scratch.path().join(name));
    [&inner, &late].iter().for_each(|dir| fs::create_dir_all(dir).unwrap());
    fs::write(inner.join("file"), "given").unwrap();
    rustix::mount::mount_bind(&outer, &outer).unwrap();
    rustix::mount::mount_change(&outer, MountPropagationFlags::SHARED).unwrap();

    let mut config = node.config(&[]);
    config.mounts = vec![
        mount(&inner, "/data/inner", true),
        mount(&outer, "/data", false),
        mount(&inner.join("file"), "/etc/hosts", true),
        Mount { propagation: Propagation::HostToContainer, ..mount(&outer, "/following", false) },
    ];
    let id = node.start_waiting(&node.sandbox().await, config).await;
    rustix::mount::mount("tmpfs", &late, "tmpfs", MountFlags::empty(), None).unwrap();
    fs::write(late.join("file"), "late").unwrap();
    let table = [
        ("cat /data/inner/file", "given"),
        ("cat /etc/hosts", "given"),
        ("touch /data/inner/new", "!ReadOnlyFilesystem"),
        ("touch /data/new", ""),
        ("cat /data/late/file", "!NotFound"),
        ("cat /following/late/file", "late"),
    ];
    let output = node.exec(&id, &steps(&table)).await;
    let leaked = outer.join("inner/file").exists();
    rustix::mount::unmount(&outer, UnmountFlags::DETACH).unwrap();
    assert_eq!(output, expected(&table));
    assert!(outer.join("new").exists() && !leaked);
}

pub async fn limits_are_enforced(node: &mut Node) {
    let resources = Resources {
        cpu_shares: Some(1024),
        cpu_quota_micros: Some(50_000),
        memory_limit_bytes: Some(32 << 20),
        ..Default::default()
    };
    let table = match is_cgroup_v2() {
        true => [("cat /sys/fs/cgroup/memory.max", "33554432"), ("cat /sys/fs/cgroup/cpu.max", "50000 100000")],
        false => [
            ("cat /sys/fs/cgroup/memory/memory.limit_in_bytes", "33554432"),
            ("cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000"),
        ],
    };
    assert_eq!(
        node.output(ContainerConfig { resources: resources.clone(), ..node.config(&steps(&table)) }).await,
        expected(&table)
    );

    let greedy = || node.config(&["allocate 128"]);
    let limited_pod =
        node.runtime.run_sandbox(SandboxConfig { resources: resources.clone(), ..Default::default() }).await.unwrap();
    for (sandbox, config) in
        [(node.sandbox().await, ContainerConfig { resources: resources.clone(), ..greedy() }), (limited_pod, greedy())]
    {
        let exit = node.exit(&node.start(&sandbox, config).await).await;
        assert_eq!((exit.code, &*exit.reason), (137, "OOMKilled"));
    }
}

/// Where both versions are mounted, hiding version 1's controller leaves the BPF filter to do its work.
pub async fn devices_are_filtered_in_the_unified_hierarchy(node: &mut Node) {
    if Path::new("/sys/fs/cgroup/unified/cgroup.procs").exists() {
        rustix::mount::unmount("/sys/fs/cgroup/devices", UnmountFlags::DETACH).unwrap();
    }
    let table = [
        ("mknod /dev/made", ""),
        ("open /dev/made", "!PermissionDenied"),
        ("open /dev/zero", ""),
        ("open /dev/urandom", ""),
        ("open /dev/console", ""),
    ];
    assert_eq!(node.output(ContainerConfig { tty: true, ..node.config(&steps(&table)) }).await, expected(&table));
}
