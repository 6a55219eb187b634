//! The `authorization.k8s.io` group: questions about what someone may do. Nothing is stored.

use keelson_primitives::JsonExt;

use super::authentication::{Unchecked, review};
use crate::validation::selector::{validate_set_operator, validate_values};
use crate::{Context, Field, Resource, Strategy};

const V1: (&str, &str) = ("authorization.k8s.io", "v1");

pub const RESOURCES: &[Resource] = &[
    Resource {
        namespaced: true,
        ..review(V1, "LocalSubjectAccessReview", "localsubjectaccessreviews", &AccessReview::Local)
    },
    review(V1, "SelfSubjectAccessReview", "selfsubjectaccessreviews", &AccessReview::Own),
    review(V1, "SelfSubjectRulesReview", "selfsubjectrulesreviews", &Unchecked),
    review(V1, "SubjectAccessReview", "subjectaccessreviews", &AccessReview::Any),
];

#[derive(PartialEq)]
enum AccessReview {
    /// About the caller.
    Own,
    /// About anyone, within one namespace.
    Local,
    Any,
}

impl Strategy for AccessReview {
    fn validate(&self, review: Field, _: Context) {
        let (spec, is_local) = (review.field("spec"), *self == Self::Local);
        let (resource, path) = (spec.field("resourceAttributes"), spec.field("nonResourceAttributes"));
        match (resource.is_null(), path.is_null()) {
            (false, false) => path.invalid("cannot be specified in combination with resourceAttributes"),
            (true, true) => {
                resource.invalid("exactly one of nonResourceAttributes or resourceAttributes must be specified");
            }
            _ => {}
        }
        let has_subject = *self == Self::Own || spec.has("user") || spec.has("groups");
        spec.field("user").must(has_subject, "at least one of user or group must be specified");
        validate_selector(resource.optional("fieldSelector"), |requirement| {
            requirement.field("key").require("must be specified");
        });
        validate_selector(resource.optional("labelSelector"), |requirement| {
            requirement.field("key").qualified_name();
            validate_values(requirement);
        });

        let is_allowed = |key: &str| key == "managedFields" || (is_local && key == "namespace");
        let is_bare = review.entries_at("metadata").all(|(key, value)| is_allowed(key) || value.is_null());
        let rule = if is_local { "must be empty except for namespace" } else { "must be empty" };
        review.field("metadata").must(is_bare, rule);
        if is_local {
            let namespace = resource.when(!resource.is_null()).field("namespace");
            namespace.must(namespace.str() == review.namespace(), "must match metadata.namespace");
            path.must(path.is_null(), "disallowed on this kind of request");
        }
    }
}

/// An unknown operator passes, since it may come from a newer server.
fn validate_selector(selector: Field, validate_requirement: fn(Field)) {
    let (raw, requirements) = (selector.field("rawSelector"), selector.field("requirements"));
    if raw.is_empty() {
        requirements
            .require(&format!("when {} is specified, requirements or rawSelector is required", selector.path()));
    } else {
        raw.must(requirements.is_empty(), "may not specified at the same time as requirements");
    }
    for requirement in requirements.items() {
        validate_set_operator(requirement);
        validate_requirement(requirement);
    }
}
