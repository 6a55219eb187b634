//! Works out a budget's status from its pods.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelson_primitives::{IntOrString, JsonExt};
use keelson_reconcile::views::{BudgetSpec, BudgetStatus, BudgetView, PodView};
use serde_json::json;

use crate::condition::{Condition, Truth};

/// A pod that is still not being deleted this long after its disruption was granted never will be.
const DELETION_TIMEOUT: SignedDuration = SignedDuration::from_mins(2);
const DISRUPTION_ALLOWED: &str = "DisruptionAllowed";

#[derive(Debug, Default)]
pub struct Plan {
    pub status: BudgetStatus,
    /// The pods whose eviction has just timed out.
    pub not_deleted: Vec<Arc<PodView>>,
    /// How long until the next one does.
    pub recheck: Option<Duration>,
}

impl Plan {
    /// Whether it allows an eviction that the status `before` did not.
    pub fn grants_more_than(&self, before: &BudgetStatus) -> bool {
        let is_same_spec = before.observed_generation == self.status.observed_generation;
        self.status.disruptions_allowed > if is_same_spec { before.disruptions_allowed } else { 0 }
    }
}

/// Whether the budget is relative to the replicas that its pods' controllers want.
pub fn needs_scale(spec: &BudgetSpec) -> bool {
    spec.max_unavailable.is_some() || matches!(spec.min_available, Some(IntOrString::String(_)))
}

/// How long a disruption that was granted at `since` may still take, if at all.
pub fn time_to_delete(since: Timestamp, now: Timestamp) -> Option<Duration> {
    let left = DELETION_TIMEOUT.saturating_sub(now.duration_since(since));
    left.is_positive().then(|| left.unsigned_abs())
}

/// Plans for the `pods` that the budget covers, whose controllers want `scale` replicas in all.
pub fn plan(budget: &BudgetView, pods: &[Arc<PodView>], scale: i32, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    let status = &mut plan.status;
    status.observed_generation = budget.meta.generation;
    status.conditions.clone_from(&budget.status.conditions);
    (status.expected_pods, status.desired_healthy) = match (&budget.spec.max_unavailable, &budget.spec.min_available) {
        (Some(most), _) => (scale, scale.saturating_sub(most.scaled(scale, true).unwrap_or(0)).max(0)),
        (None, Some(IntOrString::Int(least))) => (pods.len().try_into().unwrap_or(i32::MAX), *least),
        (None, Some(share)) => (scale, share.scaled(scale, true).unwrap_or(scale)),
        (None, None) => (0, 0),
    };

    for pod in pods.iter().filter(|pod| !pod.meta.is_terminating()) {
        // A StatefulSet's new pod has the name of the one that was evicted.
        let evicted = budget.status.disrupted_pods.get(&pod.meta.name).filter(|since| **since >= pod.meta.created);
        if let Some(&since) = evicted {
            if let Some(left) = time_to_delete(since, now) {
                status.disrupted_pods.insert(pod.meta.name.clone(), since);
                plan.recheck = Some(left.min(plan.recheck.unwrap_or(Duration::MAX)));
                continue;
            }
            plan.not_deleted.push(pod.clone());
        }
        status.current_healthy += i32::from(pod.is_ready());
    }

    // A budget that expects no pods must not be open when its first ones appear.
    if status.expected_pods > 0 {
        status.disruptions_allowed = status.current_healthy.saturating_sub(status.desired_healthy).max(0);
    }
    let reason = if status.disruptions_allowed > 0 { "SufficientPods" } else { "InsufficientPods" };
    explain(status, reason, "", now);
    plan
}

/// The status of a budget that cannot be worked out, which allows nothing.
pub fn fail_safe(budget: &BudgetView, why: &str, now: Timestamp) -> BudgetStatus {
    let mut status = BudgetStatus { disruptions_allowed: 0, ..budget.status.clone() };
    explain(&mut status, "SyncFailed", why, now);
    status
}

