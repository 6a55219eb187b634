//! What a node asks of a container runtime, in the shape of the Container Runtime Interface.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use keelson_rules::HostPort;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use crate::cgroup::PodCgroups;
use crate::error::Result;
use crate::usage::{ImageFilesystem, SandboxStats};

/// Names a sandbox: 64 hexadecimal digits in the built-in runtime.
pub type SandboxId = String;
/// Names a container: 64 hexadecimal digits in the built-in runtime.
pub type ContainerId = String;

/// Runs sandboxes and containers, which outlive the process that asked for them.
///
/// Stopping or removing something that is already stopped or gone succeeds.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// The scheme of container ids in pod status, as in `keelson://ID`.
    fn name(&self) -> &str;
    /// What the runtime is and can do, or why it does not answer.
    async fn info(&self) -> Result<RuntimeInfo>;
    /// The cgroups of the pods, through which the node limits them together.
    fn cgroups(&self) -> Arc<PodCgroups>;

    /// Makes a pod's namespaces and cgroup. Unless the runtime owns the network, that has `lo` up and nothing else.
    async fn run_sandbox(&self, config: SandboxConfig) -> Result<SandboxStatus>;
    /// Kills what still runs in the sandbox and releases its namespaces. Container statuses remain.
    async fn stop_sandbox(&self, id: &str) -> Result<()>;
    /// Stops the sandbox and forgets it and its containers. Log files are the caller's to delete.
    async fn remove_sandbox(&self, id: &str) -> Result<()>;
    /// Changes the limits on all of a sandbox's containers together.
    async fn update_sandbox(&self, id: &str, resources: Resources) -> Result<()>;
    /// Every sandbox, those of earlier runs included.
    async fn sandboxes(&self) -> Result<Vec<SandboxStatus>>;

    /// Checks the configuration against the image and prepares the container.
    async fn create_container(&self, sandbox: &str, config: ContainerConfig) -> Result<ContainerId>;
    /// Runs the container's command. If that fails, the container is left exited with reason `StartError`.
    async fn start_container(&self, id: &str) -> Result<()>;
    /// Sends the stop signal, then SIGKILL after `grace`, and returns once the container has exited.
    async fn stop_container(&self, id: &str, grace: Duration) -> Result<()>;
    /// Kills the container if it runs, and deletes its writable layer and its status.
    async fn remove_container(&self, id: &str) -> Result<()>;
    /// Changes a running container's limits.
    async fn update_container(&self, id: &str, resources: Resources) -> Result<()>;
    /// One container's status, or [`Error::NotFound`](crate::Error::NotFound).
    async fn container(&self, id: &str) -> Result<ContainerStatus>;
    /// The containers of one sandbox, or of all.
    async fn containers(&self, sandbox: Option<&str>) -> Result<Vec<ContainerStatus>>;
    /// Every event from now on; none is dropped. Subscribe first, then list.
    fn events(&self) -> mpsc::UnboundedReceiver<Event>;

    /// Runs a command in a container and returns its exit code once its output has been written.
    /// Dropping the future kills the command, or with a CRI runtime hangs up on it.
    async fn exec(&self, id: &str, request: Exec) -> Result<i32>;
    /// Runs a command and collects its output. Past `timeout` it is killed, with
    /// [`Error::TimedOut`](crate::Error::TimedOut).
    async fn exec_sync(&self, id: &str, command: Vec<String>, timeout: Option<Duration>) -> Result<ExecOutput>;
    /// Joins a container's own streams, until its output ends. Dropping the future detaches.
    async fn attach(&self, id: &str, request: Attach) -> Result<()>;
    /// Connects to a TCP port on a sandbox's loopback address.
    async fn port_forward(&self, sandbox: &str, port: u16) -> Result<Box<dyn Duplex>>;

    /// What each ready sandbox and its running containers use now. `disk` also measures writable layers, which is slow.
    async fn stats(&self, disk: bool) -> Result<Vec<SandboxStats>>;
    /// Where images are kept, and how much they take.
    async fn image_filesystem(&self) -> Result<ImageFilesystem>;

    /// The image with this name or id, if the node has it.
    async fn image(&self, reference: &str) -> Result<Option<Image>>;
    /// Fetches an image from its registry.
    async fn pull_image(&self, reference: &str, auth: Option<RegistryAuth>) -> Result<Image>;
    /// Every image on the node.
    async fn images(&self) -> Result<Vec<Image>>;
    /// Removes a name, or an image by id. Containers that use the image keep running.
    async fn remove_image(&self, reference: &str) -> Result<()>;
}

/// A runtime's account of itself.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RuntimeInfo {
    pub version: String,
    /// Why pods cannot run, if they cannot.
    pub not_ready: Option<String>,
    /// Whether the runtime gives sandboxes their addresses, as CRI runtimes do. If not, the node does.
    pub owns_network: bool,
    /// Whether it can leave out the groups that an image gives its user.
    pub strict_groups: bool,
    /// The default one has the empty name. An older CRI runtime lists none, and may still have any.
    pub handlers: Vec<Handler>,
}

