//! What an operator asks for: an `AuthenticationConfiguration`, from a file or from flags, and a webhook.

use std::fs;
use std::path::{Path, PathBuf};

use keelson_primitives::{FieldErrors, JsonExt};
use serde_json::{Value, json};

use super::issuer::Issuer;
use super::{Algorithm, WebhookSettings, compile, document};
use crate::outbound::SetupError;

/// By default no outside token is accepted.
#[derive(Default)]
pub struct Settings {
    pub configuration: Option<Configuration>,
    pub webhook: Option<WebhookSettings>,
}

impl Settings {
    /// What the configuration file says about callers without credentials, if anything.
    pub fn anonymous(&self) -> Option<&Anonymous> {
        self.configuration.as_ref()?.anonymous.as_ref()
    }
}

/// Whether a request without credentials is `system:anonymous` or refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Anonymous {
    pub enabled: bool,
    /// The only paths on which it is, or empty for all.
    pub paths: Vec<String>,
}

/// Why outside tokens cannot be accepted as asked.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("invalid authentication configuration in {origin}: {faults}")]
    Invalid { origin: String, faults: String },

    #[error("cannot set up the token webhook")]
    Webhook(#[from] SetupError),
}

/// One issuer, as the `--oidc-*` flags describe it. An empty string is an unset one.
pub struct SingleIssuer {
    pub url: String,
    pub client_id: String,
    /// PEM.
    pub certificate_authority: String,
    pub username_claim: String,
    /// `-` for none. Unset, it is the issuer's URL and `#`, unless the claim is `email`.
    pub username_prefix: String,
    pub groups_claim: String,
    pub groups_prefix: String,
    pub required_claims: Vec<(String, String)>,
    pub algorithms: Vec<Algorithm>,
}

/// A valid `AuthenticationConfiguration`.
pub struct Configuration {
    pub(super) file: Option<PathBuf>,
    pub(super) document: Value,
    pub(super) anonymous: Option<Anonymous>,
    algorithms: Vec<Algorithm>,
}

impl Configuration {
    /// Reads `file`, which the server then follows.
    pub fn from_file(file: &Path) -> Result<Self, ConfigError> {
        let bytes = fs::read(file).map_err(|error| error.to_string());
        let document = bytes.and_then(|bytes| document::decode(&bytes)).map_err(|fault| invalid(Some(file), fault))?;
        let anonymous = document.get("anonymous").filter(|it| it.is_object()).map(|anonymous| Anonymous {
            enabled: anonymous["enabled"] == true,
            paths: anonymous.items_at("conditions").iter().map(|it| it.str_at("path").to_owned()).collect(),
        });
        Self { file: Some(file.to_owned()), document, anonymous, algorithms: Algorithm::ALL.into() }.validated()
    }

    /// The configuration that the flags stand for.
    pub fn from_flags(issuer: SingleIssuer) -> Result<Self, ConfigError> {
        let prefix = match issuer.username_prefix.as_str() {
            "" if issuer.username_claim != "email" => format!("{}#", issuer.url),
            "-" => String::new(),
            prefix => prefix.to_owned(),
        };
        let rules = issuer.required_claims.iter().map(|(claim, value)| json!({"claim": claim, "requiredValue": value}));
        let document = json!({"jwt": [{
            "issuer": {
                "url": issuer.url,
                "audiences": [issuer.client_id],
                "certificateAuthority": issuer.certificate_authority,
            },
            "claimValidationRules": rules.collect::<Vec<_>>(),
            "claimMappings": {
                "username": {"claim": issuer.username_claim, "prefix": prefix},
                "groups": {"claim": issuer.groups_claim, "prefix": issuer.groups_prefix},
            },
        }]});
        Self { file: None, document, anonymous: None, algorithms: issuer.algorithms }.validated()
    }

    fn validated(self) -> Result<Self, ConfigError> {
        self.compile(&[])?;
        Ok(self)
    }

    /// The issuers, none of which may have a `reserved` URL.
    pub(super) fn compile(&self, reserved: &[String]) -> Result<Vec<Issuer>, ConfigError> {
        let mut errors = FieldErrors::new();
        let issuers = compile::configuration(&self.document, &self.algorithms, reserved, &mut errors);
        errors.into_result().map_err(|errors| invalid(self.file.as_deref(), document::describe(&errors)))?;
        Ok(issuers)
    }
}

fn invalid(file: Option<&Path>, faults: String) -> ConfigError {
    ConfigError::Invalid { origin: file.map_or("the --oidc-* flags".into(), |file| file.display().to_string()), faults }
}
