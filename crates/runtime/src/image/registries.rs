//! Where and how registries are reached: mirrors, private authorities, and registries without a good certificate.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use super::reference::{Reference, is_registry};
use crate::error::{Context, Error, Result, fail};

/// What an administrator says about registries.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Registries {
    /// Tried in order, before the registry itself.
    pub mirrors: Vec<Mirror>,
    /// Hosts, with their port if names give one, that may have any certificate or speak plain HTTP.
    pub insecure: Vec<String>,
    /// PEM files of authorities to trust beside the machine's.
    pub ca_files: Vec<PathBuf>,
}

/// A host that serves a registry's images, written `REGISTRY=[http://|https://]HOST[:PORT][/PREFIX]`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mirror {
    /// `*` stands for every registry.
    registry: String,
    host: String,
    /// Put before a repository's path; empty, or ends in a slash.
    prefix: String,
    is_plain: bool,
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (registry, url) = text.split_once('=').unwrap_or_default();
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        if !(registry == "*" || is_registry(registry)) || !matches!(scheme, "http" | "https") || !is_registry(host) {
            fail!("{text:?} is not REGISTRY=URL, such as docker.io=https://mirror.example");
        }
        let parts = path.split('/').filter(|part| !part.is_empty()).skip_while(|part| *part == "v2");
        Ok(Self {
            registry: if registry == "index.docker.io" { "docker.io" } else { registry }.to_owned(),
            host: host.to_owned(),
            prefix: parts.map(|part| format!("{part}/")).collect(),
            is_plain: scheme == "http",
        })
    }
}

/// One place to ask for an image.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Source {
    pub host: String,
    pub repository: String,
    pub is_mirror: bool,
    pub trust: Trust,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    /// HTTPS with a good certificate.
    Verified,
    /// The same, or HTTP if the host does not speak HTTPS.
    Loopback,
    /// HTTPS with any certificate, or else HTTP.
    Insecure,
    /// HTTP.
    Plain,
}

impl Registries {
    /// Says what is wrong with them, so that a mistake shows at start-up and not at the first pull.
    pub fn check(&self) -> Result<()> {
        if let Some(host) = self.insecure.iter().find(|host| !is_registry(host)) {
            fail!("the insecure registry {host:?} is not HOST or HOST:PORT");
        }
        self.authorities().map(drop)
    }

    /// Each certificate of the CA files, as PEM. They are read for each pull, so they can change without a restart.
    pub(super) fn authorities(&self) -> Result<Vec<String>> {
        const END: &str = "-----END CERTIFICATE-----";
        let mut certificates = Vec::new();
        for path in &self.ca_files {
            let text = fs::read_to_string(path).context(format_args!("cannot read {}", path.display()))?;
            if !text.contains(END) {
                fail!("{} holds no PEM certificate", path.display());
            }
            certificates.extend(text.split_inclusive(END).filter(|part| part.ends_with(END)).map(str::to_owned));
        }
        Ok(certificates)
    }

    /// The mirrors of an image's registry, and the registry.
    pub(super) fn sources(&self, name: &Reference) -> (Vec<Source>, Source) {
        let source = |host: &str, prefix: &str, is_mirror, is_plain| Source {
            host: host.to_owned(),
            repository: format!("{prefix}{}", name.repository()),
            is_mirror,
            trust: if is_plain { Trust::Plain } else { self.trust(host) },
        };
        let mirrors = self.mirrors.iter().filter(|mirror| ["*", name.registry()].contains(&&*mirror.registry));
        let mirrors = mirrors.map(|mirror| source(&mirror.host, &mirror.prefix, true, mirror.is_plain));
        (mirrors.collect(), source(name.registry(), "", false, false))
    }

    fn trust(&self, host: &str) -> Trust {
        if self.insecure.iter().any(|insecure| insecure == host) {
            Trust::Insecure
        } else if super::reference::is_loopback(host) {
            Trust::Loopback
        } else {
            Trust::Verified
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_come_first_and_only_named_hosts_are_insecure() {
        let mirrors = ["docker.io=near.example/v2/hub/", "other.example=x.example", "*=http://all.example:81"];
        let registries = Registries {
            mirrors: mirrors.map(|text| text.parse().unwrap()).into(),
            insecure: vec!["lab.example:5000".into()],
            ca_files: Vec::new(),
        };
        let shown = |name| {
            let (mirrors, origin) = registries.sources(&Reference::parse(name).unwrap());
            Vec::from_iter(
                mirrors.iter().chain([&origin]).map(|it| format!("{}/{} {:?}", it.host, it.repository, it.trust)),
            )
        };
        let expected = [
            "near.example/hub/library/app Verified",
            "all.example:81/library/app Plain",
            "docker.io/library/app Verified",
        ];
        assert_eq!(shown("app"), expected);
        assert_eq!(shown("lab.example:5000/app")[1], "lab.example:5000/app Insecure");
        assert_eq!(shown("lab.example/app")[1], "lab.example/app Verified");
        for text in ["mirror.example", "a.example=ftp://b.example", "a.example=", "=b.example"] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
