//! Starting, stopping, adopting and resetting.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use keelson_runtime::*;
use rustix::process::Signal;

use crate::fixture::*;

pub async fn output_and_exit_codes_are_kept(node: &mut Node) {
    let (sandbox, mut events) = (node.sandbox().await, node.runtime.events());
    let mut config = node.config(&["env GREETING", "link /proc/self/cwd", "warn oops", "exit 3"]);
    config.env.push(("GREETING".into(), "hello".into()));
    config.working_dir = Some("/made/for/it".into());
    let id = node.start(&sandbox, config).await;

    let Some(Event::ContainerExited(status)) = events.recv().await else { panic!("no exit event") };
    let ContainerState::Exited(exit) = &status.state else { panic!("{status:?}") };
    assert_eq!((&*status.id, exit.code, &*exit.reason, &*status.image), (&*id, 3, "Error", BUILTIN_IMAGE));
    assert!(status.started_at.unwrap() <= exit.finished_at);
    let log = fs::read_to_string(&status.log_path).unwrap();
    let mut records: Vec<_> = log.lines().map(|record| record.split_once(' ').unwrap().1).collect();
    records.sort();
    assert_eq!(records, ["stderr F oops", "stdout F /made/for/it", "stdout F hello"]);

    let with_terminal = ContainerConfig { tty: true, ..node.config(&["link /proc/self/fd/2"]) };
    assert_eq!(node.output_in(&sandbox, with_terminal).await, ["/dev/pts/0"]);

    node.runtime.remove_sandbox(&sandbox.id).await.unwrap();
    assert!(matches!(node.runtime.container(&id).await, Err(Error::NotFound(_))));
    assert_eq!(fs::read_dir(node.data_dir.join("runtime/sandboxes")).unwrap().count(), 0);
}

pub async fn bad_requests_fail_and_say_why(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let create = async |change: fn(&mut ContainerConfig)| {
        let mut config = node.config(&[]);
        change(&mut config);
        node.runtime.create_container(&sandbox.id, config).await
    };
    assert_fails(create(|c| c.image = "absent".into()).await, "image absent not found");
    assert_fails(create(|c| c.security.seccomp = Seccomp::Localhost("/profile".into())).await, "seccomp");
    assert_fails(create(|c| c.stop_signal = Some("SIGNAL".into())).await, "not a signal");
    assert_fails(create(|c| c.mounts.push(mount("/absent".as_ref(), "/data", true))).await, "/absent at /data");
    assert_eq!((node.runtime.containers(None).await.unwrap().len(), node.stored("leases")), (0, 0));

    let id = create(|c| c.command = vec!["absent".into()]).await.unwrap();
    assert_fails(node.runtime.start_container(&id).await, "executable file not found in $PATH");
    let exit = node.exit(&id).await;
    assert_eq!((exit.code, &*exit.reason), (128, "StartError"));

    let config = SandboxConfig { sysctls: [("net.absent".into(), "1".into())].into(), ..Default::default() };
    assert_fails(node.runtime.run_sandbox(config).await, "/proc/sys/net/absent");
    assert_eq!(node.runtime.sandboxes().await.unwrap(), [sandbox]);
}

pub async fn stopping_signals_and_then_kills(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let polite = ContainerConfig { stop_signal: Some("SIGQUIT".into()), ..node.config(&["trap 3", "trap 15"]) };
    let polite = node.start_waiting(&sandbox, polite).await;
    node.runtime.stop_container(&polite, Duration::from_secs(100)).await.unwrap();
    assert_eq!(node.exit(&polite).await.code, libc::SIGQUIT);

    let deaf = node.start_waiting(&sandbox, node.config(&[])).await;
    node.runtime.stop_container(&deaf, Duration::from_millis(20)).await.unwrap();
    assert_eq!(node.exit(&deaf).await.code, 137);

    let last = node.start_waiting(&sandbox, node.config(&[])).await;
    node.runtime.stop_sandbox(&sandbox.id).await.unwrap();
    assert_eq!(node.exit(&last).await.code, 137);
    assert!(!node.runtime.sandboxes().await.unwrap()[0].ready);
    eventually(|| !is_running(shim(&sandbox))).await;
}

/// Drops the runtime, runs `meanwhile`, and opens the data directory again.
async fn restart(node: &mut Node, meanwhile: impl Future<Output = ()>) {
    node.close().await;
    meanwhile.await;
    node.runtime = Builtin::open(&node.data_dir).await.unwrap();
}

