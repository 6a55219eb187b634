//! An EndpointSlice. Its ports and endpoints serialize as the API has them, so a controller can compare and write them.

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_rules::{Protocol, null_as_default};
use serde::{Deserialize, Serialize};

use crate::{Cache, Index, Meta, View};

/// Some of the endpoints of a Service.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSliceView {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    /// `IPv4`, `IPv6` or `FQDN`.
    pub address_type: CompactString,
    #[serde(deserialize_with = "null_as_default")]
    pub ports: Vec<EndpointPort>,
    #[serde(deserialize_with = "null_as_default")]
    pub endpoints: Vec<Endpoint>,
}

/// The port on which every endpoint of a slice serves the Service port of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointPort {
    pub name: CompactString,
    pub protocol: Protocol,
    /// The API does not check the range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<CompactString>,
}

/// One backend.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    /// Only the first has a meaning.
    #[serde(deserialize_with = "null_as_default")]
    pub addresses: Vec<CompactString>,
    pub conditions: EndpointConditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub zone: Option<CompactString>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_ref: Option<EndpointTarget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hints: Option<Box<EndpointHints>>,
}

/// An endpoint's state. The defaults are what an absent condition means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct EndpointConditions {
    /// Serving, and not terminating.
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

impl Default for EndpointConditions {
    fn default() -> Self {
        Self { ready: true, serving: true, terminating: false }
    }
}

/// The object behind an endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct EndpointTarget {
    pub kind: CompactString,
    pub namespace: CompactString,
    pub name: CompactString,
    pub uid: CompactString,
}

/// Which clients should prefer an endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointHints {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub for_zones: Vec<Hint>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub for_nodes: Vec<Hint>,
}

/// Names a zone or a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Hint {
    pub name: CompactString,
}

impl EndpointSliceView {
    /// The label that names a slice's Service.
    pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

    /// The name of the slice's Service, which is in the same namespace.
    pub fn service_name(&self) -> Option<&str> {
        self.meta.labels.get(Self::SERVICE_NAME_LABEL)
    }
}

impl View for EndpointSliceView {
    const RESOURCE: Resource = Resource::ENDPOINT_SLICES;

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl Cache<EndpointSliceView> {
    /// An index by `[namespace, name of the Service]`.
    pub fn by_service(&self) -> Index<EndpointSliceView> {
        self.index("service", |slice, emit| {
            if let Some(service) = slice.service_name() {
                emit(&[&slice.meta.namespace, service]);
            }
        })
    }
}
