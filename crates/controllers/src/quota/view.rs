//! What is read of a quota, and of the objects that use more of one than their count.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use keelson_client::Resource;
use keelson_primitives::JsonExt;
use keelson_reconcile::{Meta, Sharing, View};
use keelson_rules::ResourceList;
use keelson_rules::quota::{Traits, usage};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

static CHARGES: Sharing<Arc<Charge>> = Sharing::new();

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub metadata: Meta,
    pub spec: Value,
    pub status: Status,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub hard: ResourceList,
    pub used: ResourceList,
}

impl View for Quota {
    const RESOURCE: Resource = Resource::namespaced("v1", "resourcequotas", "ResourceQuota");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

/// What one object counts for, and in which scopes.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Charge {
    pub usage: ResourceList,
    pub traits: Traits,
    /// A pod that outstays its grace period, as on a lost node, then gives back what it holds.
    pub lapses: Option<Timestamp>,
}

impl Charge {
    pub fn of(resource: &str, object: &Value) -> Self {
        let grace = SignedDuration::from_secs(object.int_at("metadata.deletionGracePeriodSeconds"));
        let deletion = object.str_at("metadata.deletionTimestamp").parse::<Timestamp>().ok();
        let lapses = deletion.filter(|_| resource == "pods").and_then(|time| time.checked_add(grace).ok());
        Self { usage: usage(resource, object), traits: Traits::of(resource, object), lapses }
    }
}

/// The kinds whose objects are read in full. Of any other, only the number matters.
pub const PODS: u8 = 0;
pub const SERVICES: u8 = 1;
pub const VOLUME_CLAIMS: u8 = 2;
pub const DEVICE_CLAIMS: u8 = 3;

/// An object of one of those kinds.
pub struct Measured<const KIND: u8> {
    meta: Meta,
    pub charge: Arc<Charge>,
}

impl<const KIND: u8> View for Measured<KIND> {
    const RESOURCE: Resource = match KIND {
        PODS => Resource::PODS,
        SERVICES => Resource::SERVICES,
        VOLUME_CLAIMS => Resource::namespaced("v1", "persistentvolumeclaims", "PersistentVolumeClaim"),
        _ => Resource::namespaced("resource.k8s.io/v1", "resourceclaims", "ResourceClaim"),
    };

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

impl<'de, const KIND: u8> Deserialize<'de> for Measured<KIND> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Value::deserialize(deserializer)?;
        let meta = Meta::deserialize(object.at("metadata")).map_err(D::Error::custom)?;
        Ok(Self { meta, charge: CHARGES.share(Arc::new(Charge::of(&qualified(&Self::RESOURCE), &object))) })
    }
}

/// The plural with its group, as a quota names a resource.
pub fn qualified(resource: &Resource) -> String {
    match resource.group() {
        "" => resource.plural.to_string(),
        group => format!("{}.{group}", resource.plural),
    }
}
