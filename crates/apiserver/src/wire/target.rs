//! What a URL path and method address: a resource, an object, a subresource, and the verb.

use http::Method;
use keelson_auth::Access;
use keelson_primitives::Status;

/// The parts of a path below `/api/VERSION/` or `/apis/GROUP/VERSION/`. Absent parts are empty.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target<'a> {
    pub group: &'a str,
    pub version: &'a str,
    pub namespace: &'a str,
    pub resource: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
    /// The path has the old form `/watch/...`.
    pub watch_prefix: bool,
    /// Something follows the subresource.
    pub has_tail: bool,
}

impl<'a> Target<'a> {
    /// Splits a percent-decoded path. `None` for a path that addresses no resource.
    pub fn parse(path: &'a str) -> Option<Self> {
        let mut parts = path.trim_matches('/').split('/').peekable();
        let group = match parts.next()? {
            "api" => "",
            "apis" => parts.next().filter(|group| !group.is_empty())?,
            _ => return None,
        };
        let version = parts.next()?;
        let watch_prefix = parts.next_if_eq(&"watch").is_some();
        let mut resource = parts.next().filter(|resource| !resource.is_empty())?;
        let mut name = parts.next().unwrap_or_default();
        let mut namespace = "";
        if resource == "namespaces"
            && let Some(inner) = parts.next_if(|part| !matches!(*part, "status" | "finalize" | ""))
        {
            (namespace, resource, name) = (name, inner, parts.next().unwrap_or_default());
        }
        let subresource = parts.next().unwrap_or_default();
        let has_tail = parts.next().is_some();
        Some(Self { group, version, namespace, resource, name, subresource, watch_prefix, has_tail })
    }

    /// What doing `verb` here needs. A Namespace counts as lying inside itself.
    pub fn access(&self, verb: &'a str) -> Access<'a> {
        let Self { group, resource, subresource, name, .. } = *self;
        let is_namespace = group.is_empty() && resource == "namespaces" && self.namespace.is_empty();
        let namespace = if is_namespace { name } else { self.namespace };
        Access { verb, group, version: self.version, resource, subresource, namespace, name, ..Access::default() }
    }

    /// The verb that `method` means here. `watch` is the query parameter.
    pub fn verb(&self, method: &Method, watch: bool) -> Option<Verb> {
        let collection = self.name.is_empty();
        Some(match *method {
            Method::GET if self.watch_prefix || (watch && collection) => Verb::Watch,
            _ if self.watch_prefix => return None,
            Method::GET if collection => Verb::List,
            Method::GET => Verb::Get,
            Method::HEAD | Method::OPTIONS if self.subresource == "proxy" => Verb::Get,
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE if collection => Verb::DeleteCollection,
            Method::DELETE => Verb::Delete,
            _ => return None,
        })
    }
}

/// 405: the path exists, but not with this method.
pub fn method_not_allowed() -> Status {
    Status::from_code(405, "the server does not allow this method on the requested resource").about("", "")
}

/// What a request does to a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    /// The name in discovery and RBAC.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_split_into_their_parts() {
        #[rustfmt::skip]
        let cases = [
            ("/api/v1/pods",                                    Some(["", "", "pods", "", ""])),
            ("/api/v1/namespaces/a/",                           Some(["", "", "namespaces", "a", ""])),
            ("/api/v1/namespaces/a/finalize",                   Some(["", "", "namespaces", "a", "finalize"])),
            ("/api/v1/watch/namespaces/a/pods/b",               Some(["", "a", "pods", "b", ""])),
            ("/apis/apps/v1/namespaces/a/deployments/b/scale",  Some(["apps", "a", "deployments", "b", "scale"])),
            ("/apis/apps/v1",                                   None),
            ("/apis//v1/pods",                                  None),
            ("/healthz",                                        None),
        ];
        for (path, expected) in cases {
            let parts = Target::parse(path).map(|t| [t.group, t.namespace, t.resource, t.name, t.subresource]);
            assert_eq!(parts, expected, "{path}");
        }
    }
}
