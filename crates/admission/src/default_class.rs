//! Gives a new claim or Ingress that names no class the one that is marked as the default.

use std::cmp::Reverse;

use async_trait::async_trait;
use keelson_primitives::{JsonExt, Status};
use keelson_rules::STORAGE_CLASS_ANNOTATION;
use serde_json::Value;

use crate::{Mutation, Operation, Plugin, Request};

pub struct DefaultClass {
    resource: &'static str,
    field: &'static str,
    /// The older way to name a class.
    annotation: &'static str,
    classes: &'static str,
    /// Annotations that mark a class as the default.
    marks: &'static [&'static str],
}

pub const DEFAULT_STORAGE_CLASS: DefaultClass = DefaultClass {
    resource: "persistentvolumeclaims",
    field: "spec.storageClassName",
    annotation: STORAGE_CLASS_ANNOTATION,
    classes: "storageclasses.storage.k8s.io",
    marks: &["storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class"],
};

pub const DEFAULT_INGRESS_CLASS: DefaultClass = DefaultClass {
    resource: "ingresses.networking.k8s.io",
    field: "spec.ingressClassName",
    annotation: "kubernetes.io/ingress.class",
    classes: "ingressclasses.networking.k8s.io",
    marks: &["ingressclass.kubernetes.io/is-default-class"],
};

#[async_trait]
impl Plugin for DefaultClass {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, self.resource)
    }

    async fn mutate(&self, request: &Request<'_>, object: &mut Value) -> Result<Mutation, Status> {
        // An empty name is a choice too: it asks for no class.
        if object.has(self.field) || object.annotation(self.annotation).is_some() {
            return Ok(Mutation::Unchanged);
        }
        let classes = request.cluster.list(self.classes, "");
        let marked =
            classes.iter().filter(|class| self.marks.iter().any(|mark| class.annotation(mark) == Some("true")));
        let newest = marked.min_by_key(|class| (Reverse(class.str_at("metadata.creationTimestamp")), class.name()));
        let Some(class) = newest else { return Ok(Mutation::Unchanged) };
        object.set_at(self.field, class.name());
        Ok(Mutation::Changed)
    }
}
