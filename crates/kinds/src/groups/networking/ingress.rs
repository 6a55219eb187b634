//! Ingress.

use std::collections::BTreeSet;

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::ingress_class::validate_reference;
use crate::validation::ip;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";
const ADDRESSES: &str = "status.loadBalancer.ingress";
const NOT_A_NAME: &str = "must be a DNS name, not an IP address";

pub const RESOURCE: Resource = Resource {
    short_names: &["ing"],
    subresources: &[Subresource::STATUS],
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::string_or("Class", "The class that serves it.", "spec.ingressClassName", "<none>"),
        Column::text("Hosts", "The hosts that it has rules for.", hosts),
        Column::text("Address", "Where it is reached.", |ingress| {
            let points = ingress.items_at(ADDRESSES).iter();
            let addresses = points.filter_map(|point| point.at("ip").as_str().or(point.at("hostname").as_str()));
            table::join(addresses.collect::<BTreeSet<_>>(), ",")
        }),
        Column::text("Ports", "The ports that it is reached on.", |ingress| {
            (if ingress.has("spec.tls") { "80, 443" } else { "80" }).to_owned()
        }),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "Ingress", "ingresses", &Ingress)
};

/// Rules without a host are not shown, but count among the rest.
fn hosts(ingress: &Value) -> String {
    let rules = ingress.items_at("spec.rules");
    let mut rest = rules.iter();
    let shown = table::or(table::join(rest.by_ref().filter_map(|rule| rule.at("host").as_str()).take(3), ","), "*");
    if rest.len() == 0 { shown } else { format!("{shown} + {} more...", rules.len() - 3) }
}

struct Ingress;

impl Strategy for Ingress {
    fn validate(&self, ingress: Field, context: Context) {
        validate_spec(ingress.field("spec"), context.gates.enabled("RelaxedServiceNameValidation"));
        let class = ingress.value.at("spec.ingressClassName").as_str();
        if ingress.annotation(CLASS_ANNOTATION).zip(class).is_some_and(|(annotated, class)| annotated != class) {
            let annotations = ingress.field("metadata.annotations").renamed("annotations");
            annotations.member(CLASS_ANNOTATION).invalid("must match `ingressClassName` when both are specified");
        }
    }

    fn validate_update(&self, ingress: Field, old: &Value, context: Context) {
        let paths = old.items_at("spec.rules").iter().flat_map(|rule| rule.items_at("http.paths"));
        let mut backends = paths.map(|path| path.at("backend")).chain([old.at("spec.defaultBackend")]);
        let was_relaxed = backends.any(|it| it.str_at("service.name").starts_with(|c: char| c.is_ascii_digit()));
        let relaxed = was_relaxed || context.gates.enabled("RelaxedServiceNameValidation");
        validate_spec(ingress.field("spec").if_changed(old.at("spec")), relaxed);
    }

    fn validate_subresource(&self, ingress: Field, _: &Value, context: Context) {
        for point in ingress.each(ADDRESSES) {
            point.optional("ip").legacy_ip(context);
            let hostname = point.optional("hostname").dns_subdomain();
            hostname.must(ip::parse(hostname.str()).is_none(), NOT_A_NAME);
        }
    }

    fn warn(&self, ingress: Field, old: &Value) {
        if old.is_null() && ingress.annotation(CLASS_ANNOTATION).is_some() && !ingress.has("spec.ingressClassName") {
            let advice = "please use 'spec.ingressClassName' instead";
            ingress.warn(&format!("annotation {CLASS_ANNOTATION:?} is deprecated, {advice}"));
        }
    }
}

/// With `relaxed`, the name of a Service may begin with a digit.
fn validate_spec(spec: Field, relaxed: bool) {
    let routes = spec.has("rules") || spec.has("defaultBackend");
    spec.must(routes, "either `defaultBackend` or `rules` must be specified");
    validate_backend(spec.optional("defaultBackend"), relaxed);
    for rule in spec.each("rules") {
        let host = rule.optional("host");
        validate_host(host.must(ip::parse(host.str()).is_none(), NOT_A_NAME));
        for path in rule.optional("http").required("paths").items() {
            if path.field("pathType").require_set("pathType must be specified").is_live() {
                validate_path(path);
                validate_backend(path.field("backend"), relaxed);
            }
        }
    }
    for tls in spec.each("tls") {
        tls.each("hosts").for_each(validate_host);
        tls.optional("secretName").dns_subdomain();
    }
    spec.optional("ingressClassName").dns_subdomain();
}

