//! An OpenID provider: finds its keys through discovery, and fetches them again when they may have changed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::jwt::{Expectations, Jwt};
use super::keys::KeySet;
use crate::outbound::{Client, Endpoint, SetupError, Trust};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
/// Older keys are fetched again when next used, so that one that was withdrawn stops working.
const STALE_AFTER: Duration = Duration::from_secs(300);
/// Anyone can send a token with an unknown key, and must not get to flood the provider that way.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_BURST: u32 = 5;

/// Where a provider is, and how it is recognised.
#[derive(PartialEq, Eq)]
pub struct Location {
    pub issuer: String,
    discovery_url: String,
    authority: String,
}

impl Location {
    /// `discovery_url` and the PEM `authority` may be empty.
    pub fn new(issuer: &str, discovery_url: &str, authority: &str) -> Self {
        let discovery_url = match discovery_url {
            "" => format!("{}/.well-known/openid-configuration", issuer.strip_suffix('/').unwrap_or(issuer)),
            given => given.to_owned(),
        };
        Self { issuer: issuer.to_owned(), discovery_url, authority: authority.to_owned() }
    }
}

pub struct Provider {
    pub location: Location,
    pub client: Client,
    state: Mutex<State>,
}

type Fetch = Shared<BoxFuture<'static, ()>>;

#[derive(Default)]
struct State {
    /// With when they came. They outlast a failed fetch, so that an outage locks nobody out.
    keys: Option<(Arc<KeySet>, Instant)>,
    /// Forgotten when a fetch fails, in case it has moved.
    keys_url: Option<String>,
    /// Why the last fetch failed.
    fault: Option<String>,
    under_way: Option<Fetch>,
    allowance: Allowance,
}

impl Provider {
    /// Fetches nothing yet.
    pub fn new(location: Location) -> Result<Arc<Self>, SetupError> {
        let trust =
            if location.authority.is_empty() { Trust::System } else { Trust::Bundle(location.authority.clone()) };
        let endpoint = Endpoint::new(&location.discovery_url)?;
        let client =
            Client::new(Endpoint { trust, timeout: TIMEOUT, max_response_bytes: MAX_DOCUMENT_BYTES, ..endpoint })?;
        Ok(Arc::new(Self { location, client, state: Mutex::default() }))
    }

    /// The provider of `issuer`, known by the same authority as this one.
    pub fn neighbour(&self, issuer: &str) -> Arc<Self> {
        let location = Location::new(issuer, "", &self.location.authority);
        Arc::new(Self { location, client: self.client.clone(), state: Mutex::default() })
    }

    /// Checks that `token`, which names this issuer, is as `expected` and is signed by it.
    pub async fn verify(self: &Arc<Self>, token: &Jwt<'_>, expected: &Expectations, now: f64) -> Result<(), String> {
        let algorithm = token.check(expected, now)?;
        let known = self.state.lock().keys.clone();
        if let Some((keys, fetched)) = &known
            && keys.has_signed(token, algorithm)
        {
            if fetched.elapsed() > STALE_AFTER {
                self.start_fetch();
            }
            return Ok(());
        }
        let keys = self.fetched_keys().await?;
        let is_new = known.is_none_or(|(old, _)| !Arc::ptr_eq(&old, &keys));
        if is_new && keys.has_signed(token, algorithm) { Ok(()) } else { Err("failed to verify signature".into()) }
    }

    /// The keys, after a fetch if one is allowed now.
    pub async fn fetched_keys(self: &Arc<Self>) -> Result<Arc<KeySet>, String> {
        if let Some(fetch) = self.start_fetch() {
            fetch.await;
        }
        let state = self.state.lock();
        let missing = || format!("authenticator not initialized: {}", state.fault.as_deref().unwrap_or("no keys yet"));
        state.keys.as_ref().map(|(keys, _)| keys.clone()).ok_or_else(missing)
    }

    /// Joins the fetch that is under way, or starts one if that is allowed. It goes on whether or not it is awaited.
    pub fn start_fetch(self: &Arc<Self>) -> Option<Fetch> {
        let mut state = self.state.lock();
        if state.under_way.is_none() && state.allowance.take(Instant::now()) {
            let (provider, keys_url) = (self.clone(), state.keys_url.take());
            let task = tokio::spawn(async move { provider.record(provider.fetch(keys_url).await) });
            state.under_way = Some(task.map(drop).boxed().shared());
        }
        state.under_way.clone()
    }

    fn record(&self, outcome: Result<(String, KeySet), String>) {
        let mut state = self.state.lock();
        state.under_way = None;
        match outcome {
            Ok((url, keys)) => {
                (state.keys_url, state.keys, state.fault) = (Some(url), Some((Arc::new(keys), Instant::now())), None);
            }
            Err(fault) if state.fault.as_ref() == Some(&fault) => {}
            Err(fault) => {
                tracing::warn!("cannot get the keys of the issuer {}: {fault}", self.location.issuer);
                state.fault = Some(fault);
            }
        }
    }

    async fn fetch(&self, keys_url: Option<String>) -> Result<(String, KeySet), String> {
        let url = match keys_url {
            Some(url) => url,
            None => self.discover().await.map_err(|fault| format!("{}: {fault}", self.location.discovery_url))?,
        };
        let json = self.client.get(&url, None).await.map_err(|error| format!("{url}: {error}"))?;
        let keys = KeySet::parse(&json).ok_or_else(|| format!("{url}: it is not a JSON Web Key Set"))?;
        Ok((url, keys))
    }

    /// The URL of the key set.
    async fn discover(&self) -> Result<String, String> {
        let json = self.client.get(&self.location.discovery_url, None).await.map_err(|error| error.to_string())?;
        let document: Value = serde_json::from_slice(&json).map_err(|_| "it is not JSON")?;
        match (document.str_at("issuer"), document.str_at("jwks_uri")) {
            (issuer, _) if issuer != self.location.issuer => Err(format!("it describes another issuer, {issuer:?}")),
            (_, url) if url.starts_with("https://") => Ok(url.to_owned()),
            _ => Err("its jwks_uri is not an https:// URL".into()),
        }
    }
}

/// A token bucket, held as the time at which it will be full again.
#[derive(Default)]
struct Allowance(Option<Instant>);

impl Allowance {
    fn take(&mut self, now: Instant) -> bool {
        let full_at = self.0.map_or(now, |full_at| full_at.max(now)) + FETCH_INTERVAL;
        let is_allowed = full_at <= now + FETCH_INTERVAL * FETCH_BURST;
        if is_allowed {
            self.0 = Some(full_at);
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_there_is_one_fetch_a_second() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        let granted = [0, 1, 3, 100]
            .map(|second| (0..50).filter(|_| allowance.take(start + Duration::from_secs(second))).count());
        assert_eq!(granted, [5, 1, 2, 5]);
    }
}
