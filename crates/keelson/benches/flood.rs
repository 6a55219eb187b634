//! One user floods the server with lists while another works and nodes renew their leases: `cargo bench --bench flood`.
//!
//! Both users are service accounts, and so share a priority level. It fails if the second user's 99th percentile reaches
//! 100 ms, or if a request of that user or of a node fails, or a renewal takes longer than a kubelet would wait.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use keelson_e2e::{Api, Call, Cluster, ready_node, until};
use keelson_pki::Credentials;
use keelson_primitives::{JsonExt, time};
use serde_json::json;

const PODS: usize = 3000;
const NODES: usize = 10;
const FLOOD_CONNECTIONS: usize = 8;
const LISTS_PER_CONNECTION: usize = 16;
const FLOOD_TIME: Duration = Duration::from_secs(8);
const WORK_INTERVAL: Duration = Duration::from_millis(10);
/// Forty times as often as a kubelet, for more samples.
const RENEW_INTERVAL: Duration = Duration::from_millis(250);
const MAX_P99: Duration = Duration::from_millis(100);
const MAX_RENEWAL: Duration = Duration::from_secs(10);

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
/// A name, a query and a media type. The last takes a single seat, and processor time all the same.
const FLOODS: [(&str, &str, &str); 4] = [
    ("JSON", "", "application/json"),
    ("protobuf", "", "application/vnd.kubernetes.protobuf"),
    ("tables", "", TABLE),
    ("short YAML pages", "?limit=40", "application/yaml"),
];

fn main() -> ExitCode {
    let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_keelson"));
    let admin = cluster.up(&["--components", "api,controllers"]);
    let (flooder, pods) = tenant(&admin);
    let (worker, own_pods) = tenant(&admin);
    create_pods(&admin, &pods, PODS);
    create_pods(&admin, &own_pods, 10);
    let nodes: Vec<_> = (0..NODES).map(|index| node(&cluster, &admin, &format!("node-{index}"))).collect();
    let worker = Api::connect(worker);

    let mut passes = true;
    for (name, query, media_type) in FLOODS {
        let (end, path) = (Instant::now() + FLOOD_TIME, format!("{pods}{query}"));
        let connections: Vec<_> = (0..FLOOD_CONNECTIONS).map(|_| Api::connect(flooder.clone())).collect();
        let (lists, work, renewals) = thread::scope(|scope| {
            let listers = connections.iter().flat_map(|api| [api; LISTS_PER_CONNECTION]).map(|api| {
                scope.spawn(|| {
                    Sample::take(end, Duration::ZERO, |_| api.call("GET", &path).header("accept", media_type))
                })
            });
            let listers: Vec<_> = listers.collect();
            let renewers = nodes
                .iter()
                .map(|(api, name)| scope.spawn(move || Sample::take(end, RENEW_INTERVAL, |_| renewal(api, name))));
            let renewers: Vec<_> = renewers.collect();
            let work = Sample::take(end, WORK_INTERVAL, |turn| everyday_request(&worker, &own_pods, turn));
            (Sample::join(listers), work, Sample::join(renewers))
        });
        println!(
            "{name:16} {:6} lists, {:6} refused | other user p50 {:7.1?} p99 {:7.1?}, {} failed | slowest of {} renewals {:7.1?}, {} failed",
            lists.times.len(),
            lists.failures,
            work.percentile(50),
            work.percentile(99),
            work.failures,
            renewals.times.len(),
            renewals.percentile(100),
            renewals.failures,
        );
        passes &= !lists.times.is_empty() && work.failures + renewals.failures == 0;
        passes &= work.percentile(99) < MAX_P99 && renewals.percentile(100) < MAX_RENEWAL;
    }
    println!("{}", if passes { "passed" } else { "FAILED" });
    if passes { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[derive(Default)]
struct Sample {
    /// Of the requests that succeeded.
    times: Vec<Duration>,
    failures: usize,
}

impl Sample {
    fn take<'a>(end: Instant, pause: Duration, request: impl Fn(usize) -> Call<'a>) -> Self {
        let mut sample = Self::default();
        for turn in (0..).take_while(|_| Instant::now() < end) {
            let start = Instant::now();
            match request(turn).send().code {
                200 => sample.times.push(start.elapsed()),
                _ => sample.failures += 1,
            }
            thread::sleep(pause);
        }
        sample
    }

    fn join(threads: Vec<thread::ScopedJoinHandle<Self>>) -> Self {
        let mut all = Self::default();
        for sample in threads.into_iter().map(|thread| thread.join().expect("a sample")) {
            all.times.extend(sample.times);
            all.failures += sample.failures;
        }
        all
    }

    fn percentile(&self, percent: usize) -> Duration {
        let mut times = self.times.clone();
        times.sort();
        times.get((times.len() * percent).div_ceil(100).saturating_sub(1)).copied().unwrap_or(Duration::MAX)
    }
}

/// A service account that may use the pods of a new namespace, and their path.
fn tenant(admin: &Api) -> (Credentials, String) {
    let namespace = admin.namespace();
    let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
    until("the service account", || admin.find(&account));
    let (rbac, metadata) =
        (format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}"), json!({"name": "pods"}));
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "patch"]});
    admin.create(&format!("{rbac}/roles"), &json!({"metadata": metadata, "rules": [rule]}));
    let subject = json!({"kind": "ServiceAccount", "name": "default", "namespace": namespace});
    let binding = json!({"metadata": metadata, "roleRef": {"kind": "Role", "name": "pods"}, "subjects": [subject]});
    admin.create(&format!("{rbac}/rolebindings"), &binding);
    let token = admin.create(&format!("{account}/token"), &json!({"spec": {}})).str_at("status.token").to_owned();
    let tls = keelson_pki::unverified_client_config().expect("TLS settings");
    (
        Credentials { tls, token: Some(token), ..admin.credentials().clone() },
        format!("/api/v1/namespaces/{namespace}/pods"),
    )
}

