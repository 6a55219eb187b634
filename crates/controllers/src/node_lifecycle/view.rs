//! What the node controllers read of Nodes and their Leases.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_reconcile::{Meta, View};
use keelson_rules::Taint;
use serde::Deserialize;

/// A node, with the heartbeats that the scheduler's view leaves out.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeState {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: Spec,
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub unschedulable: bool,
    pub taints: Vec<Taint>,
    #[serde(rename = "podCIDRs")]
    pub pod_ranges: Vec<CompactString>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: CompactString,
    status: CompactString,
    last_heartbeat_time: Option<CompactString>,
}

impl NodeState {
    fn find(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind)
    }

    /// The status of the condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&str> {
        self.find(kind).map(|condition| condition.status.as_str())
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready") == Some("True")
    }

    /// Whether it is known not to be ready. A node that has yet to report is neither this nor ready.
    pub fn is_down(&self) -> bool {
        self.condition("Ready").is_some_and(|status| status != "True")
    }

    /// Changes whenever the node posts its status. The node's clock is never compared with ours.
    pub fn heartbeat(&self) -> impl PartialEq {
        self.find("Ready").map(|ready| (&ready.status, &ready.last_heartbeat_time))
    }
}

impl View for NodeState {
    const RESOURCE: Resource = Resource::NODES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

/// The Lease that a node renews, which has its name.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeLease {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: Renewal,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Renewal {
    renew_time: Option<CompactString>,
}

impl View for NodeLease {
    const RESOURCE: Resource = Resource::LEASES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}
