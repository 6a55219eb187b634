//! MutatingWebhookConfiguration and ValidatingWebhookConfiguration.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::matching::{default_matching, validate_match_conditions, validate_matching};
use super::{FAILURE_POLICIES, Phase, REINVOCATION_POLICIES};
use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::validation::environments::Compiler;
use crate::validation::webhook::{default_service, validate_client_config, validate_review_versions};
use crate::{Column, Context, Field, Strategy};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::count("Webhooks", "The number of webhooks.", |hooks| hooks.items_at("webhooks").len() as i64),
    Column::AGE,
];

pub struct Webhooks(pub(super) Phase);

impl Strategy for Webhooks {
    fn default(&self, configuration: &mut Value) {
        configuration.each("webhooks", |hook| {
            default_matching(hook);
            hook.or_set("failurePolicy", "Fail").or_set("timeoutSeconds", 10).within("clientConfig", default_service);
            if self.0 == Phase::Mutating {
                hook.or_set("reinvocationPolicy", "Never");
            }
        });
    }

    fn validate(&self, configuration: Field, _: Context) {
        let mut names = Seen::new();
        for hook in configuration.each("webhooks") {
            let name = hook.required("name").dns_subdomain().unique(&mut names);
            let is_qualified = !names::is_dns_subdomain(name.str()) || name.str().split('.').count() >= 3;
            name.must(is_qualified, "should be a domain with at least three segments separated by dots");
            validate_matching(hook);
            hook.field("failurePolicy").one_of(FAILURE_POLICIES);
            hook.optional("reinvocationPolicy").one_of(REINVOCATION_POLICIES);
            hook.field("sideEffects")
                .require_set("must specify one of None, NoneOnDryRun")
                .one_of(&["None", "NoneOnDryRun"]);
            let timeout = hook.field("timeoutSeconds");
            timeout.must((1..=30).contains(&timeout.int()), "the timeout value must be between 1 and 30 seconds");
            validate_client_config(hook.field("clientConfig"));
            validate_review_versions(hook.field("admissionReviewVersions"));
            hook.optional("matchConditions").check(|list| validate_match_conditions(list, &Compiler::new(false)));
        }
    }
}
