//! The order in which a pod's containers start and stop, and what they share.

use keelson_e2e::find_condition;

use super::*;

#[test]
fn sidecars_are_warned_first_and_stopped_last() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let api = cluster.up(&["--feature-gates", "ContainerStopSignals=true"]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let hook = |step: &[&str]| json!({"exec": {"command": ([&["/keelson", "tool"], step].concat())}});
    let noting =
        |name, signal, fields| sharing(name, &format!("await-signal {signal} ; add-line /shared/order {name}"), fields);
    let warned = json!({"restartPolicy": "Always", "lifecycle": {"preStop": hook(&["write", "/shared/warned", "x"])}});
    let main = json!({"lifecycle": {"preStop": hook(&["await-file", "/shared/warned"]), "stopSignal": "SIGUSR1"}});
    let spec = json!({
        "os": {"name": "linux"},
        "terminationGracePeriodSeconds": 600,
        "initContainers": [noting("first", 15, warned), noting("second", 15, json!({"restartPolicy": "Always"}))],
        "containers": [noting("main", 10, main)],
        "volumes": [{"name": "shared", "hostPath": {"path": cluster.folder()}}],
    });
    let path = start_pod(&api, &pod("app", spec));
    for container in ["first", "second", "main"] {
        await_log(&api, &path, container, "waiting");
    }
    api.delete(&path);
    api.wait_until_gone(&path);
    assert_eq!(std::fs::read_to_string(cluster.folder().join("order")).unwrap(), "main\nsecond\nfirst\n");
}

#[test]
fn a_rule_restarts_all_containers_in_the_same_sandbox() {
    let Some((_cluster, api)) = running_node() else { return };
    let rule = json!({"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [1]}});
    let ruled = json!({"restartPolicy": "Never", "restartPolicyRules": [rule]});
    let spec = json!({
        "restartPolicy": "Never",
        "initContainers": [sharing("init", "add-line /shared/runs init", json!({}))],
        "containers": [
            sharing("other", "await-signal 15", json!({})),
            sharing("leader", "await-file /shared/go ; fail-once /shared/failed && await-signal 15", ruled),
        ],
        "volumes": [{"name": "shared", "emptyDir": {}}],
    });
    let path = start_pod(&api, &pod("app", spec));
    let before = api.get(&path);
    api.run_tool_in(&path, "other", &["write", "/shared/go", "x"]);
    let restarted = |pod: &Value| pod.items_at("status.containerStatuses").iter().all(|it| it["restartCount"] == 1);
    let after = api.wait_for(&path, |pod| restarted(pod) && is_ready(pod));
    assert_eq!(api.run_tool_in(&path, "other", &["cat", "/shared/runs"]).1, "init\ninit\n");
    assert_eq!(after.at("status.podIP"), before.at("status.podIP"));
    assert_eq!(find_condition(&after, "AllContainersRestarting").unwrap()["status"], "False");
    assert_eq!(
        after["status"]["containerStatuses"][1].str_at("lastState.terminated.reason"),
        "RestartingAllContainers"
    );
}

#[test]
fn containers_share_variables_processes_and_a_name() {
    let Some((_cluster, api)) = running_node() else { return };
    let from_file = |key, optional| {
        let source = json!({"volumeName": "shared", "path": "env", "key": key, "optional": optional});
        json!({"name": key, "valueFrom": {"fileKeyRef": source}})
    };
    let env = json!({"env": [from_file("COLOUR", false), from_file("ABSENT", true)]});
    let spec = json!({
        "shareProcessNamespace": true,
        "hostname": "db", "subdomain": "set", "setHostnameAsFQDN": true,
        "readinessGates": [{"conditionType": "example.com/open"}],
        "initContainers": [sharing("init", "write /shared/env COLOUR='red'", json!({}))],
        "containers": [sharing("main", "env ; cat /proc/sys/kernel/hostname /proc/1/cmdline ; await-signal 15", env)],
        "volumes": [{"name": "shared", "emptyDir": {}}],
    });
    let path = format!("{PODS}/{}", api.create(PODS, &pod("app", spec)).name());
    let log = await_log(&api, &path, "main", "waiting");
    assert!(log.contains("COLOUR=red\n") && !log.contains("ABSENT"), "{log}");
    assert!(log.contains("\ndb.set.default.svc.cluster.local\n") && !log.contains("await-signal"), "{log}");

    assert!(!is_ready(&api.wait_for_condition(&path, "ContainersReady")));
    let open = json!({"status": {"conditions": [{"type": "example.com/open", "status": "True"}]}}).to_string();
    api.call("PATCH", &format!("{path}/status")).body("application/strategic-merge-patch+json", open).send().ok();
    api.wait_for(&path, is_ready);
}

#[test]
fn a_container_that_fails_to_come_up_is_stopped() {
    let Some((_cluster, api)) = running_node() else { return };
    let failing = json!({"exec": {"command": ["/keelson", "tool", "exit", "1"]}});
    let limits = json!({"periodSeconds": 1, "failureThreshold": 1, "terminationGracePeriodSeconds": 1});
    let spec = json!({
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 600,
        "containers": [
            // It ignores SIGTERM, so only the probe's own grace period can end it in time.
            sharing("probed", "await-file /never", json!({"startupProbe": with(failing, limits)})),
            sharing("hooked", "await-signal 15", json!({"lifecycle": {"postStart": {"httpGet": {"port": 1}}}})),
        ],
        "volumes": [{"name": "shared", "emptyDir": {}}],
    });
    let path = format!("{PODS}/{}", api.create(PODS, &pod("app", spec)).name());
    api.wait_for(&path, |pod| pod["status"]["containerStatuses"][1].int_at("state.terminated.exitCode") == 137);
    let events = || api.list("/api/v1/namespaces/default/events").into_iter();
    let event = until("the hook to be reported", || events().find(|event| event["reason"] == "FailedPostStartHook"));
    assert_eq!(event["message"], "PostStartHook failed");
    until("its container to be stopped", || events().find(|event| event["message"] == "FailedPostStartHook"));
}