pub async fn pods_outlive_the_runtime(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let ends = node.start_waiting(&sandbox, node.config(&["trap 10"])).await;
    let first = children(shim(&sandbox))[0];
    let stays = node.start_waiting(&sandbox, node.config(&["trap 15"])).await;
    let before = node.runtime.container(&stays).await.unwrap();
    restart(node, async {
        signal(first, Signal::USR1);
        eventually(|| !is_running(first)).await;
    })
    .await;

    assert_eq!(node.runtime.sandboxes().await.unwrap(), std::slice::from_ref(&sandbox));
    assert_eq!(node.runtime.container(&stays).await.unwrap(), before);
    assert_eq!(node.exit(&ends).await.code, libc::SIGUSR1);
    assert_eq!(node.exec(&stays, &["echo adopted"]).await, ["adopted"]);
    assert_eq!(node.output_in(&sandbox, node.config(&["echo new"])).await, ["new"]);
    assert_eq!(node.output(node.config(&["echo beside"])).await, ["beside"]);
    node.runtime.stop_container(&stays, Duration::from_secs(100)).await.unwrap();
    assert_eq!(node.exit(&stays).await.code, libc::SIGTERM);
}

pub async fn a_dead_shim_is_noticed(node: &mut Node) {
    let (watched, unwatched) = (node.sandbox().await, node.sandbox().await);
    let mut ids = Vec::new();
    for sandbox in [&watched, &unwatched] {
        ids.push(node.start_waiting(sandbox, node.config(&[])).await);
    }
    let pids = [&watched, &unwatched].map(|sandbox| children(shim(sandbox))[0]);

    let mut events = node.runtime.events();
    signal(shim(&watched), Signal::KILL);
    assert!(matches!(events.recv().await, Some(Event::ContainerExited(status)) if status.id == ids[0]));
    assert!(matches!(events.recv().await, Some(Event::SandboxLost(status)) if status.id == watched.id));

    restart(node, async {
        signal(shim(&unwatched), Signal::KILL);
        eventually(|| !is_running(shim(&unwatched))).await;
    })
    .await;
    assert!(node.runtime.sandboxes().await.unwrap().iter().all(|sandbox| !sandbox.ready));
    for (id, pid) in ids.iter().zip(pids) {
        assert_eq!(node.exit(id).await.reason, "Unknown");
        eventually(|| !is_running(pid)).await;
    }
}

pub async fn reset_leaves_nothing(node: &mut Node) {
    let sandbox = node.sandbox().await;
    node.start_waiting(&sandbox, node.config(&[])).await;
    let pids = [shim(&sandbox), children(shim(&sandbox))[0]];
    let record: serde_json::Value =
        serde_json::from_slice(&fs::read(node.data_dir.join("runtime/cgroups.json")).unwrap()).unwrap();
    let cgroups: Vec<PathBuf> =
        record.as_array().unwrap().iter().map(|dir| dir["path"].as_str().unwrap().into()).collect();
    let scratch = node.scratch.path().file_name().unwrap().to_str().unwrap().to_owned();
    let has_mounts = || fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&scratch);
    assert!(has_mounts() && cgroups.iter().all(|dir| dir.exists()));

    let data_dir = node.data_dir.clone();
    restart(node, async {
        let from_elsewhere = || {
            crate::enter_mount_namespace();
            reset(&data_dir).unwrap();
        };
        std::thread::scope(|scope| scope.spawn(from_elsewhere).join()).unwrap();
        assert!(!has_mounts() && !cgroups.iter().any(|dir| dir.exists()));
        assert_eq!(fs::read_dir(&data_dir).unwrap().count(), 0);
        eventually(|| !pids.into_iter().any(is_running)).await;
    })
    .await;
}

pub async fn pods_follow_a_moved_directory(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let id = node.start_waiting(&sandbox, node.config(&[])).await;
    let moved = node.scratch.path().join("moved");
    fs::rename(std::mem::replace(&mut node.data_dir, moved), &node.data_dir).unwrap();
    restart(node, async {}).await;
    assert_eq!(node.exec(&id, &["echo found"]).await, ["found"]);
    assert_eq!(node.output_in(&sandbox, node.config(&["echo new"])).await, ["new"]);
}

pub async fn reset_needs_no_records(node: &mut Node) {
    let sandbox = node.sandbox().await;
    let data_dir = node.data_dir.clone();
    restart(node, async {
        fs::remove_file(data_dir.join("runtime/cgroups.json")).unwrap();
        fs::remove_file(data_dir.join(format!("runtime/sandboxes/{}/sandbox.json", sandbox.id))).unwrap();
        reset(&data_dir).unwrap();
        eventually(|| !is_running(shim(&sandbox))).await;
    })
    .await;
}

pub async fn pods_start_in_parallel(node: &mut Node) {
    let pod = async |number: usize| {
        let sandbox = node.sandbox().await;
        let output = node.output_in(&sandbox, node.config(&[&format!("echo {number}")])).await;
        assert_eq!(output, [number.to_string()]);
        node.runtime.remove_sandbox(&sandbox.id).await.unwrap();
    };
    futures_util::future::join_all((0..20).map(pod)).await;
    assert_eq!((node.runtime.sandboxes().await.unwrap().len(), node.stored("leases")), (0, 0));
}
