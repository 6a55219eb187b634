//! Asks a remote service whose a token is, with a `TokenReview`.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use keelson_auth::Identity;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};
use tokio::sync::{OnceCell, Semaphore};

use super::{Accepted, common};
use crate::outbound::{Backoff, Client, Endpoint, ExpiringCache, SetupError, digest};

const CACHE_ENTRIES: usize = 4096;
/// Anyone can send a token, and must not get to open any number of connections that way.
const MAX_CALLS: usize = 64;
/// For one review, with its wait for a turn and its retries.
const DEADLINE: Duration = Duration::from_secs(30);

/// A token webhook.
pub struct WebhookSettings {
    pub endpoint: Endpoint,
    /// Of `authentication.k8s.io`: `v1` or `v1beta1`.
    pub version: String,
    /// How long an answer is kept, whether yes or no.
    pub cache_ttl: Duration,
}

type Outcome = Result<Option<Accepted>, String>;

pub struct Webhook {
    client: Client,
    api_version: String,
    cache_ttl: Duration,
    accepted: ExpiringCache<Accepted>,
    /// Apart, so that a flood of bad tokens pushes out no good one.
    unknown: ExpiringCache<()>,
    /// Requests that come together with one token share a call.
    under_way: ExpiringCache<Arc<OnceCell<Outcome>>>,
    turns: Semaphore,
}

impl Webhook {
    pub fn new(settings: WebhookSettings) -> Result<Self, SetupError> {
        Ok(Self {
            client: Client::new(settings.endpoint)?,
            api_version: format!("authentication.k8s.io/{}", settings.version),
            cache_ttl: settings.cache_ttl,
            accepted: ExpiringCache::new(CACHE_ENTRIES),
            unknown: ExpiringCache::new(CACHE_ENTRIES),
            under_way: ExpiringCache::new(CACHE_ENTRIES),
            turns: Semaphore::new(MAX_CALLS),
        })
    }

    /// `implied` are those of the `wanted` audiences that a token is good for if the webhook names none.
    pub async fn authenticate(&self, token: &str, wanted: &[String], implied: &[String]) -> Outcome {
        let key = digest(iter::once(token.as_bytes()).chain(wanted.iter().map(String::as_bytes)));
        if let Some(accepted) = self.accepted.get(&key) {
            return Ok(Some(accepted));
        }
        if self.unknown.get(&key).is_some() {
            return Ok(None);
        }
        let call = self.under_way.get(&key).unwrap_or_else(|| {
            let call = Arc::new(OnceCell::new());
            self.under_way.insert(key, call.clone(), DEADLINE);
            call
        });
        let review = || async {
            let answer = tokio::time::timeout(DEADLINE, self.ask(token, wanted)).await;
            let answer = answer.unwrap_or_else(|_| Err(format!("no answer within {DEADLINE:?}")));
            let answer = answer.map_err(|fault| format!("failed to make webhook authenticator request: {fault}"));
            let answer = answer.inspect_err(|fault| tracing::warn!("{fault}"));
            let outcome = answer.and_then(|status| judge(&status, token, wanted, implied));
            match &outcome {
                Ok(Some(accepted)) => self.accepted.insert(key, accepted.clone(), self.cache_ttl),
                Ok(None) => self.unknown.insert(key, (), self.cache_ttl),
                Err(_) => {}
            }
            self.under_way.remove(&key);
            outcome
        };
        Box::pin(call.get_or_init(review)).await.clone()
    }

    /// The `status` of the review.
    async fn ask(&self, token: &str, audiences: &[String]) -> Result<Value, String> {
        let _turn = self.turns.acquire().await;
        let review = json!({
            "apiVersion": self.api_version,
            "kind": "TokenReview",
            "metadata": {},
            "spec": {"token": token, "audiences": audiences},
            "status": {"user": {}},
        });
        let answer = self.client.post_json(review.to_string().into(), Backoff::WEBHOOK).await;
        let answer: Value = serde_json::from_slice(&answer.map_err(|error| error.to_string())?).unwrap_or_default();
        if !answer.is_object() || !matches!(answer.str_at("kind"), "" | "TokenReview") {
            return Err("the answer is not a TokenReview".into());
        }
        Ok(answer["status"].clone())
    }
}

fn judge(status: &Value, token: &str, wanted: &[String], implied: &[String]) -> Outcome {
    if status["authenticated"] != true {
        // The reason may be logged, and a webhook may have quoted the token in it.
        return match status.str_at("error") {
            "" => Ok(None),
            reason => Err(reason.replace(token, "[token]")),
        };
    }
    let (user, stated) = holder(status).ok_or("the token webhook's answer does not describe a user")?;
    let audiences = if stated.is_empty() { implied.to_vec() } else { common(wanted, &stated) };
    Ok((wanted.is_empty() || !audiences.is_empty()).then_some(Accepted { user, audiences }))
}

/// The user and the audiences in a status. A field of the wrong type spoils it all, since it may have been a limit.
fn holder(status: &Value) -> Option<(Identity, Vec<String>)> {
    fn field<T: serde::de::DeserializeOwned + Default>(status: &Value, path: &str) -> Option<T> {
        serde_json::from_value::<Option<T>>(status.at(path).clone()).ok().map(Option::unwrap_or_default)
    }
    let extra: BTreeMap<String, Option<Vec<String>>> = field(status, "user.extra")?;
    let user = Identity {
        name: field(status, "user.username").filter(|name: &String| !name.is_empty())?,
        uid: field(status, "user.uid")?,
        groups: field(status, "user.groups")?,
        extra: extra.into_iter().map(|(key, values)| (key, values.unwrap_or_default())).collect(),
    };
    Some((user, field(status, "audiences")?))
}
