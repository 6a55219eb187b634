//! The checks of the baseline level, which closes the known ways from a pod to its node.

use std::collections::BTreeSet;

use keelson_primitives::JsonExt;
use serde_json::Value;

use super::Violation;
use super::pod::{Culprits, Pod, named, note_unless, plural, quoted, uses};

#[rustfmt::skip]
const DEFAULT_CAPABILITIES: [&str; 13] = [
    "AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE", "SETFCAP",
    "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT",
];

/// Each with the minor version that first allowed it.
const SAFE_SYSCTLS: [(&str, u64); 12] = [
    ("kernel.shm_rmid_forced", 0),
    ("net.ipv4.ip_local_port_range", 0),
    ("net.ipv4.ip_unprivileged_port_start", 0),
    ("net.ipv4.ping_group_range", 0),
    ("net.ipv4.tcp_syncookies", 0),
    ("net.ipv4.ip_local_reserved_ports", 27),
    ("net.ipv4.tcp_fin_timeout", 29),
    ("net.ipv4.tcp_keepalive_intvl", 29),
    ("net.ipv4.tcp_keepalive_probes", 29),
    ("net.ipv4.tcp_keepalive_time", 29),
    ("net.ipv4.tcp_rmem", 32),
    ("net.ipv4.tcp_wmem", 32),
];

const HANDLERS: [&str; 5] =
    ["livenessProbe", "readinessProbe", "startupProbe", "lifecycle.postStart", "lifecycle.preStop"];

/// Whether a seccomp or AppArmor profile is given and confines nothing.
fn is_unconfined<'a>(profile: &'a Value, types: &mut BTreeSet<&'a str>) -> bool {
    !profile.is_null() && note_unless(&["RuntimeDefault", "Localhost"], profile.str_at("type"), types)
}

/// The annotations with a chosen key that name neither an allowed nor a local profile, as `key="value"`.
fn unconfined_annotations(pod: &Pod<'_>, is_chosen: impl Fn(&str) -> bool, allowed: [&str; 2]) -> Vec<String> {
    let chosen = pod.metadata.entries_at("annotations").filter(|(key, _)| is_chosen(key));
    let profiles = chosen.map(|(key, value)| (key, value.str_at("")));
    let forbidden = profiles.filter(|(_, profile)| !allowed.contains(profile) && !profile.starts_with("localhost/"));
    let mut found: Vec<_> = forbidden.map(|(key, profile)| format!("{key}={profile:?}")).collect();
    found.sort();
    found
}

pub fn app_armor(pod: &Pod<'_>) -> Option<Violation> {
    let mut types = BTreeSet::new();
    let in_fields = pod.contexts_where(|context| is_unconfined(context.at("appArmorProfile"), &mut types));
    let is_chosen = |key: &str| key.starts_with("container.apparmor.security.beta.kubernetes.io/");
    let annotations = unconfined_annotations(pod, is_chosen, ["", "runtime/default"]);
    let in_annotations = (!annotations.is_empty()).then(|| plural("annotation", annotations.len()));
    let culprits: Vec<_> = in_fields.phrase().into_iter().chain(in_annotations).collect();
    let values: Vec<&str> = types.into_iter().chain(annotations.iter().map(String::as_str)).collect();
    (!values.is_empty()).then(|| Violation {
        reason: if values.len() == 1 { "forbidden AppArmor profile" } else { "forbidden AppArmor profiles" },
        detail: format!("{} must not set AppArmor profile type to {}", culprits.join(" and "), quoted(&values)),
    })
}

/// Blames the containers that add a capability beyond `allowed`.
pub fn added_capabilities(pod: &Pod<'_>, allowed: &[&str], reason: &'static str) -> Option<Violation> {
    let mut added = BTreeSet::new();
    let culprits = pod.containers_where(|context| {
        context.strings_at("capabilities.add").filter(|name| note_unless(allowed, name, &mut added)).count() > 0
    });
    culprits.blame(reason, format_args!("must not include {} in securityContext.capabilities.add", quoted(&added)))
}

pub fn capabilities(pod: &Pod<'_>) -> Option<Violation> {
    added_capabilities(pod, &DEFAULT_CAPABILITIES, "non-default capabilities")
}

pub fn host_namespaces(pod: &Pod<'_>) -> Option<Violation> {
    let shared = ["hostNetwork", "hostPID", "hostIPC"].into_iter().filter(|field| pod.spec.bool_at(field));
    let shared: Vec<_> = shared.map(|field| format!("{field}=true")).collect();
    (!shared.is_empty()).then(|| Violation { reason: "host namespaces", detail: shared.join(", ") })
}

pub fn host_paths(pod: &Pod<'_>) -> Option<Violation> {
    let volumes = pod.spec.items_at("volumes").iter().filter(|volume| !volume.at("hostPath").is_null());
    let names: Vec<_> = volumes.map(|volume| volume.str_at("name")).collect();
    (!names.is_empty()).then(|| Violation { reason: "hostPath volumes", detail: named("volume", &names) })
}

