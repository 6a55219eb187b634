//! What is read of a ControllerRevision, and how one is written.

use std::collections::BTreeMap;

use keelson_client::{Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Meta, View};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::template::Template;

/// One version of a workload's pod template.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Revision {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    #[serde(rename = "revision")]
    pub number: i64,
    /// `None` if the data is of another shape, as operators keep their own history in this kind.
    #[serde(rename = "data", deserialize_with = "template_of_patch")]
    pub template: Option<Template>,
}

impl Revision {
    /// Whether this is a record of `template`.
    pub fn records(&self, template: &Template) -> bool {
        self.template.as_ref() == Some(template)
    }

    /// The object to create.
    ///
    /// Its data is the patch that `kubectl rollout undo` sends. kubectl compares that as bytes, with sorted keys.
    pub fn to_json(&self, annotations: &BTreeMap<String, String>) -> Result<Value> {
        let mut template = self.template.as_ref().map(Template::to_json).transpose()?.unwrap_or_default();
        template.set_at("$patch", "replace");
        let Meta { name, labels, owners, .. } = &self.meta;
        Ok(json!({
            "apiVersion": Self::RESOURCE.api_version,
            "kind": Self::RESOURCE.kind,
            "metadata": {"name": name, "labels": labels, "annotations": annotations, "ownerReferences": **owners},
            "data": {"spec": {"template": template}},
            "revision": self.number,
        }))
    }
}

impl View for Revision {
    const RESOURCE: Resource = Resource::namespaced("apps/v1", "controllerrevisions", "ControllerRevision");

    fn meta(&self) -> &Meta {
        &self.meta
    }
}

fn template_of_patch<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Template>, D::Error> {
    let mut template = Value::deserialize(deserializer)?.remove_at("spec.template").unwrap_or_default();
    template.remove_at("$patch");
    Ok(template.has("spec.containers").then(|| Template::deserialize(template).ok()).flatten())
}
