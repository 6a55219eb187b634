//! The rules for a definition's group, names and conversion.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::{schema, versions};
use crate::Field;
use crate::validation::metadata::validate_kind_name;
use crate::validation::webhook::{validate_client_config, validate_review_versions};

pub fn validate(spec: Field, old: &Value) {
    let group = spec.required("group").dns_subdomain();
    let has_dot = !names::is_dns_subdomain(group.str()) || group.str().contains('.');
    group.must(has_dot, "should be a domain with at least one dot");
    spec.required("scope").one_of(&["Cluster", "Namespaced"]);
    let names = spec.field("names").check(validate_names);
    ["plural", "singular", "kind", "listKind"].into_iter().for_each(|name| _ = names.required(name));
    // Compiling the rules of a large schema is slow, and most updates change only metadata.
    spec.if_changed(old).check(versions::validate);
    validate_conversion(spec.field("conversion"));

    if let Some(preserve) = spec.child("preserveUnknownFields") {
        let rule =
            "cannot set to true, set x-kubernetes-preserve-unknown-fields to true in spec.versions[*].schema instead";
        preserve.must(old.bool_at("preserveUnknownFields"), rule);
        let roots = spec.items_at("versions").iter().map(|version| version.at("schema.openAPIV3Schema"));
        let has_defaults = roots.flat_map(schema::nodes).any(|node| node.has("default"));
        preserve.must(!has_defaults, "must be false in order to use defaults in the schema");
        let strategy = spec.field("conversion.strategy");
        strategy.must(strategy.str() == "None", "must be None if spec.preserveUnknownFields is true");
    }
}

/// Checks the names that are set, whether asked for or accepted.
pub fn validate_names(names: Field) {
    let words = [names.field("plural"), names.field("singular")].map(Field::unless_empty);
    for word in words.into_iter().chain(names.each("shortNames")).chain(names.each("categories")) {
        word.format(names::dns_1035_label);
    }
    let [kind, list_kind] = ["kind", "listKind"].map(|name| names.field(name).unless_empty().check(validate_kind_name));
    list_kind.must(list_kind.str() != kind.str(), "kind and listKind may not be the same");
}

fn validate_conversion(conversion: Field) {
    let config = conversion.field("webhook.clientConfig").renamed("webhookClientConfig");
    let versions = conversion.field("webhook.conversionReviewVersions").renamed("conversionReviewVersions");
    if conversion.required("strategy").one_of(&["None", "Webhook"]).str() == "Webhook" {
        config.require_set("required when strategy is set to Webhook").check(validate_client_config);
        validate_review_versions(versions);
    } else {
        for extra in [config.when(!config.is_null()), versions.unless_empty()] {
            extra.forbidden("should not be set when strategy is not set to Webhook");
        }
    }
}

/// A definition that is in use may not lose the means to trust its conversion webhook.
pub fn validate_changed_ca_bundle(definition: Field, old: &Value) {
    const BUNDLE: &str = "spec.conversion.webhook.clientConfig.caBundle";
    let is_usable = |encoded: &str| {
        let pem = BASE64_STANDARD.decode(encoded).unwrap_or_default();
        pem.is_empty() || String::from_utf8_lossy(&pem).contains("-----BEGIN CERTIFICATE-----")
    };
    let bundle = definition.field(BUNDLE).renamed("spec.conversion.webhookClientConfig.caBundle");
    let rule = "unable to load root certificates: unable to parse bytes as PEM block";
    bundle.must(is_usable(bundle.str()) || !is_usable(old.str_at(BUNDLE)), rule);
}
