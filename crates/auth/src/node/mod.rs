//! The Node authorizer's rules: a node reaches its own objects and those that its pods need.
//!
//! Writes whose object is not known yet, such as creating a pod, are allowed here and narrowed by NodeRestriction.

mod references;
#[cfg(test)]
mod tests;

use keelson_primitives::{FeatureGates, FieldSelector};

pub use self::references::{MIRROR_ANNOTATION, is_mirror, pod_references, volume_secrets};
use crate::{Access, Decision, UserInfo};

/// The group of all nodes.
pub const GROUP: &str = "system:nodes";
/// The namespace of the leases that nodes renew.
pub const LEASE_NAMESPACE: &str = "kube-node-lease";

/// The name of the node that `user` is, which takes both the group and the prefix. It may be empty.
pub fn name_of(user: &UserInfo) -> Option<&str> {
    user.name.strip_prefix("system:node:").filter(|_| user.is_in(GROUP))
}

/// A kind of object that can belong to a node's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pod,
    Secret,
    ConfigMap,
    ServiceAccount,
    PersistentVolumeClaim,
    PersistentVolume,
    VolumeAttachment,
    ResourceClaim,
    ResourceSlice,
}

/// Which objects belong to which node.
pub trait Graph {
    /// Whether the object is assigned to `node`, or needed by a pod that is. It need not exist.
    fn connects(&self, node: &str, kind: Kind, namespace: &str, name: &str) -> bool;
}

/// Decides for `node`. It never denies, so that roles can give a node more.
pub fn decide(node: &str, access: &Access<'_>, graph: &impl Graph, gates: &FeatureGates) -> Decision {
    if node.is_empty() {
        return Decision::no_opinion(r#"unknown node for user "system:node:""#);
    }
    let Access { verb, group, resource, subresource, namespace, name, .. } = *access;
    let reads = matches!(verb, "get" | "list" | "watch");
    let related = |kind| match name {
        "" => Decision::no_opinion("No Object name found"),
        _ if graph.connects(node, kind, namespace, name) => Decision::ALLOW,
        _ => Decision::no_opinion(format!("no relationship found between node '{node}' and this object")),
    };
    let read = |kind| match subresource {
        _ if !reads => Decision::no_opinion("can only read resources of this type"),
        "" if namespace.is_empty() => Decision::no_opinion("can only read namespaced object of this type"),
        "" => related(kind),
        _ => Decision::no_opinion("cannot read subresource"),
    };
    let get = |kind| match (verb, subresource) {
        ("get", "") => related(kind),
        ("get", _) => Decision::no_opinion("cannot get subresource"),
        _ => Decision::no_opinion("can only get individual resources of this type"),
    };
    let selects_own =
        || FieldSelector::parse(access.field_selector).is_ok_and(|fields| fields.exact("spec.nodeName") == Some(node));

    match (group, resource, subresource, verb) {
        ("", "secrets", ..) => read(Kind::Secret),
        ("", "configmaps", ..) => read(Kind::ConfigMap),
        ("", "persistentvolumeclaims", "status", "update" | "patch") => related(Kind::PersistentVolumeClaim),
        ("", "persistentvolumeclaims", ..) => get(Kind::PersistentVolumeClaim),
        ("", "persistentvolumes", ..) => get(Kind::PersistentVolume),
        ("resource.k8s.io", "resourceclaims", ..) => get(Kind::ResourceClaim),
        ("storage.k8s.io", "volumeattachments", ..) => get(Kind::VolumeAttachment),

        ("", "serviceaccounts", "token", "create") => related(Kind::ServiceAccount),
        ("", "serviceaccounts", "", "get") if gates.enabled("KubeletServiceAccountTokenForCredentialProviders") => {
            related(Kind::ServiceAccount)
        }
        ("", "serviceaccounts", ..) => Decision::no_opinion("can only create tokens for individual service accounts"),

        ("", "nodes", "", "create") | ("", "nodes", "" | "status", "update" | "patch") => Decision::ALLOW,
        ("", "nodes", "", _) if reads => match name {
            _ if name == node => Decision::ALLOW,
            "" => Decision::no_opinion(format!("node '{node}' cannot read all nodes, only its own Node object")),
            _ => Decision::no_opinion(format!("node '{node}' cannot read '{name}', only its own Node object")),
        },

        ("", "pods", "", "create" | "delete")
        | ("", "pods", "status", "update" | "patch")
        | ("", "pods", "eviction", "create") => Decision::ALLOW,
        ("", "pods", "", "list" | "watch") if selects_own() => Decision::ALLOW,
        ("", "pods", "", "list" | "watch") if name.is_empty() => {
            Decision::no_opinion("can only list/watch pods with spec.nodeName field selector")
        }
        ("", "pods", "", _) if reads => related(Kind::Pod),

        ("resource.k8s.io", "resourceslices", "", "create") => Decision::ALLOW,
        ("resource.k8s.io", "resourceslices", "", "get" | "update" | "patch" | "delete") => {
            related(Kind::ResourceSlice)
        }
        ("resource.k8s.io", "resourceslices", "", "list" | "watch" | "deletecollection") => {
            allow_if(selects_own(), "can only list/watch/deletecollection resourceslices with nodeName field selector")
        }

        ("coordination.k8s.io", "leases", "", _) if namespace != LEASE_NAMESPACE => {
            Decision::no_opinion(format!("can only access leases in the {LEASE_NAMESPACE:?} system namespace"))
        }
        ("coordination.k8s.io", "leases", "", _) => namesake(node, access, "node lease"),
        ("storage.k8s.io", "csinodes", "", _) => namesake(node, access, "CSINode"),

        ("authentication.k8s.io", "tokenreviews", "", "create")
        | ("authorization.k8s.io", "subjectaccessreviews" | "localsubjectaccessreviews", "", "create")
        | ("" | "events.k8s.io", "events", "", "create" | "update" | "patch")
        | ("", "endpoints", "", "get")
        | ("certificates.k8s.io", "certificatesigningrequests", "", "create") => Decision::ALLOW,
        ("", "services", "", _)
        | ("certificates.k8s.io", "certificatesigningrequests", "", _)
        | ("storage.k8s.io", "csidrivers", "", _)
        | ("node.k8s.io", "runtimeclasses", "", _) => allow_if(reads, ""),
        ("certificates.k8s.io", "clustertrustbundles", "", _) => {
            allow_if(reads && gates.enabled("ClusterTrustBundle"), "")
        }
        _ => Decision::default(),
    }
}

fn allow_if(is_allowed: bool, otherwise: &str) -> Decision {
    if is_allowed { Decision::ALLOW } else { Decision::no_opinion(otherwise) }
}

/// An object that has the node's name.
fn namesake(node: &str, access: &Access<'_>, what: &str) -> Decision {
    match access.verb {
        "create" => Decision::ALLOW,
        "get" | "update" | "patch" | "delete" if access.name == node => Decision::ALLOW,
        "get" | "update" | "patch" | "delete" => {
            Decision::no_opinion(format!("can only access {what} with the same name as the requesting node"))
        }
        _ => Decision::no_opinion(format!("can only get, create, update, patch, or delete a {what}")),
    }
}
