//! The one chain of token authenticators, which serves requests and TokenReviews alike.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_auth::UserInfo;
use keelson_auth::token::bootstrap::{self, BootstrapToken};
use keelson_auth::token::{TokenError, Verified};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::service_accounts::Tokens;
use crate::server::Shared;

/// The deadline of a request starts only once its user is known.
const EXTERNAL_DEADLINE: Duration = Duration::from_secs(30);

/// A token that is good, by where its audiences come from.
pub enum Accepted {
    /// From its claims.
    Bound(Arc<Verified>),
    /// It names none, so it is good for this server's only.
    Plain(UserInfo),
    /// From the authenticator.
    External(UserInfo, Vec<String>),
}

impl Accepted {
    pub fn user(self) -> UserInfo {
        match self {
            Self::Bound(verified) => verified.user.clone(),
            Self::Plain(user) | Self::External(user, _) => user,
        }
    }
}

/// Checks `token` for one of `audiences`, or says why not.
pub async fn authenticate(server: &Shared, token: &str, audiences: &[String]) -> Result<Accepted, String> {
    let (authn, tokens) = (&server.authn, &server.authn.tokens);
    let plain = |user: &UserInfo| {
        if audiences.iter().any(|audience| tokens.audiences().contains(audience)) {
            return Ok(Accepted::Plain(user.clone()));
        }
        Err(TokenError::Audience { has: tokens.audiences().to_vec(), wanted: audiences.to_vec() }.to_string())
    };
    if let Some(user) = authn.static_tokens.user(token) {
        return plain(user);
    }
    let refusal = match tokens.verify(token, audiences).await {
        Ok(verified) if verified.is_legacy() => return plain(&verified.user),
        Ok(verified) => return Ok(Accepted::Bound(verified)),
        Err(refusal @ (TokenError::Foreign | TokenError::UnknownKey)) => refusal,
        // This cluster signed it, so no other service is shown it or gets to overrule the refusal.
        Err(refusal) => return Err(refusal.to_string()),
    };
    if authn.takes_bootstrap_tokens
        && let Some(user) = bootstrap_user(tokens, token)
    {
        return plain(&user);
    }
    let Some(external) = &authn.external else { return Err(refusal.to_string()) };
    let answer = Box::pin(timeout(EXTERNAL_DEADLINE, external.authenticate(token, audiences))).await;
    match answer.unwrap_or_else(|_| Err("its authenticator did not answer in time".to_owned())) {
        Ok(Some(accepted)) => Ok(Accepted::External(UserInfo::authenticated(accepted.user), accepted.audiences)),
        Ok(None) => Err(refusal.to_string()),
        Err(reason) => Err(format!("[invalid bearer token, {reason}]")),
    }
}

fn bootstrap_user(tokens: &Tokens, token: &str) -> Option<UserInfo> {
    let secret = tokens.secrets.get("kube-system", &bootstrap::secret_name(token)?)?;
    if secret.is_terminating() || secret.field("type") != Some(bootstrap::SECRET_TYPE) {
        return None;
    }
    BootstrapToken::read(secret.name(), &secret.to_value()["data"], Timestamp::now().as_second())?.user(token)
}

/// The status of a TokenReview that asks about `token` and, unless they are none, the audiences `asked`.
pub async fn review(server: &Shared, token: &str, asked: &[String]) -> Value {
    let own = server.authn.tokens.audiences();
    let wanted = if asked.is_empty() { own } else { asked };
    let accepted = match authenticate(server, token, wanted).await {
        Ok(accepted) => accepted,
        Err(reason) => return json!({"error": reason}),
    };
    let (user, audiences) = match &accepted {
        Accepted::Bound(verified) => (&verified.user, &verified.claims.audiences[..]),
        Accepted::Plain(user) => (user, own),
        Accepted::External(user, audiences) => (user, &audiences[..]),
    };
    json!({
        "authenticated": true,
        "user": {"username": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra},
        "audiences": wanted.iter().filter(|audience| audiences.contains(audience)).collect::<Vec<_>>(),
    })
}
