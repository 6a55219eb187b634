//! Priority levels and flows keep clients apart. Seats are held by requests whose body never comes, so nothing is timed.

use std::thread;

use keelson_e2e::{Answer, Api, Cluster, becomes};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

const FLOW_CONTROL: &str = "/apis/flowcontrol.apiserver.k8s.io/v1";
/// Everyone may create one.
const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
/// What one share comes to beside the suggested levels.
const SEATS: usize = 3;

fn start(flags: &[&str]) -> (Cluster, Api) {
    let mut cluster = Cluster::new(env!("CARGO_BIN_EXE_keelson"));
    let api = cluster.up(&[&["--components", "api"], flags].concat());
    (cluster, api)
}

/// A level of one share for these users, each a flow of its own.
fn add_level(api: &Api, name: &str, users: &[&str], response: Value) {
    let limited = json!({"nominalConcurrencyShares": 1, "borrowingLimitPercent": 0, "limitResponse": response});
    let level = json!({"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}});
    api.create(&format!("{FLOW_CONTROL}/prioritylevelconfigurations"), &level);
    let subjects = Vec::from_iter(users.iter().map(|user| json!({"kind": "User", "user": {"name": user}})));
    let reviews = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "clusterScope": true});
    let spec = json!({
        "priorityLevelConfiguration": {"name": name},
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": subjects, "resourceRules": [reviews]}],
    });
    api.create(&format!("{FLOW_CONTROL}/flowschemas"), &json!({"metadata": {"name": name}, "spec": spec}));
}

/// Requests that last until they are dropped.
fn hold(api: &Api, user: &str, count: usize) -> Vec<impl Sized + use<>> {
    let head = format!("POST {REVIEWS} HTTP/1.1\r\nHost: a\r\nImpersonate-User: {user}\r\nContent-Length: 2\r\n\r\n");
    let open = |_| {
        api.http1(async |mut stream| {
            stream.write_all(head.as_bytes()).await.unwrap();
            stream.flush().await.unwrap();
            stream
        })
    };
    (0..count).map(open).collect()
}

fn ask(api: &Api, user: &str) -> Answer {
    api.call("POST", REVIEWS).header("impersonate-user", user).json(&json!({})).send()
}

/// How many requests of a level wait, and how many run.
fn load(api: &Api, level: &str) -> [usize; 2] {
    let dump = api.call("GET", "/debug/api_priority_and_fairness/dump_priority_levels").send().text();
    let row = dump.lines().find(|line| line.starts_with(&format!("{level},"))).unwrap();
    let cells: Vec<_> = row.split(',').map(str::trim).collect();
    [cells[4].parse().unwrap(), cells[5].parse().unwrap()]
}

#[test]
fn a_full_level_refuses_its_own_users_and_no_others() {
    let (_cluster, api) = start(&[]);
    for user in ["noisy", "quiet"] {
        add_level(&api, user, &[user], json!({"type": "Reject"}));
    }
    let held = hold(&api, "noisy", SEATS);
    becomes(|| load(&api, "noisy"), [0, SEATS]);

    let refused = ask(&api, "noisy");
    refused.refused(429, "Too many requests");
    assert_eq!(refused.headers["retry-after"], "1");
    for user in ["quiet", "anyone-else"] {
        ask(&api, user).ok();
    }
    let counted = r#"apiserver_flowcontrol_rejected_requests_total{flow_schema="noisy",priority_level="noisy",reason="concurrency-limit"} 1"#;
    assert!(api.call("GET", "/metrics").send().text().lines().any(|line| line == counted));

    drop(held);
    becomes(|| load(&api, "noisy"), [0, 0]);
    ask(&api, "noisy").ok();
}

#[test]
fn a_quiet_flow_overtakes_a_noisy_one_in_the_same_level() {
    let (_cluster, api) = start(&[]);
    let queuing = json!({"queues": 10_000_000, "handSize": 1, "queueLengthLimit": 2});
    add_level(&api, "shared", &["noisy", "quiet"], json!({"type": "Queue", "queuing": queuing}));
    let mut running = hold(&api, "noisy", SEATS);
    becomes(|| load(&api, "shared"), [0, SEATS]);
    let _waiting = hold(&api, "noisy", 2);
    becomes(|| load(&api, "shared"), [2, SEATS]);
    ask(&api, "noisy").refused(429, "Too many requests");

    thread::scope(|scope| {
        let quiet = scope.spawn(|| ask(&api, "quiet"));
        becomes(|| load(&api, "shared"), [3, SEATS]);
        let dump =
            api.call("GET", "/debug/api_priority_and_fairness/dump_requests?includeRequestDetails=1").send().text();
        assert!(dump.lines().any(|line| line.contains("quiet,") && line.contains(REVIEWS)), "{dump}");
        // Had a noisy request got this seat, it would never give it back.
        running.pop();
        quiet.join().unwrap().ok();
    });
}

#[test]
fn without_priority_and_fairness_reads_and_writes_have_plain_limits() {
    let (_cluster, api) = start(&["--enable-priority-and-fairness=false", "--max-mutating-requests-inflight=1"]);
    let _held = hold(&api, "noisy", 1);
    let is_held = |line: &str| line == r#"apiserver_current_inflight_requests{request_kind="mutating"} 1"#;
    becomes(|| api.call("GET", "/metrics").send().text().lines().any(is_held), true);
    becomes(|| ask(&api, "quiet").code, 429);
    let read = api.call("GET", "/version").header("impersonate-user", "quiet").send();
    assert!(read.code == 200 && !read.headers.contains_key("x-kubernetes-pf-flowschema-uid"));
    api.namespace();
}
