//! The `admissionregistration.k8s.io` group: webhooks and policies, each in a mutating and a validating form.

mod binding;
mod matching;
mod policy;
#[cfg(test)]
mod tests;
mod webhooks;

use crate::{Column, Resource, Strategy, Subresource};
use binding::Binding;
use policy::Policy;
use webhooks::Webhooks;

const FAILURE_POLICIES: &[&str] = &["Fail", "Ignore"];
const REINVOCATION_POLICIES: &[&str] = &["IfNeeded", "Never"];

/// The step of admission that a kind configures.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Mutating,
    Validating,
}

#[rustfmt::skip]
pub const RESOURCES: &[Resource] = &[
    resource("MutatingAdmissionPolicy", "mutatingadmissionpolicies", &Policy(Phase::Mutating), policy::MUTATING_COLUMNS),
    resource("MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings", &Binding(Phase::Mutating), binding::COLUMNS),
    Resource {
        generation_tracks: &["webhooks"],
        ..resource("MutatingWebhookConfiguration", "mutatingwebhookconfigurations", &Webhooks(Phase::Mutating), webhooks::COLUMNS)
    },
    Resource {
        subresources: &[Subresource::STATUS],
        ..resource("ValidatingAdmissionPolicy", "validatingadmissionpolicies", &Policy(Phase::Validating), policy::VALIDATING_COLUMNS)
    },
    resource("ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", &Binding(Phase::Validating), binding::COLUMNS),
    Resource {
        generation_tracks: &["webhooks"],
        ..resource("ValidatingWebhookConfiguration", "validatingwebhookconfigurations", &Webhooks(Phase::Validating), webhooks::COLUMNS)
    },
];

const fn resource(
    kind: &'static str,
    plural: &'static str,
    strategy: &'static dyn Strategy,
    columns: &'static [Column],
) -> Resource {
    Resource {
        namespaced: false,
        categories: &["api-extensions"],
        allow_unconditional_update: false,
        generation_tracks: &["spec"],
        qualified_finalizers: false,
        columns,
        ..Resource::new(("admissionregistration.k8s.io", "v1"), kind, plural, strategy)
    }
}
