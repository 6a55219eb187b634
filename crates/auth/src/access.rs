//! What a request wants to do, in the terms that authorizers decide on.

use crate::UserInfo;

/// An action on a resource, or on a path that is not a resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access<'a> {
    /// `get`, `list`, `create` and so on; for a path, the HTTP method in lower case.
    pub verb: &'a str,
    /// The API group; empty for the core group.
    pub group: &'a str,
    /// The API version, which only webhooks look at.
    pub version: &'a str,
    /// The plural name. Empty when the request is for `path`.
    pub resource: &'a str,
    /// Empty for the object itself.
    pub subresource: &'a str,
    /// Empty at cluster scope.
    pub namespace: &'a str,
    /// Empty for a collection.
    pub name: &'a str,
    /// The URL path, which counts only when there is no resource.
    pub path: &'a str,
    /// The field selector of a request for a collection, as text. One that cannot be read narrows nothing.
    pub field_selector: &'a str,
    /// Its label selector, likewise.
    pub label_selector: &'a str,
}

impl Access<'_> {
    /// The sentence that tells `user` that this access was refused.
    pub fn refusal(&self, user: &UserInfo) -> String {
        let Self { verb, group, resource, subresource, namespace, path, .. } = self;
        if resource.is_empty() {
            return format!("User {:?} cannot {verb} path {path:?}", user.name);
        }
        let resource =
            if subresource.is_empty() { (*resource).to_owned() } else { format!("{resource}/{subresource}") };
        let scope = match *namespace {
            "" => "at the cluster scope".to_owned(),
            namespace => format!("in the namespace {namespace:?}"),
        };
        format!("User {:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}", user.name)
    }
}
