use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::Standard;

fn judge(standard: &str, pod: &Value) -> String {
    let (level, version) = standard.split_once(':').unwrap();
    let parsed = Standard { level: level.parse().unwrap(), version: version.parse().unwrap() };
    assert_eq!(parsed.to_string(), standard);
    parsed.violations(pod).iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// A pod that passes every level, changed at `path`. A path that starts with `c.` is in its container.
fn hardened(path: &str, value: Value) -> Value {
    let context = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let mut pod = json!({"spec": {
        "containers": [{"name": "c", "securityContext": context}],
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
    }});
    match path.strip_prefix("c.") {
        Some(path) => pod["spec"]["containers"][0].set_at(path, value),
        None => pod.set_at(path, value),
    }
    pod
}

#[test]
fn each_rule_holds_from_its_version_to_its_last() {
    let sysctl = |name| json!([{"name": name, "value": "1"}]);
    let unconfined = json!({"seccomp.security.alpha.kubernetes.io/pod": "unconfined"});
    // The change, the first and last minor versions that `baseline` and `restricted` refuse, and the reason.
    #[rustfmt::skip]
    let cases = [
        ("spec.hostIPC", json!(true), 0..37, 0..37, "host namespaces"),
        ("spec.volumes", json!([{"name": "v", "hostPath": {"path": "/"}}]), 0..37, 0..37, "hostPath"),
        ("spec.volumes", json!([{"name": "v", "nfs": {}}]), 0..0, 0..37, "restricted volume types"),
        ("spec.volumes", json!([{"name": "v", "image": {}}]), 0..0, 0..0, ""),
        ("c.ports", json!([{"hostPort": 80}]), 0..37, 0..37, "hostPort"),
        ("c.lifecycle.preStop.httpGet.host", json!("h"), 34..37, 34..37, "probe or lifecycle host"),
        ("c.securityContext.privileged", json!(true), 0..37, 0..37, "privileged"),
        ("c.securityContext.procMount", json!("Unmasked"), 0..37, 0..37, "procMount"),
        ("c.securityContext.capabilities.add", json!(["SYS_ADMIN"]), 0..37, 0..37, "capabilities"),
        ("c.securityContext.capabilities.add", json!(["CHOWN"]), 0..0, 22..37, "unrestricted capabilities"),
        ("c.securityContext.capabilities.drop", json!(["all"]), 0..0, 22..37, "unrestricted capabilities"),
        ("c.securityContext.appArmorProfile.type", json!("Unconfined"), 0..37, 0..37, "AppArmor"),
        ("c.securityContext.seLinuxOptions.user", json!("u"), 0..37, 0..37, "user may not be set"),
        ("c.securityContext.seLinuxOptions.type", json!("container_engine_t"), 0..31, 0..31, "seLinuxOptions"),
        ("c.securityContext.seccompProfile.type", json!("Unconfined"), 19..37, 19..37, "seccompProfile"),
        ("metadata.annotations", unconfined, 0..19, 0..19, "forbidden annotation"),
        ("spec.securityContext.seccompProfile", Value::Null, 0..0, 19..37, "pod or container \"c\" must set"),
        ("spec.securityContext.sysctls", sysctl("kernel.msgmax"), 0..37, 0..37, "forbidden sysctls"),
        ("spec.securityContext.sysctls", sysctl("net.ipv4.tcp_rmem"), 0..32, 0..32, "forbidden sysctls"),
        ("spec.securityContext.windowsOptions.hostProcess", json!(true), 0..37, 0..37, "hostProcess"),
        ("c.securityContext.allowPrivilegeEscalation", Value::Null, 0..0, 8..37, "allowPrivilegeEscalation"),
        ("c.securityContext.runAsNonRoot", json!(false), 0..0, 0..37, "runAsNonRoot"),
        ("spec.securityContext.runAsUser", json!(0), 0..0, 23..37, "runAsUser=0"),
    ];
    for (path, value, baseline, restricted, reason) in cases {
        let pod = hardened(path, value);
        assert_eq!(judge("privileged:latest", &pod), "");
        for (level, refusing) in [("baseline", baseline), ("restricted", restricted)] {
            for minor in 0..37 {
                let verdict = judge(&format!("{level}:v1.{minor}"), &pod);
                let is_right = if refusing.contains(&minor) { verdict.contains(reason) } else { verdict.is_empty() };
                assert!(is_right, "{path} at {level} 1.{minor}: {verdict:?}");
            }
        }
    }
}

#[test]
fn user_namespaces_and_windows_are_excused_from_some_rules() {
    let mut mapped = hardened("spec.hostUsers", json!(false));
    mapped.set_at("spec.securityContext.runAsUser", 0);
    mapped.set_at("spec.securityContext.runAsNonRoot", false);
    assert_ne!(judge("restricted:v1.34", &mapped), "");
    assert_eq!(judge("restricted:v1.35", &mapped), "");
    mapped["spec"]["containers"][0].set_at("securityContext.procMount", "Unmasked");
    assert_eq!(judge("baseline:v1.99", &mapped), "");
    assert!(judge("restricted:latest", &mapped).starts_with("procMount"));

    let windows = json!({"spec": {
        "os": {"name": "windows"}, "containers": [{"name": "c"}], "securityContext": {"runAsNonRoot": true},
    }});
    assert_ne!(judge("restricted:v1.24", &windows), "");
    assert_eq!(judge("restricted:v1.25", &windows), "");
}

#[test]
fn every_kind_of_container_is_named() {
    let container = |name| json!([{"name": name, "securityContext": {"runAsUser": 0, "privileged": true}}]);
    let pod = json!({"spec": {
        "initContainers": container("i"), "containers": container("c"), "ephemeralContainers": container("e"),
    }});
    let expected = r#"privileged (containers "i", "c", "e" must not set securityContext.privileged=true)"#;
    assert_eq!(judge("baseline:latest", &pod), expected);
}
