//! Keelson as a systemd unit on cgroup v2. `cargo xtask vm` runs these in its virtual machine, one at a time.

use std::fs;
use std::path::{Path, PathBuf};

use keelson_e2e::{Api, becomes, fetch, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::containerd::{BUSYBOX, busybox_archive};
use crate::fixtures::*;

const MEBIBYTE: u64 = 1 << 20;

fn is_guest() -> bool {
    let is_guest = Path::new("/etc/keelson-test-guest").exists();
    if !is_guest {
        keelson_e2e::skip("would disturb any machine but that of `cargo xtask vm`");
    }
    is_guest
}

fn write(path: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// The unit on the built-in runtime. Tests share its cluster, as starting is slow under emulation.
fn unit() -> Option<Api> {
    is_guest().then(|| unit_with("--shutdown-grace-period 60s"))
}

/// Starts the unit unless it runs with these flags. A cluster that had others is removed.
fn unit_with(flags: &str) -> Api {
    let file = "/run/systemd/system/keelson.service.d/flags.conf";
    let command = format!("[Service]\nExecStart=\nExecStart=/usr/local/bin/keelson up {flags}\n");
    if fs::read_to_string(file).unwrap_or_default() != command {
        reset();
        write(file, command);
        run_line("systemctl daemon-reload");
    }
    run_line("systemctl start keelson");
    let api = Api::open("/var/lib/keelson/admin.conf".as_ref());
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    api
}

fn reset() {
    run_line("systemctl stop keelson");
    run_line("keelson reset --yes");
}

/// Starts a pod whose one container serves the pod's name, and returns its path.
fn start(api: &Api, name: &str, fields: Value) -> String {
    let container = with(tool("web", &["serve", "--text", &format!("serves-{name}")]), fields);
    let path = start_pod(api, &pod(name, json!({"containers": [container]})));
    until("the server", || fetch(address(api, &path)).ok());
    path
}

fn address(api: &Api, path: &str) -> std::net::SocketAddr {
    format!("{}:8080", api.get(path).str_at("status.podIP")).parse().unwrap()
}

/// The `/proc` folder of the container that `start` made.
fn process(name: &str) -> Option<PathBuf> {
    let serves = |line: String| line.contains(&format!("\0serves-{name}\0"));
    let mut folders = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    folders.find(|folder| fs::read_to_string(folder.join("cmdline")).is_ok_and(serves))
}

fn cgroup(name: &str) -> PathBuf {
    let membership = fs::read_to_string(process(name).unwrap().join("cgroup")).unwrap();
    Path::new("/sys/fs/cgroup").join(membership.trim().strip_prefix("0::/").expect("cgroup v2 alone"))
}

/// The limits on processor time and memory, as the kernel has them.
fn limits(cgroup: &Path) -> [String; 2] {
    ["cpu.max", "memory.max"].map(|file| fs::read_to_string(cgroup.join(file)).unwrap().trim().to_owned())
}

fn expected_limits(millicores: u64, mebibytes: u64) -> [String; 2] {
    [format!("{} 100000", millicores * 100), (mebibytes * MEBIBYTE).to_string()]
}

fn guaranteed(millicores: u64, mebibytes: u64) -> Value {
    let amounts = json!({"cpu": format!("{millicores}m"), "memory": format!("{mebibytes}Mi")});
    json!({"resources": {"requests": amounts, "limits": amounts}})
}

fn resize(api: &Api, path: &str, resources: Value) {
    let change = json!({"spec": {"containers": [with(json!({"name": "web"}), resources)]}}).to_string();
    api.call("PATCH", &format!("{path}/resize")).body("application/strategic-merge-patch+json", change).send().ok();
}

fn remove(api: &Api, path: &str) {
    api.delete(path);
    api.wait_until_gone(path);
}

/// Without it, the test of confinement would only see a pod refused.
#[test]
#[ignore = "needs the virtual machine"]
fn the_guest_has_app_armor() {
    assert!(!is_guest() || Path::new("/sys/kernel/security/apparmor").exists());
}

#[test]
#[ignore = "needs the virtual machine"]
fn limits_reach_the_kernel_and_follow_a_resize() {
    let Some(api) = unit() else { return };
    let path = start(&api, "limited", guaranteed(1000, 128));
    let (container, before) = (cgroup("limited"), process("limited"));
    let both = || [limits(&container), limits(container.parent().unwrap())];
    assert_eq!(both(), [expected_limits(1000, 128), expected_limits(1000, 128)]);
    // 1,024 shares are the default weight on runc's curve, where a straight line gave 39.
    assert_eq!(fs::read_to_string(container.join("cpu.weight")).unwrap(), "100\n");
    assert_eq!(api.run_tool(&path, &["cat", "/sys/fs/cgroup/memory.max"]), (0, format!("{}\n", 128 * MEBIBYTE)));
    assert_ne!(api.run_tool(&path, &["write", "/sys/fs/cgroup/memory.max", "max"]).0, 0);

    for (millicores, mebibytes) in [(1500, 192), (700, 96)] {
        resize(&api, &path, guaranteed(millicores, mebibytes));
        becomes(both, [expected_limits(millicores, mebibytes), expected_limits(millicores, mebibytes)]);
        let reported = || api.get(&path).items_at("status.containerStatuses")[0]["resources"].clone();
        becomes(reported, guaranteed(millicores, mebibytes)["resources"].clone());
    }
    assert_eq!(process("limited"), before);

    remove(&api, &path);
    becomes(|| container.parent().unwrap().exists(), false);
}

#[test]
#[ignore = "needs the virtual machine"]
fn a_container_over_its_memory_limit_is_killed() {
    let Some(api) = unit() else { return };
    let container = with(tool("greedy", &["cat", "/dev/zero"]), json!({"resources": {"limits": {"memory": "48Mi"}}}));
    api.create(PODS, &pod("greedy", json!({"containers": [container], "restartPolicy": "Never"})));
    let ended = api.wait_for(&format!("{PODS}/greedy"), |pod| pod.str_at("status.phase") == "Failed");
    let state = ended.items_at("status.containerStatuses")[0].at("state.terminated");
    assert_eq!((state.str_at("reason"), state.int_at("exitCode")), ("OOMKilled", 137));
}

#[test]
#[ignore = "needs the virtual machine"]
fn only_a_privileged_container_opens_a_device_of_the_host() {
    let Some(api) = unit() else { return };
    for privileged in [false, true] {
        let steps = ["steps", "write", "/dev/null", "x", "&&", "echo", "null", "&&", "write", "/log", "from a pod\n"];
        let fields = json!({
            "securityContext": {"privileged": privileged},
            "volumeMounts": [{"name": "log", "mountPath": "/log"}],
        });
        let spec = json!({
            "containers": [with(tool("main", &steps), fields)],
            "volumes": [{"name": "log", "hostPath": {"path": "/dev/kmsg"}}],
            "restartPolicy": "Never",
        });
        let path = format!("{PODS}/{}", api.create(PODS, &pod(&format!("privileged-{privileged}"), spec)).name());
        let ended = api.wait_for(&path, |pod| matches!(pod.str_at("status.phase"), "Succeeded" | "Failed"));
        let log = api.call("GET", &format!("{path}/log")).send().text();
        assert!(log.starts_with("null\n"), "{log}");
        assert_eq!(log.contains("Operation not permitted"), !privileged, "{log}");
        assert_eq!(ended.str_at("status.phase") == "Succeeded", privileged, "{log}");
    }
}

#[test]
#[ignore = "needs the virtual machine"]
fn the_summary_has_usage_and_pressure() {
    let Some(api) = unit() else { return };
    // It cannot start within a fifth of a processor without being held back.
    let path = start(&api, "stalled", json!({"resources": {"limits": {"cpu": "200m"}}}));
    let summary = api.get("/api/v1/nodes/guest/proxy/stats/summary");
    let pod = summary.items_at("pods").iter().find(|pod| pod.str_at("podRef.name") == "stalled").unwrap();
    for figures in [&summary["node"], pod, &pod["containers"][0]] {
        for positive in ["cpu.usageCoreNanoSeconds", "memory.workingSetBytes", "cpu.psi.some.total"] {
            assert!(figures.int_at(positive) > 0, "{positive} in {figures}");
        }
        for present in ["memory.psi.some.avg10", "memory.psi.full.total", "io.psi.full.avg300"] {
            assert!(figures.at(present).is_number(), "{present} in {figures}");
        }
    }
    remove(&api, &path);
}

#[test]
#[ignore = "needs the virtual machine"]
fn pods_outlive_the_unit_and_go_with_reset() {
    let Some(api) = unit() else { return };
    let path = start(&api, "lasting", guaranteed(1000, 128));
    let (address, before, container) = (address(&api, &path), process("lasting"), cgroup("lasting"));
    let status = api.get(&path).at("status.containerStatuses").clone();
    let is_untouched = || {
        assert!(fetch(address).unwrap().starts_with("serves-lasting"));
        assert_eq!((process("lasting"), limits(&container)), (before.clone(), expected_limits(1000, 128)));
    };

    // A reload is when systemd rewrites the cgroups that it takes for its own.
    for command in ["systemctl daemon-reload", "systemctl restart keelson"] {
        run_line(command);
        is_untouched();
    }
    let api = unit().unwrap();
    start(&api, "later", json!({}));
    assert_eq!(api.get(&path).at("status.containerStatuses"), &status);
    assert_eq!(api.run_tool(&path, &["echo", "adopted"]), (0, "adopted\n".into()));

    run_line("systemctl stop keelson");
    is_untouched();
    assert!(process("later").is_some());
    reset();
    assert_eq!((process("lasting"), process("later")), (None, None));
    becomes(|| run_line("systemctl list-units --all --no-legend keelson*.scope"), "");
}

#[test]
#[ignore = "needs the virtual machine"]
fn a_shutdown_waits_for_pods_to_end() {
    let Some(api) = unit() else { return };
    // logind goes through all of a shutdown, and the target that it starts in the end does nothing.
    write("/run/systemd/system/poweroff.target", "[Unit]\nDefaultDependencies=no\nAllowIsolate=yes\n");
    run_line("systemctl daemon-reload");
    let path = start(&api, "doomed", json!({}));
    until("the inhibitor", || run_line("systemd-inhibit --list --no-legend").contains("delay").then_some(()));

    run_line(
        "busctl call org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager PowerOff b false",
    );
    let ended =
        api.wait_for(&path, |pod| pod.items_at("status.containerStatuses")[0]["state"]["terminated"].is_object());
    assert_eq!(ended.items_at("status.containerStatuses")[0].int_at("state.terminated.exitCode"), 0, "{ended}");
    let ended = api.wait_for(&path, |pod| pod.str_at("status.reason") == "Terminated");
    assert!(ended.str_at("status.message").contains("node shutdown"), "{ended}");
    becomes(|| run_line("systemctl show --property ActiveState --value poweroff.target"), "active\n");
    reset();
}

#[test]
#[ignore = "needs the virtual machine"]
fn with_containerd_and_the_systemd_driver_pods_have_slices() {
    if !is_guest() {
        return;
    }
    let config = format!(
        r#"version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{BUSYBOX}"
        cni.bin_dir = "/usr/lib/cni"
        containerd.runtimes.runc = {{runtime_type = "io.containerd.runc.v2", options = {{SystemdCgroup = true}}}}"#
    );
    write("/etc/containerd/config.toml", config);
    let bridge =
        json!({"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}});
    write(
        "/etc/cni/net.d/test.conflist",
        json!({"cniVersion": "1.0.0", "name": "test", "plugins": [bridge]}).to_string(),
    );
    write("/run/busybox.tar", busybox_archive());
    run_line("systemctl start containerd");
    run_line("ctr --namespace k8s.io images import /run/busybox.tar");
    let api = unit_with("--runtime unix:///run/containerd/containerd.sock --cgroup-driver systemd");

    let command = ["httpd", "-f", "-p", "8080", "-r", "serves-sliced"];
    let container = with(json!({"name": "web", "image": BUSYBOX, "command": command}), guaranteed(1000, 128));
    let path = start_pod(&api, &pod("sliced", json!({"containers": [container], "terminationGracePeriodSeconds": 1})));
    let scope = cgroup("sliced");
    let slice = scope.parent().unwrap();
    assert_eq!([&scope, slice].map(|unit| unit.extension().unwrap()), ["scope", "slice"]);
    let both = || [limits(&scope), limits(slice)];
    assert_eq!(both(), [expected_limits(1000, 128), expected_limits(1000, 128)]);
    resize(&api, &path, guaranteed(1500, 192));
    becomes(both, [expected_limits(1500, 192), expected_limits(1500, 192)]);
    // Limits that systemd was not told of would not survive this.
    run_line("systemctl daemon-reload");
    assert_eq!(both(), [expected_limits(1500, 192), expected_limits(1500, 192)]);

    remove(&api, &path);
    becomes(|| slice.exists(), false);
    reset();
    run_line("systemctl stop containerd");
}
