//! Pods with a user namespace.

use std::os::unix::fs::MetadataExt;

use super::*;

const RANGE: IdRange = IdRange { first: 7 << 16, count: 1 << 16 };

async fn pod(node: &Node, pid: PidMode) -> SandboxStatus {
    let sysctls = [("kernel.shm_rmid_forced", "1"), ("net.ipv4.ping_group_range", "0 9")];
    let sysctls = sysctls.map(|(name, value)| (name.into(), value.into())).into();
    let config =
        SandboxConfig { hostname: "pod".into(), user_namespace: Some(RANGE), pid, sysctls, ..Default::default() };
    node.runtime.run_sandbox(config).await.unwrap()
}

pub async fn a_pods_root_is_not_the_hosts(node: &mut Node) {
    let volume = node.scratch.path().join("volume");
    fs::create_dir(&volume).unwrap();
    let table = [
        ("words /proc/self/uid_map", "0 458752 65536"),
        ("words /proc/self/gid_map", "0 458752 65536"),
        ("status Uid", "0 0 0 0"),
        ("status CapEff", "00000000a80425fb"),
        ("status Seccomp", "2"),
        ("ls /proc/self/fd", "0 1 2 3"),
        ("owner /", "0:0"),
        ("owner /keelson", "0:0"),
        ("owner /data", "0:0"),
        ("owner /data/inner", "0:0"),
        ("owner /dev/null", "0:0"),
        ("owner /dev/shm", "0:0"),
        ("owner /etc/hostname", "0:0"),
        ("touch /new", ""),
        ("touch /tmp/new", ""),
        ("touch /data/new", ""),
        ("open /dev/null", ""),
        ("mknod /dev/made", "!PermissionDenied"),
        ("cat /proc/sys/kernel/shm_rmid_forced", "1"),
        ("words /proc/sys/net/ipv4/ping_group_range", "0 9"),
    ];
    for pid in [PidMode::Container, PidMode::Pod] {
        let sandbox = pod(node, pid).await;
        let config = |steps: &[&str]| {
            let mounts = vec![mount(&volume, "/data", false), mount(&volume, "/data/inner", true)];
            let security = Security { seccomp: Seccomp::RuntimeDefault, ..Default::default() };
            ContainerConfig { mounts, security, tty: pid == PidMode::Pod, ..node.config(steps) }
        };
        assert_eq!(node.output_in(&sandbox, config(&steps(&table))).await, expected(&table));
        let id = node.start_waiting(&sandbox, config(&[])).await;
        assert_eq!(node.exec(&id, &steps(&table)).await, expected(&table), "an exec is mapped alike");
        for child in children(shim(&sandbox)) {
            let status = fs::read_to_string(format!("/proc/{child}/status")).unwrap_or_default();
            assert!(!status.contains("Uid:\t0\t"), "{status}");
        }
    }
    assert_eq!(volume.join("new").metadata().unwrap().uid(), 0, "a volume keeps the pod's own ids");
}

pub async fn a_pods_capabilities_end_at_its_namespace(node: &mut Node) {
    let (sandbox, volume) = (pod(node, PidMode::Container).await, node.scratch.path().join("volume"));
    fs::create_dir(&volume).unwrap();
    let table = [("mount /tmp", ""), ("remount /data", "!PermissionDenied"), ("remount /", "!PermissionDenied")];
    let security = Security {
        add_capabilities: vec!["SYS_ADMIN".into()],
        read_only_root: true,
        app_armor: AppArmor::Unconfined,
        ..Default::default()
    };
    let mut config =
        ContainerConfig { mounts: vec![mount(&volume, "/data", true)], security, ..node.config(&steps(&table)) };
    assert_eq!(node.output_in(&sandbox, config.clone()).await, expected(&table));
    config.security.run_as_user = Some(RANGE.count);
    assert_fails(node.runtime.create_container(&sandbox.id, config).await, "outside the pod's user namespace");
}
