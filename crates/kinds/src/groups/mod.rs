//! The API groups. A new group is a module with a `RESOURCES` table, and a line in [`ALL`].

mod admissionregistration;
mod apiextensions;
mod apiregistration;
mod apps;
pub mod authentication;
mod authorization;
mod autoscaling;
mod batch;
mod certificates;
mod coordination;
pub mod core;
mod discovery;
mod events;
pub mod flowcontrol;
pub mod metrics;
mod networking;
mod node;
mod pod_groups;
pub mod policy;
mod rbac;
mod resource;
pub mod scheduling;
mod storage;

use crate::Resource;

/// Each group's resources, in the order that discovery lists the groups.
#[rustfmt::skip]
pub const ALL: &[&[Resource]] = &[
    core::RESOURCES,
    apiregistration::RESOURCES,
    apps::RESOURCES,
    events::RESOURCES,
    authentication::RESOURCES,
    authorization::RESOURCES,
    autoscaling::RESOURCES,
    batch::RESOURCES,
    certificates::RESOURCES,
    networking::RESOURCES,
    policy::RESOURCES,
    rbac::RESOURCES,
    storage::RESOURCES,
    admissionregistration::RESOURCES,
    apiextensions::RESOURCES,
    scheduling::RESOURCES,
    pod_groups::RESOURCES,
    coordination::RESOURCES,
    node::RESOURCES,
    discovery::RESOURCES,
    resource::RESOURCES,
    flowcontrol::RESOURCES,
];

#[cfg(test)]
mod tests {
    use keelson_schema::Catalog;
    use serde_json::json;

    use crate::testing::{check_creates, check_updates, create, with};

    #[test]
    fn every_resource_is_in_the_catalog_and_consistent() {
        for resource in crate::resources() {
            let ty = Catalog::builtin().kind(resource.group, resource.version, resource.kind);
            assert!(ty.is_some(), "{}", resource.kind);
            assert_eq!(resource.scale.is_some(), resource.subresource("scale").is_some(), "{}", resource.kind);
        }
    }

    #[test]
    fn metadata_rules_apply_to_every_kind() {
        let resource = crate::find("", "v1", "configmaps").unwrap();
        let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "u", "controller": true});
        #[rustfmt::skip]
        check_creates(resource, json!({}), &[
            ("/metadata/name",            json!(""),              &["metadata.name Required"]),
            ("/metadata/name",            json!("A"),             &["metadata.name Invalid"]),
            ("/metadata/generateName",    json!("web-"),          &[]),
            ("/metadata/labels",          json!({"a": "b c"}),    &["metadata.labels Invalid"]),
            ("/metadata/annotations",     json!({"A.io/b": "?"}), &[]),
            ("/metadata/annotations/a",   json!("x".repeat(300_000)), &["metadata.annotations TooLong"]),
            ("/metadata/finalizers",      json!(["mine"]),        &["metadata.finalizers[0] Invalid"]),
            ("/metadata/ownerReferences", json!([owner, owner]),  &["metadata.ownerReferences Invalid"]),
            ("/metadata/ownerReferences", json!([with(&owner, "/uid", json!(""))]), &["metadata.ownerReferences.uid Invalid"]),
        ]);
        let deleted = with(&create(resource, json!({})), "/metadata/deletionTimestamp", json!("2026-01-01T00:00:00Z"));
        #[rustfmt::skip]
        check_updates(resource, &deleted, "", &[
            ("/metadata/finalizers", json!(["a.io/b"]), &["metadata.finalizers Forbidden"]),
            ("/metadata/uid",        json!("other"),    &["metadata.uid Invalid"]),
        ]);
    }
}
