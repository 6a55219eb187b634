//! Image names, completed as Docker completes them.

use std::fmt;
use std::net::IpAddr;

use super::digest::Digest;
use crate::error::{Error, Result};

/// A full image name, such as `docker.io/library/nginx:latest` for `nginx`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Reference {
    registry: String,
    repository: String,
    pub(super) version: Version,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// Parses `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. A digest overrides a tag.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |reason| Error::InvalidImageName { name: text.to_owned(), reason };
        let (rest, digest) = text.split_once('@').map_or((text, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let (registry, repository) = match name.split_once('/') {
            Some(("index.docker.io", path)) => ("docker.io", path),
            Some((host, path)) if names_a_host(host) => (host, path),
            _ => ("docker.io", name),
        };
        if repository.bytes().any(|byte| byte.is_ascii_uppercase()) {
            return Err(invalid("repository name must be lowercase"));
        }
        if !is_registry(registry) || !repository.split('/').all(is_path_component) || !is_tag(tag) {
            return Err(invalid("invalid reference format"));
        }
        if name.len() > 255 {
            return Err(invalid("repository name must not be more than 255 characters"));
        }
        let version = match digest.map(|digest| Digest::try_from(digest.to_owned())) {
            Some(digest) => Version::Digest(digest.map_err(|_| invalid("the digest must be sha256: and 64 digits"))?),
            None => Version::Tag(tag.to_owned()),
        };
        let library = if registry == "docker.io" && !repository.contains('/') { "library/" } else { "" };
        Ok(Self { registry: registry.to_owned(), repository: format!("{library}{repository}"), version })
    }

    /// The registry's host, with its port if the name gave one.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path within the registry.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    pub(super) fn with_digest(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }
}

pub(super) fn is_loopback(registry: &str) -> bool {
    let host = split_port(registry).0.trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Version::Tag(tag) => write!(f, "{}/{}:{tag}", self.registry, self.repository),
            Version::Digest(digest) => write!(f, "{}/{}@{digest}", self.registry, self.repository),
        }
    }
}

fn names_a_host(first: &str) -> bool {
    first == "localhost" || first.contains(|c: char| c == '.' || c == ':' || c.is_ascii_uppercase())
}

fn split_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (registry, None),
    }
}

pub(super) fn is_registry(registry: &str) -> bool {
    let (host, port) = split_port(registry);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let host_is_valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    host_is_valid && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

/// Runs of letters and digits, joined by a dot, one or two underscores, or dashes.
fn is_path_component(component: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    component.starts_with(plain)
        && component.ends_with(plain)
        && component.split(plain).all(|gap| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-'))
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed() {
        let digest = Digest::of(b"");
        let (pinned, pinned_in_full) = (format!("redis:7@{digest}"), format!("docker.io/library/redis@{digest}"));
        for (given, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("team/app:v1.2_3", "docker.io/team/app:v1.2_3"),
            ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("localhost/a__b/c--d", "localhost/a__b/c--d:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("registry:5000/app", "registry:5000/app:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&pinned, &pinned_in_full),
        ] {
            assert_eq!(Reference::parse(given).unwrap().to_string(), full);
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        for name in ["", "Nginx", "a b", "a:", "a:-1", "/a", "a//b", "a/../b", "a___b", "a@sha256:12", "-x.io/a", "é"]
        {
            assert!(matches!(Reference::parse(name), Err(Error::InvalidImageName { .. })), "{name:?}");
        }
    }

    #[test]
    fn only_this_machine_is_loopback() {
        for (registry, expected) in [
            ("localhost", true),
            ("127.0.0.2:5000", true),
            ("[::1]", true),
            ("localhost.example.com", false),
            ("127.0.0.1.example.com:80", false),
            ("192.0.2.1:5000", false),
        ] {
            assert_eq!(is_loopback(registry), expected, "{registry}");
        }
    }
}
