//! Acting as another user through the `Impersonate-*` headers.

use http::HeaderMap;
use keelson_primitives::names;
use percent_encoding::percent_decode_str;

use crate::user::{NODE_PREFIX, service_account, service_account_groups};
use crate::{Access, Identity, MASTERS_GROUP, UserInfo};

const AUTHENTICATION_GROUP: &str = "authentication.k8s.io";

/// The headers ask for groups, a uid or extras, but name no user.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("requested groups, a uid or extras without impersonating a user; set Impersonate-User")]
pub struct MissingUser;

/// A way to impersonate that holds only for the requests that it was granted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Constraint {
    /// A service account acts as the node that its token is bound to.
    AssociatedNode,
    /// Someone acts as a node.
    ArbitraryNode,
    /// Someone acts as a service account.
    ServiceAccount,
    /// Someone acts as any other user.
    UserInfo,
}

impl Constraint {
    /// The verb that grants the identity.
    pub fn verb(self) -> &'static str {
        match self {
            Self::AssociatedNode => "impersonate:associated-node",
            Self::ArbitraryNode => "impersonate:arbitrary-node",
            Self::ServiceAccount => "impersonate:serviceaccount",
            Self::UserInfo => "impersonate:user-info",
        }
    }

    /// The verb that grants a request with `verb` under that identity.
    pub fn verb_on(self, verb: &str) -> String {
        format!("{}:{verb}", self.verb().replace("impersonate:", "impersonate-on:"))
    }
}

/// A request to act as someone else, which is not yet authorized.
#[derive(Debug)]
pub struct Impersonation(Identity);

impl Impersonation {
    /// Reads the request from headers. `None` if there is none.
    pub fn from_headers(headers: &HeaderMap) -> Result<Option<Self>, MissingUser> {
        let mut wanted = Identity::default();
        for (name, value) in headers {
            let Some(part) = name.as_str().strip_prefix("impersonate-") else { continue };
            let value = String::from_utf8_lossy(value.as_bytes()).into_owned();
            match (part, part.strip_prefix("extra-")) {
                ("user", _) if wanted.name.is_empty() => wanted.name = value,
                ("uid", _) if wanted.uid.is_empty() => wanted.uid = value,
                ("group", _) => wanted.groups.push(value),
                (_, Some(key)) => {
                    let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                    wanted.extra.entry(key).or_default().push(value);
                }
                _ => {}
            }
        }
        if !wanted.name.is_empty() {
            Ok(Some(Self(wanted)))
        } else if wanted == Identity::default() {
            Ok(None)
        } else {
            Err(MissingUser)
        }
    }

    /// Whom the headers name.
    pub fn identity(&self) -> &Identity {
        &self.0
    }