pub fn host_ports(pod: &Pod<'_>) -> Option<Violation> {
    let (mut culprits, mut ports) = (Culprits::default(), BTreeSet::new());
    for container in pod.containers() {
        let taken = container.items_at("ports").iter().map(|port| port.int_at("hostPort")).filter(|port| *port != 0);
        culprits.containers.extend(taken.clone().next().map(|_| container.str_at("name")));
        ports.extend(taken.map(|port| port.to_string()));
    }
    let (verb, noun) = (uses(culprits.containers.len()), plural("hostPort", ports.len()));
    culprits.blame("hostPort", format_args!("{verb} {noun} {}", Vec::from_iter(ports).join(", ")))
}

pub fn probe_hosts(pod: &Pod<'_>) -> Option<Violation> {
    const REASON: &str = "probe or lifecycle host";
    let (mut names, mut hosts) = (BTreeSet::new(), BTreeSet::new());
    for container in pod.containers() {
        for handler in HANDLERS.map(|path| container.at(path)) {
            for path in ["httpGet.host", "tcpSocket.host"] {
                if note_unless(&[""], handler.str_at(path), &mut hosts) {
                    names.insert(container.str_at("name"));
                }
            }
        }
    }
    let verb = uses(names.len());
    let culprits = Culprits { pod: false, containers: names.into_iter().collect() };
    culprits.blame(REASON, format_args!("{verb} {}", named(REASON, &hosts)))
}

pub fn privileged(pod: &Pod<'_>) -> Option<Violation> {
    let culprits = pod.containers_where(|context| context.bool_at("privileged"));
    culprits.blame("privileged", "must not set securityContext.privileged=true")
}

pub fn proc_mount(pod: &Pod<'_>) -> Option<Violation> {
    super::restricted::proc_mount(pod).filter(|_| !pod.is_excused_by_user_namespace())
}

pub fn se_linux(pod: &Pod<'_>) -> Option<Violation> {
    const TYPES: [&str; 5] = ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"];
    let allowed = if pod.minor >= 31 { &TYPES[..] } else { &TYPES[..4] };
    let (mut types, mut sets_user, mut sets_role) = (BTreeSet::new(), false, false);
    let culprits = pod.contexts_where(|context| {
        let options = context.at("seLinuxOptions");
        let (user, role) = (!options.str_at("user").is_empty(), !options.str_at("role").is_empty());
        (sets_user, sets_role) = (sets_user || user, sets_role || role);
        note_unless(allowed, options.str_at("type"), &mut types) || user || role
    });
    let faults = [
        (!types.is_empty()).then(|| named("type", &types)),
        sets_user.then(|| "user may not be set".to_owned()),
        sets_role.then(|| "role may not be set".to_owned()),
    ];
    let faults = faults.into_iter().flatten().collect::<Vec<_>>().join("; ");
    culprits.blame("seLinuxOptions", format_args!("set forbidden securityContext.seLinuxOptions: {faults}"))
}

/// Before there was a field for it, annotations chose the profile.
pub fn seccomp_annotations(pod: &Pod<'_>) -> Option<Violation> {
    let is_chosen = |key: &str| match key.strip_prefix("container.seccomp.security.alpha.kubernetes.io/") {
        Some(name) => pod.containers().any(|container| container.str_at("name") == name),
        None => key == "seccomp.security.alpha.kubernetes.io/pod",
    };
    let found = unconfined_annotations(pod, is_chosen, ["runtime/default", "docker/default"]);
    (!found.is_empty()).then(|| Violation {
        reason: "seccompProfile",
        detail: format!("forbidden {} {}", plural("annotation", found.len()), found.join(", ")),
    })
}

pub fn seccomp(pod: &Pod<'_>) -> Option<Violation> {
    let mut types = BTreeSet::new();
    let culprits = pod.contexts_where(|context| is_unconfined(context.at("seccompProfile"), &mut types));
    let types = quoted(&types);
    culprits.blame("seccompProfile", format_args!("must not set securityContext.seccompProfile.type to {types}"))
}

pub fn sysctls(pod: &Pod<'_>) -> Option<Violation> {
    let names = pod.spec.items_at("securityContext.sysctls").iter().map(|sysctl| sysctl.str_at("name"));
    let is_safe = |name: &str| SAFE_SYSCTLS.iter().any(|(safe, since)| *safe == name && pod.minor >= *since);
    let forbidden: Vec<_> = names.filter(|name| !is_safe(name)).collect();
    (!forbidden.is_empty()).then(|| Violation { reason: "forbidden sysctls", detail: forbidden.join(", ") })
}

pub fn host_process(pod: &Pod<'_>) -> Option<Violation> {
    let culprits = pod.contexts_where(|context| context.bool_at("windowsOptions.hostProcess"));
    culprits.blame("hostProcess", "must not set securityContext.windowsOptions.hostProcess=true")
}
