//! Keeps storage that is in use from vanishing, and lets only claims grow whose class can do it.

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Quantity, Status};
use keelson_rules::storage_class_of;
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

pub struct StorageObjectInUseProtection;

fn protection(resource: &str) -> Option<&'static str> {
    match resource {
        "persistentvolumes" => Some("kubernetes.io/pv-protection"),
        "persistentvolumeclaims" => Some("kubernetes.io/pvc-protection"),
        "volumeattributesclasses.storage.k8s.io" => Some("kubernetes.io/vac-protection"),
        _ => None,
    }
}

#[async_trait]
impl Plugin for StorageObjectInUseProtection {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, request.resource) && protection(request.resource).is_some()
    }

    async fn mutate(&self, request: &Request<'_>, object: &mut Value) -> Result<Mutation, Status> {
        Ok(protection(request.resource).map_or(Mutation::Unchanged, |finalizer| add_finalizer(object, finalizer)))
    }
}

pub fn add_finalizer(object: &mut Value, wanted: &str) -> Mutation {
    let is_missing = object.strings_at("metadata.finalizers").all(|finalizer| finalizer != wanted);
    object.ensure_array("metadata.finalizers").extend(is_missing.then(|| wanted.into()));
    Mutation::when(is_missing)
}

pub struct PersistentVolumeClaimResize;

#[async_trait]
impl Plugin for PersistentVolumeClaimResize {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Update, "persistentvolumeclaims")
    }

    async fn validate(&self, request: &Request<'_>, claim: &Value) -> Result<(), Status> {
        let size = |claim: &Value| Quantity::from_json(claim.at("spec.resources.requests.storage"));
        let Some(old) = request.old.filter(|old| size(claim) > size(old)) else { return Ok(()) };
        if old.str_at("status.phase") != "Bound" {
            return Err(request.forbid(claim, "Only bound persistent volume claims can be expanded"));
        }
        let class = request.cluster.get("storageclasses.storage.k8s.io", "", storage_class_of(claim));
        if storage_class_of(claim) == storage_class_of(old)
            && class.is_some_and(|class| class.bool_at("allowVolumeExpansion"))
        {
            return Ok(());
        }
        let why = "only dynamically provisioned pvc can be resized and the storageclass that provisions the pvc must \
                   support resize";
        Err(request.forbid(claim, why))
    }
}
