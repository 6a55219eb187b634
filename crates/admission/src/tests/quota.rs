//! What is charged to quotas, and what they refuse.

use super::*;

/// The usage of each quota that is charged.
fn charge(quota: Value, target: &str, object: &Value, old: Option<&Value>) -> Result<Value, String> {
    let (cluster, user) = (Cluster::with([("resourcequotas", named("q", quota))]), UserInfo::named("someone"));
    let charged = crate::quota::charge(&cluster.request(&user, target, old), object).map_err(reason)?;
    Ok(charged.iter().map(|quota| quota.at("status.used").clone()).collect())
}

fn quota(name: &str, used: &str, hard: &str) -> Value {
    json!({"status": {"hard": {name: hard}, "used": {name: used}}})
}

fn cpu(amount: &str) -> Value {
    sized(json!({"requests": {"cpu": amount}}))
}

#[test]
fn a_new_object_is_charged_in_full() {
    #[rustfmt::skip]
    let cases = [
        (quota("cpu", "1", "2"), "pods", cpu("1"), Ok(json!([{"cpu": "2"}]))),
        (quota("cpu", "1", "2"), "pods", cpu("1100m"), Err("exceeded quota: q, requested: cpu=1100m, used: cpu=1, limited: cpu=2")),
        (quota("cpu", "3", "2"), "pods", cpu("0"), Ok(json!([]))),
        (quota("limits.cpu", "0", "2"), "pods", cpu("1"), Err("failed quota: q: must specify limits.cpu for: c")),
        (json!({"status": {"hard": {"pods": "1"}}}), "pods", cpu("1"), Err("status unknown for quota: q, resources: pods")),
        (with(quota("pods", "0", "0"), "spec.scopes", vec!["BestEffort"]), "pods", cpu("1"), Ok(json!([]))),
        (quota("count/a.b.io", "0", "1"), "a.b.io", json!({}), Ok(json!([{"count/a.b.io": "1"}]))),
        (quota("count/pods", "0", "0"), "pods/binding", json!({}), Ok(json!([]))),
        (quota("count/events", "0", "0"), "events", json!({}), Ok(json!([]))),
    ];
    for (quota, target, object, expected) in cases {
        assert_eq!(charge(quota.clone(), target, &object, None), expected.map_err(str::to_owned), "{quota}");
    }
}

#[test]
fn an_update_is_charged_what_it_adds() {
    let service = |kind| json!({"spec": {"type": kind, "ports": [{}]}});
    let terminating = with(quota("cpu", "0", "2"), "spec.scopes", vec!["Terminating"]);
    #[rustfmt::skip]
    let cases = [
        (quota("cpu", "1", "3"), "pods/resize", cpu("1"), cpu("3"), json!([{"cpu": "3"}])),
        (quota("cpu", "3", "1"), "pods/resize", cpu("3"), cpu("2"), json!([])),
        (terminating, "pods", cpu("1"), with(cpu("1"), "spec.activeDeadlineSeconds", 5), json!([{"cpu": "1"}])),
        (quota("services.nodeports", "0", "1"), "services", service("ClusterIP"), service("NodePort"), json!([{"services.nodeports": "1"}])),
        (quota("requests.storage", "1Gi", "5Gi"), "persistentvolumeclaims", claim("1Gi"), claim("3Gi"), json!([{"requests.storage": "3Gi"}])),
    ];
    for (quota, target, old, new, expected) in cases {
        assert_eq!(charge(quota, target, &new, Some(&old)), Ok(expected), "{target}");
    }
}
