//! Acting as another user through the `Impersonate-*` headers.

use http::HeaderMap;
use percent_encoding::percent_decode_str;

use crate::user::{service_account, service_account_groups};
use crate::{Access, Identity, UserInfo};

const AUTHENTICATION_GROUP: &str = "authentication.k8s.io";

/// The headers ask for groups, a uid or extras, but name no user.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("requested groups, a uid or extras without impersonating a user; set Impersonate-User")]
pub struct MissingUser;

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

    /// Everything that the real user must be allowed.
    pub fn needs(&self) -> Vec<Access<'_>> {
        let Identity { name, uid, groups, extra } = &self.0;
        let of = |group, resource, name| Access { verb: "impersonate", group, resource, name, ..Access::default() };
        let mut needs = vec![match service_account(name) {
            Some((namespace, name)) => Access { namespace, ..of("", "serviceaccounts", name) },
            None => of("", "users", name),
        }];
        needs.extend(groups.iter().map(|group| of("", "groups", group)));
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
    fn groups_alone_are_refused() {
        assert_eq!(read(&[("impersonate-group", "system:masters")]).unwrap_err(), MissingUser);
        assert!(read(&[("accept", "*/*")]).unwrap().is_none());
    }
}
