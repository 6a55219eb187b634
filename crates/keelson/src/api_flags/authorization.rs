//! The flags that choose the authorizers.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use keelson_apiserver::{AuthorizationMode as Mode, AuthorizationSettings, AuthorizationWebhook, ReviewVersion};

const WEBHOOK: &str = "authorization_webhook_config_file";

#[derive(Args, Default)]
#[command(next_help_heading = "Authorization")]
pub struct AuthorizationFlags {
    /// An AuthorizationConfiguration, which is read again when it changes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["authorization_mode", WEBHOOK])]
    authorization_config: Option<PathBuf>,

    /// The authorizers in order, of Node, RBAC, Webhook, AlwaysAllow and AlwaysDeny [default: Node,RBAC]
    #[arg(long, value_name = "MODES", value_delimiter = ',')]
    authorization_mode: Vec<Mode>,

    /// A kubeconfig for a webhook, which is asked last unless --authorization-mode places it
    #[arg(long, value_name = "FILE")]
    authorization_webhook_config_file: Option<PathBuf>,

    /// The version of SubjectAccessReview that the webhook is sent: v1 or v1beta1 [default: v1beta1]
    #[arg(long, value_name = "VERSION", requires = WEBHOOK)]
    authorization_webhook_version: Option<ReviewVersion>,

    /// How long the webhook's approvals are remembered [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = lifetime, requires = WEBHOOK)]
    authorization_webhook_cache_authorized_ttl: Option<Duration>,

    /// How long its other answers are remembered [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = lifetime, requires = WEBHOOK)]
    authorization_webhook_cache_unauthorized_ttl: Option<Duration>,
}

impl AuthorizationFlags {
    pub fn settings(&self) -> Result<AuthorizationSettings> {
        if let Some(file) = &self.authorization_config {
            let settings = AuthorizationSettings::from_file(file);
            return settings.with_context(|| format!("cannot use --authorization-config {}", file.display()));
        }
        let webhook = self.authorization_webhook_config_file.clone().map(AuthorizationWebhook::new);
        let webhook = webhook.map(|default| AuthorizationWebhook {
            version: self.authorization_webhook_version.unwrap_or(default.version),
            authorized_ttl: self.authorization_webhook_cache_authorized_ttl.unwrap_or(default.authorized_ttl),
            unauthorized_ttl: self.authorization_webhook_cache_unauthorized_ttl.unwrap_or(default.unauthorized_ttl),
            ..default
        });
        let modes = match (&self.authorization_mode[..], &webhook) {
            ([], None) => &[Mode::Node, Mode::Rbac][..],
            ([], Some(_)) => &[Mode::Node, Mode::Rbac, Mode::Webhook],
            (chosen, _) => chosen,
        };
        AuthorizationSettings::from_modes(modes, webhook)
            .context("cannot use --authorization-mode and --authorization-webhook-config-file")
    }
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let nanos = keelson_schema::parse_duration(text).and_then(|nanos| u64::try_from(nanos).ok());
    nanos.map(Duration::from_nanos).ok_or("expected a duration such as 30s or 5m")
}
