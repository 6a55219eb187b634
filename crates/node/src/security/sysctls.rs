//! Which kernel parameters a pod may set.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::pod::Pod;

/// Those that upstream allows by default, since they cannot affect another pod.
const SAFE: &str = "kernel.shm_rmid_forced net.ipv4.ip_local_port_range net.ipv4.ip_local_reserved_ports \
    net.ipv4.ip_unprivileged_port_start net.ipv4.ping_group_range net.ipv4.tcp_fin_timeout \
    net.ipv4.tcp_keepalive_intvl net.ipv4.tcp_keepalive_probes net.ipv4.tcp_keepalive_time net.ipv4.tcp_rmem \
    net.ipv4.tcp_syncookies net.ipv4.tcp_wmem";

/// The name of a sysctl that belongs to a namespace, or the start of such names followed by `*`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SysctlPattern(String);

impl FromStr for SysctlPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = dotted(text);
        let stem = pattern.strip_suffix('*').unwrap_or(&pattern);
        if !stem.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-./".contains(&byte)) {
            return Err(format!("{text:?} is not the name of a sysctl, nor the start of one followed by *"));
        }
        namespace(stem).ok_or_else(|| format!("the sysctls {text:?} are not known to be namespaced"))?;
        Ok(Self(pattern))
    }
}

impl SysctlPattern {
    fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |stem| name.starts_with(stem))
    }
}

/// A pod's sysctls, by dotted name.
pub fn sysctls(pod: &Pod) -> BTreeMap<String, String> {
    pod.spec.security_context.sysctls.iter().map(|sysctl| (dotted(&sysctl.name), sysctl.value.clone())).collect()
}

pub fn check(pod: &Pod, allowed: &[SysctlPattern]) -> Result<(), String> {
    for name in pod.spec.security_context.sysctls.iter().map(|sysctl| dotted(&sysctl.name)) {
        let is_listed =
            SAFE.split(' ').any(|safe| safe == name) || allowed.iter().any(|pattern| pattern.matches(&name));
        let why = match namespace(&name) {
            _ if !is_listed => "not allowlisted",
            // The host's network comes with its host and domain names.
            Some(Namespace::Network | Namespace::Uts) if pod.spec.host_network => "not allowed with host net enabled",
            Some(Namespace::Ipc) if pod.spec.host_ipc => "not allowed with host ipc enabled",
            _ => continue,
        };
        return Err(format!("forbidden sysctl: {name:?} {why}"));
    }
    Ok(())
}

enum Namespace {
    Ipc,
    Network,
    Uts,
}

fn namespace(name: &str) -> Option<Namespace> {
    match name {
        "kernel.sem" => Some(Namespace::Ipc),
        "kernel.domainname" => Some(Namespace::Uts),
        _ if ["kernel.shm", "kernel.msg", "fs.mqueue."].iter().any(|stem| name.starts_with(stem)) => {
            Some(Namespace::Ipc)
        }
        _ => name.starts_with("net.").then_some(Namespace::Network),
    }
}

/// The first separator says which is in use; the other one is then part of a name, as in `eth0.100`.
fn dotted(name: &str) -> String {
    let is_slashed = name.chars().find(|c| matches!(c, '.' | '/')) == Some('/');
    let swap = |c| match c {
        '.' if is_slashed => '/',
        '/' if is_slashed => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sysctl_must_be_listed_and_the_pods_own() {
        let allowed = ["kernel.msg*", "net/ipv4/conf/eth0.1/rp_filter"].map(|pattern| pattern.parse().unwrap());
        #[rustfmt::skip]
        let cases = [
            ("kernel/shm_rmid_forced",         "hostNetwork", ""),
            ("kernel.msgmax",                  "hostPID",     ""),
            ("net.ipv4.conf.eth0/1.rp_filter", "hostIPC",     ""),
            ("net.core.somaxconn",             "hostPID",     "not allowlisted"),
            ("net.ipv4.tcp_rmem",              "hostNetwork", "not allowed with host net enabled"),
            ("kernel.msgmax",                  "hostIPC",     "not allowed with host ipc enabled"),
        ];
        for (name, shared, why) in cases {
            let pod =
                Pod::example(json!({shared: true, "securityContext": {"sysctls": [{"name": name, "value": "1"}]}}));
            let expected = (!why.is_empty()).then(|| format!("forbidden sysctl: {name:?} {why}"));
            assert_eq!(check(&pod, &allowed).err(), expected);
        }
    }

    #[test]
    fn a_pattern_cannot_reach_the_hosts_parameters() {
        for pattern in ["*", "kernel.*", "vm.swappiness", "net*", "net.*.a", ""] {
            assert!(pattern.parse::<SysctlPattern>().is_err(), "{pattern}");
        }
    }
}
