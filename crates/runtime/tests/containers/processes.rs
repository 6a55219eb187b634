//! Whose processes a container sees, and which end with it.

use std::time::Duration;

use keelson_runtime::*;

use crate::fixture::*;

async fn others(node: &Node, id: &str) -> Vec<String> {
    let output = node.runtime.exec_sync(id, command("ps"), None).await.unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

fn command(words: &str) -> Vec<String> {
    [vec!["/keelson".to_owned()], crate::roles::role(words)].concat()
}

/// Zombies are counted, so this also waits for them to be reaped.
async fn until_it_sees(node: &Node, id: &str, count: usize) {
    while others(node, id).await.len() != count {}
}

pub async fn a_pod_can_share_its_processes(node: &mut Node) {
    let config = SandboxConfig { pid: PidMode::Pod, handler: node.handler.clone(), ..Default::default() };
    let sandbox = node.runtime.run_sandbox(config).await.unwrap();
    let mut watcher = node.config(&[]);
    watcher.security.add_capabilities.push("SYS_PTRACE".into());
    let watcher = node.start_waiting(&sandbox, watcher).await;
    // Not even a debugger finds anything of the host's through the first process.
    let init =
        node.exec(&watcher, &["cat /proc/1/comm", "ls /proc/1/root", "ls /proc/1/cwd", "cat /proc/1/status"]).await;
    assert_eq!(init[..3], ["pause", "", ""]);
    assert!(init.iter().any(|line| line == "CapPrm:\t0000000000000000"), "{init:?}");

    let parent = node.start_playing(&sandbox, node.playing("parent waits")).await;
    assert_eq!(others(node, &watcher).await.len(), 4);
    node.runtime.stop_container(&parent, Duration::from_secs(100)).await.unwrap();
    assert_eq!(node.exit(&parent).await.code, 128 + libc::SIGTERM);
    until_it_sees(node, &watcher, 2).await;

    let pids = children(shim(&sandbox));
    node.runtime.stop_sandbox(&sandbox.id).await.unwrap();
    eventually(|| !pids.iter().copied().any(is_running)).await;
}

pub async fn processes_are_shared_in_a_user_namespace(node: &mut Node) {
    let config = SandboxConfig {
        pid: PidMode::Pod,
        user_namespace: Some(IdRange { first: 1 << 20, count: 1 << 16 }),
        sysctls: [("net.core.somaxconn".into(), "77".into())].into(),
        ..Default::default()
    };
    let on_host = SandboxConfig { host_network: true, ..config.clone() };
    assert_fails(node.runtime.run_sandbox(SandboxConfig { sysctls: [].into(), ..on_host }).await, "user namespace");
    let sandbox = node.runtime.run_sandbox(config).await.unwrap();
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    node.start_waiting(&sandbox, node.config(&[])).await;
    assert_eq!(others(node, &id).await.len(), 3);
    let seen = node.exec(&id, &["cat /proc/sys/net/core/somaxconn", "cat /proc/1/status"]).await;
    assert!(seen[0] == "77" && seen.iter().any(|line| line.starts_with("Uid:\t65535\t")), "{seen:?}");
}

pub async fn a_pod_survives_its_init(node: &mut Node) {
    let config = SandboxConfig { pid: PidMode::Pod, handler: node.handler.clone(), ..Default::default() };
    let sandbox = node.runtime.run_sandbox(config).await.unwrap();
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    let is_init = |pid: &i32| std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "pause\n");
    signal(children(shim(&sandbox)).into_iter().find(is_init).unwrap(), rustix::process::Signal::KILL);
    assert_eq!(node.exit(&id).await.code, 137);
    eventually(|| children(shim(&sandbox)).is_empty()).await;
    assert_eq!(node.output_in(&sandbox, node.playing("ps")).await, ["1"]);
}

pub async fn a_container_can_join_another(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let target = node.start_waiting(&sandbox, node.config(&["touch /mark"])).await;
    let joining = |config| ContainerConfig { pid_target: Some(target.clone()), ..config };
    assert_eq!(node.output_in(&sandbox, joining(node.config(&["cat /proc/1/root/mark"]))).await, ["touched"]);
    assert!(node.output_in(&sandbox, node.playing("ps")).await.is_empty());

    let debugger = node.start_waiting(&sandbox, joining(node.config(&[]))).await;
    node.runtime.stop_container(&target, Duration::ZERO).await.unwrap();
    assert_eq!(node.exit(&debugger).await.code, 137);
    let late = node.runtime.create_container(&sandbox.id, joining(node.config(&[]))).await.unwrap();
    assert_fails(node.runtime.start_container(&late).await, "target container");
}

pub async fn host_processes_end_with_their_container(node: &mut Node) {
    let config = SandboxConfig { pid: PidMode::Host, handler: node.handler.clone(), ..Default::default() };
    let sandbox = node.runtime.run_sandbox(config).await.unwrap();
    assert!(node.output_in(&sandbox, node.playing("ps")).await.contains(&std::process::id().to_string()));
    node.output_in(&sandbox, node.playing("parent leaves")).await;
    eventually(|| children(shim(&sandbox)).is_empty()).await;
}

pub async fn an_abandoned_command_dies_with_its_children(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    let (stdout, mut screen) = tokio::io::duplex(64);
    let exec = Exec { command: command("parent waits"), stdout: Some(Box::new(stdout)), ..Default::default() };
    let grandchildren = async {
        tokio::io::AsyncReadExt::read_u8(&mut screen).await.unwrap();
        let family = || Vec::from_iter(children(shim(&sandbox)).into_iter().flat_map(children));
        eventually(|| children(shim(&sandbox)).len() == 2 && family().len() == 1).await;
        family()
    };
    let pids = tokio::select! {
        ended = node.runtime.exec(&id, exec) => panic!("{ended:?}"),
        pids = grandchildren => pids,
    };
    eventually(|| !is_running(pids[0]) && children(shim(&sandbox)).len() == 1).await;
    assert_eq!(node.runtime.container(&id).await.unwrap().state, ContainerState::Running);
}

pub async fn limits_change_and_usage_is_counted(node: &mut Node) {
    let limit = |mebibytes: u64| Resources { memory_limit_bytes: Some(mebibytes << 20), ..Default::default() };
    let sandbox = node.sandbox().await;
    let config = ContainerConfig { resources: limit(256), ..node.config(&["touch /mark"]) };
    let id = node.start_waiting(&sandbox, config).await;
    assert_eq!(node.exec(&id, &["allocate 64", "echo fits"]).await, ["fits"]);

    let stats = node.runtime.stats(true).await.unwrap();
    let [ContainerStats { usage, writable_layer: Some(layer), .. }] = &stats[0].containers[..] else {
        panic!("{stats:?}");
    };
    assert!(usage.cpu_nanos > 0 && usage.memory_bytes > 0 && layer.bytes > 0, "{stats:?}");
    assert!(stats[0].usage.memory_bytes > 0 && stats[0].network_pid == Some(shim(&sandbox) as u32), "{stats:?}");

    node.runtime.update_container(&id, limit(32)).await.unwrap();
    assert_eq!(node.runtime.exec_sync(&id, act(&["allocate 64"]), None).await.unwrap().exit_code, 137);
    let greedy = ContainerConfig { resources: limit(32), ..node.config(&["allocate 64"]) };
    assert_eq!(node.exit(&node.start(&sandbox, greedy).await).await.reason, "OOMKilled");
    node.runtime.update_sandbox(&sandbox.id, limit(48)).await.unwrap();
    assert_eq!(node.exit(&node.start(&sandbox, node.config(&["allocate 64"])).await).await.reason, "OOMKilled");
}
