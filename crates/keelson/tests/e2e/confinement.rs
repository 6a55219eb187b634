//! What a node's settings and a pod's security context let a container do.

use std::fs;
use std::path::Path;

use keelson_e2e::{Api, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

fn idle(name: &str, spec: Value, security: Value) -> Value {
    let container = with(tool("main", &["serve"]), json!({"securityContext": security}));
    pod(name, with(json!({"containers": [container]}), spec))
}

fn ask(api: &Api, path: &str, arguments: &[&str]) -> String {
    let (code, output) = api.run_tool(path, arguments);
    assert_eq!(code, 0, "{output}");
    Vec::from_iter(output.split_whitespace()).join(" ")
}

/// Creates a pod that the node must reject, and returns the reason and the message.
fn rejection(api: &Api, pod: &Value) -> String {
    let path = format!("{PODS}/{}", api.create(PODS, pod).name());
    let failed = api.wait_for(&path, |pod| pod.str_at("status.phase") == "Failed");
    format!("{}: {}", failed.str_at("status.reason"), failed.str_at("status.message"))
}

#[test]
fn devices_are_denied_unless_privileged() {
    let Some((_cluster, api)) = running_node() else { return };
    for (name, privileged, answer) in [("plain", false, "not permitted"), ("privileged", true, "No such device")] {
        let path = start_pod(&api, &idle(name, json!({}), json!({"privileged": privileged})));
        let found = ask(&api, &path, &["try-device", "/dev/made"]);
        assert!(found.contains(answer), "{name}: {found}");
    }
}

#[test]
fn the_nodes_settings_decide_on_sysctls_and_profiles() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let api = cluster.up(&["--seccomp-default", "--allowed-unsafe-sysctls", "kernel.msg*,net.core.somaxconn"]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let setting = |name: &str| json!({"securityContext": {"sysctls": [{"name": name, "value": "4000"}]}});
    let path = start_pod(&api, &idle("allowed", setting("kernel.msgmax"), json!({})));
    assert_eq!(ask(&api, &path, &["cat", "/proc/sys/kernel/msgmax"]), "4000");
    assert_eq!(ask(&api, &path, &["process-status", "Seccomp"]), "2");
    assert_eq!(
        rejection(&api, &idle("forbidden", setting("kernel.shmmax"), json!({}))),
        "SysctlForbidden: Pod was rejected: forbidden sysctl: \"kernel.shmmax\" not allowlisted"
    );

    let local = |name| json!({"seccompProfile": {"type": "Localhost", "localhostProfile": name}});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mknodat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28}]});
    fs::create_dir_all(cluster.data_dir().join("seccomp/team")).unwrap();
    fs::write(cluster.data_dir().join("seccomp/team/full.json"), profile.to_string()).unwrap();
    let path = start_pod(&api, &idle("local", json!({}), local("team/full.json")));
    assert!(api.run_tool(&path, &["try-device", "/dev/made"]).1.contains("No space left"));
    api.create(PODS, &idle("missing", json!({}), local("missing.json")));
    api.wait_for(&format!("{PODS}/missing"), |pod| pod["status"].to_string().contains("cannot load seccomp profile"));
}

#[test]
fn app_armor_is_enforced_or_the_pod_rejected() {
    let Some((_cluster, api)) = running_node() else { return };
    let pod = idle("armored", json!({}), json!({"appArmorProfile": {"type": "RuntimeDefault"}}));
    if !Path::new("/sys/kernel/security/apparmor").exists() {
        let why = "AppArmor: Pod was rejected: Cannot enforce AppArmor: AppArmor is not enabled on the host";
        return assert_eq!(rejection(&api, &pod), why);
    }
    let path = start_pod(&api, &pod);
    for label in ["/proc/1/attr/current", "/proc/self/attr/current"] {
        assert_eq!(ask(&api, &path, &["cat", label]), "keelson-default (enforce)");
    }
}

#[test]
fn each_pod_keeps_its_own_users_across_a_restart() {
    let Some((mut cluster, api)) = running_node() else { return };
    let start =
        |api: &Api, name| start_pod(api, &idle(name, json!({"hostUsers": false}), json!({"procMount": "Unmasked"})));
    let map = |api: &Api, path: &str| ask(api, path, &["cat", "/proc/self/uid_map"]);
    let first = start(&api, "first");
    assert_eq!(map(&api, &first), "0 65536 65536");
    assert!(!ask(&api, &first, &["cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"]).is_empty());
    assert!(!ask(&api, &first, &["cat", "/proc/self/mountinfo"]).contains(" /proc/sys "));

    cluster.kill();
    let api = cluster.up(&[]);
    let second = start(&api, "second");
    assert_eq!([map(&api, &first), map(&api, &second)], ["0 65536 65536", "0 131072 65536"]);
}
