//! Limits and resizing, on either cgroup version.

use std::fs;
use std::path::{Path, PathBuf};

use keelson_e2e::{Api, Cluster, Size, becomes, find_condition, until};
use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use crate::fixtures::*;

pub fn node_with(flags: &[&str]) -> Option<(Cluster, Api)> {
    let mut cluster = cluster_with_root()?;
    let api = cluster.up(flags);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    Some((cluster, api))
}

pub fn node(api: &Api) -> Value {
    until("the node", || api.list("/api/v1/nodes").pop())
}

pub fn amount(object: &Value, path: &str) -> Quantity {
    Quantity::from_json(object.at(path)).unwrap()
}

fn sized(name: &str, size: Size) -> Value {
    pod(name, json!({"containers": [with(tool("main", &["serve"]), json!({"resources": size.written()}))]}))
}

fn resize(api: &Api, path: &str, size: Size) {
    api.resize(path, &json!({"containers": [{"name": "main", "resources": size.written()}]}));
}

fn is_v2() -> bool {
    Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// The directory of a pod's first container in a controller's hierarchy.
fn cgroup(api: &Api, path: &str, controller: &str) -> PathBuf {
    let pod = api.get(path);
    let id = pod.items_at("status.containerStatuses")[0].str_at("containerID").rsplit('/').next().unwrap();
    let memberships =
        fs::read_dir("/proc").unwrap().flatten().filter_map(|it| fs::read_to_string(it.path().join("cgroup")).ok());
    let find = |memberships: String| {
        memberships.lines().filter(|line| line.ends_with(id)).find_map(|line| {
            let (names, below) = line.split_once(':')?.1.split_once(":/")?;
            let is_wanted = is_v2() || names.split(',').any(|name| name == controller);
            is_wanted.then(|| Path::new("/sys/fs/cgroup").join(names).join(below))
        })
    };
    memberships.filter_map(find).next().expect("a process in the container")
}

/// Reads the file that the machine's cgroup version has.
fn read(dir: &Path, v1: &str, v2: &str) -> String {
    let text = fs::read_to_string(dir.join(if is_v2() { v2 } else { v1 })).unwrap();
    text.split_whitespace().next().unwrap().to_owned()
}

fn memory_limit(dir: &Path) -> i64 {
    read(dir, "memory.limit_in_bytes", "memory.max").parse().unwrap()
}

#[track_caller]
fn wait_for_reason(api: &Api, path: &str, kind: &str, reason: &str) -> String {
    let pod = api.wait_for(path, |pod| find_condition(pod, kind).is_some_and(|it| it["reason"] == reason));
    find_condition(&pod, kind).unwrap().str_at("message").to_owned()
}

#[test]
fn limits_reach_the_kernel() {
    let flags = ["--kube-reserved=cpu=100m,memory=64Mi", "--system-reserved=memory=36Mi", "--pod-max-pids=40"];
    let Some((_cluster, api)) = node_with(&flags) else { return };
    let node = node(&api);
    let held_back = |name| amount(&node["status"]["capacity"], name) - amount(&node["status"]["allocatable"], name);
    assert_eq!(held_back("cpu").milli_value(), 100);

    let size = Size { cpu: [250, 500], memory: [64, 128] };
    let path = start_pod(&api, &sized("app", size));
    api.assert_limits(&path, "main", size);
    let score: i64 = api.run_tool(&path, &["cat", "/proc/1/oom_score_adj"]).1.trim().parse().unwrap();
    assert_eq!(score, (1000 - (64_000 << 20) / amount(&node, "status.capacity.memory").value()).min(999));
    let threads: u32 = api.run_tool(&path, &["threads", "100"]).1.trim().parse().unwrap();
    assert!((20..40).contains(&threads), "{threads}");

    let memory = cgroup(&api, &path, "memory");
    let [pod_level, class, all] = [1, 2, 3].map(|up| memory.ancestors().nth(up).unwrap());
    assert_eq!(memory_limit(pod_level), 128 << 20);
    assert!(class.ends_with("pods/burstable"), "{class:?}");
    // Only the eviction threshold lies between what can be requested and what can be used.
    assert_eq!(memory_limit(all) >> 20, (amount(&node, "status.allocatable.memory").value() >> 20) + 100);
    let cpu = cgroup(&api, &path, "cpu");
    becomes(
        || read(cpu.ancestors().nth(2).unwrap(), "cpu.shares", "cpu.weight"),
        read(&cpu, "cpu.shares", "cpu.weight"),
    );

    let hog = with(tool("main", &["hoard", "200"]), json!({"resources": {"limits": {"memory": "64Mi"}}}));
    api.create(PODS, &pod("hog", json!({"restartPolicy": "Never", "containers": [hog]})));
    let hog = api.wait_for(&format!("{PODS}/hog"), |pod| pod["status"]["phase"] == "Failed");
    let ended = hog.items_at("status.containerStatuses")[0].at("state.terminated");
    assert_eq!((&ended["reason"], &ended["exitCode"]), (&json!("OOMKilled"), &json!(137)));
}

#[test]
fn a_pod_is_resized_in_place() {
    let Some((_cluster, api)) = running_node() else { return };
    let mut app = sized("app", Size::guaranteed(500, 160));
    app["spec"]["containers"][0]["args"] = json!(["tool", "steps", "hoard", "48", "&&", "serve"]);
    app["spec"]["containers"][0]["readinessProbe"] = json!({"tcpSocket": {"port": 8080}});
    // Its cgroup outlives it, with a quota above the one that the pod is going to have.
    let init = |size: Size| json!([with(tool("init", &["exit", "0"]), json!({"resources": size.written()}))]);
    app["spec"]["initContainers"] = init(Size::guaranteed(500, 40));
    let path = start_pod(&api, &app);
    let pod_cgroup = cgroup(&api, &path, "memory").parent().unwrap().to_owned();
    api.resize(&path, &json!({"initContainers": init(Size::guaranteed(100, 40))}));
    for size in [Size::guaranteed(700, 200), Size::guaranteed(400, 128)] {
        resize(&api, &path, size);
        api.wait_until_resized(&path);
        api.assert_limits(&path, "main", size);
        assert_eq!(memory_limit(&pod_cgroup), size.memory[1] << 20);
    }

    resize(&api, &path, Size::guaranteed(400, 40));
    assert!(wait_for_reason(&api, &path, "PodResizeInProgress", "Error").contains("below current usage"));
    api.assert_limits(&path, "main", Size::guaranteed(400, 128));
    resize(&api, &path, Size::guaranteed(400, 120));
    assert_eq!(api.wait_until_resized(&path).items_at("status.containerStatuses")[0]["restartCount"], 0);
}

#[test]
fn a_resize_restarts_a_container_that_asks_for_it() {
    let Some((_cluster, api)) = running_node() else { return };
    let mut app = sized("app", Size::guaranteed(500, 128));
    app["spec"]["containers"][0]["resizePolicy"] =
        json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let path = start_pod(&api, &app);
    for (cpu, memory, restarts) in [(600, 128, 0), (800, 160, 1), (400, 96, 2)] {
        resize(&api, &path, Size::guaranteed(cpu, memory));
        assert_eq!(api.wait_until_resized(&path).items_at("status.containerStatuses")[0]["restartCount"], restarts);
        api.assert_limits(&path, "main", Size::guaranteed(cpu, memory));
        assert_eq!(memory_limit(cgroup(&api, &path, "memory").parent().unwrap()), memory << 20);
    }
}

#[test]
fn a_deferred_resize_outlives_a_restart_and_takes_room_that_appears() {
    let Some((mut cluster, api)) = running_node() else { return };
    let all = amount(&node(&api), "status.allocatable.cpu").milli_value();
    let asking = |cpu| Size { cpu: [cpu, 0], ..Size::default() };
    let (app, other) = (start_pod(&api, &sized("app", asking(100))), start_pod(&api, &sized("other", asking(all / 2))));
    resize(&api, &app, asking(all / 2 + 100));
    assert!(wait_for_reason(&api, &app, "PodResizePending", "Deferred").contains("enough resource: cpu"));

    cluster.stop();
    let api = cluster.up(&[]);
    until("the node to run commands", || (api.call("GET", &format!("{app}/log")).send().code == 200).then_some(()));
    api.assert_limits(&app, "main", asking(100));
    api.delete(&other);
    api.wait_until_resized(&app);
    api.assert_limits(&app, "main", asking(all / 2 + 100));
}

#[test]
fn pod_level_resources_are_shared_and_resized() {
    let Some((_cluster, api)) = running_node() else { return };
    let size = Size::guaranteed(500, 128);
    let path =
        start_pod(&api, &pod("app", json!({"resources": size.written(), "containers": [tool("main", &["serve"])]})));
    for size in [size, Size::guaranteed(700, 160), Size::guaranteed(400, 96)] {
        api.resize(&path, &json!({"resources": size.written()}));
        api.wait_for(&path, |pod| pod["status"]["resources"] == size.written());
        api.assert_limits(&path, "main", size);
        assert_eq!(memory_limit(cgroup(&api, &path, "memory").parent().unwrap()), size.memory[1] << 20);
    }
}

#[test]
fn a_critical_pod_preempts() {
    let Some((_cluster, api)) = running_node() else { return };
    let node = node(&api);
    let size = Size { cpu: [amount(&node, "status.allocatable.cpu").milli_value(), 0], ..Size::default() };
    let (victim, bystander) =
        (start_pod(&api, &sized("victim", size)), start_pod(&api, &sized("idle", Size::default())));
    let mut critical = sized("critical", size);
    critical["spec"]["nodeName"] = node.name().into();
    critical["spec"]["priorityClassName"] = "system-node-critical".into();
    start_pod(&api, &critical);
    assert_eq!(api.wait_for(&victim, |pod| pod["status"]["phase"] == "Failed")["status"]["reason"], "Preempting");
    assert!(is_ready(&api.get(&bystander)));
}

/// Version 1 has no such protection, and there the pods must merely run.
#[test]
fn memory_is_protected_in_tiers() {
    let flags = ["--feature-gates=MemoryQoS=true", "--memory-reservation-policy=TieredReservation"];
    let Some((_cluster, api)) = node_with(&flags) else { return };
    let sizes = [("firm", Size::guaranteed(500, 64)), ("elastic", Size { cpu: [100, 0], memory: [28, 128] })];
    let [firm, elastic] = sizes.map(|(name, size)| cgroup(&api, &start_pod(&api, &sized(name, size)), "memory"));
    assert_eq!([memory_limit(&firm), memory_limit(&elastic)], [64 << 20, 128 << 20]);
    if is_v2() {
        let mebibytes = |dir: &Path, file| read(dir, "", file).parse().map_or(-1, |bytes: i64| bytes >> 20);
        let tiers = |dir: &Path| ["memory.min", "memory.low", "memory.high"].map(|file| mebibytes(dir, file));
        assert_eq!([tiers(&firm), tiers(firm.parent().unwrap())], [[64, 0, -1]; 2]);
        assert_eq!([tiers(&elastic), tiers(elastic.parent().unwrap())], [[0, 28, 118], [0, 28, -1]]);
        becomes(|| [2, 3].map(|up| tiers(elastic.ancestors().nth(up).unwrap())), [[0, 28, -1], [92, 28, -1]]);
    }
}

#[test]
fn pressure_figures_are_reported() {
    let Some((_cluster, api)) = running_node() else { return };
    let path = start_pod(&api, &sized("app", Size::guaranteed(500, 64)));
    let summary = format!("/api/v1/nodes/{}/proxy/stats/summary", node(&api).name());
    let summary = api.wait_for(&summary, |summary| !summary.items_at("pods").is_empty());
    let container = &summary["pods"][0]["containers"][0];
    assert!(container["cpu"]["usageCoreNanoSeconds"].as_u64() > Some(0), "{container}");
    let has_figures = fs::read("/proc/pressure/cpu").is_ok();
    assert_eq!(summary.at("node.cpu.psi.some.total").is_u64(), has_figures, "{summary}");
    if cgroup(&api, &path, "cpu").join("cpu.pressure").exists() && has_figures {
        for resource in ["cpu", "memory", "io"] {
            assert!(container[resource].at("psi.some.total").is_u64(), "{container}");
        }
    }
}
