//! A node creates mirror pods only, and reports on, evicts and deletes only the pods that are bound to it.

use keelson_auth::node::{Kind, MIRROR_ANNOTATION, is_mirror, pod_references};
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use super::Write;
use crate::Operation;

/// What a write to the status could change although it is not the node's: Services select by the labels, and the Node
/// authorizer follows the claims.
const NOT_THE_NODES: [(&str, &str); 4] = [
    ("metadata.labels", "labels through pod status"),
    ("status.resourceClaimStatuses", "resource claim statuses"),
    ("status.extendedResourceClaimStatus", "extended resource claim status"),
    ("status.nodeAllocatableResourceClaimStatuses", "node allocatable resource claim statuses"),
];

pub fn check(write: &Write<'_>) -> Result<(), Status> {
    let node = write.node;
    let require_own = |pod: &Value, action| {
        let is_own = pod.str_at("spec.nodeName") == node;
        write.require(is_own, || format!("node {node:?} can only {action} pods with spec.nodeName set to itself"))
    };
    match (write.request.subresource, write.request.operation) {
        ("", Operation::Create) => {
            write.require(is_mirror(write.object), || {
                format!("pod does not have {MIRROR_ANNOTATION:?} annotation, node {node:?} can only create mirror pods")
            })?;
            require_own(write.object, "create")?;
            check_owner(write)?;
            let named = first_reference(write.object).unwrap_or_default();
            write.require(named.is_empty(), || format!("node {node:?} can not create pods that reference {named}"))
        }
        ("", Operation::Delete) => require_own(write.old(), "delete"),
        ("status", _) => {
            require_own(write.old(), "update pod status for")?;
            NOT_THE_NODES.iter().try_for_each(|(path, what)| {
                write.require(write.keeps(path), || format!("node {node:?} cannot update {what}"))
            })
        }
        ("eviction", _) => require_own(&write.pod(write.request.name)?, "evict"),
        ("", _) => write.require(false, || {
            format!("unexpected operation \"UPDATE\", node {node:?} can only create and delete mirror pods")
        }),
        (other, _) => write.require(false, || {
            format!("unexpected pod subresource {other:?}, only 'status' and 'eviction' are allowed")
        }),
    }
}

/// With its Node as its controller, a mirror pod cannot be adopted in place of a real replica.
fn check_owner(write: &Write<'_>) -> Result<(), Status> {
    let (node, owners) = (write.node, write.object.items_at("metadata.ownerReferences"));
    let needs =
        |holds, what| write.require(holds, || format!("node {node:?} can only create pods with {what} set to itself"));
    needs(owners.len() <= 1, "a single owner reference")?;
    let owner = owners.first().unwrap_or(&Value::Null);
    needs(["apiVersion", "kind", "name"].map(|key| owner.str_at(key)) == ["v1", "Node", node], "an owner reference")?;
    needs(owner.bool_at("controller"), "a controller owner reference")?;
    write.require(!owner.bool_at("blockOwnerDeletion"), || {
        format!("node {node:?} must not set blockOwnerDeletion on an owner reference")
    })?;
    let stored = write.request.cluster.get("nodes", "", node).ok_or_else(|| Status::not_found("nodes", node))?;
    let (actual, given) = (stored.str_at("metadata.uid"), owner.str_at("uid"));
    write.require(actual == given, || format!("node {node} UID mismatch: expected {actual} got {given}"))
}

/// The resource of some API object that the pod would need.
fn first_reference(pod: &Value) -> Option<&'static str> {
    if let Some((kind, _)) = pod_references(pod).first() {
        return Some(match kind {
            Kind::ServiceAccount => "serviceaccounts",
            Kind::Secret => "secrets",
            Kind::ConfigMap => "configmaps",
            Kind::ResourceClaim => "resourceclaims",
            _ => "persistentvolumeclaims",
        });
    }
    let indirect = [
        ("csi", "csidrivers (via CSI volumes)"),
        ("glusterfs", "endpoints (via glusterFS volumes)"),
        ("serviceAccountToken", "serviceaccounts (via projected volumes)"),
        ("clusterTrustBundle", "clustertrustbundles"),
        ("podCertificate", "podcertificates"),
    ];
    let volumes = pod.items_at("spec.volumes");
    let mut sources = volumes.iter().chain(volumes.iter().flat_map(|volume| volume.items_at("projected.sources")));
    sources
        .find_map(|source| indirect.iter().find(|(field, _)| source.opt_at(field).is_some()))
        .map(|(_, resource)| *resource)
        .or_else(|| pod.has("spec.resourceClaims").then_some("resourceclaims"))
}