fn explain(status: &mut BudgetStatus, reason: &str, message: &str, now: Timestamp) {
    let truth = if status.disruptions_allowed > 0 { Truth::True } else { Truth::False };
    let mut new = json!(Condition::new(DISRUPTION_ALLOWED, truth, reason, message, now));
    if status.observed_generation != 0 {
        new.set_at("observedGeneration", status.observed_generation);
    }
    let Some(old) = status.conditions.iter_mut().find(|old| old.str_at("type") == DISRUPTION_ALLOWED) else {
        return status.conditions.push(new);
    };
    if old.at("status") == new.at("status") {
        new.copy_from(old, "lastTransitionTime");
    }
    *old = new;
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::testing::{at, ready_pod};

    fn budget(spec: Value) -> BudgetView {
        serde_json::from_value(json!({"metadata": {"generation": 2}, "spec": spec})).unwrap()
    }

    /// Three healthy pods, an unready one and a terminating one.
    fn pods() -> [Arc<PodView>; 5] {
        let mut pods = ["a", "b", "c", "unready", "terminating"].map(ready_pod);
        pods[3].ready_since = None;
        pods[4].meta.deletion = Some(at(0));
        pods.map(Arc::new)
    }

    #[test]
    fn allows_what_is_healthy_beyond_the_need() {
        #[rustfmt::skip]
        let cases = [
            ("a number counts pods",        json!({"minAvailable": 2}),       9, (5, 2, 1)),
            ("never below zero",            json!({"minAvailable": 4}),       9, (5, 4, 0)),
            ("a share needed rounds up",    json!({"minAvailable": "30%"}),   4, (4, 2, 1)),
            ("a share spared rounds up",    json!({"maxUnavailable": "30%"}), 4, (4, 2, 1)),
            ("missing pods are unavailable", json!({"maxUnavailable": 1}),    4, (4, 3, 0)),
            ("more to spare than there is", json!({"maxUnavailable": 9}),     4, (4, 0, 3)),
            ("pods without controllers",    json!({"maxUnavailable": 1}),     0, (0, 0, 0)),
            ("no bound",                    json!({}),                        4, (0, 0, 0)),
        ];
        for (rule, spec, scale, expected) in cases {
            let status = plan(&budget(spec), &pods(), scale, at(0)).status;
            assert_eq!((status.expected_pods, status.desired_healthy, status.disruptions_allowed), expected, "{rule}");
            assert_eq!(status.conditions[0]["status"] == "True", expected.2 > 0, "{rule}");
        }
    }

    #[test]
    fn an_evicted_pod_counts_as_gone_until_it_is_or_time_runs_out() {
        let mut budget = budget(json!({"minAvailable": 1}));
        let evictions = [("a", 100), ("b", -1), ("terminating", 100), ("gone", 100)];
        budget.status.disrupted_pods = evictions.map(|(name, second)| (name.into(), at(second))).into();
        let waiting = plan(&budget, &pods(), 0, at(200));
        assert_eq!(waiting.status.disrupted_pods.keys().collect::<Vec<_>>(), ["a"]);
        assert_eq!((waiting.status.current_healthy, waiting.recheck), (2, Some(Duration::from_secs(20))));
        let late = plan(&budget, &pods(), 0, at(220));
        assert_eq!((late.status.current_healthy, late.status.disrupted_pods.len(), late.recheck), (3, 0, None));
        assert_eq!(late.not_deleted, pods()[..1]);
    }

    #[test]
    fn failing_closes_the_budget_and_each_status_settles() {
        let mut budget = budget(json!({"minAvailable": 1}));
        budget.status = plan(&budget, &pods(), 0, at(1)).status;
        assert_eq!(plan(&budget, &pods(), 0, at(2)).status, budget.status);
        budget.status = fail_safe(&budget, "why", at(3));
        assert_eq!((budget.status.disruptions_allowed, budget.status.current_healthy), (0, 3));
        assert_eq!(budget.status.conditions[0]["reason"], "SyncFailed");
        assert_eq!(fail_safe(&budget, "why", at(4)), budget.status);
    }
}
