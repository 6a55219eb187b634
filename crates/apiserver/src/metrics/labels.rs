//! Sorts a request into one of a bounded number of series.

use std::borrow::Cow;

use http::Method;

use crate::registry::Registry;
use crate::wire::body::RequestBody;
use crate::wire::media;
use crate::wire::query::Query;
use crate::wire::target::{Target, Verb};

/// The start of a path that is no resource, and the `subresource` that upstream files it under.
#[rustfmt::skip]
const PATHS: [(&str, &str); 10] = [
    ("/apis", "apis"), ("/api", "api"), ("/healthz", "/healthz"), ("/livez", "/livez"), ("/readyz", "/readyz"),
    ("/metrics", "/metrics"), ("/version", "/version"), ("/openapi/v2", "openapi/v2"), ("/openapi/v3/", "openapi/v3/"),
    ("/openapi/v3", "openapi/v3"),
];
const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

/// What is known of a request before it is answered. A resource that does not exist reads as empty, as does
/// any that a stranger asks for.
#[derive(Clone, Default, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels {
    pub group: Cow<'static, str>,
    pub resource: Cow<'static, str>,
    pub version: Cow<'static, str>,
    pub subresource: &'static str,
    pub scope: &'static str,
    pub verb: &'static str,
    pub dry_run: &'static str,
    pub is_deprecated: bool,
}

impl Labels {
    pub fn of(registry: &Registry, request: &http::Request<RequestBody>, is_authenticated: bool) -> Self {
        let (path, method) = (request.uri().path(), request.method());
        let verb = METHODS.into_iter().find(|known| method == known).unwrap_or("other");
        let Some(target) = Target::parse(path) else {
            let known = PATHS.iter().find(|(start, _)| path.starts_with(start));
            return Self { verb, subresource: known.map_or("", |(_, label)| label), ..Self::default() };
        };
        let served = registry.find(target.group, target.version, target.resource);
        if !is_authenticated {
            return Self { verb, ..Self::default() };
        }
        let query = Query::parse(request.uri().query().unwrap_or_default());
        let verb = match target.verb(method, query.flag("watch")) {
            _ if matches!(target.subresource, "attach" | "exec" | "log" | "portforward" | "proxy") => "CONNECT",
            Some(Verb::Watch) => "WATCH",
            Some(Verb::List) => "LIST",
            Some(Verb::Patch) if media::content_type(request.headers()).starts_with("application/apply-patch") => {
                "APPLY"
            }
            _ => verb,
        };
        // An extension server may know the resource, and its watches are long-running all the same.
        let Some(resource) = served.as_ref().map(|served| &served.resource) else {
            return Self { verb, ..Self::default() };
        };
        let subresource = resource.subresource(target.subresource).map_or("", |it| it.name);
        let scope = match target {
            _ if !target.name.is_empty() || method == Method::POST => "resource",
            Target { namespace: "", .. } => "cluster",
            _ => "namespace",
        };
        let dry_run = query
            .get("dryRun")
            .filter(|_| method != Method::GET)
            .map_or("", |value| if value == "All" { "All" } else { "invalid" });
        let (group, version, is_deprecated) =
            (resource.group.clone(), resource.version.clone(), resource.deprecation.is_some());
        Self { group, resource: resource.plural.clone(), version, subresource, scope, verb, dry_run, is_deprecated }
    }

    pub fn is_long_running(&self) -> bool {
        matches!(self.verb, "WATCH" | "CONNECT")
    }

    pub fn is_read(&self) -> bool {
        matches!(self.verb, "GET" | "HEAD" | "LIST" | "WATCH")
    }

    /// The verb under which the size of the request's body is filed, if it is.
    pub fn body_verb(&self) -> Option<&'static str> {
        let verbs =
            [("POST", "create"), ("PUT", "update"), ("PATCH", "patch"), ("APPLY", "patch"), ("DELETE", "delete")];
        verbs.into_iter().find(|(verb, _)| *verb == self.verb && !self.resource.is_empty()).map(|(_, name)| name)
    }

    /// The values of the labels with these names.
    pub fn pick(&self, names: &[&'static str]) -> Vec<(&'static str, &str)> {
        let value = |name: &str| match name {
            "component" if !self.resource.is_empty() || self.subresource.starts_with("api") => "apiserver",
            "dry_run" => self.dry_run,
            "group" => &*self.group,
            "resource" => &*self.resource,
            "scope" => self.scope,
            "subresource" => self.subresource,
            "verb" => self.verb,
            "version" => &*self.version,
            _ => "",
        };
        names.iter().map(|name| (*name, value(name))).collect()
    }
}
