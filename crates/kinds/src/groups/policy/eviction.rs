//! Decides whether a pod may be evicted, and what that takes from its disruption budget.

use keelson_primitives::{JsonExt, Selector, Status};
use serde_json::{Value, json};

use crate::table;

/// More evictions than this that the controller has not confirmed mean that it is not running.
const MAX_DISRUPTED_PODS: usize = 2000;
const REFUSAL: &str = "Cannot evict pod as it would violate the pod's disruption budget.";

/// Marks a pod as evicted, if the budgets of its namespace allow that. Returns the budget that pays, as it must be
/// stored together with the pod's deletion.
pub fn evict_pod(
    pod: &mut Value,
    budgets: &mut dyn Iterator<Item = Value>,
    now: &str,
) -> Result<Option<Value>, Status> {
    let mut payer = covering(pod, budgets)?.filter(|budget| !is_free(pod, budget));
    if let Some(budget) = &mut payer {
        check_allowance(budget)?;
        charge(budget, pod.name(), now);
    }
    let condition = json!({
        "type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI",
        "message": "Eviction API: evicting", "lastProbeTime": null,
    });
    set_condition(pod, condition, now);
    Ok(payer)
}

fn covering(pod: &Value, budgets: &mut dyn Iterator<Item = Value>) -> Result<Option<Value>, Status> {
    let is_idle = matches!(pod.str_at("status.phase"), "Pending" | "Succeeded" | "Failed");
    if is_idle || pod.has("metadata.deletionTimestamp") {
        return Ok(None);
    }
    let mut covering = budgets.filter(|budget| {
        Selector::from_json(budget.at("spec.selector"))
            .is_ok_and(|selector| selector.matches(pod.at("metadata.labels")))
    });
    match (covering.next(), covering.next()) {
        (only, None) => Ok(only),
        _ => Err(Status::new(
            500,
            "",
            "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
        )),
    }
}

/// Whether the pod is one that the budget does not count and need not protect.
fn is_free(pod: &Value, budget: &Value) -> bool {
    let is_met = (1..=budget.int_at("status.currentHealthy")).contains(&budget.int_at("status.desiredHealthy"));
    !table::is_true(pod, "Ready") && (is_met || budget.str_at("spec.unhealthyPodEvictionPolicy") == "AlwaysAllow")
}

fn check_allowance(budget: &Value) -> Result<(), Status> {
    let (name, status) = (budget.name(), budget.at("status"));
    let refuse = |why: &str, retry_seconds| {
        let cause = format!("The disruption budget {name} {why}");
        Err(Status::too_many_requests(REFUSAL, retry_seconds).with_cause("DisruptionBudget", cause, ""))
    };
    if status.int_at("observedGeneration") < budget.int_at("metadata.generation") {
        return refuse("is still being processed by the server.", 10);
    }
    if status.entries_at("disruptedPods").count() > MAX_DISRUPTED_PODS {
        let why = "DisruptedPods map too big - too many evictions not confirmed by PDB controller";
        return Err(Status::forbidden("poddisruptionbudget.policy", name, why));
    }
    let (needed, healthy) = (status.int_at("desiredHealthy"), status.int_at("currentHealthy"));
    let condition = table::condition(budget, "DisruptionAllowed");
    match condition.str_at("reason") {
        _ if status.int_at("disruptionsAllowed") > 0 => Ok(()),
        "SyncFailed" => {
            let why = condition.str_at("message");
            refuse(&format!("does not allow evicting pods currently because it failed sync: {why}"), 0)
        }
        _ if healthy <= needed => refuse(&format!("needs {needed} healthy pods and has {healthy} currently"), 0),
        _ => refuse("does not allow evicting pods currently", 0),
    }
}

fn charge(budget: &mut Value, pod_name: &str, now: &str) {
    let left = budget.int_at("status.disruptionsAllowed") - 1;
    budget.set_at("status.disruptionsAllowed", left);
    // The controller counts the pod as gone from now on, even before it sees the deletion.
    budget.ensure_object("status.disruptedPods").insert(pod_name.into(), now.into());
    if left == 0 {
        let mut condition =
            json!({"type": "DisruptionAllowed", "status": "False", "reason": "InsufficientPods", "message": ""});
        condition.copy_from(budget.at("status"), "observedGeneration");
        set_condition(budget, condition, now);
    }
}

fn set_condition(object: &mut Value, mut condition: Value, now: &str) {
    condition.set_at("lastTransitionTime", now);
    let conditions = object.ensure_array("status.conditions");
    let Some(known) = conditions.iter_mut().find(|known| known.at("type") == condition.at("type")) else {
        return conditions.push(condition);
    };
    if known.at("status") == condition.at("status") {
        condition.copy_from(known, "lastTransitionTime");
    }
    *known = condition;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::with;

    #[test]
    fn a_budget_pays_for_ready_pods_only() {
        let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        let (unready, pending) = (json!({"status": {"phase": "Running"}}), json!({"status": {"phase": "Pending"}}));
        let status =
            json!({"observedGeneration": 1, "disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2});
        let open = json!({"metadata": {"generation": 1}, "spec": {"selector": {}}, "status": status});
        let short = with(&with(&open, "/status/disruptionsAllowed", json!(0)), "/status/currentHealthy", json!(1));
        let lenient = with(&short, "/spec/unhealthyPodEvictionPolicy", json!("AlwaysAllow"));
        let (stale, aimless) = (with(&open, "/metadata/generation", json!(2)), with(&short, "/spec", json!({})));
        #[rustfmt::skip]
        let cases = [
            ("a ready pod is paid for",     &ready,   vec![&open],        Ok(true)),
            ("nothing left",                &ready,   vec![&lenient],     Err(429)),
            ("a status that is behind",     &ready,   vec![&stale],       Err(429)),
            ("no selector covers no pod",   &ready,   vec![&aimless],     Ok(false)),
            ("two budgets",                 &ready,   vec![&open, &open], Err(500)),
            ("a pending pod",               &pending, vec![&short],       Ok(false)),
            ("unready, and budget is met",  &unready, vec![&open],        Ok(false)),
            ("unready, and budget is not",  &unready, vec![&short],       Err(429)),
            ("unready, and always allowed", &unready, vec![&lenient],     Ok(false)),
        ];
        for (case, pod, budgets, expected) in cases {
            let outcome = evict_pod(&mut pod.clone(), &mut budgets.into_iter().cloned(), "now");
            assert_eq!(outcome.map(|payer| payer.is_some()).map_err(|status| status.code), expected, "{case}");
        }
    }
}
