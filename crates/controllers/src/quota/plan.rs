//! Adds up what a namespace's objects use of a quota.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_primitives::{JsonExt, Quantity};
use keelson_rules::ResourceList;
use keelson_rules::quota::is_counted_in;

use super::view::{Charge, Quota};

/// The resources that have entries other than `count/RESOURCE`.
const NAMED: [&str; 8] = [
    "pods",
    "services",
    "persistentvolumeclaims",
    "resourceclaims.resource.k8s.io",
    "configmaps",
    "secrets",
    "replicationcontrollers",
    "resourcequotas",
];

/// The resource whose objects add to a quota's entry.
pub fn resource_of(entry: &str) -> Option<&str> {
    let resource = entry.strip_prefix("count/").or_else(|| NAMED.into_iter().find(|it| is_counted_in(it, entry)))?;
    // Admission does not charge for events, so a count of them would limit nothing.
    (!matches!(resource, "events" | "events.events.k8s.io")).then_some(resource)
}

/// The resources that a quota limits.
pub fn resources(quota: &Quota) -> BTreeSet<&str> {
    quota.spec.entries_at("hard").filter_map(|(entry, _)| resource_of(entry)).collect()
}

/// What the objects of one resource use.
#[derive(Debug, Default)]
pub struct Tally {
    pub used: ResourceList,
    /// How long until that shrinks without any write.
    pub recheck: Option<Duration>,
}

impl Tally {
    /// Adds up `charges` for each of the quota's entries that `resource` counts in.
    pub fn of(quota: &Quota, resource: &str, charges: &[Arc<Charge>], now: Timestamp) -> Self {
        let entries = quota.spec.entries_at("hard").filter(|(entry, _)| resource_of(entry) == Some(resource));
        let mut used: ResourceList = entries.map(|(entry, _)| (entry.to_owned(), Quantity::ZERO)).collect();
        let mut recheck = None;
        for charge in charges.iter().filter(|charge| charge.traits.are_within(&quota.spec)) {
            let left = charge.lapses.map(|lapses| lapses.duration_since(now));
            let lapsed = left.is_some_and(|left| !left.is_positive());
            recheck = left.filter(|_| !lapsed).map(|left| left.unsigned_abs()).into_iter().chain(recheck).min();
            for (entry, sum) in used.iter_mut().filter(|(entry, _)| !lapsed || entry.starts_with("count/")) {
                if let Some(amount) = charge.usage.get(entry) {
                    *sum += *amount;
                }
            }
        }
        Self { used, recheck }
    }

    /// Whether writing this would give back something that the quota shows as used.
    pub fn releases_from(&self, quota: &Quota) -> bool {
        self.used.iter().any(|(entry, sum)| quota.status.used.get(entry).is_some_and(|shown| sum < shown))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::at;

    fn quota(spec: Value, used: Value) -> Quota {
        serde_json::from_value(json!({"spec": spec, "status": {"used": used}})).unwrap()
    }

    fn pod(path: &str, value: Value) -> Arc<Charge> {
        let mut pod = json!({"metadata": {"deletionGracePeriodSeconds": 30},
            "spec": {"containers": [{"name": "a", "resources": {"requests": {"memory": "1Gi"}}}]}});
        pod.set_at(path, value);
        Arc::new(Charge::of("pods", &pod))
    }

    #[test]
    fn each_entry_has_its_resource() {
        let hard = json!({"requests.a.io/gpu": 1, "gold.storageclass.storage.k8s.io/requests.storage": 1,
            "count/jobs.batch": 1, "secrets": 1, "count/secrets": 1, "count/events": 1, "a.io/unknown": 1});
        let quota = quota(json!({"hard": hard}), json!({}));
        assert_eq!(Vec::from_iter(resources(&quota)), ["jobs.batch", "persistentvolumeclaims", "pods", "secrets"]);
    }

    #[test]
    fn pods_count_while_they_hold_and_are_in_scope() {
        let pods = [
            pod("spec.activeDeadlineSeconds", json!(5)),
            pod("status.phase", json!("Succeeded")),
            pod("metadata.deletionTimestamp", json!(at(100))),
        ];
        let hard = json!({"pods": "9", "count/pods": "9", "memory": "9Gi", "secrets": "9"});
        #[rustfmt::skip]
        let cases = [
            ("within its grace period", json!([]),              120, ["2", "3", "2Gi"], Some(10), false),
            ("past it",                 json!([]),              130, ["1", "3", "1Gi"], None,     true),
            ("in a scope",              json!(["Terminating"]), 120, ["1", "1", "1Gi"], None,     true),
            ("in an empty scope",       json!(["BestEffort"]),  120, ["0", "0", "0"],   None,     true),
        ];
        for (rule, scopes, now, [held, all, memory], recheck, releases) in cases {
            let quota = quota(json!({"hard": hard, "scopes": scopes}), json!({"pods": "2"}));
            let tally = Tally::of(&quota, "pods", &pods, at(now));
            assert_eq!(json!(tally.used), json!({"pods": held, "count/pods": all, "memory": memory}), "{rule}");
            assert_eq!(tally.recheck, recheck.map(Duration::from_secs), "{rule}");
            assert_eq!(tally.releases_from(&quota), releases, "{rule}");
        }
    }
}
