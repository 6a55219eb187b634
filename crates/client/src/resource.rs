//! Where the objects of a kind are served.

use std::borrow::Cow;

/// One version of a resource, such as `deployments` in `apps/v1`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Resource {
    /// `v1`, or `GROUP/VERSION`.
    pub api_version: Cow<'static, str>,
    /// The name in paths.
    pub plural: Cow<'static, str>,
    /// The kind of its objects.
    pub kind: Cow<'static, str>,
    /// Whether its objects live in namespaces.
    pub namespaced: bool,
}

#[allow(missing_docs, reason = "each constant is named after its resource")]
impl Resource {
    pub const CONFIG_MAPS: Self = Self::namespaced("v1", "configmaps", "ConfigMap");
    pub const DEPLOYMENTS: Self = Self::namespaced("apps/v1", "deployments", "Deployment");
    pub const ENDPOINT_SLICES: Self = Self::namespaced("discovery.k8s.io/v1", "endpointslices", "EndpointSlice");
    pub const EVENTS: Self = Self::namespaced("v1", "events", "Event");
    pub const LEASES: Self = Self::namespaced("coordination.k8s.io/v1", "leases", "Lease");
    pub const NAMESPACES: Self = Self::cluster("v1", "namespaces", "Namespace");
    pub const NODES: Self = Self::cluster("v1", "nodes", "Node");
    pub const PODS: Self = Self::namespaced("v1", "pods", "Pod");
    pub const REPLICA_SETS: Self = Self::namespaced("apps/v1", "replicasets", "ReplicaSet");
    pub const SECRETS: Self = Self::namespaced("v1", "secrets", "Secret");
    pub const SERVICES: Self = Self::namespaced("v1", "services", "Service");
    pub const SERVICE_ACCOUNTS: Self = Self::namespaced("v1", "serviceaccounts", "ServiceAccount");
}

impl Resource {
    /// A resource whose objects live in namespaces.
    pub const fn namespaced(api_version: &'static str, plural: &'static str, kind: &'static str) -> Self {
        Self::fixed(api_version, plural, kind, true)
    }

    /// A resource whose objects belong to the whole cluster.
    pub const fn cluster(api_version: &'static str, plural: &'static str, kind: &'static str) -> Self {
        Self::fixed(api_version, plural, kind, false)
    }

    const fn fixed(api_version: &'static str, plural: &'static str, kind: &'static str, namespaced: bool) -> Self {
        Self {
            api_version: Cow::Borrowed(api_version),
            plural: Cow::Borrowed(plural),
            kind: Cow::Borrowed(kind),
            namespaced,
        }
    }

    /// The API group; empty for the core group.
    pub fn group(&self) -> &str {
        Self::group_of(&self.api_version)
    }

    /// The group that an `apiVersion` names.
    pub fn group_of(api_version: &str) -> &str {
        api_version.split_once('/').map_or("", |(group, _)| group)
    }
}

/// The path below which a group version is served.
pub(crate) fn root_path(api_version: &str) -> String {
    let root = if api_version.contains('/') { "/apis/" } else { "/api/" };
    [root, api_version].concat()
}
