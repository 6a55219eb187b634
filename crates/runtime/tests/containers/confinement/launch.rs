//! What a process must not keep, or be led to, on its way into a container.

use std::os::unix::fs::symlink;

use super::*;

/// Root could change the owner and mode of the host's through a descriptor of it.
pub async fn missing_streams_are_not_the_hosts_null(node: &mut Node) {
    let (sandbox, compare) = (node.sandbox().await, ["inode /dev/stdin", "inode /dev/null"]);
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    let output = node.output_in(&sandbox, node.config(&compare)).await;
    assert_eq!(output[0], output[1]);

    let host = std::os::unix::fs::MetadataExt::dev(&fs::metadata("/dev/null").unwrap());
    for _ in 0..2 {
        let output = node.exec(&id, &["inode /dev/stdin", "remove /dev/null"]).await;
        assert!(!output[0].starts_with(&format!("{host}:")) && !output[0].starts_with("inode"), "{output:?}");
    }
}

/// Installing a filter takes `CAP_SYS_ADMIN`, with which a path can name any file that the shim has mapped.
pub async fn the_command_is_found_without_privilege(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let maps = fs::read_to_string(format!("/proc/{}/maps", shim(&sandbox))).unwrap();
    let mut config = node.config(&[]);
    config.command = vec![format!("/proc/self/map_files/{}", maps.split(' ').next().unwrap())];
    config.security.seccomp = Seccomp::RuntimeDefault;
    let id = node.runtime.create_container(&sandbox.id, config).await.unwrap();
    assert_fails(node.runtime.start_container(&id).await, "operation not permitted");
}

/// The console is mounted once there is a `/proc`, through which a link can leave the root.
pub async fn the_console_follows_no_link(node: &mut Node) {
    let [links, dev, data] = ["links", "dev", "data"].map(|name| node.scratch.path().join(name));
    [&links, &dev, &data].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    symlink("/dev", links.join("dev")).unwrap();
    symlink("/data/made", dev.join("console")).unwrap();
    let terminals = node.scratch.path().join("pts");
    fs::create_dir(&terminals).unwrap();
    rustix::mount::mount("devpts", &terminals, "devpts", MountFlags::empty(), c"newinstance").unwrap();
    let mounts = vec![
        mount(&links, "/links", true),
        mount(&data, "/data", false),
        mount(&dev, "/links/dev", false),
        mount(&terminals, "/links/dev/pts", false),
    ];
    node.output(ContainerConfig { mounts, tty: true, ..node.config(&[]) }).await;
    rustix::mount::unmount(&terminals, UnmountFlags::DETACH).unwrap();
    assert!(!data.join("made").exists());
}
