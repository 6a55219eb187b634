//! How callers may log in, beyond the cluster's own authority and token key.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use keelson_auth::token::{KeyError, PublicKey, StaticTokens};
use keelson_pki::PkiError;

use crate::oidc;

/// The settings of authentication. Errors name them by their flags.
pub struct Settings {
    /// Whether callers without a credential get health and version. They do unless something says otherwise.
    pub anonymous: Option<bool>,
    /// Further authorities whose client certificates are trusted.
    pub client_ca_pem: Option<String>,
    /// The issuers of service-account tokens, in place of the one in the `Config`. The first issues new tokens.
    pub issuers: Vec<String>,
    /// The audiences that this server answers to. By default, the issuers.
    pub api_audiences: Vec<String>,
    /// Keys that verify service-account tokens, beside those of the signer.
    pub verification_keys: Vec<PublicKey>,
    /// The socket of an external signer. The key in the `Config` is then neither used nor trusted.
    pub signing_endpoint: Option<PathBuf>,
    /// The longest lifetime that a TokenRequest gets.
    pub max_token_lifetime: Option<Duration>,
    /// Whether the token that every pod mounts lasts longer than it asks.
    pub extends_tokens: bool,
    /// Where issuer discovery says that the keys are. By default, at this server.
    pub jwks_uri: Option<String>,
    /// Whether bootstrap tokens log in.
    pub bootstrap_tokens: bool,
    /// Tokens from a file.
    pub static_tokens: StaticTokens,
    /// A proxy that authenticates users itself.
    pub front_proxy: Option<FrontProxy>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            anonymous: None,
            client_ca_pem: None,
            issuers: Vec::new(),
            api_audiences: Vec::new(),
            verification_keys: Vec::new(),
            signing_endpoint: None,
            max_token_lifetime: None,
            extends_tokens: true,
            jwks_uri: None,
            bootstrap_tokens: true,
            static_tokens: StaticTokens::default(),
            front_proxy: None,
        }
    }
}

/// A proxy that names the user in headers, and is believed because of its client certificate.
#[derive(Clone, Default)]
pub struct FrontProxy {
    /// The authorities of that certificate.
    pub ca_pem: String,
    /// The common names that it may have. Empty for any.
    pub allowed_names: Vec<String>,
    /// The first of these that has a value is the user's name.
    pub username_headers: Vec<String>,
    /// The first of these that has a value is the user's uid.
    pub uid_headers: Vec<String>,
    /// Every value of these is a group.
    pub group_headers: Vec<String>,
    /// What follows one of these in a header's name is the key of an extra.
    pub extra_prefixes: Vec<String>,
}

/// Authentication cannot work as it is set.
#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    /// The cluster's authority is unusable.
    #[error("cannot read the authority for client certificates")]
    Authority(#[source] PkiError),

    /// The key for service-account tokens is unusable.
    #[error(transparent)]
    TokenKey(#[from] KeyError),

    /// The settings of OpenID Connect or of the token webhook are.
    #[error(transparent)]
    External(#[from] oidc::ConfigError),

    /// One setting is.
    #[error("{flag}: {fault}")]
    Flag { flag: &'static str, fault: String },
}

impl SetupError {
    pub(super) fn flag(flag: &'static str, fault: impl Display) -> Self {
        Self::Flag { flag, fault: fault.to_string() }
    }
}
