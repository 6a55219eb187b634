//! What CSI drivers publish about how many volumes, and how large, a node can have.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::{JsonExt, Quantity, Selector};
use keelson_reconcile::views::ClaimView;
use keelson_reconcile::{Meta, View};
use serde::Deserialize;
use serde_json::Value;

const GROUP: &str = "storage.k8s.io/v1";

/// A CSINode, which is named after its node.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeLimits {
    metadata: Meta,
    spec: Value,
}

impl NodeLimits {
    /// How many of the driver's volumes the node can use at once.
    pub fn of(&self, driver: &str) -> Option<usize> {
        let entry = self.spec.items_at("drivers").iter().find(|entry| entry["name"] == driver)?;
        entry.i64_at("allocatable.count")?.try_into().ok()
    }
}

impl View for NodeLimits {
    const RESOURCE: Resource = Resource::cluster(GROUP, "csinodes", "CSINode");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// A CSIDriver.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Driver {
    metadata: Meta,
    spec: Value,
}

impl Driver {
    pub fn publishes_capacity(&self) -> bool {
        self.spec.bool_at("storageCapacity")
    }
}

impl View for Driver {
    const RESOURCE: Resource = Resource::cluster(GROUP, "csidrivers", "CSIDriver");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// A CSIStorageCapacity.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Capacity {
    metadata: Meta,
    storage_class_name: CompactString,
    node_topology: Option<Value>,
    capacity: Option<Quantity>,
    maximum_volume_size: Option<Quantity>,
}

impl Capacity {
    /// The nodes for which the claim's volume could be made from this.
    pub fn nodes_for(&self, claim: &ClaimView) -> Option<Selector> {
        let fits = self.storage_class_name == claim.class_name()
            && self.maximum_volume_size.or(self.capacity).is_some_and(|largest| largest >= claim.request);
        Selector::from_json(self.node_topology.as_ref().filter(|_| fits)?).ok()
    }
}

impl View for Capacity {
    const RESOURCE: Resource = Resource::namespaced(GROUP, "csistoragecapacities", "CSIStorageCapacity");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
