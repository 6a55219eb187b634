//! The rules for how the API server reaches a webhook, which admission and conversion share.

use keelson_expressions::library::url_syntax::Url;
use keelson_primitives::names;
use serde_json::Value;

use super::{Field, Seen};
use crate::defaults::Defaults;

const URL_FORM: &str = "; desired format: https://host[/path]";
const REVIEW_VERSIONS: [&str; 2] = ["v1", "v1beta1"];

/// Gives the `service` of a client configuration or an APIService its port.
pub fn default_service(config: &mut Value) {
    config.within("service", |service| _ = service.or_set("port", 443));
}

/// Checks a `WebhookClientConfig`.
pub fn validate_client_config(config: Field) {
    match (config.child("url"), config.child("service")) {
        (Some(url), None) => validate_url(url),
        (None, Some(service)) => validate_service(service),
        _ => config.missing("exactly one of url or service is required"),
    }
}

fn validate_url(field: Field) {
    let url = match Url::parse_reference(field.str()) {
        Ok(url) => url,
        Err(fault) => return field.missing(&format!("url must be a valid URL: {fault}{URL_FORM}")),
    };
    // Only the offending part is shown, since the whole may hold a password.
    let refuse = |wrong: bool, shown: &str, rule: &str| field.when(wrong).invalid_value(shown, rule);
    let (host, query) = (url.host.unwrap_or_default(), url.query.unwrap_or_default());
    refuse(url.scheme != "https", &url.scheme, &format!("'https' is the only allowed URL scheme{URL_FORM}"));
    refuse(host.is_empty(), "", &format!("host must be specified{URL_FORM}"));
    refuse(url.user.is_some(), "", "user information is not permitted in the URL");
    refuse(!url.fragment.is_empty(), &url.fragment, "fragments are not permitted in the URL");
    refuse(!query.is_empty(), &query, "query parameters are not permitted in the URL");
}

fn validate_service(service: Field) {
    // Upstream reports each of these two at the path of the other.
    service.field("name").renamed("namespace").require("service name is required");
    service.field("namespace").renamed("name").require("service namespace is required");
    service.field("port").port();
    let path = service.optional("path").unless_empty();
    let steps = path.str().strip_prefix('/').unwrap_or_else(|| {
        path.invalid("must start with a '/'");
        // Upstream skips the first character whatever it is.
        path.str().get(1..).unwrap_or_default()
    });
    for (index, step) in steps.split_terminator('/').enumerate() {
        if step.is_empty() {
            path.invalid(&format!("segment[{index}] may not be empty"));
        } else {
            names::dns_subdomain(step).iter().for_each(|fault| path.invalid(&format!("segment[{index}]: {fault}")));
        }
    }
}

/// Checks the versions of a review that a webhook understands.
pub fn validate_review_versions(versions: Field) {
    let versions = versions.require("must specify one of v1, v1beta1");
    let mut seen = Seen::new();
    for version in versions.items() {
        version.must(seen.insert(version.str()), "duplicate version").format(names::dns_1035_label);
    }
    versions.must(REVIEW_VERSIONS.iter().any(|known| seen.contains(known)), "must include at least one of v1, v1beta1");
}
