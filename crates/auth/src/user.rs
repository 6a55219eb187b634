//! The identity behind a request.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use keelson_primitives::names;

/// Members may do anything, whatever the RBAC objects say.
pub const MASTERS_GROUP: &str = "system:masters";

pub(crate) const AUTHENTICATED_GROUP: &str = "system:authenticated";
pub(crate) const SERVICE_ACCOUNT_PREFIX: &str = "system:serviceaccount:";
pub(crate) const NODE_PREFIX: &str = "system:node:";

/// What an authenticator knows about a user.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The name that RBAC bindings refer to.
    pub name: String,
    /// Tells apart users who had the same name at different times. May be empty.
    pub uid: String,
    /// Groups that RBAC bindings refer to.
    pub groups: Vec<String>,
    /// Further facts from the authenticator.
    pub extra: BTreeMap<String, Vec<String>>,
}

/// An authenticated user. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UserInfo(Arc<Identity>);

impl UserInfo {
    /// The node that this service account's token is bound to, itself or through its pod.
    pub fn token_node(&self) -> Option<&str> {
        match &self.0.extra.get("authentication.kubernetes.io/node-name")?[..] {
            [node] if service_account(&self.0.name).is_some() => Some(node),
            _ => None,
        }
    }

    /// A user in the given groups, and in `system:authenticated`.
    pub fn new(name: &str, groups: &[&str]) -> Self {
        let groups = groups.iter().map(|group| (*group).to_owned()).collect();
        Self::authenticated(Identity { name: name.to_owned(), groups, ..Identity::default() })
    }

    /// A user in the groups that follow from the name: those of a service account, or `system:nodes` for a node.
    pub fn named(name: &str) -> Self {
        let groups = match service_account(name) {
            Some((namespace, _)) => service_account_groups(namespace),
            None if name.starts_with(NODE_PREFIX) => vec!["system:nodes".to_owned()],
            None => Vec::new(),
        };
        Self::authenticated(Identity { name: name.to_owned(), groups, ..Identity::default() })
    }

    /// The user that an authenticator found, with `system:authenticated` added.
    pub fn authenticated(mut identity: Identity) -> Self {
        let listed = |group: &str| identity.groups.iter().any(|listed| listed == group);
        let group = if identity.name == "system:anonymous" { "system:unauthenticated" } else { AUTHENTICATED_GROUP };
        if !listed(group) && !listed("system:unauthenticated") {
            identity.groups.push(group.to_owned());
        }
        Self(Arc::new(identity))
    }

    /// Whether the user is a member of `group`.
    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|member_of| member_of == group)
    }
}

/// A user with just the groups given, as an access review describes one.
impl From<Identity> for UserInfo {
    fn from(identity: Identity) -> Self {
        Self(Arc::new(identity))
    }
}

impl Deref for UserInfo {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.0
    }
}

/// The namespace and name in a service account's user name.
pub(crate) fn service_account(user: &str) -> Option<(&str, &str)> {
    let (namespace, name) = user.strip_prefix(SERVICE_ACCOUNT_PREFIX)?.split_once(':')?;
    (names::is_dns_label(namespace) && names::is_dns_subdomain(name)).then_some((namespace, name))
}

pub(crate) fn service_account_groups(namespace: &str) -> Vec<String> {
    vec!["system:serviceaccounts".to_owned(), format!("system:serviceaccounts:{namespace}")]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_follow_from_the_name() {
        #[rustfmt::skip]
        let cases = [
            ("system:serviceaccount:a:b",   "system:serviceaccounts system:serviceaccounts:a system:authenticated"),
            ("system:serviceaccount:a:b:c", "system:authenticated"),
            ("system:serviceaccount:A:b",   "system:authenticated"),
            ("system:node:one",             "system:nodes system:authenticated"),
            ("system:anonymous",            "system:unauthenticated"),
        ];
        for (name, groups) in cases {
            assert_eq!(UserInfo::named(name).groups.join(" "), groups, "{name}");
        }
    }
}
