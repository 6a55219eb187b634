//! The `authentication.k8s.io` group: questions about who someone is, and requests for tokens. Nothing is stored.

use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use crate::validation::Walk;
use crate::{Context, Field, Resource, Strategy, Subresource};

const V1: (&str, &str) = ("authentication.k8s.io", "v1");
const DEFAULT_TOKEN_SECONDS: i64 = 3600;

pub const RESOURCES: &[Resource] = &[
    review(V1, "SelfSubjectReview", "selfsubjectreviews", &Unchecked),
    review(V1, "TokenReview", "tokenreviews", &Unchecked),
];

/// `serviceaccounts/token`.
pub const TOKEN: Subresource = Subresource::action("token", &["create"], (V1.0, V1.1, "TokenRequest"));

/// A resource whose objects are answered rather than stored.
pub const fn review(
    group_version: (&'static str, &'static str),
    kind: &'static str,
    plural: &'static str,
    strategy: &'static dyn Strategy,
) -> Resource {
    Resource { namespaced: false, verbs: &["create"], ..Resource::new(group_version, kind, plural, strategy) }
}

/// For reviews that have no field-level rules.
pub struct Unchecked;

impl Strategy for Unchecked {
    fn validate(&self, _: Field, _: Context) {}
}

/// Checks a review, to which the metadata rules of stored objects do not apply.
pub fn validate_review(resource: &Resource, review: &Value, context: Context) -> Result<(), Status> {
    let errors = Walk::errors(review, |root| resource.strategy.validate(root, context));
    // Upstream names the group, but no kind.
    errors.into_result().map_err(|errors| Status::invalid(&format!(".{}", resource.group), "", errors))
}

/// Fills in the lifetime of a TokenRequest.
pub fn default_token_request(request: &mut Value) {
    if !request.has("spec.expirationSeconds") {
        request.set_at("spec.expirationSeconds", DEFAULT_TOKEN_SECONDS);
    }
}

/// Checks a TokenRequest for the service account `account`.
pub fn validate_token_request(request: &Value, account: &str) -> Result<(), Status> {
    let verdict = |name: &str, rules: &dyn Fn(Field)| {
        let errors = Walk::errors(request, rules).into_result();
        errors.map_err(|errors| Status::invalid("TokenRequest.authentication.k8s.io", name, errors))
    };
    verdict(account, &|request| {
        let name = request.optional("metadata.name");
        name.must(name.str() == account, "must match the service account name if specified");
    })?;
    verdict("", &|request| {
        let seconds = request.field("spec.expirationSeconds");
        seconds
            .must(seconds.int() >= 600, "may not specify a duration less than 10 minutes")
            .must(seconds.int() <= 1 << 32, "may not specify a duration larger than 2^32 seconds");
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_request_fits_its_account_and_has_a_sane_lifetime() {
        #[rustfmt::skip]
        let cases = [
            (json!({}),                                         true),
            (json!({"metadata": {"name": "other"}}),            false),
            (json!({"spec": {"expirationSeconds": 0}}),         false),
            (json!({"spec": {"expirationSeconds": 600}}),       true),
            (json!({"spec": {"expirationSeconds": i64::MAX}}),  false),
        ];
        for (mut request, valid) in cases {
            default_token_request(&mut request);
            assert_eq!(validate_token_request(&request, "bot").is_ok(), valid, "{request}");
        }
    }
}
