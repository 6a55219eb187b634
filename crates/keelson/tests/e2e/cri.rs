//! A node on containerd. `cargo xtask interop` runs these, as they need it, runc, CNI plugins, iptables and BusyBox.

use std::net::SocketAddr;

use keelson_e2e::{Api, becomes, fetch, find_condition, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::containerd::{BUSYBOX, Containerd};
use crate::fixtures::*;

const SERVE: &str = "mkdir /www; hostname >/www/index.html; echo serving; exec httpd -f -p 8080 -h /www";
const MEMORY_LIMIT: &str =
    "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes";

fn shell_pod(name: &str, script: &str, fields: Value) -> Value {
    let container = with(json!({"name": "main", "image": BUSYBOX, "command": ["sh", "-c", script]}), fields);
    let mut pod = pod(name, json!({"containers": [container], "terminationGracePeriodSeconds": 0}));
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

fn sh(api: &Api, path: &str, script: &str) -> String {
    String::from_utf8_lossy(&api.exec(path, &["sh", "-c", script], b"").stdout).trim().to_owned()
}

fn main_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

/// Waits until the node's Ready condition has a message that contains `phrase`, and returns its status.
fn readiness(api: &Api, phrase: &str) -> String {
    until(phrase, || {
        let node = api.list("/api/v1/nodes").pop()?;
        let ready = find_condition(&node, "Ready").filter(|it| it.str_at("message").contains(phrase))?;
        Some(ready.str_at("status").to_owned())
    })
}

fn wait_for_service_account(api: &Api) {
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
}

#[test]
#[ignore = "needs containerd"]
fn pods_on_containerd_have_a_network_streams_limits_and_statistics() {
    let containerd;
    let Some(mut cluster) = cluster_with_root() else { return };
    containerd = Containerd::start(&cluster);
    let api = cluster.up(&["--runtime", &containerd.url(), "--container-log-max-size", "64Ki"]);
    assert_eq!(readiness(&api, "install CNI plugins"), "False");
    // CRI-O's default, which is outside Keelson's own pod range.
    containerd.configure_network("10.85.0.0/16");
    assert_eq!(readiness(&api, "ready status"), "True");
    wait_for_service_account(&api);

    let sized = |memory| json!({"requests": {"memory": memory}, "limits": {"memory": memory}});
    let fields = json!({
        "ports": [{"containerPort": 8080, "hostPort": 8081}],
        "readinessProbe": {"httpGet": {"port": 8080}, "periodSeconds": 1},
        "resources": sized("64Mi"),
    });
    let web = start_pod(&api, &shell_pod("web", SERVE, fields));
    let client = start_pod(&api, &shell_pod("client", "sleep 3600", json!({})));
    let state = api.get(&web);
    assert!(state.str_at("status.podIP").starts_with("10.85."), "{state}");
    assert!(main_status(&state).str_at("containerID").starts_with("containerd://"), "{state}");

    let spec = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]});
    let service = api.create(SERVICES, &json!({"metadata": {"name": "web"}, "spec": spec}));
    let (cluster_ip, node_ip) = (service.str_at("spec.clusterIP"), state.str_at("status.hostIP"));
    let node_port = &service["spec"]["ports"][0]["nodePort"];
    for address in [format!("{cluster_ip}:80"), format!("{node_ip}:{node_port}"), format!("{node_ip}:8081")] {
        let socket: SocketAddr = address.parse().unwrap();
        until(&address, || fetch(socket).ok().filter(|page| page.contains("web")));
        for pod in [&client, &web] {
            assert_eq!(sh(&api, pod, &format!("timeout 10 wget -qO- {address}")), "web", "{pod} to {address}");
        }
    }
    assert_eq!(sh(&api, &client, "nc -w 10 $KUBERNETES_SERVICE_HOST 443 -e echo -n; echo $?"), "0");
    assert!(sh(&api, &web, "cat /etc/hosts").contains(state.str_at("status.podIP")));
    assert_eq!(sh(&api, &web, "wc -c </proc/timer_list"), "0", "masked paths");

    let output = api.exec(&web, &["sh", "-c", "cat; echo oops >&2; exit 3"], b"typed");
    assert_eq!((&*output.stdout, &*output.stderr, output.exit_code), (&b"typed"[..], &b"oops\n"[..], 3));

    let resize = json!({"spec": {"containers": [{"name": "main", "resources": sized("128Mi")}]}});
    let patch = api.call("PATCH", &format!("{web}/resize"));
    patch.body("application/strategic-merge-patch+json", resize.to_string()).send().ok();
    becomes(|| sh(&api, &web, MEMORY_LIMIT), (128 << 20).to_string());

    let summary = api.get(&format!("/api/v1/nodes/{}/proxy/stats/summary", state.str_at("spec.nodeName")));
    let used = summary.items_at("pods").iter().find(|pod| pod["podRef"]["name"] == "web").expect("the pod");
    assert!(used["containers"][0]["memory"]["workingSetBytes"].as_u64() > Some(0), "{used}");

    let log = || api.call("GET", &format!("{web}/log")).send().text();
    assert_eq!(log(), "serving\n");
    sh(&api, &web, "seq 20000 >/proc/1/fd/1");
    let logs = cluster.data_dir().join("pods").join(state.str_at("metadata.uid")).join("containers/main");
    let names = || logs.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    until("the log to be rotated", || (names().filter(|name| name.starts_with("0.log")).count() == 2).then_some(()));
    sh(&api, &web, "echo after >/proc/1/fd/1");
    until("the new log", || log().ends_with("after\n").then_some(()));

    assert!(cluster.run(&["image", "list"]).succeeded().contains(BUSYBOX));
    cluster.run(&["image", "import", "unused.tar"]).refused(&["CRI has no import"]);
}