fn create_pods(admin: &Api, path: &str, count: usize) {
    const WRITERS: usize = 10;
    let env = Vec::from_iter((0..8).map(|index| json!({"name": format!("SETTING_{index}"), "value": "some value"})));
    let spec = &json!({"containers": [{"name": "app", "image": "app", "env": env}]});
    thread::scope(|scope| {
        for writer in 0..WRITERS {
            let pod = move |index| json!({"metadata": {"name": format!("pod-{index}")}, "spec": spec});
            scope.spawn(move || (writer..count).step_by(WRITERS).for_each(|index| _ = admin.create(path, &pod(index))));
        }
    });
}

/// A node with a lease, and a connection under its own certificate.
fn node(cluster: &Cluster, admin: &Api, name: &str) -> (Api, String) {
    admin.create("/api/v1/nodes", &ready_node(name));
    let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40});
    admin.create(LEASES, &json!({"metadata": {"name": name}, "spec": spec}));
    let authority =
        keelson_pki::ClusterPki::open(&cluster.data_dir().join("pki")).expect("the cluster's keys").authority;
    let identity =
        authority.issue_client(&format!("system:node:{name}"), Some("system:nodes"), Duration::from_secs(3600));
    let tls = keelson_pki::client_config(authority.certificate(), Some(&identity.expect("a certificate")));
    (Api::connect(Credentials { tls: tls.expect("TLS settings"), ..admin.credentials().clone() }), name.to_owned())
}

fn renewal<'a>(api: &'a Api, node: &str) -> Call<'a> {
    let patch = json!({"spec": {"renewTime": format!("{:.6}", time::Timestamp::now())}});
    api.call("PATCH", &format!("{LEASES}/{node}")).body("application/merge-patch+json", patch.to_string())
}

/// A get, a short list and a write in turn.
fn everyday_request<'a>(api: &'a Api, pods: &str, turn: usize) -> Call<'a> {
    let patch = json!({"metadata": {"annotations": {"turn": turn.to_string()}}});
    match turn % 3 {
        0 => api.call("GET", &format!("{pods}/pod-0")),
        1 => api.call("GET", pods),
        _ => api.call("PATCH", &format!("{pods}/pod-0")).body("application/merge-patch+json", patch.to_string()),
    }
}
