//! Upstream's own programs against our API server. `cargo xtask interop` runs these, as they need those programs.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use keelson_e2e::{Api, Cluster, Process, becomes, until};
use keelson_pki::{ClusterPki, Kubeconfig};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

const HELLO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/hello.yaml");
/// What a healthy upstream cluster logs too, as its controllers race each other.
const RACES: [&str; 5] =
    ["the object has been modified", "not found", "already exists", "being terminated", "Precondition failed"];

/// A kubeconfig for `user`, so that a component runs under its own default role.
fn kubeconfig_for(cluster: &Cluster, api: &Api, user: &str) -> PathBuf {
    let authority = ClusterPki::open(&cluster.data_dir().join("pki")).unwrap().authority;
    let identity = authority.issue_client(user, None, Duration::from_hours(1)).unwrap();
    let file = cluster.folder().join(user.replace(':', "-"));
    fs::write(&file, Kubeconfig::render(&api.credentials().server, authority.certificate(), user, &identity)).unwrap();
    file
}

fn component(cluster: &Cluster, api: &Api, program: &str, flags: &[&str]) -> Process {
    let kubeconfig = kubeconfig_for(cluster, api, &format!("system:{program}"));
    let mut command = Command::new(program);
    Process::spawn(
        command.current_dir(cluster.folder()).arg("--kubeconfig").arg(kubeconfig).arg("--secure-port=0").args(flags),
    )
}

fn client(cluster: &Cluster, program: &str, line: &str) -> String {
    let mut command = Command::new(program);
    command.current_dir(cluster.folder()).env("HOME", cluster.folder()).env("KUBECONFIG", cluster.kubeconfig());
    Process::spawn(command.args(line.split(' ').map(|word| word.replace("HELLO", HELLO)))).finish().succeeded()
}

/// The errors in a klog output that one line of source logged more than twice.
fn recurring_errors(log: &str) -> Vec<Vec<&str>> {
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for line in log.lines().filter(|line| line.starts_with('E') && !RACES.iter().any(|race| line.contains(race))) {
        by_source.entry(line.split_whitespace().nth(3)).or_default().push(line);
    }
    by_source.into_values().filter(|lines| lines.len() > 2).collect()
}

fn workload(spec: Value, name: &str) -> Value {
    let labels = json!({"app": name});
    let pod = json!({"containers": [{"name": "main", "image": "unused"}], "terminationGracePeriodSeconds": 0});
    let common =
        json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"metadata": {"name": name}, "spec": with(common, spec)})
}

#[test]
#[ignore = "needs kube-controller-manager and kube-scheduler"]
fn upstream_controllers_and_scheduler_run_workloads() {
    let mut cluster = cluster();
    let api = cluster.up(&API_ONLY);
    let controller_flags = [
        "--use-service-account-credentials",
        "--service-account-private-key-file=data/pki/sa.key",
        "--root-ca-file=data/pki/ca.crt",
        "--cluster-signing-cert-file=data/pki/ca.crt",
        "--cluster-signing-key-file=data/pki/ca.key",
        "--flex-volume-plugin-dir=flex",
        "--node-monitor-grace-period=1h",
    ];
    let components = [
        component(&cluster, &api, "kube-controller-manager", &controller_flags),
        component(&cluster, &api, "kube-scheduler", &[]),
    ];

    let room = json!({"cpu": "4", "memory": "8Gi", "pods": "50"});
    let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
    api.create("/api/v1/nodes", &json!({"metadata": {"name": "idle"}, "status": status}));
    let namespace = api.namespace();
    let path = |group: &str, plural: &str| format!("/{group}/v1/namespaces/{namespace}/{plural}");
    api.create(&path("api", "resourcequotas"), &json!({"metadata": {"name": "all"}, "spec": {"hard": {"pods": "9"}}}));
    api.create(&path("apis/apps", "deployments"), &workload(json!({"replicas": 2}), "web"));
    api.create(&path("apis/apps", "statefulsets"), &workload(json!({"serviceName": "db"}), "db"));
    api.create(&path("apis/apps", "daemonsets"), &workload(json!({}), "agent"));
    let mut job = workload(json!({"manualSelector": true}), "once");
    job.set_at("spec.template.spec.restartPolicy", "Never");
    api.create(&path("apis/batch", "jobs"), &job);
    let service = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
    api.create(&path("api", "services"), &json!({"metadata": {"name": "web"}, "spec": service}));

    let placed = || api.list(&format!("{}?fieldSelector=spec.nodeName%3Didle", path("api", "pods"))).len();
    becomes(placed, 5);
    becomes(|| api.get(&path("api", "resourcequotas/all")).at("status.used.pods").clone(), "5");
    becomes(|| api.list(&path("apis/discovery.k8s.io", "endpointslices")).len(), 1);
    until("the root CA", || api.find(&path("api", "configmaps/kube-root-ca.crt")));

    let once = api.list(&format!("{}?labelSelector=app%3Donce", path("api", "pods")));
    api.patch(&path("api", &format!("pods/{}/status", once[0].name())), &json!({"status": {"phase": "Succeeded"}}));
    until("the Job to complete", || api.get(&path("apis/batch", "jobs/once")).opt_at("status.completionTime").cloned());
    api.delete(&path("apis/apps", "deployments/web?propagationPolicy=Foreground"));
    becomes(|| api.find(&path("apis/apps", "deployments/web")), None);
    assert_eq!(placed(), 3);
    api.delete(&format!("/api/v1/namespaces/{namespace}"));
    becomes(|| api.find(&format!("/api/v1/namespaces/{namespace}")), None);

    for mut component in components {
        assert!(!component.has_ended());
        assert_eq!(recurring_errors(&component.output()), Vec::<Vec<&str>>::new());
    }
}

#[test]
#[ignore = "needs kubectl"]
fn kubectl_deploys_updates_and_looks_inside() {
    let Some((cluster, _api)) = running_node() else { return };
    let kubectl = |line: &str| client(&cluster, "kubectl", line);
    assert!(kubectl("apply -f HELLO").contains("deployment.apps/hello created"));
    assert!(kubectl("apply -f HELLO").contains("deployment.apps/hello unchanged"));
    kubectl("apply --server-side -f HELLO");
    kubectl("set env deployment/hello COLOUR=blue");
    kubectl("rollout status deployment/hello");
    becomes(|| kubectl("get pods --no-headers").lines().count(), 2);
    assert!(kubectl("exec deployment/hello -- /keelson tool env").contains("COLOUR=blue"));
    assert!(kubectl("logs deployment/hello").contains("listening on port 8080"));
    assert!(kubectl("get deployment hello").contains("2/2"));
    assert!(kubectl("explain deployment.spec.replicas").contains("desired pods"));
    assert_eq!(kubectl("auth can-i list pods --as system:kube-scheduler"), "yes\n");
}

#[test]
#[ignore = "needs helm"]
fn helm_installs_upgrades_and_removes_a_chart() {
    let mut cluster = cluster();
    let api = cluster.up(&API_ONLY);
    let helm = |line: &str| client(&cluster, "helm", line);
    let replicas = || api.find(&format!("{DEPLOYMENTS}/demo")).map(|deployment| deployment.int_at("spec.replicas"));
    helm("create demo");
    helm("install demo ./demo");
    helm("upgrade demo ./demo --set replicaCount=3");
    assert_eq!(replicas(), Some(3));
    helm("rollback demo");
    assert_eq!(replicas(), Some(1));
    helm("uninstall demo");
    assert_eq!(replicas(), None);
}
