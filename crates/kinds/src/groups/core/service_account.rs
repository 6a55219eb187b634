//! ServiceAccount.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy};

const ENFORCE_MOUNTABLE_SECRETS: &str = "kubernetes.io/enforce-mountable-secrets";

pub const RESOURCE: Resource = Resource {
    short_names: &["sa"],
    subresources: &[crate::groups::authentication::TOKEN],
    returns_deleted_object: true,
    columns: &[
        Column::NAME,
        Column::count("Secrets", "The number of secrets listed.", |account| account.items_at("secrets").len() as i64)
            .typed("string"),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "ServiceAccount", "serviceaccounts", &ServiceAccount)
};

struct ServiceAccount;

impl Strategy for ServiceAccount {
    fn prepare_create(&self, account: &mut Value, _: Context) {
        // A secret is always in the account's own namespace, so only its name means anything.
        account.each("secrets", |reference| reference.ensure_object("").retain(|field, _| field == "name"));
    }

    fn prepare_update(&self, account: &mut Value, _: &Value, context: Context) {
        self.prepare_create(account, context);
    }

    /// A service account has no rules beyond those of its metadata.
    fn validate(&self, _: Field, _: Context) {}

    fn warn(&self, account: Field, old: &Value) {
        let annotation = account.field("metadata.annotations").key(ENFORCE_MOUNTABLE_SECRETS);
        let added = !annotation.is_null() && old.annotation(ENFORCE_MOUNTABLE_SECRETS).is_none();
        annotation
            .when(added)
            .warn("deprecated in v1.32+; prefer separate namespaces to isolate access to mounted secrets");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::create;
    use serde_json::json;

    #[test]
    fn secret_references_keep_only_their_name() {
        let stored = create(&RESOURCE, json!({"secrets": [{"name": "s", "namespace": "other"}]}));
        assert_eq!(stored.at("secrets"), &json!([{"name": "s"}]));
    }
}
