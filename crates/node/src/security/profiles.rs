//! Which seccomp and AppArmor profiles a container gets.

use std::path::{Component, Path};

use keelson_runtime::{AppArmor, Seccomp};

use crate::Config;
use crate::pod::Pod;
use crate::pod::spec::{Container, Profile};

/// In the data directory, as in a kubelet's.
const SECCOMP_DIR: &str = "seccomp";
const APP_ARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

pub fn seccomp(config: &Config, pod: &Pod, container: &Container) -> Result<Seccomp, String> {
    let chosen = container.security_context.seccomp_profile.as_ref();
    let Some(Profile { kind, localhost_profile }) = chosen.or(pod.spec.security_context.seccomp_profile.as_ref())
    else {
        return Ok(if config.security.seccomp_default { Seccomp::RuntimeDefault } else { Seccomp::Unconfined });
    };
    // No API server has validated a static pod.
    let descends =
        Path::new(localhost_profile).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    match kind.as_str() {
        "Unconfined" => Ok(Seccomp::Unconfined),
        "RuntimeDefault" => Ok(Seccomp::RuntimeDefault),
        "Localhost" if localhost_profile.is_empty() || !descends => {
            Err(format!("localhostProfile {localhost_profile:?} must be a path below the node's seccomp directory"))
        }
        "Localhost" => std::path::absolute(config.data_dir.join(SECCOMP_DIR).join(localhost_profile))
            .map(Seccomp::Localhost)
            .map_err(|error| format!("cannot find the node's seccomp directory: {error}")),
        other => Err(format!("unknown seccomp profile type {other:?}")),
    }
}

/// The container's field comes first, then its annotation, then the pod's field.
pub fn app_armor(pod: &Pod, container: &Container) -> Result<AppArmor, String> {
    let annotation = pod.annotations.get(&format!("{APP_ARMOR_ANNOTATION}{}", container.name));
    let annotated = annotation.filter(|value| !value.is_empty()).map(|value| match value {
        "runtime/default" => ("RuntimeDefault", ""),
        "unconfined" => ("Unconfined", ""),
        other => other.strip_prefix("localhost/").map_or((other, ""), |name| ("Localhost", name)),
    });
    let [own, shared] = [&container.security_context.app_armor_profile, &pod.spec.security_context.app_armor_profile]
        .map(|field| field.as_ref().map(|profile| (profile.kind.as_str(), profile.localhost_profile.as_str())));
    match own.or(annotated).or(shared) {
        None => Ok(AppArmor::Unset),
        Some(("Unconfined", _)) => Ok(AppArmor::Unconfined),
        Some(("RuntimeDefault", _)) => Ok(AppArmor::RuntimeDefault),
        Some(("Localhost", name)) if name.trim().is_empty() => Err("invalid empty AppArmor profile name".to_owned()),
        Some(("Localhost", name)) => Ok(AppArmor::Localhost(name.to_owned())),
        Some((other, _)) => Err(format!("unknown AppArmor profile type {other:?}")),
    }
}

/// A pod that asks for a profile does not run without it.
pub fn check_app_armor(pod: &Pod) -> Result<(), String> {
    for (_, container) in pod.containers() {
        let profile = app_armor(pod, container).map_err(|why| format!("Cannot enforce AppArmor: {why}"))?;
        if !matches!(profile, AppArmor::Unset | AppArmor::Unconfined) && !host_has_app_armor() {
            return Err("Cannot enforce AppArmor: AppArmor is not enabled on the host".to_owned());
        }
    }
    Ok(())
}

fn host_has_app_armor() -> bool {
    Path::new("/sys/kernel/security/apparmor").exists()
        && std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|answer| answer.starts_with(b"Y"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(field: &str, shared: Value, own: Value, annotation: &str) -> Pod {
        let container = json!({"name": "c", "securityContext": {field: own}});
        let metadata =
            json!({"name": "p", "uid": "u", "annotations": {format!("{APP_ARMOR_ANNOTATION}c"): annotation}});
        let spec = json!({"securityContext": {field: shared}, "containers": [container]});
        Pod::try_from(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn local(name: &str) -> Value {
        json!({"type": "Localhost", "localhostProfile": name})
    }

    #[test]
    fn the_nearest_seccomp_profile_wins_and_stays_in_its_directory() {
        let mut config = Config::new("n", "/data", [127, 0, 0, 1]);
        config.security.seccomp_default = true;
        let cases = [
            (Value::Null, Value::Null, Some(Seccomp::RuntimeDefault)),
            (local("a/b.json"), Value::Null, Some(Seccomp::Localhost("/data/seccomp/a/b.json".into()))),
            (local("a"), json!({"type": "Unconfined"}), Some(Seccomp::Unconfined)),
            (local("../a"), Value::Null, None),
            (local("/a"), Value::Null, None),
        ];
        for (shared, own, expected) in cases {
            let pod = pod("seccompProfile", shared, own, "");
            assert_eq!(seccomp(&config, &pod, pod.container(0)).ok(), expected);
        }
    }

    #[test]
    fn an_annotation_ranks_between_the_app_armor_fields() {
        let named = |name: &str| Some(AppArmor::Localhost(name.into()));
        let cases = [
            (Value::Null, Value::Null, "", Some(AppArmor::Unset)),
            (local("pod"), Value::Null, "", named("pod")),
            (local("pod"), Value::Null, "localhost/old", named("old")),
            (local("pod"), local("own"), "unconfined", named("own")),
            (Value::Null, Value::Null, "runtime/default", Some(AppArmor::RuntimeDefault)),
            (Value::Null, Value::Null, "localhost/", None),
        ];
        for (shared, own, annotation, expected) in cases {
            let pod = pod("appArmorProfile", shared, own, annotation);
            assert_eq!(app_armor(&pod, pod.container(0)).ok(), expected, "{annotation}");
        }
    }
}
