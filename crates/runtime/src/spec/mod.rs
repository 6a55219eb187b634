//! Turns a container's configuration and its image into everything that the shim needs to start it.

mod apparmor;
mod capabilities;
mod mounts;
mod selinux;
mod signal;
mod user;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use capabilities::{capability_bits, own_capabilities};
pub use mounts::{Device, Filesystem, MountPoint, SHM_DIR, masked_paths, read_only_paths};
pub use signal::parse_signal;
pub use user::resolve as resolve_user;

use crate::api::{ContainerConfig, IdRange, PidMode, SandboxConfig, User};
use crate::cgroup::Cgroup;
use crate::error::{Result, fail};
use crate::image::{Leased, lookup};
use crate::seccomp::Filter;

/// The name of the file, in a container's directory, that holds its [`Spec`].
pub const SPEC_FILE: &str = "spec.json";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A shim may be older than the Keelson that writes this. It refuses a field that it does not know, rather than run
/// a container less confined than asked; so a new field must be left out while it has its default.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub process: Process,
    pub filesystem: Filesystem,
    pub cgroup: Cgroup,
    pub own_pid_namespace: bool,
    pub own_cgroup_namespace: bool,
    pub log_path: PathBuf,
    pub stdin: bool,
    pub tty: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stdin_once: bool,
    /// The container whose PID namespace this one joins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pid_target: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_namespace: Option<IdRange>,
}

/// What the first process and every exec have in common.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Process {
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    pub working_dir: PathBuf,
    pub user: User,
    /// Such as `CAP_CHOWN`.
    pub capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub oom_score_adj: i32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seccomp: Option<Filter>,
    /// The name of a loaded profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_armor: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub se_linux: Option<String>,
}

/// Where a container will run.
pub struct Surroundings<'a> {
    pub sandbox: &'a SandboxConfig,
    pub sandbox_dir: &'a Path,
    pub cgroup: Cgroup,
    /// The capabilities that the node has to give, one bit each.
    pub capabilities: u64,
}

/// Whether the kernel allows user namespaces.
pub fn has_user_namespaces() -> bool {
    std::fs::read_to_string("/proc/sys/user/max_user_namespaces").is_ok_and(|limit| limit.trim() != "0")
}

impl Spec {
    pub fn new(config: &ContainerConfig, image: &Leased, place: Surroundings) -> Result<Self> {
        let security = &config.security;
        let read = |path: &str| {
            String::from_utf8_lossy(&lookup::read(&image.layers, path.as_ref()).unwrap_or_default()).into_owned()
        };
        let image_user = image.run.user.as_deref().unwrap_or_default();
        let (user, home) = user::resolve(image_user, security, &read("/etc/passwd"), &read("/etc/group"))?;
        let largest_id = user.groups.iter().fold(user.uid, |largest, gid| largest.max(*gid));
        if let Some(range) = place.sandbox.user_namespace.filter(|range| largest_id >= range.count) {
            fail!("the id {largest_id} is outside the pod's user namespace, which has 0 to {}", range.count - 1);
        }
        let capabilities = capabilities::resolve(security, place.capabilities)?;
        let id = place.cgroup.0.first().and_then(|dir| dir.path.file_name()).unwrap_or_default();
        // A privileged container is unconfined whatever its profile, as under every runtime.
        let seccomp = match security.privileged {
            true => None,
            false => Filter::new(&security.seccomp, &capabilities, place.sandbox_dir.join(id))?,
        };
        let labels = selinux::labels(security, place.sandbox_dir)?;
        let (se_linux, file_label) = labels.map(|labels| (labels.process, labels.files)).unzip();
        let working_dir =
            [&config.working_dir, &image.run.working_dir].into_iter().flatten().find(|dir| !dir.is_empty());
        let process = Process {
            args: arguments(config, image)?,
            env: environment(config, image, &place.sandbox.hostname, &home)?,
            working_dir: Path::new("/").join(working_dir.map_or("", String::as_str)),
            user,
            capabilities,
            no_new_privileges: security.no_new_privileges,
            oom_score_adj: config.oom_score_adj.clamp(-1000, 1000),
            seccomp,
            app_armor: apparmor::profile(security)?,
            se_linux,
        };
        if !config.log_path.is_absolute() {
            fail!("the log path {:?} is not absolute", config.log_path);
        }
        Ok(Self {
            process,
            filesystem: Filesystem::new(config, image.layers.clone(), file_label, &place)?,
            own_pid_namespace: place.sandbox.pid == PidMode::Container && config.pid_target.is_none(),
            own_cgroup_namespace: place.cgroup.is_v2() && !security.privileged,
            cgroup: place.cgroup,
            log_path: config.log_path.clone(),
            stdin: config.stdin,
            tty: config.tty,
            stdin_once: config.stdin_once,
            pid_target: config.pid_target.clone(),
            user_namespace: place.sandbox.user_namespace,
        })
    }
}

