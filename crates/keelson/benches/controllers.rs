//! How long the controllers take over everyday work: `cargo bench --bench controllers`. The Job needs root.

use std::time::{Duration, Instant};

use keelson_e2e::{Api, Cluster, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

const ROUNDS: usize = 9;
const PODS: usize = 200;

fn main() {
    let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_keelson"));
    let api = cluster.up(&[]);
    let (created, collected): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| create_and_collect_pods(&api)).unzip();
    report(&format!("create {PODS} pods"), created);
    report(&format!("collect {PODS} pods"), collected);
    report("delete an empty namespace", (0..ROUNDS).map(|_| delete_namespace(&api)).collect());
    if cluster.is_isolated() {
        // The first run assembles the image.
        report("run a Job that exits at once", (0..=ROUNDS).map(|_| run_job(&api)).skip(1).collect());
    }
}

fn report(name: &str, mut times: Vec<Duration>) {
    times.sort();
    let [median, slowest] = [times[times.len() / 2], times[times.len() - 1]].map(|time| time.as_secs_f64() * 1e3);
    println!("{name:30} median {median:6.1} ms, slowest {slowest:6.1} ms");
}

/// The time from the start of `act` until a watch on `path` has shown `count` events that are `awaited`.
fn time(api: &Api, path: &str, count: usize, awaited: fn(&Value) -> bool, act: impl FnOnce() -> Value) -> Duration {
    let revision = api.get(&format!("{path}?limit=1")).str_at("metadata.resourceVersion").to_owned();
    let events = api.call("GET", &format!("{path}?watch=true&resourceVersion={revision}")).events();
    let start = Instant::now();
    act();
    assert_eq!(events.filter(awaited).take(count).count(), count);
    start.elapsed()
}

fn furnished_namespace(api: &Api) -> String {
    let name = api.namespace();
    for object in ["serviceaccounts/default", "configmaps/kube-root-ca.crt"] {
        until(object, || api.find(&format!("/api/v1/namespaces/{name}/{object}")));
    }
    name
}

fn container() -> Value {
    json!({"name": "main", "image": "localhost/keelson:builtin", "args": ["tool", "exit", "0"]})
}

/// No node matches these pods, so this times the control plane and not containers.
fn create_and_collect_pods(api: &Api) -> (Duration, Duration) {
    let namespace = furnished_namespace(api);
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let deployments = format!("/apis/apps/v1/namespaces/{namespace}/deployments");
    let labels = json!({"app": "many"});
    let template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [container()], "nodeSelector": labels}});
    let spec = json!({"replicas": PODS, "selector": {"matchLabels": labels}, "template": template});
    let create = || api.create(&deployments, &json!({"metadata": {"name": "many"}, "spec": spec}));
    let delete = || api.delete(&format!("{deployments}/many"));
    (
        time(api, &pods, PODS, |event| event["type"] == "ADDED", create),
        time(api, &pods, PODS, |event| event["type"] == "DELETED", delete),
    )
}

fn delete_namespace(api: &Api) -> Duration {
    let path = format!("/api/v1/namespaces/{}", furnished_namespace(api));
    time(api, "/api/v1/namespaces", 1, |event| event["type"] == "DELETED", || api.delete(&path))
}

fn run_job(api: &Api) -> Duration {
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", furnished_namespace(api));
    let spec = json!({"template": {"spec": {"containers": [container()], "restartPolicy": "Never"}}});
    let create = || api.create(&jobs, &json!({"metadata": {"name": "once"}, "spec": spec}));
    time(api, &jobs, 1, |event| event.has("object.status.completionTime"), create)
}
