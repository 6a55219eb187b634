//! What the user creates, and how to read the pods that come of it.

use keelson_e2e::app_template;
use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use crate::dice::Dice;

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
pub const POD_GROUPS: &str = "/apis/scheduling.k8s.io/v1alpha2/namespaces/default/podgroups";
/// The names and values of the priority classes. Nothing preempts the last, which gangs and guarded workloads have.
pub const PRIORITIES: [(&str, u32); 3] = [("low", 0), ("high", 100), ("vital", 1000)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job];

    pub fn singular(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn collection(self) -> String {
        let group = if self == Self::Job { "batch" } else { "apps" };
        format!("/apis/{group}/v1/namespaces/default/{}s", self.singular())
    }

    /// A workload of this kind, of any size and strategy.
    pub fn random(self, name: &str, dice: &Dice) -> Value {
        let either = |first: Value, second: Value| if dice.percent(50) { first } else { second };
        let spec = match self {
            Self::Deployment => json!({
                "replicas": dice.between(1..=4), "minReadySeconds": dice.between(0..=2), "progressDeadlineSeconds": 60,
                "revisionHistoryLimit": 1, "strategy": {"type": either(json!("Recreate"), json!("RollingUpdate"))},
            }),
            Self::StatefulSet => json!({
                "replicas": dice.between(1..=4), "minReadySeconds": dice.between(0..=2), "revisionHistoryLimit": 1,
                "podManagementPolicy": either(json!("OrderedReady"), json!("Parallel")),
            }),
            Self::DaemonSet => {
                let pace = either(json!({"maxUnavailable": 1}), json!({"maxUnavailable": 0, "maxSurge": 1}));
                json!({"revisionHistoryLimit": 1, "updateStrategy": {"rollingUpdate": pace}})
            }
            Self::Job => json!({
                "completions": dice.between(1..=4), "parallelism": dice.between(1..=3), "backoffLimit": 2,
                "completionMode": either(json!("Indexed"), json!("NonIndexed")),
            }),
        };
        self.object(name, spec, self.random_pod_spec(dice))
    }

    pub fn random_pod_spec(self, dice: &Dice) -> Value {
        // A daemon's pod has one node to go to, so more room elsewhere would not help it.
        let millicores = if self == Self::DaemonSet { 0 } else { 500 * dice.between(1..=4) };
        let image = format!("example.com/app:{}", dice.between(1..=3));
        pod_spec(&image, millicores, if dice.percent(30) { "high" } else { "low" })
    }

    /// A workload whose pods have the label `app: name`.
    pub fn object(self, name: &str, mut spec: Value, pod_spec: Value) -> Value {
        spec["template"] = app_template(name, pod_spec);
        match self {
            Self::Job => spec.set_at("template.spec.restartPolicy", "Never"),
            _ => spec["selector"] = json!({"matchLabels": {"app": name}}),
        }
        json!({"metadata": {"name": name}, "spec": spec})
    }
}

pub fn pod_spec(image: &str, millicores: u32, priority: &str) -> Value {
    let resources = json!({"requests": {"cpu": format!("{millicores}m")}});
    json!({
        "containers": [{"name": "main", "image": image, "resources": resources}],
        "priorityClassName": priority, "automountServiceAccountToken": false,
    })
}

pub fn millicores(quantity: &Value) -> i64 {
    Quantity::from_json(quantity).map_or(0, Quantity::milli_value)
}

pub fn requested_millicores(pod: &Value) -> i64 {
    pod.items_at("spec.containers").iter().map(|container| millicores(container.at("resources.requests.cpu"))).sum()
}

/// Empty for a pod that is in none.
pub fn gang_of(pod: &Value) -> &str {
    pod.str_at("spec.schedulingGroup.podGroupName")
}

pub fn is_finished(pod: &Value) -> bool {
    matches!(pod.str_at("status.phase"), "Succeeded" | "Failed")
}

pub fn is_terminating(object: &Value) -> bool {
    object.has("metadata.deletionTimestamp")
}
