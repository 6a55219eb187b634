//! A node whose control plane is another process's: Keelson's own, or upstream's.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use keelson_e2e::{Api, Cluster, Process, becomes, fetch, until};
use keelson_pki::ClusterPki;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

/// Not the default, so that the node has to find it out.
const SERVICE_RANGE: &str = "10.112.0.0/16";
const LIFETIME: Duration = Duration::from_hours(1);

fn join(node: &Cluster, kubeconfig: &Path, flags: &[&str]) -> Process {
    let arguments = ["up", "--components", "node", "--kubeconfig", kubeconfig.to_str().unwrap()];
    let mut process = node.spawn(&[&arguments, flags].concat());
    process.line_after("  Data ");
    process
}

/// Deploys pods, and uses them by every way that leads through the node. Returns their Service.
fn use_pods(api: &Api, address_prefix: &str) -> SocketAddr {
    let service = deploy_web(api, "joined");
    let pods = web_pods(api, 2);
    assert!(pods.iter().all(|pod| pod.str_at("status.podIP").starts_with(address_prefix)), "{pods:?}");
    let path = format!("{PODS}/{}", pods[0].name());
    assert!(until("the Service", || fetch(service).ok()).starts_with("joined"));
    assert!(api.call("GET", &format!("{path}/log")).send().text().starts_with("listening on port 8080"));
    assert_eq!(api.exec(&path, &["/keelson", "tool", "cat"], b"there and back").stdout, b"there and back");
    let (code, page) = api.run_tool(&path, &["get", &service.to_string()]);
    assert!(code == 0 && page.starts_with("joined"), "{page}");
    assert_eq!(api.run_tool(&path, &["exit", "7"]).0, 7);
    api.delete(&path);
    api.wait_until_gone(&path);
    service
}

#[test]
fn a_node_joins_with_its_own_credentials_and_keeps_its_pods_through_a_restart() {
    let Some(mut control) = cluster_with_root() else { return };
    let control_flags = ["--components", "api,controllers,scheduler", "--service-range", SERVICE_RANGE];
    let api = control.up(&control_flags);
    let authority = ClusterPki::open(&control.data_dir().join("pki")).unwrap().authority;
    let own = kubeconfig(control.folder(), &authority, "system:node:worker", Some("system:nodes"));
    let proxy = kubeconfig(control.folder(), &authority, "system:kube-proxy", None);
    let given = json!({"podCIDR": "10.244.7.0/24", "podCIDRs": ["10.244.7.0/24"]});
    api.create("/api/v1/nodes", &json!({"metadata": {"name": "worker"}, "spec": given}));

    let (node, flags) = (control.beside(), ["--proxy-kubeconfig", proxy.to_str().unwrap()]);
    let process = join(&node, &own, &flags);
    let service = use_pods(&api, "10.244.7.");
    let before = web_pods(&api, 2);
    assert!(node.run(&["status"]).succeeded().contains("a node of another API server"));

    process.terminate().succeeded();
    node.run(&["up", "--listen", "127.0.0.1:0"]).refused(&["a node of another cluster"]);
    control.stop();
    let _process = join(&node, &own, &flags);
    let api = control.up(&control_flags);
    start_pod(&api, &pod("later", json!({"containers": [server("later")]})));
    let statuses = |pods: &[Value]| Vec::from_iter(pods.iter().map(|pod| pod.at("status.containerStatuses").clone()));
    assert_eq!(statuses(&web_pods(&api, 2)), statuses(&before));
    assert!(fetch(service).unwrap().starts_with("joined"));
}

#[test]
#[ignore = "needs etcd, kube-apiserver, kube-controller-manager and kube-scheduler"]
fn our_node_runs_pods_for_upstreams_control_plane() {
    let Some(node) = cluster_with_root() else { return };
    let folder = node.folder();
    let authority = ClusterPki::open(&folder.join("pki")).unwrap().authority;
    let admin = kubeconfig(folder, &authority, "admin", Some("system:masters"));
    let serving = authority.issue_server("kube-apiserver", vec!["127.0.0.1".into()]).unwrap();
    let client = authority.issue_client("kubelet-client", Some("system:masters"), LIFETIME).unwrap();
    for (name, identity) in [("serving", serving), ("client", client)] {
        fs::write(folder.join(name), identity.certificate + &identity.key).unwrap();
    }
    let start = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        Process::spawn(Command::new(words[0]).args(&words[1..]).current_dir(folder))
    };
    let _etcd = start("etcd --data-dir etcd");
    let mut server = start(&format!(
        "kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1
         --endpoint-reconciler-type none --service-cluster-ip-range {SERVICE_RANGE} --authorization-mode Node,RBAC
         --client-ca-file pki/ca.crt --tls-cert-file serving --tls-private-key-file serving
         --service-account-key-file serving --service-account-signing-key-file serving
         --service-account-issuer https://kubernetes.default.svc --kubelet-preferred-address-types InternalIP
         --kubelet-client-certificate client --kubelet-client-key client"
    ));
    server.line_after("Serving securely");
    let api = Api::open(&admin);
    becomes(|| api.call("GET", "/readyz").send().code, 200);
    let common = "--kubeconfig admin --secure-port 0 --leader-elect=false";
    let _controllers =
        start(&format!("kube-controller-manager {common} --root-ca-file pki/ca.crt --flex-volume-plugin-dir flex"));
    let _scheduler = start(&format!("kube-scheduler {common}"));
    let other = json!({"podCIDR": "10.244.0.0/24", "unschedulable": true});
    api.create("/api/v1/nodes", &json!({"metadata": {"name": "other"}, "spec": other}));

    let process = join(&node, &admin, &[]);
    use_pods(&api, "10.244.1.");
    assert!(!process.output().contains("ERROR"), "{}", process.output());
}
