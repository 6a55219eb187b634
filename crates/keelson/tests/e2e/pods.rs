//! What a container is given, and what it is kept from.

use keelson_e2e::{becomes, until};
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::*;

#[test]
fn configuration_reaches_the_container() {
    let Some((_cluster, api)) = running_node() else { return };
    api.create(CONFIG_MAPS, &json!({"metadata": {"name": "settings"}, "data": {"colour": "red"}}));
    api.create(
        "/api/v1/namespaces/default/secrets",
        &json!({"metadata": {"name": "login"}, "stringData": {"pin": "42"}}),
    );
    let mounts = ["settings", "login", "scratch"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let env = json!([
        {"name": "PIN", "valueFrom": {"secretKeyRef": {"name": "login", "key": "pin"}}},
        {"name": "BOTH", "value": "$(colour)-$(PIN)"},
    ]);
    let env_from = json!([{"configMapRef": {"name": "settings"}}]);
    let spec = json!({
        "initContainers": [with(tool("prepare", &["write", "/scratch/note", "prepared"]), json!({"volumeMounts": mounts}))],
        "containers": [with(server("ok"), json!({"volumeMounts": mounts, "env": env, "envFrom": env_from}))],
        "volumes": [
            {"name": "settings", "configMap": {"name": "settings"}},
            {"name": "login", "secret": {"secretName": "login"}},
            {"name": "scratch", "emptyDir": {}},
        ],
    });
    let path = start_pod(&api, &pod("app", spec));

    let files = || api.run_tool(&path, &["cat", "/settings/colour", "/login/pin", "/scratch/note"]);
    assert_eq!(files(), (0, "red42prepared".into()));
    assert!(api.run_tool(&path, &["env"]).1.lines().any(|line| line == "BOTH=red-42"));
    assert!(api.run_tool(&path, &["write", "/login/pin", "0"]).1.contains("Read-only"));
    api.patch(&format!("{CONFIG_MAPS}/settings"), &json!({"data": {"colour": "blue"}}));
    becomes(files, (0, "blue42prepared".into()));
}

#[test]
fn a_container_is_confined_and_can_be_looked_into() {
    let Some((_cluster, api)) = running_node() else { return };
    let limits = json!({"resources": {"limits": {"memory": "200Mi", "cpu": "500m"}}});
    let path = start_pod(&api, &pod("app", json!({"containers": [with(server("ok"), limits)]})));
    let cat =
        |file: &str| Some(api.run_tool(&path, &["cat", file])).filter(|(code, _)| *code == 0).map(|(_, text)| text);
    let cgroup = |v1: &str, v2: &str| [v1, v2].iter().find_map(|name| cat(&format!("/sys/fs/cgroup/{name}"))).unwrap();

    assert_eq!(cgroup("memory/memory.limit_in_bytes", "memory.max").trim(), (200 << 20).to_string());
    assert_eq!(cgroup("cpu/cpu.cfs_quota_us", "cpu.max").split_whitespace().next(), Some("50000"));
    assert!(cat("/proc/1/status").unwrap().contains("CapEff:\t00000000a80425fb"), "the default capabilities");
    assert_eq!(cat("/proc/timer_list").unwrap_or_default(), "", "a masked path");
    assert!(api.run_tool(&path, &["write", "/proc/sys/kernel/hostname", "x"]).1.contains("Read-only"));

    assert_eq!(api.exec(&path, &["/keelson", "tool", "cat"], b"echoed").stdout, b"echoed");
    assert_eq!(api.run_tool(&path, &["exit", "7"]).0, 7);
    let log = api.call("GET", &format!("{path}/log")).send().text();
    assert!(log.starts_with("listening on port 8080\n"), "{log}");
}

#[test]
fn a_crashing_container_is_restarted_and_then_backs_off() {
    let Some((cluster, api)) = running_node() else { return };
    api.create(PODS, &pod("app", json!({"containers": [tool("main", &["exit", "3"])]})));
    let status = until("a back-off", || {
        let status = api.get(&format!("{PODS}/app")).items_at("status.containerStatuses").first()?.clone();
        (status.str_at("state.waiting.reason") == "CrashLoopBackOff").then_some(status)
    });
    assert!(status.int_at("restartCount") >= 1, "{status}");
    assert_eq!(status.int_at("lastState.terminated.exitCode"), 3);
    assert!(cluster.run(&["status"]).succeeded().contains("Pod default/app: CrashLoopBackOff"));
}
