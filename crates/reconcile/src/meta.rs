//! The part of an object's metadata that every cache keeps.

use std::fmt;
use std::sync::Arc;

use compact_str::CompactString;
use jiff::Timestamp;
use keelson_client::Resource;
use keelson_primitives::Labels;
use keelson_rules::null_as_default;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};

use crate::sharing::Sharing;

static LABELS: Sharing<Labels> = Sharing::new();
static OWNERS: Sharing<Arc<[OwnerReference]>> = Sharing::new();

/// Names an object within its resource. The namespace of a cluster's object is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: CompactString,
    pub name: CompactString,
}

impl Key {
    /// The key of `name` in `namespace`.
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{separator}{}", self.namespace, self.name)
    }
}

/// An entry of `metadata.ownerReferences`. It is written back exactly as it was read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnerReference {
    pub api_version: CompactString,
    pub kind: CompactString,
    pub name: CompactString,
    pub uid: CompactString,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub controller: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_owner_deletion: Option<bool>,
}

impl OwnerReference {
    /// The reference that makes `owner` an object's controller.
    pub fn controller(resource: &Resource, owner: &Meta) -> Self {
        Self {
            api_version: resource.api_version.as_ref().into(),
            kind: resource.kind.as_ref().into(),
            name: owner.name.clone(),
            uid: owner.uid.clone(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    /// Whether the owner is of this resource, at any version.
    pub fn is(&self, resource: &Resource) -> bool {
        self.kind == resource.kind && Resource::group_of(&self.api_version) == resource.group()
    }

    /// Whether the owner's foreground deletion waits for this dependent.
    pub fn blocks_owner(&self) -> bool {
        self.block_owner_deletion == Some(true)
    }
}

/// An object's `metadata`, without annotations and managed fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub name: CompactString,
    pub namespace: CompactString,
    pub uid: CompactString,
    /// Within one resource, a later write has a greater number.
    pub resource_version: u64,
    pub generation: i64,
    pub labels: Labels,
    pub owners: Arc<[OwnerReference]>,
    pub finalizers: Box<[CompactString]>,
    pub created: Timestamp,
    /// `deletionTimestamp`: set once the object is being deleted.
    pub deletion: Option<Timestamp>,
}

impl Meta {
    /// The object's namespace and name.
    pub fn key(&self) -> Key {
        Key { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    /// The owner that manages the object.
    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }

    /// Whether the object is being deleted.
    pub fn is_terminating(&self) -> bool {
        self.deletion.is_some()
    }

    /// Whether `metadata.finalizers` holds `name`.
    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == name)
    }
}

impl<'de> Deserialize<'de> for Meta {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Annotated::<IgnoredAny>::deserialize(deserializer)?.meta)
    }
}

/// An object's `metadata`, with its annotations read as `A`: a map for all of them, or a struct for a few.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Annotated<A> {
    pub meta: Meta,
    pub annotations: A,
}

impl<'de, A: Deserialize<'de> + Default> Deserialize<'de> for Annotated<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Fields<A> {
            name: CompactString,
            namespace: CompactString,
            uid: CompactString,
            resource_version: CompactString,
            generation: i64,
            #[serde(deserialize_with = "null_as_default")]
            labels: Labels,
            annotations: Option<A>,
            owner_references: Option<Vec<OwnerReference>>,
            finalizers: Option<Box<[CompactString]>>,
            creation_timestamp: Option<Timestamp>,
            deletion_timestamp: Option<Timestamp>,
        }

        let fields = Fields::<A>::deserialize(deserializer)?;
        let meta = Meta {
            name: fields.name,
            namespace: fields.namespace,
            uid: fields.uid,
            resource_version: fields.resource_version.parse().unwrap_or_default(),
            generation: fields.generation,
            labels: LABELS.share(fields.labels),
            owners: fields.owner_references.map(|owners| OWNERS.share(owners.into())).unwrap_or_default(),
            finalizers: fields.finalizers.unwrap_or_default(),
            created: fields.creation_timestamp.unwrap_or_default(),
            deletion: fields.deletion_timestamp,
        };
        Ok(Self { meta, annotations: fields.annotations.unwrap_or_default() })
    }
}

/// Any object, read for its metadata alone.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct MetadataOnly {
    #[serde(rename = "metadata")]
    pub meta: Meta,
}
