//! How containers start, end and restart, and the files that the node gives them.

use keelson_e2e::{becomes, find_condition, has_condition};

use super::*;

/// Covers: should invoke init containers on a RestartAlways pod
/// Covers: should invoke init containers on a RestartNever pod
/// Covers: should not start app containers and fail the pod if init containers fail on a RestartNever pod
/// Covers: should not start app containers if init containers fail on a RestartAlways pod
#[test]
fn init_containers_come_first() {
    let Some(scene) = with_short_back_off() else { return };
    let pod = |name, policy, scripts: [&str; 3]| {
        let [first, second, main] = [0, 1, 2].map(|i| running(["first", "second", "main"][i], scripts[i], json!({})));
        launch(&scene, name, json!({"restartPolicy": policy, "initContainers": [first, second], "containers": [main]}))
    };
    let always = pod("always", "Always", ["exit 0", "exit 0", "serve"]);
    let never = pod("never", "Never", ["exit 0", "exit 0", "exit 0"]);
    let failed = pod("failed", "Never", ["exit 0", "exit 1", "exit 0"]);
    let looping = pod("looping", "Always", ["exit 1", "exit 0", "serve"]);

    for pod in [scene.api.wait_for(&always, is_ready), in_phase(&scene, &never, "Succeeded")] {
        assert!(has_condition(&pod, "Initialized"), "{pod}");
        for init in ["first", "second"].map(|name| status(&pod, name)) {
            assert!(init.bool_at("ready") && init.i64_at("state.terminated.exitCode") == Some(0), "{init}");
        }
    }
    let failed = in_phase(&scene, &failed, "Failed");
    let looping = scene.api.wait_for(&looping, |pod| status(pod, "first").int_at("restartCount") >= 3);
    assert_eq!(looping.str_at("status.phase"), "Pending");
    for (pod, incomplete) in [(failed, "[second]"), (looping, "[first second]")] {
        let initialized = find_condition(&pod, "Initialized").unwrap();
        assert_eq!(initialized["reason"], "ContainersNotInitialized");
        assert_eq!(initialized["message"], format!("containers with incomplete status: {incomplete}"));
        assert_eq!(status(&pod, "main").str_at("state.waiting.reason"), "PodInitializing");
    }
}

/// Covers: when starting a container that exits should run with the expected status
#[test]
fn the_policy_decides_what_restarts() {
    let Some(scene) = with_short_back_off() else { return };
    // It fails, then succeeds, and then stays.
    let script = "cat /runs/2 && serve ; cat /runs/1 && write /runs/2 x ; fail-once /runs/1";
    let main = running("main", script, json!({"volumeMounts": [{"name": "runs", "mountPath": "/runs"}]}));
    let cases = [("Always", "Running", 2, true), ("OnFailure", "Succeeded", 1, false), ("Never", "Failed", 0, false)];
    let paths = cases.map(|(policy, ..)| {
        let spec =
            json!({"restartPolicy": policy, "containers": [main], "volumes": [{"name": "runs", "emptyDir": {}}]});
        launch(&scene, &policy.to_lowercase(), spec)
    });
    for (path, (_, phase, restarts, ready)) in paths.iter().zip(cases) {
        let seen = |pod: Value| {
            let main = status(&pod, "main");
            json!([pod["status"]["phase"], main["restartCount"], is_ready(&pod), main.has("state.running")])
        };
        becomes(|| seen(scene.api.get(path)), json!([phase, restarts, ready, ready]));
    }
}

/// Covers: should report termination message as empty when pod succeeds
/// Covers: should report termination message from file when pod succeeds
/// Covers: should report termination message from log output
/// Covers: should report termination message if TerminationMessagePath is set as non-root user
/// Covers: busybox command in a pod should print the output to logs
/// Covers: that always fails in a pod should be possible to delete
/// Covers: that always fails in a pod should have an terminated reason
/// Covers: read only busybox container should not write to root filesystem
#[test]
fn an_ended_container_says_how() {
    let Some(scene) = whole_cluster() else { return };
    let fallback = || json!({"terminationMessagePolicy": "FallbackToLogsOnError"});
    let elsewhere = json!({"terminationMessagePath": "/dev/last-words", "securityContext": {"runAsUser": 10_000}});
    let containers = [
        running("quiet", "echo logged", fallback()),
        running("file", "echo logged ; write /dev/termination-log written", fallback()),
        running("log", "echo logged ; exit 1", fallback()),
        running("user", "write /dev/last-words written", elsewhere),
        running("sealed", "write /file x", json!({"securityContext": {"readOnlyRootFilesystem": true}})),
    ];
    let path = launch(&scene, "ended", json!({"restartPolicy": "Never", "containers": containers}));
    let pod = in_phase(&scene, &path, "Failed");
    let ends = ["quiet", "file", "log", "user", "sealed"].map(|name| status(&pod, name).at("state.terminated"));
    assert_eq!(ends.map(|end| end.str_at("message")), ["", "written", "logged\n", "written", ""]);
    assert_eq!(ends.map(|end| end.str_at("reason")), ["Completed", "Completed", "Error", "Completed", "Error"]);
    assert_eq!(log(&scene, &path, "quiet"), "logged\n");
    assert!(log(&scene, &path, "sealed").contains("Read-only file system"));
    scene.api.delete(&path);
    scene.api.wait_until_gone(&path);
}

/// Covers: Pod with hostAliases should write entries to /etc/hosts
/// Covers: should test kubelet managed /etc/hosts file
#[test]
fn the_node_writes_the_hosts_file_unless_a_volume_does() {
    let Some(scene) = whole_cluster() else { return };
    let mounted = json!({"volumeMounts": [{"name": "hosts", "mountPath": "/etc/hosts"}]});
    let spec = json!({
        "restartPolicy": "Never",
        "containers": [running("plain", "cat /etc/hosts", json!({})), running("mounted", "cat /etc/hosts", mounted)],
        "volumes": [{"name": "hosts", "hostPath": {"path": "/etc/hosts"}}],
    });
    let aliases = json!({"hostAliases": [{"ip": "192.0.2.7", "hostnames": ["one", "two"]}]});
    let paths = [("own", aliases), ("host", json!({"hostNetwork": true}))]
        .map(|(name, fields)| launch(&scene, name, with(spec.clone(), &fields)));
    let [[own, machines], [host, also_machines]] = paths.map(|path| {
        in_phase(&scene, &path, "Succeeded");
        ["plain", "mounted"].map(|container| log(&scene, &path, container))
    });
    assert!(own.starts_with("# Kubernetes-managed hosts file.\n") && own.contains("192.0.2.7\tone\ttwo\n"), "{own}");
    assert!(machines == also_machines && !machines.contains("192.0.2.7"), "{machines}");
    assert_eq!(host, format!("# Kubernetes-managed hosts file (host network).\n{machines}"));
}
