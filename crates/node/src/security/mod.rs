//! How far a pod is confined: what its security contexts ask for, and whether this node grants it.

mod profiles;
mod sysctls;
mod users;

use keelson_runtime::{SeLinux, Security};

pub use self::sysctls::{SysctlPattern, sysctls};
pub use self::users::user_namespace;
use crate::Config;
use crate::pod::Pod;
use crate::pod::spec::Container;
use crate::pod::status::Waiting;

/// What a node allows its pods, and what it imposes on them.
#[derive(Debug, Clone, Default)]
pub struct SecuritySettings {
    /// The sysctls that pods may set besides the safe ones.
    pub allowed_unsafe_sysctls: Vec<SysctlPattern>,
    /// Whether a container that names no seccomp profile gets `RuntimeDefault`.
    pub seccomp_default: bool,
}

/// Why this node will never run `pod`.
pub fn objection(pod: &Pod, settings: &SecuritySettings) -> Option<Waiting> {
    let reject = |reason: &str, why: String| Waiting::new(reason, format!("Pod was rejected: {why}"));
    let sysctls = sysctls::check(pod, &settings.allowed_unsafe_sysctls).map_err(|why| reject("SysctlForbidden", why));
    sysctls.and_then(|()| profiles::check_app_armor(pod).map_err(|why| reject("AppArmor", why))).err()
}

/// A container's settings override its pod's.
pub fn of_container(config: &Config, pod: &Pod, container: &Container, image_user: &str) -> Result<Security, String> {
    let (shared, own) = (&pod.spec.security_context, &container.security_context);
    let run_as_user = own.run_as_user.or(shared.run_as_user);
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) {
        check_non_root(run_as_user, image_user).map_err(|why| {
            let meta = &pod.metadata;
            format!("{why} (pod: \"{}_{}({})\", container: {})", meta.name, meta.namespace, meta.uid, container.name)
        })?;
    }
    let capabilities = |list| own.capabilities.get(list).cloned().unwrap_or_default();
    let se_linux = own.se_linux_options.as_ref().or(shared.se_linux_options.as_ref()).map(|options| SeLinux {
        user: options.user.clone(),
        role: options.role.clone(),
        r#type: options.kind.clone(),
        level: options.level.clone(),
    });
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
        seccomp: profiles::seccomp(config, pod, container)?,
        app_armor: profiles::app_armor(pod, container)?,
        se_linux,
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
    use super::*;

    #[test]
    fn only_a_user_known_not_to_be_root_passes() {
        let cases = [(None, ""), (None, "0:1"), (None, "nginx"), (None, "4294967296"), (Some(0), "7")];
        for (run_as_user, image_user) in cases {
            assert!(check_non_root(run_as_user, image_user).is_err(), "{run_as_user:?} {image_user}");
        }
        assert!(check_non_root(None, "7:0").is_ok() && check_non_root(Some(7), "").is_ok());
    }
}