    /// Everything that the real user must be allowed, to do anything at all under this identity.
    pub fn needs(&self) -> Vec<Access<'_>> {
        self.parts("impersonate", "")
    }

    /// The constrained ways in which `requester` might be allowed this identity, the narrowest first.
    pub fn constraints(&self, requester: &UserInfo) -> &'static [Constraint] {
        let Identity { name, uid, groups, extra } = &self.0;
        let is_name_alone = uid.is_empty() && groups.is_empty() && extra.is_empty();
        match (self.node(), service_account(name)) {
            (None, None) if self.is_ordinary() => &[Constraint::UserInfo],
            (Some(node), _) if is_name_alone && requester.token_node() == Some(node) => {
                &[Constraint::AssociatedNode, Constraint::ArbitraryNode]
            }
            (Some(_), _) if is_name_alone => &[Constraint::ArbitraryNode],
            (_, Some(_)) if is_name_alone => &[Constraint::ServiceAccount],
            _ => &[],
        }
    }

    /// What the real user must be allowed under one of those constraints, beside the request itself.
    pub fn needs_under(&self, constraint: Constraint) -> Vec<Access<'_>> {
        let verb = constraint.verb();
        let nodes = Access { verb, group: AUTHENTICATION_GROUP, version: "v1", resource: "nodes", ..Access::default() };
        match constraint {
            // One grant serves every pod of a DaemonSet, so it cannot name a node.
            Constraint::AssociatedNode => vec![Access { name: "*", ..nodes }],
            Constraint::ArbitraryNode => vec![Access { name: self.node().unwrap_or_default(), ..nodes }],
            Constraint::ServiceAccount | Constraint::UserInfo => self.parts(verb, AUTHENTICATION_GROUP),
        }
    }

    /// The user that the request continues as under a constraint, where a node has its group without asking.
    pub fn into_constrained_user(self) -> UserInfo {
        if self.node().is_some() { UserInfo::named(&self.0.name) } else { self.into_user() }
    }

    fn node(&self) -> Option<&str> {
        self.0.name.strip_prefix(NODE_PREFIX).filter(|node| names::is_dns_subdomain(node))
    }

    /// Whether a constrained grant can cover these groups and extras. An empty name would ask about all names.
    fn is_ordinary(&self) -> bool {
        let is_key = |key: &str| {
            let (domain, path) = key.split_once('/').unwrap_or_default();
            let is_path_byte = |byte: u8| byte.is_ascii_lowercase() || b"0123456789/-._~%!$&'()*+,;=:".contains(&byte);
            names::is_dns_subdomain(domain) && !path.is_empty() && path.bytes().all(is_path_byte)
        };
        self.0.groups.iter().all(|group| !group.is_empty() && group != MASTERS_GROUP)
            && self.0.extra.iter().all(|(key, values)| is_key(key) && !values.iter().any(String::is_empty))
    }

    fn parts(&self, verb: &'static str, api_group: &'static str) -> Vec<Access<'_>> {
        let Identity { name, uid, groups, extra } = &self.0;
        let of = |group, resource, name| Access { verb, group, version: "v1", resource, name, ..Access::default() };
        let mut needs = vec![match service_account(name) {
            Some((namespace, name)) => Access { namespace, ..of(api_group, "serviceaccounts", name) },
            None => of(api_group, "users", name),
        }];
        needs.extend(groups.iter().map(|group| of(api_group, "groups", group)));
        for (subresource, values) in extra {
            let extra = |value| Access { subresource, ..of(AUTHENTICATION_GROUP, "userextras", value) };
            needs.extend(values.iter().map(|value| extra(value)));
        }
        if !uid.is_empty() {
            needs.push(of(AUTHENTICATION_GROUP, "uids", uid));
        }
        needs
    }

    /// The user that the request continues as.
    pub fn into_user(self) -> UserInfo {
        let mut identity = self.0;
        if identity.groups.is_empty()
            && let Some((namespace, _)) = service_account(&identity.name)
        {
            identity.groups = service_account_groups(namespace);
        }
        UserInfo::authenticated(identity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(headers: &[(&'static str, &str)]) -> Result<Option<Impersonation>, MissingUser> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        Impersonation::from_headers(&headers.collect())
    }

    #[test]
    fn every_part_needs_its_own_permission() {
        let headers = [
            ("impersonate-user", "system:serviceaccount:team:bot"),
            ("impersonate-group", "ops"),
            ("impersonate-extra-example.com%2fscope", "read"),
            ("impersonate-uid", "7"),
        ];
        let wanted = read(&headers).unwrap().unwrap();
        let needs: Vec<_> = wanted.needs().iter().map(|a| [a.namespace, a.resource, a.subresource, a.name]).collect();
        let expected = [
            ["team", "serviceaccounts", "", "bot"],
            ["", "groups", "", "ops"],
            ["", "userextras", "example.com/scope", "read"],
            ["", "uids", "", "7"],
        ];
        assert_eq!(needs, expected);
        assert_eq!(wanted.into_user().groups, ["ops", "system:authenticated"]);
    }

    #[test]
    fn the_identity_decides_which_constraints_apply() {
        use Constraint::{ArbitraryNode, AssociatedNode, ServiceAccount};
        let extra = [("authentication.kubernetes.io/node-name".to_owned(), vec!["a".to_owned()])].into();
        let agent = UserInfo::from(Identity { name: "system:serviceaccount:x:y".into(), extra, ..Identity::default() });
        let none = ("accept", "*/*");
        #[rustfmt::skip]
        let cases: [(_, _, &[Constraint]); 9] = [
            ("system:node:a",             none,                                      &[AssociatedNode, ArbitraryNode]),
            ("system:node:b",             none,                                      &[ArbitraryNode]),
            ("system:node:a",             ("impersonate-group", "ops"),              &[]),
            ("system:serviceaccount:a:b", none,                                      &[ServiceAccount]),
            ("system:serviceaccount:a:b", ("impersonate-uid", "7"),                  &[]),
            ("ada",                       ("impersonate-extra-a.io%2fscope", "read"), &[Constraint::UserInfo]),
            ("ada",                       ("impersonate-extra-scope", "read"),       &[]),
            ("ada",                       ("impersonate-group", "system:masters"),   &[]),
            ("ada",                       ("impersonate-group", ""),                 &[]),
        ];
        for (user, header, expected) in cases {
            let wanted = read(&[("impersonate-user", user), header]).unwrap().unwrap();
            assert_eq!(wanted.constraints(&agent), expected, "{user} {header:?}");
        }
    }

    #[test]
    fn groups_alone_are_refused() {
        assert_eq!(read(&[("impersonate-group", "system:masters")]).unwrap_err(), MissingUser);
        assert!(read(&[("accept", "*/*")]).unwrap().is_none());
    }
}
