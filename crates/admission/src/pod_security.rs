//! Checks the labels with which a namespace chooses its Pod Security levels. The levels themselves are not enforced.

use async_trait::async_trait;
use keelson_primitives::{FieldErrors, FieldPath, JsonExt, Status};
use serde_json::Value;

use crate::{Operation, Plugin, Request};

pub struct PodSecurityLabels;

#[async_trait]
impl Plugin for PodSecurityLabels {
    fn handles(&self, request: &Request<'_>) -> bool {
        request.is(Operation::Create, "namespaces") || request.is(Operation::Update, "namespaces")
    }

    async fn validate(&self, request: &Request<'_>, namespace: &Value) -> Result<(), Status> {
        let mut errors = FieldErrors::new();
        for (key, value) in namespace.entries_at("metadata.labels") {
            let value = value.str_at("");
            let is_unchanged = request.old.is_some_and(|old| old.label(key) == Some(value));
            if let Some(fault) = fault(key, value).filter(|_| !is_unchanged) {
                errors.invalid(FieldPath::new("metadata.labels").key(key), value, fault);
            }
        }
        errors.into_result().map_err(|errors| Status::invalid("Namespace", namespace.name(), errors))
    }
}

fn fault(key: &str, value: &str) -> Option<&'static str> {
    match key.strip_prefix("pod-security.kubernetes.io/")? {
        "enforce" | "audit" | "warn" => (!matches!(value, "privileged" | "baseline" | "restricted"))
            .then_some("must be one of privileged, baseline, restricted"),
        "enforce-version" | "audit-version" | "warn-version" => {
            let is_minor = |minor: &str| minor.parse::<u64>().is_ok_and(|number| number.to_string() == minor);
            (value != "latest" && !value.strip_prefix("v1.").is_some_and(is_minor))
                .then_some("must be \"latest\" or \"v1.x\"")
        }
        _ => None,
    }
}
