//! The objects of flow control, and how long requests keep their seats.

use bytes::Bytes;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, JSON, MERGE, names};

const SCHEMAS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";
const LEVELS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations";

async fn wait_for(api: &Api, path: &str, name: &str, test: impl Fn(&Value) -> bool) {
    let mut events = api.watch(path, &format!("fieldSelector=metadata.name%3D{name}"), JSON).await;
    while !test(events.next().await.unwrap().at("object")) {}
}

/// The seats that are taken in `global-default`.
async fn seats(api: &Api) -> u32 {
    let series = r#"apiserver_flowcontrol_current_executing_seats{flow_schema="global-default",priority_level="global-default"} "#;
    let page = String::from_utf8(api.get("/metrics").await.bytes.into()).unwrap();
    page.lines().find_map(|line| line.strip_prefix(series)).unwrap().parse().unwrap()
}

#[tokio::test]
async fn default_objects_come_back_and_are_put_right_unless_an_operator_owns_them() {
    let api = Api::start().await;
    let levels = "catch-all exempt global-default leader-election node-high system workload-high workload-low";
    assert_eq!(names(&api.get(LEVELS).await.expect(200)).join(" "), levels);
    assert_eq!(names(&api.get(SCHEMAS).await.expect(200)).len(), 11);
    for (path, name) in [(SCHEMAS, "exempt"), (SCHEMAS, "probes"), (LEVELS, "catch-all"), (LEVELS, "system")] {
        api.delete(&format!("{path}/{name}")).await.expect(200);
        wait_for(&api, path, name, |_| true).await;
    }

    let shares = |level: &Value| level.int_at("spec.limited.nominalConcurrencyShares");
    for (name, is_ours) in [("node-high", "false"), ("system", "true")] {
        let metadata = json!({"annotations": {"apf.kubernetes.io/autoupdate-spec": is_ours}});
        let patch = json!({"metadata": metadata, "spec": {"limited": {"nominalConcurrencyShares": 7}}});
        api.patch(&format!("{LEVELS}/{name}"), MERGE, patch).await.expect(200);
    }
    wait_for(&api, LEVELS, "system", |level| shares(level) == 30).await;
    assert_eq!(shares(&api.get(&format!("{LEVELS}/node-high")).await.expect(200)), 7);
}

#[tokio::test]
async fn a_restart_writes_nothing() {
    let api = Api::start().await;
    let before =
        (api.get(SCHEMAS).await.expect(200)["items"].take(), api.get(LEVELS).await.expect(200)["items"].take());
    let api = Api::start_with(crate::support::config(), api.store).await;
    assert_eq!(api.get(SCHEMAS).await.expect(200)["items"], before.0);
    assert_eq!(api.get(LEVELS).await.expect(200)["items"], before.1);
}

#[tokio::test]
async fn each_caller_has_upstreams_schema_even_when_refused() {
    let api = Api::start().await;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/a/leases/a";
    #[rustfmt::skip]
    let cases = [
        ("ann",                                  "/readyz",   "probes"),
        ("ann",                                  CONFIG_MAPS, "global-default"),
        ("system:node:a",                        lease,       "system-node-high"),
        ("system:node:a",                        CONFIG_MAPS, "system-nodes"),
        ("system:kube-scheduler",                lease,       "system-leader-election"),
        ("system:kube-scheduler",                CONFIG_MAPS, "kube-scheduler"),
        ("system:serviceaccount:kube-system:a",  CONFIG_MAPS, "kube-system-service-accounts"),
        ("system:serviceaccount:default:a",      lease,       "service-accounts"),
    ];
    for (user, path, schema) in cases {
        let schema = api.get(&format!("{SCHEMAS}/{schema}")).await.expect(200);
        let headers = api.as_user(user).get(path).await.headers;
        assert_eq!(headers["x-kubernetes-pf-flowschema-uid"], schema.str_at("metadata.uid"), "{user} {path}");
    }
}

#[tokio::test]
async fn a_list_keeps_its_seats_to_the_end_and_a_watch_until_it_has_caught_up() {
    let api = Api::start().await;
    for name in ["a", "b", "c"] {
        api.create(CONFIG_MAPS, json!({"metadata": {"name": name}, "data": {"a": "x".repeat(150_000)}})).await;
    }
    let binding = json!({
        "metadata": {"name": "ann"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "User", "name": "ann"}],
    });
    api.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await;
    let ann = api.as_user("ann");

    let mut lists = Vec::new();
    for _ in 0..4 {
        lists.push(ann.open("GET", CONFIG_MAPS, &[], Bytes::new()).await);
    }
    assert_eq!(seats(&api).await, 4 * 5);
    // A fifth wide request waits for a quarter of its timeout, and a narrow one does not wait.
    ann.get(&format!("{CONFIG_MAPS}?timeout=2s")).await.expect(429);
    ann.get(&format!("{CONFIG_MAPS}/a")).await.expect(200);
    drop(lists);
    assert_eq!(seats(&api).await, 0);

    let mut events = ann.watch(CONFIG_MAPS, "", JSON).await;
    assert_eq!(seats(&api).await, 5);
    assert_eq!(events.take(3).await.len(), 3);
    let released = async {
        while seats(&api).await > 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        event = events.next() => panic!("{event:?}"),
        () = released => {}
    }
}

#[tokio::test]
async fn selectors_of_many_terms_select_the_same() {
    let api = Api::start().await;
    for name in ["a", "b", "c"] {
        api.create(CONFIG_MAPS, json!({"metadata": {"name": name, "labels": {"is": name}}})).await;
    }
    let many = |term: &str| Vec::from_iter((0..100).map(|index| format!("{term}{index}"))).join(",");
    let query =
        format!("labelSelector=is,is!=a,{}&fieldSelector=metadata.name!=c,{}", many("!k"), many("metadata.name!=x"));
    assert_eq!(names(&api.get(&format!("{CONFIG_MAPS}?{query}")).await.expect(200)), ["b"]);
}
