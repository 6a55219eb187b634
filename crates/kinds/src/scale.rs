//! The `scale` subresource: an `autoscaling/v1` Scale as a view of an object.

use keelson_primitives::{JsonExt, Labels, Selector, Status, names};
use serde_json::{Value, json};

use crate::validation::{Walk, metadata};

/// Where an object keeps what a Scale shows, as dotted paths.
#[derive(Clone, Copy, Debug)]
pub struct Scalable<'a> {
    /// The wanted number of replicas.
    pub spec_replicas: &'a str,
    /// The observed number of replicas.
    pub status_replicas: &'a str,
    /// The selector of its pods, which a custom resource holds as text. Empty if there is none.
    pub selector: &'a str,
    /// Whether the selector is a plain map of labels rather than a `metav1.LabelSelector`.
    pub selector_is_map: bool,
}

impl Scalable<'_> {
    /// The layout of the kinds in the `apps` group.
    pub const WORKLOAD: Self = Self {
        spec_replicas: "spec.replicas",
        status_replicas: "status.replicas",
        selector: "spec.selector",
        selector_is_map: false,
    };

    /// The Scale of an object.
    pub fn read(&self, object: &Value) -> Value {
        let mut scale = json!({
            "kind": "Scale",
            "apiVersion": "autoscaling/v1",
            "spec": {},
            "status": {"replicas": object.int_at(self.status_replicas)},
        });
        for path in ["name", "namespace", "uid", "resourceVersion", "creationTimestamp"] {
            scale.ensure("metadata").copy_from(object.at("metadata"), path);
        }
        if object.int_at(self.spec_replicas) != 0 {
            scale.set_at("spec.replicas", object.int_at(self.spec_replicas));
        }
        let selector = match object.at(self.selector) {
            _ if self.selector.is_empty() => String::new(),
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            labels if self.selector_is_map => Labels::from_json(labels).to_string(),
            selector => Selector::from_json(selector).unwrap_or_default().to_string(),
        };
        if !selector.is_empty() {
            scale.set_at("status.selector", selector);
        }
        scale
    }

    /// Checks a Scale and writes its number of replicas into the object.
    pub fn write(&self, object: &mut Value, scale: &Value) -> Result<(), Status> {
        let errors = Walk::errors(scale, |scale| {
            metadata::validate(scale.field("metadata"), true, names::dns_subdomain);
            scale.optional("spec.replicas").non_negative();
        });
        errors.into_result().map_err(|errors| Status::invalid("Scale.autoscaling", scale.name(), errors))?;
        object.set_at(self.spec_replicas, scale.int_at("spec.replicas"));
        Ok(())
    }
}
