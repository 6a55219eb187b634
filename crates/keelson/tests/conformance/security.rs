//! Security contexts and sysctls.

use keelson_e2e::{Scene, tool};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{whole_cluster, with};

fn pod(name: &str, spec: Value) -> Value {
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Runs a pod that must succeed, and returns what each container printed.
fn run<const N: usize>(scene: &Scene, security: Value, containers: [Value; N]) -> [String; N] {
    let spec = json!({"securityContext": security, "containers": containers[..], "restartPolicy": "Never"});
    scene.create(&scene.core("pods"), &pod("sample", spec));
    let path = scene.core("pods/sample");
    let ended = scene.api.wait_for(&path, |pod| matches!(pod.str_at("status.phase"), "Succeeded" | "Failed"));
    assert_eq!(ended.str_at("status.phase"), "Succeeded", "{ended}");
    let log = |container: Value| format!("{path}/log?container={}", container.str_at("name"));
    containers.map(|container| scene.api.call("GET", &log(container)).send().text())
}

/// Covers: should run the container with uid 65534
/// Covers: should run the container as unprivileged when false
/// Covers: should run the container with writable rootfs when readOnlyRootFilesystem=false
/// Covers: should support container.SecurityContext.RunAsUser And container.SecurityContext.RunAsGroup
/// Covers: should support pod.Spec.SecurityContext.RunAsUser And pod.Spec.SecurityContext.RunAsGroup
/// Covers: should not allow privilege escalation when false
#[test]
fn security_contexts_are_applied() {
    let Some(scene) = whole_cluster() else { return };
    let container = |name, security: Value, words: &str| {
        with(tool(name, &Vec::from_iter(words.split(' '))), &json!({"securityContext": security}))
    };
    let containers = [
        container("pod", json!({}), "process-status Uid Gid"),
        container("own", json!({"runAsUser": 1002, "runAsGroup": 2003}), "process-status Uid Gid"),
        container("nobody", json!({"runAsUser": 65534}), "process-status Uid"),
        container(
            "fixed",
            json!({"runAsUser": 1000, "allowPrivilegeEscalation": false}),
            "process-status Uid NoNewPrivs",
        ),
        container(
            "plain",
            json!({"runAsUser": 0, "privileged": false}),
            "steps process-status CapEff && try-device /dev/a",
        ),
        container("writer", json!({"runAsUser": 0, "readOnlyRootFilesystem": false}), "steps write /a text && cat /a"),
    ];
    let expected = [
        "1001 1001 1001 1001\n2002 2002 2002 2002",
        "1002 1002 1002 1002\n2003 2003 2003 2003",
        "65534 65534 65534 65534",
        "1000 1000 1000 1000\n1",
        "00000000a80425fb\nOperation not permitted (os error 1)",
        "text",
    ];
    let printed = run(&scene, json!({"runAsUser": 1001, "runAsGroup": 2002}), containers);
    assert_eq!(printed.each_ref().map(|text| text.trim_end()), expected);
}

/// Covers: should support sysctls [Environment:NotInUserNS]
/// Covers: should reject invalid sysctls
#[test]
fn valid_sysctls_are_set_and_invalid_ones_refused() {
    let Some(scene) = whole_cluster() else { return };
    let setting = |names: &[&str]| json!({"sysctls": Vec::from_iter(names.iter().map(|name| json!({"name": name, "value": "1"})))});
    let reader = tool("reader", &["cat", "/proc/sys/kernel/shm_rmid_forced"]);
    let security = setting(&["foo-", "kernel.shmmax", "safe-and-unsafe", "bar.."]);
    let invalid = pod("invalid", json!({"securityContext": security, "containers": [reader]}));
    let answer = scene.api.call("POST", &scene.core("pods")).json(&invalid).send();
    answer.refused(422, "Invalid value: \"foo-\"");
    answer.refused(422, "Invalid value: \"bar..\"");
    assert!(!answer.text().contains("kernel.shmmax") && !answer.text().contains("safe-and-unsafe"));

    assert_eq!(run(&scene, setting(&["kernel.shm_rmid_forced"]), [reader]), ["1\n"]);
}