/// A way to run a pod, which a RuntimeClass names.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Handler {
    pub name: String,
    pub recursive_read_only: bool,
    pub user_namespaces: bool,
}

/// A change that the caller did not ask for, or did not wait for.
#[derive(Debug, Clone)]
pub enum Event {
    /// A container exited. Its log is complete.
    ContainerExited(Box<ContainerStatus>),
    /// A sandbox died without being stopped. Its containers have exited; the pod needs a new sandbox.
    SandboxLost(Box<SandboxStatus>),
}

/// The pod that a sandbox is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SandboxMetadata {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub attempt: u32,
}

/// Whose process ids a container sees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PidMode {
    #[default]
    Container,
    Pod,
    Host,
}

/// A pod's quality of service, which decides where its cgroup goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Qos {
    #[default]
    Guaranteed,
    Burstable,
    BestEffort,
}

/// The host's ids that a user namespace's users and groups are, counted from its root.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    pub first: u32,
    pub count: u32,
}

/// What a pod's containers share.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxConfig {
    pub metadata: SandboxMetadata,
    /// Unused with `host_network`, which shares the host's UTS namespace too.
    pub hostname: String,
    pub host_network: bool,
    pub host_ipc: bool,
    pub pid: PidMode,
    /// Gives the pod a user namespace.
    pub user_namespace: Option<IdRange>,
    /// Empty for the default.
    pub handler: String,
    pub qos: Qos,
    /// Namespaced kernel parameters, by dotted name.
    pub sysctls: BTreeMap<String, String>,
    /// Limits on all the containers together.
    pub resources: Resources,
    /// Stored for the caller and returned in the status.
    pub annotations: BTreeMap<String, String>,
    #[serde(skip)]
    pub details: SandboxDetails,
}

/// What a CRI runtime must know of a pod before its first container. The built-in runtime needs none of it.
#[derive(Debug, Clone, Default)]
pub struct SandboxDetails {
    /// Holds the logs of all the containers.
    pub log_dir: PathBuf,
    /// The text of the pod's `/etc/resolv.conf`.
    pub resolv_conf: String,
    pub host_ports: Vec<HostPort>,
    /// Whether any container is.
    pub privileged: bool,
    pub se_linux: Option<SeLinux>,
    /// The pod's own, from which runtimes and network plugins take settings.
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

/// A sandbox as it is now.
#[derive(Debug, Clone, PartialEq)]
pub struct SandboxStatus {
    pub id: SandboxId,
    pub metadata: SandboxMetadata,
    /// False once stopped or lost.
    pub ready: bool,
    pub created_at: Timestamp,
    /// The network namespace, while the sandbox is ready and has one of its own.
    pub netns: Option<PathBuf>,
    /// Empty unless the runtime [owns the network](RuntimeInfo::owns_network).
    pub addresses: Vec<IpAddr>,
    pub annotations: BTreeMap<String, String>,
}

/// Cgroup settings; `None` leaves one unlimited.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    /// Relative weight in cgroup v1's unit, 1,024 to a core.
    pub cpu_shares: Option<u64>,
    /// CPU time allowed in every 100,000 µs.
    pub cpu_quota_micros: Option<u64>,
    /// Swap is denied along with it.
    pub memory_limit_bytes: Option<u64>,
    pub pids_limit: Option<u64>,
    /// Bytes allowed, by page size in bytes.
    pub hugepage_limits: BTreeMap<u64, u64>,
    /// Further cgroup v2 files and their values, such as `memory.min`.
    pub unified: BTreeMap<String, String>,
}

/// Which way later mounts cross a bind mount.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Propagation {
    #[default]
    Private,
    HostToContainer,
    Bidirectional,
}

/// A host file or directory shown in a container. `/etc/hosts` and `/etc/resolv.conf` are given this way.
#[derive(Debug, Clone, Default)]
pub struct Mount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    pub read_only: bool,
    /// Makes the mounts below it read-only too.
    pub recursive_read_only: bool,
    pub propagation: Propagation,
    /// Shows an image, read-only, instead of `host_path`.
    pub image: Option<ImageSource>,
    /// Gives the files the container's SELinux label.
    pub relabel: bool,
}

/// The files of an image that the node has.
#[derive(Debug, Clone, Default)]
pub struct ImageSource {
    pub id: String,
    /// A directory in it, or empty for its root.
    pub sub_path: String,
}

/// A system call filter.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Seccomp {
    #[default]
    Unconfined,
    RuntimeDefault,
    Localhost(PathBuf),
}

/// An AppArmor profile.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum AppArmor {
    /// The runtime's default where the host has AppArmor, and otherwise none.
    #[default]
    Unset,
    Unconfined,
    RuntimeDefault,
    Localhost(String),
}

/// The parts of an SELinux label; an empty one is the runtime's to choose.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeLinux {
    pub user: String,
    pub role: String,
    pub r#type: String,
    pub level: String,
}

