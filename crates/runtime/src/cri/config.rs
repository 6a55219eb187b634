//! Says in CRI's messages what a sandbox or a container is to be.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_plugins::cri::{self, NamespaceMode, ProfileType};
use keelson_rules::{HostPort, Protocol};
use prost::Message;

use crate::api::*;
use crate::error::{Result, fail};
use crate::spec;

/// The labels by which tools such as `crictl` and log collectors know a pod's parts.
const POD_NAME: &str = "io.kubernetes.pod.name";
const POD_NAMESPACE: &str = "io.kubernetes.pod.namespace";
pub const POD_UID: &str = "io.kubernetes.pod.uid";
const CONTAINER_NAME: &str = "io.kubernetes.container.name";
/// CRI's status of a container does not name its sandbox.
pub const SANDBOX_ID: &str = "keelson.sandbox";
/// CRI wants a sandbox's configuration again with each container, and has no call that returns it.
const SANDBOX_CONFIG: &str = "keelson.sandbox-config";

const CPU_PERIOD_MICROS: i64 = 100_000;
/// In the order of CRI's numbers, which start at 1. The real-time signals follow.
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT SEGV STKFLT \
    STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ";

type Labels = BTreeMap<String, String>;

pub fn sandbox(config: &SandboxConfig, cgroup_parent: String, owner: Labels) -> cri::PodSandboxConfig {
    let (details, SandboxMetadata { namespace, name, uid, attempt }) = (&config.details, config.metadata.clone());
    let shared = |with_host| if with_host { NamespaceMode::Node } else { NamespaceMode::Pod };
    let pid = match config.pid {
        PidMode::Container => NamespaceMode::Container,
        PidMode::Pod => NamespaceMode::Pod,
        PidMode::Host => NamespaceMode::Node,
    };
    let userns_options = config.user_namespace.map(|IdRange { first, count }| {
        let ids = vec![cri::IdMapping { host_id: first, container_id: 0, length: count }];
        cri::UserNamespace { mode: NamespaceMode::Pod.into(), uids: ids.clone(), gids: ids }
    });
    let security = cri::SandboxSecurity {
        namespace_options: Some(cri::NamespaceOption {
            network: shared(config.host_network).into(),
            pid: pid.into(),
            ipc: shared(config.host_ipc).into(),
            target_id: String::new(),
            userns_options,
        }),
        selinux_options: details.se_linux.clone().map(se_linux),
        privileged: details.privileged,
        seccomp: Some(profile(ProfileType::RuntimeDefault, "")),
    };
    let mut sandbox = cri::PodSandboxConfig {
        metadata: Some(cri::PodSandboxMetadata { name, uid, namespace, attempt }),
        // Runtimes refuse a name for a pod that shares the host's.
        hostname: if config.host_network { String::new() } else { config.hostname.clone() },
        log_directory: text(&details.log_dir),
        dns_config: Some(dns(&details.resolv_conf)),
        port_mappings: details.host_ports.iter().filter(|_| !config.host_network).map(port_mapping).collect(),
        labels: details.labels.clone(),
        annotations: Labels::new(),
        linux: Some(cri::LinuxPodSandboxConfig {
            cgroup_parent,
            security_context: Some(security),
            sysctls: config.sysctls.clone(),
            resources: Some(resources(&config.resources)),
        }),
    };
    sandbox.labels.extend(pod_labels(&sandbox).chain(owner));
    let saved = (SANDBOX_CONFIG.to_owned(), STANDARD.encode(sandbox.encode_to_vec()));
    // Ours come last, so that a pod's annotation cannot stand in for one.
    sandbox
        .annotations
        .extend(details.annotations.clone().into_iter().chain(config.annotations.clone()).chain([saved]));
    sandbox
}

/// The configuration that a sandbox with these annotations was made from.
pub fn saved_sandbox(annotations: &Labels) -> Option<cri::PodSandboxConfig> {
    let saved = cri::PodSandboxConfig::decode(&*STANDARD.decode(annotations.get(SANDBOX_CONFIG)?).ok()?).ok()?;
    Some(cri::PodSandboxConfig { annotations: annotations.clone(), ..saved })
}

