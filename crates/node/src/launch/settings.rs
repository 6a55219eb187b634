//! The cgroup and security settings that follow from a spec.

use keelson_rules::{QosClass, Resources};
use keelson_runtime::{Seccomp, Security};

use crate::pod::Pod;
use crate::pod::spec::Container;

const SYSTEM_NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;

pub fn cgroup(requests: &Resources, limits: &Resources) -> keelson_runtime::Resources {
    let set = |amount: i64| u64::try_from(amount).ok().filter(|amount| *amount > 0);
    // The bounds are the kernel's.
    keelson_runtime::Resources {
        cpu_shares: Some((set(requests.milli_cpu).unwrap_or(0).saturating_mul(1024) / 1000).clamp(2, 262_144)),
        cpu_quota_micros: set(limits.milli_cpu).map(|milli| milli.saturating_mul(100).max(1000)),
        memory_limit_bytes: set(limits.memory),
        ..Default::default()
    }
}

/// When the machine runs out of memory, containers that asked for less of it are killed first.
pub fn oom_score_adj(pod: &Pod, requested_memory: i64, machine_memory: i64) -> i32 {
    match pod.needs.qos_class {
        _ if pod.needs.priority >= SYSTEM_NODE_CRITICAL_PRIORITY => -997,
        QosClass::Guaranteed => -997,
        QosClass::BestEffort => 1000,
        QosClass::Burstable => {
            (1000 - requested_memory.saturating_mul(1000) / machine_memory.max(1)).clamp(3, 999) as i32
        }
    }
}

/// A container's settings override its pod's.
pub fn security(pod: &Pod, container: &Container, image_user: &str) -> Result<Security, String> {
    let (shared, own) = (&pod.spec.security_context, &container.security_context);
    let run_as_user = own.run_as_user.or(shared.run_as_user);
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) {
        check_non_root(run_as_user, image_user).map_err(|why| {
            let meta = &pod.metadata;
            format!("{why} (pod: \"{}_{}({})\", container: {})", meta.name, meta.namespace, meta.uid, container.name)
        })?;
    }
    let capabilities = |list| own.capabilities.get(list).cloned().unwrap_or_default();
    Ok(Security {
        run_as_user,
        run_as_group: own.run_as_group.or(shared.run_as_group),
        supplemental_groups: shared.fs_group.iter().chain(&shared.supplemental_groups).copied().collect(),
        strict_groups: shared.supplemental_groups_policy == "Strict",
        add_capabilities: capabilities("add"),
        drop_capabilities: capabilities("drop"),
        privileged: own.privileged,
        read_only_root: own.read_only_root_filesystem,
        no_new_privileges: own.allow_privilege_escalation == Some(false),
        unmasked_proc: own.proc_mount == "Unmasked",
        seccomp: Seccomp::Unconfined,
        ..Security::default()
    })
}

fn check_non_root(run_as_user: Option<u32>, image_user: &str) -> Result<(), String> {
    let name = image_user.split(':').next().unwrap_or_default();
    match (run_as_user, if name.is_empty() { Ok(0) } else { name.parse::<u32>() }) {
        (Some(0), _) => Err("container's runAsUser breaks non-root policy".to_owned()),
        (None, Ok(0)) => Err("container has runAsNonRoot and image will run as root".to_owned()),
        (None, Err(_)) => Err(format!(
            "container has runAsNonRoot and image has non-numeric user ({name}), cannot verify user is non-root"
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_user_known_not_to_be_root_passes() {
        let cases = [(None, ""), (None, "0:1"), (None, "nginx"), (None, "4294967296"), (Some(0), "7")];
        for (run_as_user, image_user) in cases {
            assert!(check_non_root(run_as_user, image_user).is_err(), "{run_as_user:?} {image_user}");
        }
        assert!(check_non_root(None, "7:0").is_ok() && check_non_root(Some(7), "").is_ok());
    }

    #[test]
    fn cpu_amounts_stay_within_the_kernels_bounds() {
        for (cpu, shares, quota) in [("0", 2, None), ("1m", 2, Some(1000)), ("250m", 256, Some(25_000))] {
            let amounts = serde_json::from_value(json!({"cpu": cpu})).unwrap();
            let found = cgroup(&amounts, &amounts);
            assert_eq!(
                (found.cpu_shares, found.cpu_quota_micros, found.memory_limit_bytes),
                (Some(shares), quota, None)
            );
        }
    }
}
