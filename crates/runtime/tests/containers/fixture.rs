//! A runtime on a data directory of its own, and short ways to run things on it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use keelson_runtime::*;
use tempfile::TempDir;

pub struct Node {
    pub runtime: Builtin,
    /// Too long for a socket's address, and with the characters that overlayfs options reserve.
    pub data_dir: PathBuf,
    pub scratch: TempDir,
    /// That of the sandboxes that [`Node::sandbox`] makes.
    pub handler: String,
}

impl Node {
    pub async fn new() -> Self {
        // Beside the executable, so that the built-in image can link to it.
        let scratch = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let data_dir = scratch.path().join(format!("a b,c:{}", "d".repeat(120)));
        let handler = std::env::var(crate::HANDLER_VARIABLE).unwrap_or_default();
        Self { runtime: Builtin::open(&data_dir).await.unwrap(), data_dir, scratch, handler }
    }

    /// Drops the runtime, as a reset requires, by swapping in one that has nothing to do.
    pub async fn close(&mut self) {
        self.runtime = Builtin::open(&self.scratch.path().join("elsewhere")).await.unwrap();
    }

    pub async fn sandbox(&self) -> SandboxStatus {
        let config = SandboxConfig { hostname: "pod".into(), handler: self.handler.clone(), ..Default::default() };
        self.runtime.run_sandbox(config).await.unwrap()
    }

    /// A container that performs the steps.
    pub fn config(&self, steps: &[&str]) -> ContainerConfig {
        let log_path = TempDir::new_in(&self.scratch).unwrap().keep().join("logs/0.log");
        ContainerConfig { image: BUILTIN_IMAGE.into(), args: act(steps)[1..].to_vec(), log_path, ..Default::default() }
    }

    /// A container that plays a role.
    pub fn playing(&self, role: &str) -> ContainerConfig {
        ContainerConfig { args: crate::roles::role(role), ..self.config(&[]) }
    }

    /// A container that performs the steps, from an image that holds no program, with ours and its libraries mounted in.
    pub fn config_in(&self, image: &str, steps: &[&str]) -> ContainerConfig {
        let libraries = ["/lib", "/lib64", "/usr"].into_iter().filter(|dir| Path::new(dir).exists());
        let mut mounts: Vec<_> = libraries.map(|dir| mount(dir.as_ref(), dir, true)).collect();
        mounts.push(mount(&std::env::current_exe().unwrap(), "/keelson", true));
        ContainerConfig { image: image.into(), command: vec!["/keelson".into()], mounts, ..self.config(steps) }
    }

    pub async fn start(&self, sandbox: &SandboxStatus, config: ContainerConfig) -> ContainerId {
        let id = self.runtime.create_container(&sandbox.id, config).await.unwrap();
        self.runtime.start_container(&id).await.unwrap();
        id
    }

    /// Starts a container that waits, once it has performed the steps.
    pub async fn start_waiting(&self, sandbox: &SandboxStatus, mut config: ContainerConfig) -> ContainerId {
        config.args.extend(["echo waiting".into(), "wait".into()]);
        self.start_playing(sandbox, config).await
    }

    /// Starts a container, and returns once it says that it is waiting.
    pub async fn start_playing(&self, sandbox: &SandboxStatus, config: ContainerConfig) -> ContainerId {
        let log = config.log_path.clone();
        let id = self.start(sandbox, config).await;
        eventually(|| lines(&log).iter().any(|line| line == "waiting")).await;
        id
    }

    pub async fn exit(&self, id: &str) -> Exit {
        let mut events = self.runtime.events();
        loop {
            if let ContainerState::Exited(exit) = self.runtime.container(id).await.unwrap().state {
                return exit;
            }
            events.recv().await;
        }
    }

    /// What a container prints in a sandbox.
    pub async fn output_in(&self, sandbox: &SandboxStatus, config: ContainerConfig) -> Vec<String> {
        let log = config.log_path.clone();
        let exit = self.exit(&self.start(sandbox, config).await).await;
        assert_eq!(exit.code, 0, "{exit:?}: {:?}", lines(&log));
        lines(&log)
    }

    pub async fn output(&self, config: ContainerConfig) -> Vec<String> {
        self.output_in(&self.sandbox().await, config).await
    }

    pub async fn exec(&self, id: &str, steps: &[&str]) -> Vec<String> {
        let output = self.runtime.exec_sync(id, act(steps), None).await.unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
    }

    /// What a directory of the image store holds.
    pub fn stored(&self, name: &str) -> usize {
        std::fs::read_dir(self.data_dir.join("images").join(name)).unwrap().count()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        reset(&self.data_dir).unwrap();
    }
}

pub fn act(steps: &[&str]) -> Vec<String> {
    ["/keelson", "act"].iter().chain(steps).map(|word| word.to_string()).collect()
}

pub fn mount(host_path: &Path, container_path: &str, read_only: bool) -> Mount {
    Mount { host_path: host_path.into(), container_path: container_path.into(), read_only, ..Default::default() }
}

/// The text of a log's records.
pub fn lines(log: &Path) -> Vec<String> {
    let log = std::fs::read_to_string(log).unwrap_or_default();
    log.lines().filter_map(|record| record.splitn(4, ' ').nth(3)).map(str::to_owned).collect()
}

pub async fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The pid of a sandbox's shim, which its network namespace is named by.
pub fn shim(sandbox: &SandboxStatus) -> i32 {
    sandbox.netns.as_ref().unwrap().iter().nth(2).unwrap().to_str().unwrap().parse().unwrap()
}

pub fn children(parent: i32) -> Vec<i32> {
    let pids =
        std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| state(*pid).is_some_and(|(_, theirs)| theirs == parent)).collect()
}

/// A process that has exited counts as gone even before its new parent reaps it.
pub fn is_running(pid: i32) -> bool {
    state(pid).is_some_and(|(state, _)| state != "Z" && state != "X")
}

fn state(pid: i32) -> Option<(String, i32)> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

pub fn signal(pid: i32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), signal).unwrap();
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, phrase: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(phrase), "{message:?} lacks {phrase:?}");
}