fn validate_host(host: Field) {
    if host.str().contains('*') {
        let rule = "a wildcard DNS-1123 subdomain must start with '*.', followed by a valid DNS subdomain";
        host.must(host.str().strip_prefix("*.").is_some_and(names::is_dns_subdomain), rule);
        host.must(host.len() <= names::SUBDOMAIN_MAX, "must be no more than 253 characters");
    } else {
        host.dns_subdomain();
    }
}

fn validate_path(rule: Field) {
    let path = rule.field("path");
    match rule.field("pathType").one_of(&["Exact", "ImplementationSpecific", "Prefix"]).str() {
        "Exact" | "Prefix" => {
            path.must(path.str().starts_with('/'), "must be an absolute path");
            for part in ["//", "/./", "/../", "%2f", "%2F"].into_iter().filter(|part| path.str().contains(part)) {
                path.invalid(&format!("must not contain '{part}'"));
            }
            for end in ["/..", "/."].into_iter().filter(|end| path.str().ends_with(end)) {
                path.invalid(&format!("cannot end with '{end}'"));
            }
        }
        "ImplementationSpecific" => {
            _ = path.unless_empty().must(path.str().starts_with('/'), "must be an absolute path")
        }
        _ => {}
    }
}

fn validate_backend(backend: Field, relaxed: bool) {
    match (backend.child("service"), backend.child("resource")) {
        (Some(_), Some(_)) => backend.invalid_value("", "cannot set both resource and service backends"),
        (None, None) => backend.invalid_value("", "resource or service backend is required"),
        (None, Some(resource)) => validate_reference(resource),
        (Some(service), None) => {
            service.required("name").format(if relaxed { names::dns_label } else { names::dns_1035_label });
            match (service.child("port.name"), service.child("port.number")) {
                (Some(_), Some(_)) => backend.invalid_value("", "cannot set both port name & port number"),
                (None, None) => backend.missing("port name or number is required"),
                (Some(port), None) | (None, Some(port)) => _ = port.port_or_name(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let backend = json!({"service": {"name": "web", "port": {"number": 80}}});
        let rule =
            json!({"host": "*.a.io", "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
        let ingress = json!({"spec": {"ingressClassName": "c", "rules": [rule], "defaultBackend": backend}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, ingress.clone(), &[
            ("/spec",                                  json!({}),         &["spec Invalid"]),
            ("/spec/rules/0/host",                     json!("10.0.0.1"), &["spec.rules[0].host Invalid"]),
            ("/spec/rules/0/host",                     json!("a.*.io"),   &["spec.rules[0].host Invalid"]),
            ("/spec/rules/0/http/paths/0/path",        json!("/a/../b"),  &["spec.rules[0].http.paths[0].path Invalid"]),
            ("/spec/rules/0/http/paths/0/pathType",    json!(null),       &["spec.rules[0].http.paths[0].pathType Required"]),
            ("/spec/defaultBackend/service/port/name", json!("http"),     &["spec.defaultBackend Invalid"]),
            ("/metadata/annotations", json!({CLASS_ANNOTATION: "other"}), &["annotations.kubernetes.io/ingress.class Invalid"]),
        ]);
        let stored = create(&RESOURCE, ingress);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "status", &[
            ("/status/loadBalancer/ingress", json!([{"hostname": "10.0.0.1"}]), &["status.loadBalancer.ingress[0].hostname Invalid"]),
        ]);
        assert_eq!(row(&RESOURCE, &stored), "a|c|*.a.io||80|5m");
        let rules = json!([{}, {"host": "a"}, {"host": "b"}, {"host": "c"}, {"host": "d"}]);
        assert_eq!(hosts(&json!({"spec": {"rules": rules}})), "a,b,c + 2 more...");
    }
}
