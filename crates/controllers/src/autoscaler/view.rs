//! A HorizontalPodAutoscaler, as the controller reads it.

use jiff::Timestamp;
use keelson_client::Resource;
use keelson_primitives::Quantity;
use keelson_reconcile::{Meta, View};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::condition::Conditions;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Autoscaler {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

impl View for Autoscaler {
    const RESOURCE: Resource =
        Resource::namespaced("autoscaling/v2", "horizontalpodautoscalers", "HorizontalPodAutoscaler");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub scale_target_ref: Value,
    pub min_replicas: i64,
    pub max_replicas: i64,
    /// Left as trees, since the status repeats parts of each.
    pub metrics: Vec<Value>,
    pub behavior: Option<Behavior>,
}

/// The API server fills in both directions, all but the window for scaling down.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Behavior {
    pub scale_up: Rules,
    pub scale_down: Rules,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rules {
    pub stabilization_window_seconds: Option<i64>,
    pub select_policy: Selection,
    pub policies: Vec<Policy>,
    pub tolerance: Option<Quantity>,
}

/// Which of several policies holds: the one that allows the most change, or the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Selection {
    #[default]
    Max,
    Min,
    Disabled,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policy {
    pub r#type: Unit,
    pub value: i64,
    pub period_seconds: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Unit {
    Pods,
    Percent,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    pub last_scale_time: Option<Timestamp>,
    pub current_replicas: i64,
    pub desired_replicas: i64,
    pub current_metrics: Option<Vec<Value>>,
    pub conditions: Conditions,
}
