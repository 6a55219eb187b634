//! Tokens that others issue: JWTs from OpenID providers, and whatever a token webhook recognises.

mod compile;
mod document;
mod issuer;
mod jwt;
mod keys;
mod mapping;
mod provider;
mod reload;
mod settings;
#[cfg(test)]
mod tests;
mod webhook;

use std::sync::Arc;

use keelson_auth::Identity;
use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use self::issuer::Issuers;
pub use self::jwt::Algorithm;
pub use self::settings::{Anonymous, ConfigError, Configuration, Settings, SingleIssuer};
use self::webhook::Webhook;
pub use self::webhook::WebhookSettings;

/// What the rest of the server contributes.
pub struct Context {
    /// The audiences for which a token is good if nothing says which it is for.
    pub api_audiences: Vec<String>,
    /// No outside issuer may go by one of these names.
    pub service_account_issuers: Vec<String>,
    /// Ends the watch on the configuration file.
    pub stopping: CancellationToken,
}

/// Whose a token is.
#[derive(Clone)]
pub struct Accepted {
    pub user: Identity,
    /// Those of the wanted audiences that the token is good for.
    pub audiences: Vec<String>,
}

/// The authenticators that depend on another service.
pub struct External {
    issuers: Arc<RwLock<Arc<Issuers>>>,
    webhook: Option<Webhook>,
    api_audiences: Vec<String>,
}

impl External {
    /// `None` if `settings` ask for nothing. It does not wait for any issuer.
    pub fn start(settings: Settings, context: Context) -> Result<Option<Self>, ConfigError> {
        if settings.configuration.is_none() && settings.webhook.is_none() {
            return Ok(None);
        }
        let webhook = settings.webhook.map(Webhook::new).transpose()?;
        let issuers = Arc::new(RwLock::new(Arc::new(Issuers::new(Vec::new(), None))));
        if let Some(configuration) = settings.configuration {
            let first = Issuers::new(configuration.compile(&context.service_account_issuers)?, None);
            first.fetch_keys_in_background();
            *issuers.write() = Arc::new(first);
            let reloads = reload::run(configuration, context.service_account_issuers, issuers.clone());
            tokio::spawn(context.stopping.run_until_cancelled_owned(reloads));
        }
        Ok(Some(Self { issuers, webhook, api_audiences: context.api_audiences }))
    }

    /// `Ok(None)` for a token that nobody knows. An error says why one was refused, without quoting it.
    pub async fn authenticate(&self, token: &str, audiences: &[String]) -> Result<Option<Accepted>, String> {
        let implied = common(audiences, &self.api_audiences);
        let mut refusal = None;
        // An ID token's own audience is a client id, so it stands for the API's audiences and no others.
        if audiences.is_empty() || !implied.is_empty() {
            let issuers = self.issuers.read().clone();
            match issuers.authenticate(token).await {
                Ok(Some(user)) => return Ok(Some(Accepted { user, audiences: implied })),
                Ok(None) => {}
                Err(reason) => refusal = Some(format!("oidc: {reason}")),
            }
        }
        let reviewed = match &self.webhook {
            Some(webhook) => webhook.authenticate(token, audiences, &implied).await,
            None => Ok(None),
        };
        match (reviewed, refusal) {
            (Ok(None), Some(refusal)) => Err(refusal),
            (Err(second), Some(first)) => Err(format!("{first}, {second}")),
            (reviewed, _) => reviewed,
        }
    }
}

fn common(wanted: &[String], offered: &[String]) -> Vec<String> {
    wanted.iter().filter(|audience| offered.contains(audience)).cloned().collect()
}
