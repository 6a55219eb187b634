//! What is read of a StorageClass.

use std::cmp::Reverse;

use compact_str::CompactString;
use keelson_client::Resource;
use keelson_primitives::{JsonExt, Labels};
use serde::Deserialize;
use serde_json::Value;

use crate::{Annotated, Meta, View};

/// A storage class.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Written")]
pub struct StorageClassView {
    pub meta: Meta,
    pub provisioner: CompactString,
    pub parameters: Labels,
    pub mount_options: Vec<String>,
    pub reclaim_policy: CompactString,
    /// Whether claims are bound only once the scheduler has chosen a node for a pod that uses them.
    pub waits_for_consumer: bool,
    /// Whether it is marked as the class of claims that name none.
    pub is_default: bool,
    allowed_topologies: Vec<Value>,
}

impl StorageClassView {
    /// The annotation behind `is_default`, and its older name.
    pub const IS_DEFAULT: [&str; 2] =
        ["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"];

    /// The default among `classes`: the newest of those that are so marked.
    pub fn default_of<'a>(classes: impl Iterator<Item = &'a Self>) -> Option<&'a Self> {
        classes.filter(|class| class.is_default).min_by_key(|class| (Reverse(class.meta.created), &class.meta.name))
    }

    /// Whether something makes volumes of this class on demand.
    pub fn provisions(&self) -> bool {
        !["", "kubernetes.io/no-provisioner"].contains(&self.provisioner.as_str())
    }

    /// Whether a volume may be provisioned for a node with these labels.
    pub fn allows_topology(&self, labels: &Labels) -> bool {
        let is_met = |rule: &Value| {
            labels.get(rule.str_at("key")).is_some_and(|label| rule.items_at("values").iter().any(|it| it == label))
        };
        let mut terms = self.allowed_topologies.iter().map(|term| term.items_at("matchLabelExpressions"));
        self.allowed_topologies.is_empty() || terms.any(|rules| !rules.is_empty() && rules.iter().all(is_met))
    }
}

impl View for StorageClassView {
    const RESOURCE: Resource = Resource::cluster("storage.k8s.io/v1", "storageclasses", "StorageClass");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Written {
    metadata: Annotated<Labels>,
    provisioner: CompactString,
    parameters: Labels,
    mount_options: Vec<String>,
    reclaim_policy: CompactString,
    volume_binding_mode: CompactString,
    allowed_topologies: Vec<Value>,
}

impl From<Written> for StorageClassView {
    fn from(written: Written) -> Self {
        Self {
            is_default: Self::IS_DEFAULT.iter().any(|mark| written.metadata.annotations.get(mark) == Some("true")),
            meta: written.metadata.meta,
            provisioner: written.provisioner,
            parameters: written.parameters,
            mount_options: written.mount_options,
            reclaim_policy: written.reclaim_policy,
            waits_for_consumer: written.volume_binding_mode == "WaitForFirstConsumer",
            allowed_topologies: written.allowed_topologies,
        }
    }
}
