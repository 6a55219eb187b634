//! The configured issuers, and what each makes of its tokens.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use jiff::Timestamp;
use keelson_auth::Identity;
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::jwt::{Expectations, Jwt};
use super::mapping::{Mapping, Source};
use super::provider::Provider;
use crate::outbound::{ExpiringCache, digest};

/// How long an accepted token is spared another look, as upstream.
const CACHE_SECONDS: f64 = 10.0;
const CACHE_ENTRIES: usize = 4096;
const NEIGHBOURS: usize = 16;
const NEIGHBOUR_LIFE: Duration = Duration::from_secs(3600);

/// The issuers of one version of the configuration.
pub struct Issuers {
    all: Vec<Issuer>,
    /// The providers that no earlier version had.
    added: Vec<Arc<Provider>>,
    accepted: ExpiringCache<Identity>,
}

impl Issuers {
    /// Providers that `previous` has too keep their keys.
    pub fn new(mut all: Vec<Issuer>, previous: Option<&Self>) -> Self {
        let mut added = Vec::new();
        for issuer in &mut all {
            let mut earlier = previous.iter().flat_map(|previous| &previous.all);
            match earlier.find(|earlier| earlier.provider.location == issuer.provider.location) {
                Some(earlier) => issuer.provider = earlier.provider.clone(),
                None => added.push(issuer.provider.clone()),
            }
        }
        Self { all, added, accepted: ExpiringCache::new(CACHE_ENTRIES) }
    }

    /// So that a fault shows in the log before anyone signs in.
    pub fn fetch_keys_in_background(&self) {
        for provider in &self.added {
            provider.start_fetch();
        }
    }

    /// Checks that every added provider answers.
    pub async fn reach_added(&self) -> Result<(), String> {
        try_join_all(self.added.iter().map(Provider::fetched_keys)).await.map(drop)
    }

    /// `Ok(None)` for a token that names none of the issuers.
    pub async fn authenticate(&self, token: &str) -> Result<Option<Identity>, String> {
        if self.all.is_empty() {
            return Ok(None);
        }
        let key = digest([token.as_bytes()]);
        if let Some(user) = self.accepted.get(&key) {
            return Ok(Some(user));
        }
        let Some(token) = Jwt::parse(token) else { return Ok(None) };
        let Some(issuer) = self.all.iter().find(|issuer| issuer.provider.location.issuer == token.issuer()) else {
            return Ok(None);
        };
        let expiry = token.expiry();
        let user = Box::pin(issuer.authenticate(token)).await?;
        self.accepted.insert(key, user.clone(), Duration::from_secs_f64((expiry - now()).clamp(0.0, CACHE_SECONDS)));
        Ok(Some(user))
    }
}

pub struct Issuer {
    provider: Arc<Provider>,
    expected: Expectations,
    mapping: Mapping,
    /// The other providers that have signed distributed claims.
    neighbours: ExpiringCache<Arc<Provider>>,
}

impl Issuer {
    pub fn new(provider: Arc<Provider>, expected: Expectations, mapping: Mapping) -> Self {
        Self { provider, expected, mapping, neighbours: ExpiringCache::new(NEIGHBOURS) }
    }

    async fn authenticate(&self, token: Jwt<'_>) -> Result<Identity, String> {
        self.provider.verify(&token, &self.expected, now()).await.map_err(|fault| format!("verify token: {fault}"))?;
        let mut claims = token.claims;
        if let Some(Source::Claim { name, .. }) = &self.mapping.groups
            && claims.get(name).is_none()
        {
            let distributed = self.distributed_claim(&claims, name).await;
            if let Some(groups) =
                distributed.map_err(|fault| format!("could not expand distributed claims: {fault}"))?
            {
                claims[name] = groups;
            }
        }
        self.mapping.user(&claims)
    }

    /// A claim too large for its token, from where the verified `claims` say it is (OpenID Connect Core, 5.6.2).
    async fn distributed_claim(&self, claims: &Value, name: &str) -> Result<Option<Value>, String> {
        let Some(source) = claims["_claim_names"].get(name) else { return Ok(None) };
        let source = source.as_str().and_then(|source| claims["_claim_sources"].get(source));
        let source = source.ok_or("_claim_names has a source that is missing in _claim_sources")?;
        let url = match source.str_at("endpoint") {
            // An aggregated claim, which upstream passes over too.
            "" => return Ok(None),
            url if url.starts_with("https://") => url,
            _ => return Err("the endpoint is not an https:// URL".into()),
        };
        let bearer = Some(source.str_at("access_token")).filter(|token| !token.is_empty());
        let answer = self.provider.client.get(url, bearer).await.map_err(|error| error.to_string())?;
        let token = str::from_utf8(&answer).ok().and_then(|text| Jwt::parse(text.trim()));
        let token = token.ok_or("the endpoint did not answer with a JWT")?;
        self.provider_of(token.issuer())?.verify(&token, &self.expected, now()).await?;
        token.claims.get(name).cloned().map(Some).ok_or_else(|| format!("the endpoint's JWT has no claim {name:?}"))
    }

    fn provider_of(&self, issuer: &str) -> Result<Arc<Provider>, String> {
        if issuer == self.provider.location.issuer {
            return Ok(self.provider.clone());
        }
        if !issuer.starts_with("https://") {
            return Err("the issuer of the endpoint's JWT is not an https:// URL".into());
        }
        let key = digest([issuer.as_bytes()]);
        Ok(self.neighbours.get(&key).unwrap_or_else(|| {
            let provider = self.provider.neighbour(issuer);
            self.neighbours.insert(key, provider.clone(), NEIGHBOUR_LIFE);
            provider
        }))
    }
}

fn now() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}
