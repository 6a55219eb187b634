//! What is read of a Deployment.

use std::collections::BTreeMap;

use keelson_client::Resource;
use keelson_primitives::{IntOrString, Selector};
use keelson_reconcile::{Annotated, Meta, View};
use serde::{Deserialize, Serialize};

use crate::condition::Conditions;
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Deployment {
    pub metadata: Annotated<BTreeMap<String, String>>,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: i32,
    pub selector: Selector,
    pub template: Template,
    pub strategy: Strategy,
    pub min_ready_seconds: i32,
    pub revision_history_limit: Option<i32>,
    pub paused: bool,
    pub progress_deadline_seconds: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    #[serde(rename = "type")]
    pub kind: StrategyKind,
    pub rolling_update: RollingUpdate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum StrategyKind {
    #[default]
    RollingUpdate,
    Recreate,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    pub max_surge: IntOrString,
    pub max_unavailable: IntOrString,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub replicas: i64,
    pub updated_replicas: i64,
    pub ready_replicas: i64,
    pub available_replicas: i64,
    pub unavailable_replicas: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terminating_replicas: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collision_count: Option<i32>,
    pub conditions: Conditions,
}

/// Counts are `i64` from here on, so that sums of them cannot overflow.
impl Spec {
    pub fn wanted(&self) -> i64 {
        self.replicas.into()
    }

    pub fn recreates(&self) -> bool {
        self.strategy.kind == StrategyKind::Recreate
    }

    /// The most pods that may exist during a rollout.
    pub fn most_replicas(&self) -> i64 {
        self.wanted() + self.surge()
    }

    /// The fewest pods that must be available during a rollout.
    pub fn fewest_available(&self) -> i64 {
        if self.recreates() {
            return self.wanted();
        }
        let unavailable = self.strategy.rolling_update.max_unavailable.scaled(self.replicas, false).unwrap_or(0);
        // Rounding can leave no room on either side, and the rollout could then never start.
        let unavailable = if unavailable == 0 && self.surge() == 0 { 1 } else { unavailable.into() };
        (self.wanted() - unavailable).max(0)
    }

    /// How long a rollout may go without progress. The largest value means for ever.
    pub fn progress_deadline_seconds(&self) -> Option<i32> {
        self.progress_deadline_seconds.filter(|seconds| *seconds != i32::MAX)
    }

    fn surge(&self) -> i64 {
        let surge = self.strategy.rolling_update.max_surge.scaled(self.replicas, true);
        surge.filter(|_| !self.recreates()).map_or(0, i64::from)
    }
}

impl View for Deployment {
    const RESOURCE: Resource = Resource::DEPLOYMENTS;

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Owner for Sourced<Deployment> {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}
