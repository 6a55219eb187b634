//! What only Keelson's own control plane promises: pod ranges, elections and the controllers' metrics.

use std::collections::BTreeSet;
use std::process::Command;

use keelson_e2e::{Api, Cluster, Process, becomes, ready_node, until};
use keelson_primitives::JsonExt;
use serde_json::json;

const BINARY: &str = env!("CARGO_BIN_EXE_keelson");
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const ELECTED: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];

fn range_of(api: &Api, node: &str) -> String {
    api.wait_for(&format!("/api/v1/nodes/{node}"), |node| node.has("spec.podCIDR")).str_at("spec.podCIDR").to_owned()
}

#[test]
fn pod_ranges_are_not_doubled_by_a_restart_and_are_reused_when_they_run_out() {
    let flags = ["--components", "api,controllers", "--pod-range", "10.8.0.0/22"];
    let mut cluster = Cluster::new(BINARY);
    let mut ranges = Vec::new();
    for name in ["a", "b", "c"] {
        let api = cluster.up(&flags);
        api.create("/api/v1/nodes", &ready_node(name));
        ranges.push(range_of(&api, name));
        cluster.kill();
    }
    assert_eq!(ranges, ["10.8.1.0/24", "10.8.2.0/24", "10.8.3.0/24"]);

    let api = cluster.up(&flags);
    api.create("/api/v1/nodes", &ready_node("late"));
    let refusals = || api.list("/api/v1/events?fieldSelector=reason=CIDRNotAvailable");
    until("a refusal", || refusals().pop());
    api.patch("/api/v1/nodes/late", &json!({"metadata": {"labels": {"changed": "yes"}}}));
    api.delete("/api/v1/nodes/b");
    assert_eq!(range_of(&api, "late"), "10.8.2.0/24");
    assert_eq!(refusals().iter().map(|event| event.int_at("count")).collect::<Vec<_>>(), [1]);
}

#[test]
fn components_beside_the_store_lead_without_a_lease_and_report_their_queues() {
    let mut cluster = Cluster::new(BINARY);
    let api = cluster.up(&["--components", "api,controllers,scheduler"]);
    let series = [
        r#"leader_election_master_status{name="kube-scheduler"} 1"#,
        r#"workqueue_depth{name="deployment"} 0"#,
        r#"workqueue_work_duration_seconds_count{name="endpoint"}"#,
    ];
    until("the metrics", || {
        let metrics = api.call("GET", "/metrics").send().text();
        series.iter().all(|series| metrics.contains(series)).then_some(())
    });
    assert!(api.list(LEASES).iter().all(|lease| !ELECTED.contains(&lease.name())));
}

#[test]
fn a_standby_takes_over_from_a_leader_that_stops() {
    let mut cluster = Cluster::new(BINARY);
    let api = cluster.up(&["--components", "api"]);
    let start = || Process::spawn(Command::new(BINARY).args(["up", "--kubeconfig"]).arg(cluster.kubeconfig()));
    let holders = || -> BTreeSet<String> {
        let leases = ELECTED.iter().filter_map(|name| api.find(&format!("{LEASES}/{name}")));
        leases.map(|lease| lease.str_at("spec.holderIdentity").to_owned()).filter(|it| !it.is_empty()).collect()
    };
    let leader = start();
    becomes(|| holders().len(), 2);
    let (first, mut standby) = (holders(), start());
    standby.line_after("waiting for the lease");
    assert_eq!(holders(), first);

    leader.terminate().succeeded();
    assert!(holders().is_disjoint(&first), "a clean stop releases the leases");
    becomes(|| holders().len(), 2);
    api.create("/api/v1/nodes", &ready_node("new"));
    assert_eq!(range_of(&api, "new"), "10.244.1.0/24");
}
