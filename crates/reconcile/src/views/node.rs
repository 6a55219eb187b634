//! What the scheduler and the controllers read of a node.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_rules::{NodeImages, Resources, Taint};
use serde::Deserialize;

use crate::{Meta, View};

/// A node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeView {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

/// A node's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    /// Whether the node is cordoned.
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
}

/// A node's `status`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// What pods may request in all.
    pub allocatable: Resources,
    pub conditions: Vec<NodeCondition>,
    pub images: NodeImages,
}

/// One of a node's conditions, without the times that change with each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeCondition {
    r#type: CompactString,
    status: CompactString,
}

impl NodeView {
    /// The status of the condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&str> {
        self.status.conditions.iter().find(|it| it.r#type == kind).map(|it| it.status.as_str())
    }
}

impl View for NodeView {
    const RESOURCE: Resource = Resource::NODES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
