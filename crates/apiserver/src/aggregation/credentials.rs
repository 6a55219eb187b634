//! The client certificate because of which extensions believe who we say is asking.

use std::path::{Path, PathBuf};
use std::time::Duration;

use keelson_pki::{Authority, Identity};

/// The common name that kubeadm gives the certificate.
pub const CLIENT_NAME: &str = "front-proxy-client";
const LIFETIME: Duration = Duration::from_hours(365 * 24);

/// How this server proves itself to extension servers. By default it shows no certificate.
#[derive(Default)]
pub struct Settings {
    /// Issues the certificate, and is published for extensions to trust.
    pub authority: Option<Authority>,
    /// The files of a certificate and its key, to show in place of an issued one. They may be replaced at any time.
    pub client_files: Option<(PathBuf, PathBuf)>,
}

impl Settings {
    /// The certificate to show from now on. An issued one is in the name of `common_name`.
    pub fn identity(&self, common_name: &str) -> Result<Option<Identity>, String> {
        let read = |file: &Path| {
            std::fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))
        };
        if let Some((certificate, key)) = &self.client_files {
            return Ok(Some(Identity { certificate: read(certificate)?, key: read(key)? }));
        }
        let issued = self.authority.as_ref().map(|authority| authority.issue_client(common_name, None, LIFETIME));
        issued.transpose().map_err(|error| format!("cannot issue a client certificate: {error}"))
    }
}
