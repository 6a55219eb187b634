//! The controllers of tokens that are kept in Secrets: those of service accounts, and bootstrap tokens.

pub mod bootstrap;
pub mod cleaner;
pub mod secrets;
mod view;

use std::sync::Arc;
use std::time::Duration;

use keelson_auth::token::{KeyError, SigningKey};

/// The user that may read every Secret, and write those of service accounts.
const MANAGER: &str = "system:kube-controller-manager";

/// How the tokens of service accounts' Secrets are made and retired.
#[derive(Clone, Debug, Default)]
pub struct TokenSettings {
    key: Option<Arc<SigningKey>>,
    clean_up_period: Option<Duration>,
}

impl TokenSettings {
    /// Without a key no Secret gets a token. The period is a year unless given.
    pub fn new(key_pem: Option<&str>, clean_up_period: Option<Duration>) -> Result<Self, KeyError> {
        Ok(Self { key: key_pem.map(SigningKey::from_pem).transpose()?.map(Arc::new), clean_up_period })
    }
}
