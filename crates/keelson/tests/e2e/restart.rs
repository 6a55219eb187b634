//! Pods outlive Keelson, until `reset`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use keelson_e2e::{Api, Footprint, becomes, fetch, until};
use keelson_primitives::JsonExt;
use keelson_primitives::names::random_suffix;
use serde_json::{Value, json};

use crate::fixtures::*;

/// The `/proc` folders of the processes whose command line has `marker`.
fn processes(marker: &str) -> BTreeSet<PathBuf> {
    let folders = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    folders
        .filter(|folder| fs::read_to_string(folder.join("cmdline")).is_ok_and(|line| line.contains(marker)))
        .collect()
}

/// For each hierarchy, the topmost cgroup that holds `process` and not this test.
fn cgroup_roots(process: &Path) -> BTreeSet<PathBuf> {
    let (theirs, ours) =
        (fs::read_to_string(process.join("cgroup")).unwrap(), fs::read_to_string("/proc/self/cgroup").unwrap());
    let mut hierarchies: Vec<_> = fs::read_dir("/sys/fs/cgroup").unwrap().flatten().map(|entry| entry.path()).collect();
    hierarchies.push("/sys/fs/cgroup".into());
    let path = |line: &str| PathBuf::from(line.splitn(3, ':').last().unwrap().trim_start_matches('/'));
    let mut roots = BTreeSet::new();
    for (theirs, ours) in theirs.lines().map(path).zip(ours.lines().map(path)) {
        let Some(root) = theirs.ancestors().filter(|ancestor| !ours.starts_with(ancestor)).last() else { continue };
        roots.extend(hierarchies.iter().map(|hierarchy| hierarchy.join(root)).filter(|folder| folder.is_dir()));
    }
    roots
}

fn identities(api: &Api) -> Vec<Value> {
    let identity = |pod: &Value| json!([pod.name(), pod.at("status.podIP"), pod.at("status.containerStatuses")]);
    web_pods(api, 2).iter().map(identity).collect()
}

#[test]
fn pods_serve_through_a_kill_are_adopted_and_go_with_reset() {
    let Some(mut cluster) = cluster_with_root() else { return };
    let untouched = Footprint::take();
    let marker = format!("outlives-{}", random_suffix());
    let api = cluster.up(&[]);
    let address = deploy_web(&api, &marker);
    let before = identities(&api);
    let serving = || assert!((0..20).all(|_| fetch(address).unwrap().starts_with(&marker)));
    until("the Service", || fetch(address).ok());
    let containers = processes(&marker);
    assert_eq!(containers.len(), 2);

    cluster.kill();
    serving();

    let api = cluster.up(&[]);
    serving();
    // A new pod that is ready shows that the node has taken stock of the old ones.
    start_pod(&api, &pod("later", json!({"containers": [server("later")]})));
    serving();
    assert_eq!(identities(&api), before, "the same containers, addresses and restart counts");
    assert_eq!(processes(&marker), containers);
    let adopted = format!("{PODS}/{}", before[0][0].as_str().unwrap());
    assert_eq!(api.exec(&adopted, &["/keelson", "tool", "cat"], b"still here").stdout, b"still here");
    assert!(api.call("GET", &format!("{adopted}/log")).send().text().starts_with("listening"));

    cluster.stop();
    serving();
    let cgroups: BTreeSet<_> = containers.iter().flat_map(|process| cgroup_roots(process)).collect();
    let occupied = Footprint::take();
    assert!(!cgroups.is_empty() && occupied.has_firewall_tables && occupied.links != untouched.links, "{occupied:?}");

    cluster.run(&["reset", "--yes"]).succeeded();
    assert_eq!(processes(&marker), BTreeSet::new());
    assert_eq!(cgroups.iter().find(|folder| folder.exists()), None);
    assert_eq!(Footprint::take(), untouched);
    assert!(!cluster.data_dir().exists());
}

#[test]
fn an_exit_while_keelson_is_down_is_seen_afterwards() {
    let Some((mut cluster, api)) = running_node() else { return };
    let marker = format!("exits-{}", random_suffix());
    let path = start_pod(&api, &pod("app", json!({"containers": [server(&marker)]})));
    cluster.kill();
    let [container] = Vec::from_iter(processes(&marker)).try_into().unwrap();
    let pid = rustix::process::Pid::from_raw(container.file_name().unwrap().to_str().unwrap().parse().unwrap());
    rustix::process::kill_process(pid.unwrap(), rustix::process::Signal::KILL).unwrap();

    let api = cluster.up(&[]);
    let summary = || {
        let status = api.get(&path).items_at("status.containerStatuses")[0].clone();
        (status.int_at("restartCount"), status.int_at("lastState.terminated.exitCode"), status.bool_at("ready"))
    };
    becomes(summary, (1, 137, true));
}
