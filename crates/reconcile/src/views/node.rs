//! What the scheduler and the controllers read of a node.

use keelson_client::Resource;
use keelson_rules::{Resources, Taint};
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
}

impl View for NodeView {
    const RESOURCE: Resource = Resource::NODES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
