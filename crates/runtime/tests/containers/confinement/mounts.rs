//! Mounts below volumes, and links on the way to a mount point.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::*;

fn tmpfs(dir: &Path) -> PathBuf {
    fs::create_dir_all(dir).unwrap();
    rustix::mount::mount("tmpfs", dir, "tmpfs", MountFlags::empty(), None).unwrap();
    dir.to_owned()
}

pub async fn mounts_propagate_as_asked(node: &mut Node) {
    let (sandbox, volume) = (node.sandbox().await, tmpfs(&node.scratch.path().join("volume")));
    let names = ["both", "down", "none", "host"];
    names.iter().for_each(|name| fs::create_dir(volume.join(name)).unwrap());
    let mut config = node.config(&[]);
    config.security.privileged = true;
    config.mounts = [
        ("/both", Propagation::Bidirectional),
        ("/down", Propagation::HostToContainer),
        ("/none", Propagation::Private),
    ]
    .map(|(path, propagation)| Mount { propagation, ..mount(&volume, path, false) })
    .into();
    assert_fails(node.runtime.create_container(&sandbox.id, config.clone()).await, "not a shared mount");

    rustix::mount::mount_change(&volume, MountPropagationFlags::SHARED).unwrap();
    let id = node.start_waiting(&sandbox, config).await;
    fs::write(tmpfs(&volume.join("host")).join("file"), "host").unwrap();
    let table = [
        ("mount /both/both", ""),
        ("mount /down/down", ""),
        ("mount /none/none", ""),
        ("touch /both/both/file", ""),
        ("touch /down/down/file", ""),
        ("touch /none/none/file", ""),
        ("cat /both/host/file", "host"),
        ("cat /down/host/file", "host"),
        ("cat /none/host/file", "!NotFound"),
    ];
    let output = node.exec(&id, &steps(&table)).await;
    node.runtime.remove_sandbox(&sandbox.id).await.unwrap();
    let on_host = names.map(|name| volume.join(name).join("file").exists());
    rustix::mount::unmount(&volume, UnmountFlags::DETACH).unwrap();
    assert_eq!((output, on_host), (expected(&table), [true, false, false, true]));
}

pub async fn read_only_can_be_recursive(node: &mut Node) {
    let volume = tmpfs(&node.scratch.path().join("volume"));
    tmpfs(&volume.join("below"));
    let table = [
        ("touch /top/file", "!ReadOnlyFilesystem"),
        ("touch /top/below/file", ""),
        ("touch /all/file", "!ReadOnlyFilesystem"),
        ("touch /all/below/file", "!ReadOnlyFilesystem"),
    ];
    let mounts =
        vec![mount(&volume, "/top", true), Mount { recursive_read_only: true, ..mount(&volume, "/all", true) }];
    let output = node.output(ContainerConfig { mounts, ..node.config(&steps(&table)) }).await;
    rustix::mount::unmount(&volume, UnmountFlags::DETACH).unwrap();
    assert_eq!(output, expected(&table));
}

pub async fn links_keep_mount_points_in_the_root(node: &mut Node) {
    let [links, data, outside] = ["links", "data", "outside"].map(|name| node.scratch.path().join(name));
    [&links, &data].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(data.join("file"), "given").unwrap();
    for (name, target) in [("absolute", &*outside), ("up", "../../../up".as_ref()), ("proc", "/proc/sys".as_ref())] {
        symlink(target, links.join(name)).unwrap();
    }
    let through = |link: &str, steps: &[&str]| {
        let mounts = vec![mount(&links, "/links", true), mount(&data, &format!("/links/{link}/data"), true)];
        ContainerConfig { mounts, ..node.config(steps) }
    };
    assert_eq!(node.output(through("absolute", &["cat /links/absolute/data/file"])).await, ["given"]);
    assert_eq!(node.output(through("up", &["cat /up/data/file"])).await, ["given"]);
    assert!(!outside.exists());

    let sandbox = node.sandbox().await;
    let false_dev = ContainerConfig { mounts: vec![mount(&data.join("file"), "/dev/null", false)], ..node.config(&[]) };
    for (config, phrase) in [(through("proc", &[]), "a link leads it to /proc"), (false_dev, "not the null device")] {
        let id = node.runtime.create_container(&sandbox.id, config).await.unwrap();
        assert_fails(node.runtime.start_container(&id).await, phrase);
    }
}
