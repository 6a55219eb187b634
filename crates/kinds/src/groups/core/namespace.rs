//! Namespace. Its `spec.finalizers` change only through the `finalize` subresource.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::validation::metadata::validate_finalizer_domain;
use crate::{Column, Context, Field, Resource, SelectableField, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    short_names: &["ns"],
    verbs: &["create", "delete", "get", "list", "patch", "update", "watch"],
    subresources: &[Subresource { verbs: &["update"], ..Subresource::view("finalize") }, Subresource::STATUS],
    returns_deleted_object: true,
    name_format: names::dns_label,
    selectable_fields: &[SelectableField::at(&["status.phase"])],
    columns: &[Column::NAME, Column::string("Status", "Active or Terminating.", "status.phase"), Column::AGE],
    ..Resource::new(super::V1, "Namespace", "namespaces", &Namespace)
};

struct Namespace;

impl Strategy for Namespace {
    fn default(&self, namespace: &mut Value) {
        self.canonicalize(namespace.or_set_text("status.phase", "Active"));
    }

    fn prepare_create(&self, namespace: &mut Value, _: Context) {
        namespace.set_at("status.phase", "Active");
        if !namespace.strings_at("spec.finalizers").any(|finalizer| finalizer == "kubernetes") {
            namespace.ensure_array("spec.finalizers").push("kubernetes".into());
        }
    }

    fn prepare_update(&self, namespace: &mut Value, old: &Value, context: Context) {
        namespace.copy_from(old, if context.subresource == "finalize" { "status" } else { "spec.finalizers" });
    }

    fn validate(&self, namespace: Field, _: Context) {
        let finalizers = namespace.field("spec.finalizers");
        finalizers.items().for_each(|name| validate_finalizer_domain(name.reported_at(finalizers).qualified_name()));
    }

    fn validate_subresource(&self, namespace: Field, _: &Value, context: Context) {
        let phase = namespace.field("status").field("phase").renamed("Phase");
        if context.subresource == "finalize" {
            namespace.each("spec.finalizers").for_each(|name| validate_finalizer_domain(name.qualified_name()));
        } else if namespace.has("metadata.deletionTimestamp") {
            phase.must(phase.str() == "Terminating", "may only be 'Terminating' if `deletionTimestamp` is not empty");
        } else {
            phase.must(phase.str() == "Active", "may only be 'Active' if `deletionTimestamp` is empty");
        }
    }

    /// A generated name is not known yet when defaults are set, so this runs at both ends of a write.
    fn canonicalize(&self, namespace: &mut Value) {
        let name = namespace.name().to_owned();
        if !name.is_empty() {
            namespace.ensure_object("metadata.labels").insert("kubernetes.io/metadata.name".to_owned(), name.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create, update};
    use serde_json::json;

    #[test]
    fn only_finalize_removes_the_finalizer() {
        let stored = create(&RESOURCE, json!({}));
        assert_eq!(stored.at("spec.finalizers"), &json!(["kubernetes"]));
        assert_eq!(stored.label("kubernetes.io/metadata.name"), Some("a"));
        assert_eq!(update(&RESOURCE, &stored, "", "/spec/finalizers", json!([])), stored);
        assert!(!update(&RESOURCE, &stored, "finalize", "/spec/finalizers", json!([])).has("spec.finalizers"));
        check_updates(
            &RESOURCE,
            &stored,
            "status",
            &[("/status/phase", json!("Terminating"), &["status.Phase Invalid"])],
        );
    }
}