pub fn namespaces(sandbox: &cri::PodSandboxConfig) -> cri::NamespaceOption {
    let security = sandbox.linux.as_ref().and_then(|linux| linux.security_context.as_ref());
    security.and_then(|security| security.namespace_options.clone()).unwrap_or_default()
}

fn pod_labels(sandbox: &cri::PodSandboxConfig) -> impl Iterator<Item = (String, String)> + use<> {
    let pod = sandbox.metadata.clone().unwrap_or_default();
    [(POD_NAME.into(), pod.name), (POD_NAMESPACE.into(), pod.namespace), (POD_UID.into(), pod.uid)].into_iter()
}

fn dns(resolv_conf: &str) -> cri::DnsConfig {
    let values = |keyword| {
        let lines = resolv_conf.lines().map(str::split_whitespace);
        let lines = lines.filter_map(|mut words| (words.next() == Some(keyword)).then_some(words));
        lines.flatten().map(str::to_owned).collect()
    };
    cri::DnsConfig { servers: values("nameserver"), searches: values("search"), options: values("options") }
}

fn port_mapping(port: &HostPort) -> cri::PortMapping {
    let protocol = match port.protocol {
        Protocol::Tcp => cri::Protocol::Tcp,
        Protocol::Udp => cri::Protocol::Udp,
        Protocol::Sctp => cri::Protocol::Sctp,
    };
    cri::PortMapping {
        protocol: protocol.into(),
        container_port: port.container_port.into(),
        host_port: port.port.into(),
        host_ip: port.address.map(|address| address.to_string()).unwrap_or_default(),
    }
}

pub fn resources(resources: &Resources) -> cri::LinuxContainerResources {
    let signed = |value: u64| i64::try_from(value).unwrap_or(i64::MAX);
    let hugepages = |(size, limit): (&u64, &u64)| cri::HugepageLimit { page_size: page_size(*size), limit: *limit };
    cri::LinuxContainerResources {
        cpu_period: CPU_PERIOD_MICROS,
        // The kernel's least quota is a millisecond. Zero would leave an earlier quota in place.
        cpu_quota: resources.cpu_quota_micros.map_or(-1, |quota| signed(quota.max(1_000))),
        cpu_shares: resources.cpu_shares.map_or(0, |shares| signed(shares.clamp(2, 262_144))),
        memory_limit_in_bytes: resources.memory_limit_bytes.map_or(0, signed),
        oom_score_adj: 0,
        hugepage_limits: resources.hugepage_limits.iter().map(hugepages).collect(),
        unified: resources.unified.clone(),
    }
}

/// As the kernel names it in cgroup files.
fn page_size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{}KB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{}MB", bytes >> 20),
        _ => format!("{}GB", bytes >> 30),
    }
}

/// `image` is needed only for a container that names a group and no user.
pub fn container(
    config: &ContainerConfig,
    sandbox: &cri::PodSandboxConfig,
    image: Option<&cri::Image>,
    mut labels: Labels,
) -> Result<cri::ContainerConfig> {
    let Ok(log_path) = config.log_path.strip_prefix(&sandbox.log_directory) else {
        fail!("{} is not in the pod's log directory, {}", config.log_path.display(), sandbox.log_directory);
    };
    let mut namespaces = namespaces(sandbox);
    if let Some(target) = &config.pid_target {
        (namespaces.pid, namespaces.target_id) = (NamespaceMode::Target.into(), target.clone());
    }
    let ids = namespaces.userns_options.clone().unwrap_or_default().uids;
    labels.extend(pod_labels(sandbox).chain([(CONTAINER_NAME.into(), config.name.clone())]));
    Ok(cri::ContainerConfig {
        metadata: Some(cri::ContainerMetadata { name: config.name.clone(), attempt: config.attempt }),
        image: Some(image_spec(&config.image)),
        command: config.command.clone(),
        args: config.args.clone(),
        working_dir: config.working_dir.clone().unwrap_or_default(),
        envs: config.env.iter().cloned().map(|(key, value)| cri::KeyValue { key, value }).collect(),
        mounts: config.mounts.iter().map(|it| mount(it, &ids)).collect(),
        labels,
        annotations: config.annotations.clone(),
        log_path: text(log_path),
        stdin: config.stdin,
        stdin_once: config.stdin_once,
        tty: config.tty,
        linux: Some(cri::LinuxContainerConfig {
            resources: Some(cri::LinuxContainerResources {
                oom_score_adj: config.oom_score_adj.into(),
                ..resources(&config.resources)
            }),
            security_context: Some(security(&config.security, namespaces, image)),
        }),
        stop_signal: config.stop_signal.as_deref().map_or(Ok(0), signal)?,
    })
}

