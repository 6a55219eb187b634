//! What the disruption controller and preemption read of a PodDisruptionBudget.

use std::collections::BTreeMap;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_client::Resource;
use keelson_primitives::{IntOrString, Selector};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Meta, View};

/// A PodDisruptionBudget.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BudgetView {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

/// A budget's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetSpec {
    /// An empty selector matches every pod of the namespace, and an absent one matches none.
    pub selector: Option<Selector>,
    pub min_available: Option<IntOrString>,
    pub max_unavailable: Option<IntOrString>,
}

/// A budget's `status`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
    pub expected_pods: i32,
    /// When each pod's eviction was granted. These are already deducted from `disruptions_allowed`.
    pub disrupted_pods: BTreeMap<CompactString, Timestamp>,
    pub conditions: Vec<Value>,
}

impl BudgetView {
    /// Whether the budget protects the pod with this metadata.
    pub fn covers(&self, pod: &Meta) -> bool {
        pod.namespace == self.meta.namespace
            && self.spec.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

impl View for BudgetView {
    const RESOURCE: Resource = Resource::namespaced("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
