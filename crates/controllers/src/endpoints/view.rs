//! An Endpoints object. Its subsets serialize as the API has them, so they can be compared and written.

use std::collections::BTreeMap;

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_reconcile::views::{EndpointPort, EndpointTarget};
use keelson_reconcile::{Annotated, Meta, View};
use serde::{Deserialize, Serialize};

pub type Annotations = BTreeMap<CompactString, CompactString>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct EndpointsView {
    pub metadata: Annotated<Annotations>,
    pub subsets: Vec<Subset>,
}

/// Addresses that each serve all of the ports.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subset {
    pub addresses: Vec<Address>,
    pub not_ready_addresses: Vec<Address>,
    pub ports: Vec<EndpointPort>,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Address {
    pub ip: CompactString,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_ref: Option<EndpointTarget>,
}

impl View for EndpointsView {
    const RESOURCE: Resource = Resource::namespaced("v1", "endpoints", "Endpoints");

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}