fn arguments(config: &ContainerConfig, image: &Leased) -> Result<Vec<String>> {
    // Docker writes a cleared entrypoint as one empty string.
    let entrypoint = image.run.entrypoint.as_deref().filter(|words| *words != [""]).unwrap_or_default();
    let args = match (&config.command[..], &config.args[..]) {
        ([], []) => [entrypoint, image.run.cmd.as_deref().unwrap_or_default()].concat(),
        ([], args) => [entrypoint, args].concat(),
        (command, args) => [command, args].concat(),
    };
    if args.is_empty() {
        fail!("no command specified, and the image has none");
    }
    Ok(args)
}

fn environment(config: &ContainerConfig, image: &Leased, hostname: &str, home: &str) -> Result<Vec<(String, String)>> {
    let defaults = [("PATH", DEFAULT_PATH), ("HOME", home)].into_iter().chain(config.tty.then_some(("TERM", "xterm")));
    let from_image = image.run.env.iter().flatten().filter_map(|variable| variable.split_once('='));
    let given = config.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let mut env: Vec<(String, String)> = Vec::new();
    let mut positions = std::collections::HashMap::new();
    for (name, value) in defaults.chain(from_image).chain([("HOSTNAME", hostname)]).chain(given) {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            fail!("the environment variable {name:?} has an invalid name, or a NUL byte in its value");
        }
        match *positions.entry(name).or_insert(env.len()) {
            position if position < env.len() => env[position].1 = value.to_owned(),
            _ => env.push((name.to_owned(), value.to_owned())),
        }
    }
    Ok(env)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::RunConfig;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    fn image(run: RunConfig) -> Leased {
        Leased { name: String::new(), image_ref: String::new(), run, layers: vec![] }
    }

    #[test]
    fn the_command_overrides_the_image() {
        let full = image(RunConfig { entrypoint: Some(words("entry")), cmd: Some(words("cmd")), ..Default::default() });
        for (command, args, expected) in
            [("", "", "entry cmd"), ("", "a", "entry a"), ("c", "", "c"), ("c", "a", "c a")]
        {
            let config = ContainerConfig { command: words(command), args: words(args), ..Default::default() };
            assert_eq!(arguments(&config, &full).unwrap(), words(expected));
        }
        assert!(arguments(&ContainerConfig::default(), &image(RunConfig::default())).is_err());
    }

    #[test]
    fn later_variables_win() {
        let image =
            image(RunConfig { env: Some(words("PATH=/bin A=1=2 B=image HOSTNAME=builder")), ..Default::default() });
        let config = ContainerConfig { env: vec![("B".into(), "pod".into())], ..Default::default() };
        let env = environment(&config, &image, "web", "/root").unwrap();
        let env: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(env, words("PATH=/bin HOME=/root A=1=2 B=pod HOSTNAME=web"));
    }
}
