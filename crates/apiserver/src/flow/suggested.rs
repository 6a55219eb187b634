//! The FlowSchemas and priority levels that a cluster starts with, besides the mandatory ones.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::{LEVEL_KIND, SCHEMA_KIND};

/// Says whether the server or an operator owns an object's spec.
pub const AUTO_UPDATE: &str = "apf.kubernetes.io/autoupdate-spec";

/// Name, shares, lendable percent, queues and hand size.
#[rustfmt::skip]
const LEVELS: [(&str, u32, u32, u32, u32); 6] = [
    ("system",          30,  33, 64,  6),
    ("node-high",       40,  25, 64,  6),
    ("leader-election", 10,  0,  16,  4),
    ("workload-high",   40,  50, 128, 6),
    ("workload-low",    100, 90, 128, 6),
    ("global-default",  20,  50, 128, 6),
];

/// Each has its `kind`.
pub fn objects() -> Vec<Value> {
    LEVELS.into_iter().map(level).chain(schemas()).collect()
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": name, "annotations": {AUTO_UPDATE: "true"}}, "spec": spec})
}

fn level((name, shares, lendable, queues, hand_size): (&str, u32, u32, u32, u32)) -> Value {
    let response =
        json!({"type": "Queue", "queuing": {"queues": queues, "handSize": hand_size, "queueLengthLimit": 50}});
    let limited = json!({"nominalConcurrencyShares": shares, "lendablePercent": lendable, "limitResponse": response});
    object(LEVEL_KIND, name, json!({"type": "Limited", "limited": limited}))
}

fn schemas() -> impl Iterator<Item = Value> {
    let user = |name| json!({"kind": "User", "user": {"name": name}});
    let group = |name| json!({"kind": "Group", "group": {"name": name}});
    let (manager, scheduler) = (user("system:kube-controller-manager"), user("system:kube-scheduler"));
    let system = json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": "kube-system", "name": "*"}});
    let (nodes, accounts) = (group("system:nodes"), group("system:serviceaccounts"));
    let everyone = json!([group("system:unauthenticated"), group("system:authenticated")]);

    let all = ["*"];
    let resources = |group, names: &[&str]| json!({"verbs": all, "apiGroups": [group], "resources": names, "namespaces": all, "clusterScope": true});
    let leases = |verbs: &[&str]| json!({"verbs": verbs, "apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "namespaces": all});
    let anything =
        json!({"resourceRules": [resources("*", &all)], "nonResourceRules": [{"verbs": all, "nonResourceURLs": all}]});
    let probes =
        json!({"nonResourceRules": [{"verbs": ["get"], "nonResourceURLs": ["/healthz", "/readyz", "/livez"]}]});
    let elections = json!({"resourceRules": [leases(&["get", "create", "update"])]});
    let heartbeats = json!({"resourceRules": [resources("", &["nodes", "nodes/status"]), leases(&all)]});

    #[rustfmt::skip]
    let table = [
        ("probes",                       "exempt",          2,    "",            everyone.clone(),                    &probes),
        ("system-leader-election",       "leader-election", 100,  "ByUser",      json!([manager, scheduler, system]), &elections),
        ("system-node-high",             "node-high",       400,  "ByUser",      json!([nodes]),                      &heartbeats),
        ("system-nodes",                 "system",          500,  "ByUser",      json!([nodes]),                      &anything),
        ("kube-controller-manager",      "workload-high",   800,  "ByNamespace", json!([manager]),                    &anything),
        ("kube-scheduler",               "workload-high",   800,  "ByNamespace", json!([scheduler]),                  &anything),
        ("kube-system-service-accounts", "workload-high",   900,  "ByNamespace", json!([system]),                     &anything),
        ("service-accounts",             "workload-low",    9000, "ByUser",      json!([accounts]),                   &anything),
        ("global-default",               "global-default",  9900, "ByUser",      everyone,                            &anything),
    ];
    let schemas = table.map(|(name, level, precedence, distinguisher, subjects, requests)| {
        let mut rule = requests.clone();
        rule.set_at("subjects", subjects);
        let mut spec =
            json!({"priorityLevelConfiguration": {"name": level}, "matchingPrecedence": precedence, "rules": [rule]});
        if !distinguisher.is_empty() {
            spec.set_at("distinguisherMethod.type", distinguisher);
        }
        object(SCHEMA_KIND, name, spec)
    });
    schemas.into_iter()
}