#[test]
#[ignore = "needs containerd"]
fn pods_outlive_restarts_of_keelson_and_containerd_but_not_a_reset() {
    let mut containerd;
    let Some(mut cluster) = cluster_with_root() else { return };
    containerd = Containerd::start(&cluster);
    containerd.configure_network("10.244.0.0/24");
    let flags = ["--runtime", &containerd.url()];
    let api = cluster.up(&flags);
    wait_for_service_account(&api);
    let path = start_pod(&api, &shell_pod("app", "until [ -e /stop ]; do sleep 0.1; done; exit 7", json!({})));
    let before = api.get(&path);

    cluster.kill();
    cluster.run(&["up"]).refused(&["has pods on another runtime", flags[1]]);
    let api = cluster.up(&flags);
    containerd.kill();
    assert_eq!(readiness(&api, "container runtime is down"), "False");
    containerd.resume();
    assert_eq!(readiness(&api, "ready status"), "True");
    let after = api.get(&path);
    assert_eq!(main_status(&after)["containerID"], main_status(&before)["containerID"]);
    assert_eq!(after["status"]["podIP"], before["status"]["podIP"]);

    api.exec(&path, &["sh", "-c", "(sleep 0.2; touch /stop) >/dev/null 2>&1 &"], b"");
    let runs_again = |count| move |pod: &Value| is_ready(pod) && main_status(pod)["restartCount"] == count;
    let restarted = api.wait_for(&path, runs_again(1));
    assert_eq!(main_status(&restarted)["lastState"]["terminated"]["exitCode"], 7);

    let sandbox = containerd.ctr(&["containers", "list", "--quiet", "labels.\"io.cri-containerd.kind\"==sandbox"]);
    containerd.ctr(&["tasks", "kill", "--signal", "KILL", sandbox.trim()]);
    assert_ne!(api.wait_for(&path, runs_again(2))["status"]["podIP"], before["status"]["podIP"]);

    cluster.kill();
    containerd.kill();
    cluster.run(&["reset", "--yes"]).refused(&["does not answer", "run this again"]);
    cluster.run(&["up", flags[0], flags[1]]).refused(&["does not answer", "containerd.sock"]);
    containerd.resume();
    cluster.run(&["reset", "--yes"]).succeeded();
    assert_eq!(containerd.ctr(&["containers", "list", "--quiet"]), "");
    assert!(!cluster.data_dir().exists());
}
