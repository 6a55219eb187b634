//! What is read of a StatefulSet.

use std::collections::BTreeMap;
use std::ops::Range;

use keelson_client::Resource;
use keelson_primitives::{IntOrString, Selector};
use keelson_reconcile::{Annotated, Meta, View};
use serde::{Deserialize, Serialize};

use crate::condition::Conditions;
use crate::history::Versioned;
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct StatefulSet {
    pub metadata: Annotated<BTreeMap<String, String>>,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub replicas: i32,
    pub ordinals: Ordinals,
    pub min_ready_seconds: i32,
    pub revision_history_limit: i32,
    pub service_name: String,
    pub selector: Selector,
    pub template: Template,
    pub pod_management_policy: Management,
    pub update_strategy: Strategy,
    pub volume_claim_templates: Vec<ClaimTemplate>,
    #[serde(rename = "persistentVolumeClaimRetentionPolicy")]
    pub retention: RetentionPolicy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Ordinals {
    pub start: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Management {
    #[default]
    OrderedReady,
    Parallel,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Strategy {
    pub r#type: StrategyType,
    pub rolling_update: Option<RollingUpdate>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum StrategyType {
    #[default]
    RollingUpdate,
    #[serde(other)]
    OnDelete,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RollingUpdate {
    /// How many pods, counted from the first ordinal, stay at the current revision.
    pub partition: i32,
    pub max_unavailable: Option<IntOrString>,
}

/// Only the name of a claim template is kept. A claim is made from the set's own JSON.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ClaimTemplate {
    pub metadata: Meta,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RetentionPolicy {
    pub when_deleted: Retention,
    pub when_scaled: Retention,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Retention {
    Delete,
    #[default]
    #[serde(other)]
    Retain,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub replicas: i32,
    pub ready_replicas: i32,
    pub available_replicas: i32,
    pub current_replicas: i32,
    pub updated_replicas: i32,
    pub current_revision: String,
    pub update_revision: String,
    pub collision_count: i32,
    pub conditions: Conditions,
}

impl StatefulSet {
    /// The ordinals that should have a pod.
    pub fn ordinals(&self) -> Range<i64> {
        let start = i64::from(self.spec.ordinals.start);
        start..start + i64::from(self.spec.replicas)
    }
}

impl View for StatefulSet {
    const RESOURCE: Resource = Resource::namespaced("apps/v1", "statefulsets", "StatefulSet");

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Owner for Sourced<StatefulSet> {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}

impl Versioned for Sourced<StatefulSet> {
    const HASH_LABEL: &'static str = "controller.kubernetes.io/hash";

    fn template(&self) -> &Template {
        &self.spec.template
    }

    fn annotations(&self) -> &BTreeMap<String, String> {
        &self.metadata.annotations
    }

    fn collisions(&self) -> i32 {
        self.status.collision_count
    }
}