pub fn image_spec(image: &str) -> cri::ImageSpec {
    cri::ImageSpec { image: image.into(), user_specified_image: image.into() }
}

fn mount(mount: &Mount, ids: &[cri::IdMapping]) -> cri::Mount {
    let propagation = match mount.propagation {
        Propagation::Private => cri::MountPropagation::Private,
        Propagation::HostToContainer => cri::MountPropagation::HostToContainer,
        Propagation::Bidirectional => cri::MountPropagation::Bidirectional,
    };
    let image = mount.image.as_ref();
    cri::Mount {
        container_path: text(&mount.container_path),
        host_path: if image.is_some() { String::new() } else { text(&mount.host_path) },
        readonly: mount.read_only || image.is_some(),
        selinux_relabel: mount.relabel,
        propagation: propagation.into(),
        uid_mappings: ids.into(),
        gid_mappings: ids.into(),
        recursive_read_only: mount.recursive_read_only,
        image: image.map(|image| image_spec(&image.id)),
        image_sub_path: image.map(|image| image.sub_path.clone()).unwrap_or_default(),
    }
}

fn security(
    security: &Security,
    namespaces: cri::NamespaceOption,
    image: Option<&cri::Image>,
) -> cri::ContainerSecurity {
    let number = |id: u32| cri::Int64Value { value: id.into() };
    // CRI takes no group without a user, so the image's user is spelled out.
    let (run_as_user, run_as_username) = match (security.run_as_user, image) {
        (None, Some(image)) if !image.username.is_empty() => (None, image.username.clone()),
        (None, Some(image)) => (Some(image.uid.clone().unwrap_or_default()), String::new()),
        (user, _) => (user.map(number), String::new()),
    };
    let seccomp = match &security.seccomp {
        Seccomp::Unconfined => profile(ProfileType::Unconfined, ""),
        Seccomp::RuntimeDefault => profile(ProfileType::RuntimeDefault, ""),
        Seccomp::Localhost(path) => profile(ProfileType::Localhost, &text(path)),
    };
    // Older runtimes read only the form in text.
    let (apparmor, apparmor_profile) = match &security.app_armor {
        AppArmor::Unset => (None, String::new()),
        AppArmor::Unconfined => (Some(profile(ProfileType::Unconfined, "")), "unconfined".into()),
        AppArmor::RuntimeDefault => (Some(profile(ProfileType::RuntimeDefault, "")), "runtime/default".into()),
        AppArmor::Localhost(name) => (Some(profile(ProfileType::Localhost, name)), format!("localhost/{name}")),
    };
    // A runtime protects only the paths that it is told to.
    let protected = |paths: Vec<PathBuf>| paths.iter().filter(|_| !security.unmasked_proc).map(|it| text(it)).collect();
    let groups = match security.strict_groups {
        true => cri::SupplementalGroupsPolicy::Strict,
        false => cri::SupplementalGroupsPolicy::Merge,
    };
    cri::ContainerSecurity {
        capabilities: Some(cri::Capability {
            add_capabilities: security.add_capabilities.clone(),
            drop_capabilities: security.drop_capabilities.clone(),
        }),
        privileged: security.privileged,
        namespace_options: Some(namespaces),
        selinux_options: security.se_linux.clone().map(se_linux),
        run_as_user,
        run_as_username,
        run_as_group: security.run_as_group.map(number),
        supplemental_groups: security.supplemental_groups.iter().map(|group| i64::from(*group)).collect(),
        supplemental_groups_policy: groups.into(),
        readonly_rootfs: security.read_only_root,
        no_new_privs: security.no_new_privileges,
        masked_paths: protected(spec::masked_paths()),
        readonly_paths: protected(spec::read_only_paths()),
        seccomp: Some(seccomp),
        apparmor,
        apparmor_profile,
    }
}

