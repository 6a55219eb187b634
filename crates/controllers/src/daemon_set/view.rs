//! What is read of a DaemonSet.

use std::collections::BTreeMap;

use keelson_client::Resource;
use keelson_primitives::{IntOrString, Selector};
use keelson_reconcile::{Annotated, Meta, View};
use serde::{Deserialize, Serialize};

use crate::condition::Conditions;
use crate::history::{REVISION_LABEL, Versioned};
use crate::ownership::Owner;
use crate::source::Sourced;
use crate::template::Template;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: Annotated<BTreeMap<String, String>>,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub min_ready_seconds: i32,
    pub revision_history_limit: i32,
    pub selector: Selector,
    pub template: Template,
    update_strategy: Strategy,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    r#type: String,
    rolling_update: RollingUpdate,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_unavailable: IntOrString,
    max_surge: IntOrString,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub desired_number_scheduled: i32,
    pub current_number_scheduled: i32,
    pub updated_number_scheduled: i32,
    pub number_misscheduled: i32,
    pub number_ready: i32,
    pub number_available: i32,
    pub number_unavailable: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collision_count: Option<i32>,
    pub conditions: Conditions,
}

/// How a node's outdated pod is replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Replacement {
    /// When someone else deletes it.
    OnDelete,
    /// It is deleted, and then the new pod is made.
    DeleteFirst,
    /// It is deleted once the new pod is available.
    Surge,
}

impl DaemonSet {
    pub fn replacement(&self) -> Replacement {
        let strategy = &self.spec.update_strategy;
        match strategy.rolling_update.max_surge.scaled(1, true) {
            _ if strategy.r#type == "OnDelete" => Replacement::OnDelete,
            Some(1..) => Replacement::Surge,
            _ => Replacement::DeleteFirst,
        }
    }

    /// How many of `desired` nodes may be in the midst of an update.
    pub fn budget(&self, desired: i32) -> i32 {
        let rolling = &self.spec.update_strategy.rolling_update;
        let limit = match self.replacement() {
            Replacement::OnDelete => return 0,
            Replacement::DeleteFirst => &rolling.max_unavailable,
            Replacement::Surge => &rolling.max_surge,
        };
        limit.scaled(desired, true).unwrap_or(1).max(1)
    }

    /// How often the template has changed, as the server counts it.
    pub fn template_generation(&self) -> Option<&str> {
        self.metadata.annotations.get("deprecated.daemonset.template.generation").map(String::as_str)
    }
}

impl View for DaemonSet {
    const RESOURCE: Resource = Resource::namespaced("apps/v1", "daemonsets", "DaemonSet");

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

impl Owner for Sourced<DaemonSet> {
    fn selector(&self) -> &Selector {
        &self.spec.selector
    }
}

impl Versioned for Sourced<DaemonSet> {
    const HASH_LABEL: &'static str = REVISION_LABEL;

    fn template(&self) -> &Template {
        &self.spec.template
    }

    fn annotations(&self) -> &BTreeMap<String, String> {
        &self.metadata.annotations
    }

    fn collisions(&self) -> i32 {
        self.status.collision_count.unwrap_or(0)
    }
}