/// Who a container runs as, and what it may do.
#[derive(Debug, Clone, Default)]
pub struct Security {
    /// Replaces the image's user.
    pub run_as_user: Option<u32>,
    /// Replaces the user's primary group.
    pub run_as_group: Option<u32>,
    /// Added to the groups that the image gives the user.
    pub supplemental_groups: Vec<u32>,
    /// Leaves out the groups that the image gives the user.
    pub strict_groups: bool,
    /// Names as a pod spells them, such as `NET_ADMIN` or `ALL`.
    pub add_capabilities: Vec<String>,
    pub drop_capabilities: Vec<String>,
    pub privileged: bool,
    pub read_only_root: bool,
    pub no_new_privileges: bool,
    /// Leaves `/proc` and `/sys` without their masked and read-only paths.
    pub unmasked_proc: bool,
    pub seccomp: Seccomp,
    pub app_armor: AppArmor,
    pub se_linux: Option<SeLinux>,
}

/// A container to create.
#[derive(Debug, Clone, Default)]
pub struct ContainerConfig {
    pub name: String,
    /// The restart count.
    pub attempt: u32,
    /// The name or id of an image that the node has.
    pub image: String,
    /// Replaces the image's entrypoint, and its arguments too.
    pub command: Vec<String>,
    /// Replaces the image's arguments.
    pub args: Vec<String>,
    pub working_dir: Option<String>,
    /// Added to the image's environment; a later entry wins. `HOSTNAME`, `HOME` and `PATH` have defaults.
    pub env: Vec<(String, String)>,
    pub mounts: Vec<Mount>,
    /// The absolute path of the log file, in CRI format. Its directory is made if missing.
    pub log_path: PathBuf,
    /// Keeps standard input open, where it would be `/dev/null`.
    pub stdin: bool,
    /// Closes standard input when the first client that attached to it leaves.
    pub stdin_once: bool,
    /// Joins the PID namespace of this running container.
    pub pid_target: Option<ContainerId>,
    /// Gives the container a terminal.
    pub tty: bool,
    /// Such as `SIGUSR1`; replaces the image's.
    pub stop_signal: Option<String>,
    pub resources: Resources,
    /// Raised to the node's own value if the node lacks `CAP_SYS_RESOURCE`.
    pub oom_score_adj: i32,
    pub security: Security,
    /// Stored for the caller and returned in the status.
    pub annotations: BTreeMap<String, String>,
}

/// How a container ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// 128 plus the signal's number if a signal ended it.
    pub code: i32,
    /// `Completed`, `Error`, `OOMKilled`, `StartError`, or `Unknown` if the sandbox was lost.
    pub reason: String,
    pub message: String,
    pub finished_at: Timestamp,
}

/// Where a container is in its life.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ContainerState {
    Created,
    Running,
    Exited(Exit),
}

/// The ids that a container's first process was given.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    /// Stands for the ids where a runtime does not report them. No process can have these.
    pub const UNKNOWN: Self = Self { uid: u32::MAX, gid: u32::MAX, groups: Vec::new() };
}

/// A container as it is now.
#[derive(Debug, Clone, PartialEq)]
pub struct ContainerStatus {
    pub id: ContainerId,
    pub sandbox: SandboxId,
    /// The uid of the sandbox's pod.
    pub pod_uid: String,
    pub name: String,
    pub attempt: u32,
    pub state: ContainerState,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    /// The image's full name, for a container status's `image`.
    pub image: String,
    /// `NAME@sha256:…` for a pulled image and otherwise the id, for a container status's `imageID`.
    pub image_ref: String,
    pub user: User,
    pub log_path: PathBuf,
    pub annotations: BTreeMap<String, String>,
}

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TerminalSize {
    pub width: u16,
    pub height: u16,
}

/// A command to run in a container. Output without a writer is discarded.
#[derive(Default)]
pub struct Exec {
    pub command: Vec<String>,
    /// Its end closes the command's input.
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Unused with a terminal, which has one output.
    pub stderr: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Asks for a terminal, and carries its size changes.
    pub terminal: Option<mpsc::Receiver<TerminalSize>>,
}

/// A client of a container's own streams. Output without a writer is not sent.
#[derive(Default)]
pub struct Attach {
    pub stdin: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stdout: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    pub stderr: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// The size changes of the client's terminal, if it has one.
    pub terminal: Option<mpsc::Receiver<TerminalSize>>,
}

/// A byte stream in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// What a finished command wrote, up to 16 MiB of each stream.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ExecOutput {
    pub exit_code: i32,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// An image on the node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Image {
    /// The digest of its configuration, `sha256:…`.
    pub id: String,
    /// Full names, such as `docker.io/library/nginx:latest`.
    pub tags: Vec<String>,
    /// `NAME@sha256:…` for each manifest that it was pulled by.
    pub digests: Vec<String>,
    /// The size of its layers, uncompressed.
    pub size_bytes: u64,
    /// `USER[:GROUP]` by name or number; empty means root.
    pub user: String,
}

/// Credentials for a registry.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum RegistryAuth {
    /// Sent to the registry, or exchanged for a token if it asks for one.
    Basic { username: String, password: String },
    /// A bearer token.
    Token(String),
}
