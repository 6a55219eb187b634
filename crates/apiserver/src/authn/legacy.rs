//! Accepts the tokens of Secrets, and records the day on which each was last used.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use jiff::Timestamp;
use keelson_auth::token::Holder;
use keelson_auth::token::legacy::{INVALID_SINCE, LAST_USED};
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;

use super::published::send;
use super::service_accounts::Tokens;
use crate::ApiServer;
use crate::server::Shared;

/// The Secrets whose label is out of date, by namespace and name. No request waits for the write.
#[derive(Default)]
pub struct Uses {
    pending: Mutex<BTreeSet<(String, String)>>,
    added: Notify,
}

pub fn today() -> String {
    Timestamp::now().strftime("%F").to_string()
}

/// Whether the Secret still holds `token`, its account lives, and the cleaner has not suspended it.
pub fn accept(tokens: &Tokens, token: &str, Holder { namespace, account, secret, .. }: &Holder) -> bool {
    let has_account =
        tokens.accounts.get(namespace, &account.name).is_some_and(|it| it.uid() == account.uid && !it.is_terminating());
    let secret = secret.as_ref().and_then(|secret| tokens.secrets.get(namespace, &secret.name));
    let Some(secret) = secret.filter(|secret| has_account && !secret.is_terminating()) else { return false };
    let held = BASE64_STANDARD.decode(secret.to_value().str_at("data.token")).unwrap_or_default();
    if verify_slices_are_equal(&held, token.as_bytes()).is_err() {
        return false;
    }
    // The use of a suspended token is recorded too, which keeps the cleaner from deleting it.
    if secret.labels().get(LAST_USED) != Some(&today()) {
        tokens.uses.pending.lock().insert((namespace.clone(), secret.name().to_owned()));
        tokens.uses.added.notify_one();
    }
    secret.labels().get(INVALID_SINCE).is_none_or(str::is_empty)
}

pub async fn record_uses(uses: Arc<Uses>, server: Weak<Shared>) {
    loop {
        uses.added.notified().await;
        let Some(server) = server.upgrade().map(ApiServer) else { return };
        let pending = std::mem::take(&mut *uses.pending.lock());
        for (namespace, name) in pending {
            let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
            let patch = json!({"metadata": {"labels": {LAST_USED: today()}}});
            if let Err(status) = send(&server, Method::PATCH, &path, &patch).await
                && !status.is_not_found()
            {
                tracing::warn!("cannot record the use of the token in the Secret {namespace}/{name}: {status}");
            }
        }
    }
}