fn profile(kind: ProfileType, name: &str) -> cri::SecurityProfile {
    cri::SecurityProfile { profile_type: kind.into(), localhost_ref: name.into() }
}

fn se_linux(SeLinux { user, role, r#type, level }: SeLinux) -> cri::SeLinuxOption {
    cri::SeLinuxOption { user, role, r#type, level }
}

fn signal(name: &str) -> Result<i32> {
    let real_time = (0..=30).map(|step| match step {
        0 => "RTMIN".into(),
        1..=15 => format!("RTMIN+{step}"),
        30 => "RTMAX".into(),
        _ => format!("RTMAX-{}", 30 - step),
    });
    let mut numbered = SIGNALS.split(' ').map(str::to_owned).chain(real_time).zip(1..);
    match numbered.find(|(known, _)| name.strip_prefix("SIG") == Some(known)) {
        Some((_, number)) => Ok(number),
        None => fail!("{name:?} is not a signal"),
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(edit: impl FnOnce(&mut SandboxConfig)) -> cri::PodSandboxConfig {
        let mut config = SandboxConfig { hostname: "web".into(), ..SandboxConfig::default() };
        config.details.log_dir = "/pods/a".into();
        edit(&mut config);
        sandbox(&config, "/parent".into(), [("owner".into(), "us".into())].into())
    }

    #[test]
    fn a_pod_cannot_replace_what_the_node_stores() {
        let made = example(|config| {
            config.details.annotations = [(SANDBOX_CONFIG.into(), "mine".into()), ("a".into(), "b".into())].into();
            config.details.labels = [("owner".into(), "them".into())].into();
            config.details.resolv_conf = "nameserver 10.0.0.1\nsearch a b\nnameserver 10.0.0.2\n".into();
        });
        assert_eq!((&*made.labels["owner"], &*made.annotations["a"]), ("us", "b"));
        assert_eq!(made.dns_config.as_ref().unwrap().servers, ["10.0.0.1", "10.0.0.2"]);
        assert_eq!(saved_sandbox(&made.annotations), Some(made));
    }

    #[test]
    fn a_container_follows_its_sandbox() {
        let sandbox = example(|config| config.user_namespace = Some(IdRange { first: 65_536, count: 65_536 }));
        let mut config = ContainerConfig { log_path: "/pods/a/main/0.log".into(), ..ContainerConfig::default() };
        (config.mounts, config.security.run_as_group) = (vec![Mount::default()], Some(5));
        let image = cri::Image { username: "redis".into(), ..cri::Image::default() };
        let made = container(&config, &sandbox, Some(&image), Labels::new()).unwrap();
        assert_eq!((&*made.log_path, made.mounts[0].uid_mappings[0].host_id), ("main/0.log", 65_536));
        let security = made.linux.unwrap().security_context.unwrap();
        assert_eq!((security.run_as_user, &*security.run_as_username), (None, "redis"));
        assert!(security.masked_paths.contains(&"/proc/kcore".into()));
        assert_eq!(security.namespace_options.unwrap().pid(), NamespaceMode::Container);
    }

    #[test]
    fn signals_and_page_sizes_have_cri_names() {
        let names = ["SIGABRT", "SIGTERM", "SIGXFSZ", "SIGRTMIN", "SIGRTMIN+15", "SIGRTMAX-14", "SIGRTMAX"];
        assert_eq!(names.map(|name| signal(name).unwrap()), [1, 23, 34, 35, 50, 51, 65]);
        assert!(signal("SIGNONE").is_err());
        assert_eq!([64 << 10, 2 << 20, 1 << 30].map(page_size), ["64KB", "2MB", "1GB"]);
    }
}
