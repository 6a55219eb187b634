//! The rules for how the API server reaches a webhook, which admission and conversion share.

use keelson_primitives::names;
use serde_json::Value;

use super::{Field, Seen};
use crate::defaults::Defaults;

const URL_FORM: &str = "; desired format: https://host[/path]";
const REVIEW_VERSIONS: [&str; 2] = ["v1", "v1beta1"];

/// The parts of a URL, as written. Unlike a browser, Go neither repairs nor completes them.
pub struct Url<'a> {
    pub scheme: &'a str,
    pub host: &'a str,
    has_user: bool,
    query: &'a str,
    fragment: &'a str,
}

impl<'a> Url<'a> {
    /// Splits a URL, absolute or not.
    pub fn parse(text: &'a str) -> Result<Self, &'static str> {
        let (rest, fragment) = text.split_once('#').unwrap_or((text, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let is_hex_pair = |tail: &str| tail.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        if text.contains(|c: char| c.is_ascii_control()) {
            return Err("invalid control character in URL");
        } else if ![rest, fragment].iter().all(|part| part.split('%').skip(1).all(is_hex_pair)) {
            return Err("invalid URL escape");
        }
        let is_scheme = |scheme: &str| {
            scheme.starts_with(|c: char| c.is_ascii_alphabetic())
                && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let (scheme, rest) = match rest.split_once(':') {
            Some((scheme, rest)) if is_scheme(scheme) => (scheme, rest),
            Some((segment, _)) if !segment.contains('/') => return Err("missing protocol scheme"),
            _ => ("", rest),
        };
        let authority = rest.strip_prefix("//").and_then(|rest| rest.split('/').next()).unwrap_or_default();
        let host = authority.rsplit('@').next().unwrap_or_default();
        let after_address =
            if host.starts_with('[') { host.split_once(']').ok_or("missing ']' in host")?.1 } else { host };
        if after_address.rsplit_once(':').is_some_and(|(_, port)| !port.bytes().all(|b| b.is_ascii_digit())) {
            return Err("invalid port after host");
        } else if authority.contains([' ', '\\', '^', '`', '{', '|', '}']) {
            return Err("invalid character in host name");
        }
        Ok(Self { scheme, host, has_user: authority.contains('@'), query, fragment })
    }
}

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
    let url = match Url::parse(field.str()) {
        Ok(url) => url,
        Err(fault) => return field.missing(&format!("url must be a valid URL: {fault}{URL_FORM}")),
    };
    // Only the offending part is shown, since the whole may hold a password.
    let refuse = |wrong: bool, shown: &str, rule: &str| field.when(wrong).invalid_value(shown, rule);
    let is_secure = url.scheme.eq_ignore_ascii_case("https");
    refuse(!is_secure, url.scheme, &format!("'https' is the only allowed URL scheme{URL_FORM}"));
    refuse(url.host.is_empty(), "", &format!("host must be specified{URL_FORM}"));
    refuse(url.has_user, "", "user information is not permitted in the URL");
    refuse(!url.fragment.is_empty(), url.fragment, "fragments are not permitted in the URL");
    refuse(!url.query.is_empty(), url.query, "query parameters are not permitted in the URL");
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
