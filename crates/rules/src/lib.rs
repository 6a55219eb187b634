//! Rules that several components must agree on: what a pod needs, and which nodes may run it.

mod affinity;
mod needs;
mod pod_resources;
mod ports;
mod resource_list;
mod resources;
mod taints;

pub use affinity::{NodeAffinity, NodeSelector};
pub use needs::{Constraint, PodNeeds};
pub use pod_resources::QosClass;
pub use ports::{HostPort, Protocol};
pub use resource_list::{ResourceList, pod_total, resource_list};
pub use resources::{Requirements, Resources};
pub use taints::{Taint, TaintEffect, Toleration};

/// Reads `null` as the type's default. Go writes `null` for an empty list that is not `omitempty`.
pub fn null_as_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de> + Default,
{
    serde::Deserialize::deserialize(deserializer).map(Option::unwrap_or_default)
}
