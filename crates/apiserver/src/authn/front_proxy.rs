//! Believes the headers in which an authenticating proxy names the user, and nobody else's.

use std::time::SystemTime;

use http::{HeaderMap, HeaderName, HeaderValue};
use keelson_auth::{Identity, UserInfo};
use keelson_pki::ClientVerifier;
use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{FrontProxy, SetupError, remove_headers};
use crate::Config;

const USUAL_HEADERS: [&str; 3] = ["x-remote-user", "x-remote-uid", "x-remote-group"];
const USUAL_PREFIX: &str = "x-remote-extra-";

pub struct Proxy {
    pub settings: FrontProxy,
    verifier: ClientVerifier,
}

impl Proxy {
    pub fn new(settings: FrontProxy, client_ca_pem: &str, config: &Config) -> Result<Self, SetupError> {
        let verifier = ClientVerifier::new(&settings.ca_pem)
            .map_err(|error| SetupError::flag("--requestheader-client-ca-file", error))?;
        let read = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
        let (own, of_clients) = (read(&settings.ca_pem), read(client_ca_pem));
        if settings.allowed_names.is_empty() && own.iter().any(|authority| of_clients.contains(authority)) {
            let fault = "is needed when the proxy shares an authority with clients, or each could act as anyone";
            return Err(SetupError::flag("--requestheader-allowed-names", fault));
        }
        if !settings.uid_headers.is_empty() && !config.feature_gates.enabled("RemoteRequestHeaderUID") {
            return Err(SetupError::flag("--requestheader-uid-headers", "needs the gate RemoteRequestHeaderUID"));
        }
        for (flag, names) in [
            ("--requestheader-username-headers", &settings.username_headers),
            ("--requestheader-uid-headers", &settings.uid_headers),
            ("--requestheader-group-headers", &settings.group_headers),
            ("--requestheader-extra-headers-prefix", &settings.extra_prefixes),
        ] {
            if let Some(name) = names.iter().find(|name| name.parse::<HeaderName>().is_err()) {
                return Err(SetupError::flag(flag, format!("{name:?} is not the name of a header")));
            }
        }
        Ok(Self { settings, verifier })
    }

    /// When `chain` expires, if it is the proxy's.
    pub fn trusted_until(&self, chain: &[CertificateDer<'_>]) -> Option<SystemTime> {
        let (subject, allowed) = (self.verifier.verify(chain).ok()?, &self.settings.allowed_names);
        (allowed.is_empty() || allowed.contains(&subject.common_name)).then_some(subject.not_after)
    }

    /// The user that the headers of the proxy name.
    pub fn user(&self, headers: &HeaderMap) -> Option<UserInfo> {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let first =
            |names: &[String]| names.iter().filter_map(|it| headers.get(it)).find(|it| !it.is_empty()).map(text);
        let groups = self.settings.group_headers.iter().flat_map(|name| headers.get_all(name));
        let mut identity = Identity {
            name: first(&self.settings.username_headers)?,
            uid: first(&self.settings.uid_headers).unwrap_or_default(),
            groups: groups.filter(|group| !group.is_empty()).map(text).collect(),
            ..Identity::default()
        };
        for (name, value) in headers {
            if let Some(key) = self.extra_key(name.as_str()) {
                let key = percent_decode_str(key).decode_utf8_lossy().into_owned();
                identity.extra.entry(key).or_default().push(text(value));
            }
        }
        Some(UserInfo::authenticated(identity))
    }

    fn extra_key<'a>(&self, header: &'a str) -> Option<&'a str> {
        self.settings.extra_prefixes.iter().find_map(|prefix| {
            header.split_at_checked(prefix.len()).filter(|(start, _)| start.eq_ignore_ascii_case(prefix)).map(|it| it.1)
        })
    }

    fn reads(&self, header: &str) -> bool {
        let FrontProxy { username_headers, uid_headers, group_headers, .. } = &self.settings;
        let mut names = username_headers.iter().chain(uid_headers).chain(group_headers);
        names.any(|name| name.eq_ignore_ascii_case(header)) || self.extra_key(header).is_some()
    }
}

/// Removes the proxy's headers, and the usual ones, which a backend might believe because they come from this server.
pub fn strip(proxy: Option<&Proxy>, headers: &mut HeaderMap) {
    remove_headers(headers, |name| {
        USUAL_HEADERS.contains(&name) || name.starts_with(USUAL_PREFIX) || proxy.is_some_and(|proxy| proxy.reads(name))
    });
}

#[cfg(test)]
mod tests {
    use keelson_pki::Authority;

    use super::*;

    #[test]
    fn the_usual_and_the_configured_headers_are_never_passed_on() {
        let verifier = ClientVerifier::new(Authority::generate("proxy").unwrap().certificate()).unwrap();
        let (username_headers, extra_prefixes) = (vec!["Who".to_owned()], vec!["About-".to_owned()]);
        let proxy = Proxy { settings: FrontProxy { username_headers, extra_prefixes, ..Default::default() }, verifier };
        for (proxy, kept) in [(None, &["about-a", "accept", "who"][..]), (Some(&proxy), &["accept"])] {
            let names =
                ["x-remote-user", "x-remote-group", "x-remote-uid", "x-remote-extra-a", "who", "about-a", "accept"];
            let mut headers = names.map(|it| (HeaderName::from_static(it), HeaderValue::from(1))).into_iter().collect();
            strip(proxy, &mut headers);
            let mut left: Vec<_> = headers.keys().map(HeaderName::as_str).collect();
            left.sort_unstable();
            assert_eq!(left, kept);
        }
    }
}
