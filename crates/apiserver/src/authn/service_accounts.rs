//! Signs and accepts service-account tokens, and describes their issuer to others who accept them.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use http::header::CACHE_CONTROL;
use http::{HeaderValue, StatusCode, Uri};
use jiff::Timestamp;
use keelson_auth::token::{
    Claims, Holder, Issuer, LEEWAY_SECONDS, ObjectRef, PublicKey, SigningKey, TokenError, Verified, Verifier,
};
use keelson_primitives::{JsonExt, Status, time};
use keelson_store::{Collection, Object};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::external_signer::ExternalSigner;
use super::legacy::{self, Uses};
use super::{Settings, SetupError};
use crate::Config;
use crate::registry::Registry;
use crate::wire::body::{self, Response};

/// The lifetime that the token volume of every pod asks for. Many programs read that token only once, so it lasts a
/// year, or as long as the pod. The node still replaces it every hour.
const AUTOMOUNT_SECONDS: i64 = 3607;
const EXTENDED_SECONDS: i64 = 365 * 24 * 3600;
const MAX_LIFETIME_SECONDS: RangeInclusive<i64> = 3600..=1 << 32;

enum Signer {
    Local(Box<Issuer>),
    External(Arc<ExternalSigner>),
}

/// The issuer, and the objects that its tokens depend on.
pub struct Tokens {
    /// Never empty. The first issues new tokens.
    pub issuers: Vec<String>,
    pub lifetimes: Lifetimes,
    signer: Signer,
    audiences: Vec<String>,
    jwks_uri: Option<String>,
    pub(super) uses: Arc<Uses>,
    pub(super) accounts: Collection,
    pub pods: Collection,
    pub secrets: Collection,
    pub nodes: Collection,
}

impl Tokens {
    pub async fn new(
        config: &Config,
        settings: &Settings,
        registry: &Registry,
        stopping: &CancellationToken,
    ) -> Result<Self, SetupError> {
        let or = |given: &[String], default: &[String]| if given.is_empty() { default } else { given }.to_vec();
        let issuers = or(&settings.issuers, std::slice::from_ref(&config.service_account_issuer));
        let audiences = or(&settings.api_audiences, &issuers);
        check_names("--service-account-issuer", &issuers)?;
        check_names("--api-audiences", &audiences)?;
        let is_https = |url: &str| url.parse().is_ok_and(|url: Uri| url.scheme_str() == Some("https"));
        if !settings.jwks_uri.as_deref().is_none_or(is_https) {
            return Err(SetupError::flag("--service-account-jwks-uri", "must be an https URL"));
        }

        let further_keys = settings.verification_keys.clone();
        let (signer, signer_max) = match &settings.signing_endpoint {
            None => {
                let issuer = Issuer::new(issuers[0].clone(), SigningKey::from_pem(&config.service_account_key_pem)?);
                (Signer::Local(Box::new(issuer.with_former(&issuers[1..], further_keys))), None)
            }
            Some(socket) => {
                let connected = ExternalSigner::connect(socket, issuers.clone(), further_keys, stopping).await;
                let (signer, max) =
                    connected.map_err(|fault| SetupError::flag("--service-account-signing-endpoint", fault))?;
                (Signer::External(signer), Some(max))
            }
        };
        let [accounts, pods, secrets, nodes] =
            ["serviceaccounts", "pods", "secrets", "nodes"].map(|name| registry.builtin(name).collection.clone());
        let (lifetimes, jwks_uri) = (Lifetimes::new(settings, signer_max)?, settings.jwks_uri.clone());
        Ok(Self {
            issuers,
            lifetimes,
            signer,
            audiences,
            jwks_uri,
            uses: Arc::default(),
            accounts,
            pods,
            secrets,
            nodes,
        })
    }

    /// The `iss` of new tokens.
    pub fn issuer(&self) -> &str {
        &self.issuers[0]
    }

    /// The audiences that this server answers to.
    pub fn audiences(&self) -> &[String] {
        &self.audiences
    }

    pub async fn sign(&self, claims: &Claims) -> Result<String, Status> {
        match &self.signer {
            Signer::Local(issuer) => issuer.key().sign(claims).map_err(Status::internal),
            Signer::External(signer) => Box::pin(signer.sign(claims))
                .await
                .map_err(|fault| Status::internal(format!("failed to generate token: {fault}"))),
        }
    }

    fn verifier(&self) -> &Verifier {
        match &self.signer {
            Signer::Local(issuer) => issuer.verifier(),
            Signer::External(signer) => &signer.verifier,
        }
    }

    /// Checks a token for one of `audiences`. It dies the moment that its account or bound object goes.
    pub async fn verify(&self, token: &str, audiences: &[String]) -> Result<Arc<Verified>, TokenError> {
        let now = Timestamp::now().as_second();
        let verified = match (self.verifier().verify(token, audiences, now), &self.signer) {
            (Err(TokenError::UnknownKey), Signer::External(signer)) => {
                Box::pin(signer.catch_up()).await;
                signer.verifier.verify(token, audiences, now)?
            }
            (outcome, _) => outcome?,
        };
        let holder = &verified.claims.holder;
        let is_live = if verified.is_legacy() { legacy::accept(self, token, holder) } else { self.lives(holder, now) };
        if is_live { Ok(verified) } else { Err(TokenError::Invalidated) }
    }

    fn lives(&self, Holder { namespace, account, pod, secret, node, .. }: &Holder, now: i64) -> bool {
        let lives = |collection: &Collection, namespace: &str, object: &ObjectRef| {
            collection.get(namespace, &object.name).is_some_and(|it| it.uid() == object.uid && !is_overdue(&it, now))
        };
        lives(&self.accounts, namespace, account)
            && pod.iter().all(|pod| lives(&self.pods, namespace, pod))
            && secret.iter().all(|secret| lives(&self.secrets, namespace, secret))
            && (pod.is_some() || node.iter().all(|node| lives(&self.nodes, "", node)))
    }

    /// The OpenID discovery document of a server at `address`.
    pub fn configuration(&self, address: SocketAddr) -> Response {
        let algorithms: BTreeSet<_> = self.published_keys().map(|key| key.algorithm()).collect();
        let document = json!({
            "issuer": self.issuer(),
            "jwks_uri": self.jwks_uri.clone().unwrap_or_else(|| format!("https://{address}/openid/v1/jwks")),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": algorithms,
        });
        self.cacheable("application/json", &document)
    }

    /// The public keys of the issuer.
    pub fn key_set(&self) -> Response {
        let keys: Vec<_> = self.published_keys().map(|key| key.jwk()).collect();
        self.cacheable("application/jwk-set+json", &json!({"keys": keys}))
    }

    fn published_keys(&self) -> impl Iterator<Item = PublicKey> {
        self.verifier().keys().into_iter().filter(|key| key.is_published)
    }

    fn cacheable(&self, media_type: &'static str, document: &Value) -> Response {
        let seconds = match &self.signer {
            Signer::Local(_) => 3600,
            Signer::External(signer) => signer.refresh_interval().as_secs(),
        };
        let mut response = body::whole(StatusCode::OK, media_type, document.to_string());
        let caching = HeaderValue::try_from(format!("public, max-age={seconds}"));
        response.headers_mut().extend(caching.ok().map(|caching| (CACHE_CONTROL, caching)));
        response
    }
}

fn check_names(flag: &'static str, names: &[String]) -> Result<(), SetupError> {
    if names.iter().any(String::is_empty) || names.iter().collect::<BTreeSet<_>>().len() < names.len() {
        return Err(SetupError::flag(flag, "a value is empty or given twice"));
    }
    Ok(())
}

/// Whether the object should be gone by now, and only finalizers keep it.
fn is_overdue(object: &Object, now: i64) -> bool {
    let deletion = || time::parse(object.to_value().str_at("metadata.deletionTimestamp"));
    object.is_terminating() && deletion().is_some_and(|due| due.as_second() < now - LEEWAY_SECONDS)
}

/// How long new tokens last, in seconds.
pub struct Lifetimes {
    max: i64,
    extended: Option<i64>,
}

impl Lifetimes {
    fn new(settings: &Settings, signer_max: Option<i64>) -> Result<Self, SetupError> {
        let refuse = |fault| Err(SetupError::flag("--service-account-max-token-expiration", fault));
        let ceiling = signer_max.unwrap_or(i64::MAX);
        let max = match settings.max_token_lifetime.map(|max| max.as_secs().try_into().unwrap_or(i64::MAX)) {
            None => ceiling,
            Some(max) if !MAX_LIFETIME_SECONDS.contains(&max) => {
                return refuse("must be between 1 hour and 2^32 seconds".to_owned());
            }
            Some(max) if max > ceiling => return refuse(format!("the external signer allows {ceiling}s at most")),
            Some(max) => max,
        };
        Ok(Self { max, extended: settings.extends_tokens.then_some(EXTENDED_SECONDS.min(ceiling)) })
    }

    /// The lifetime to report for a request, and the one that the token really has if that is longer.
    pub fn grant(&self, asked: i64, is_for_pod_and_api: bool) -> (i64, Option<i64>) {
        let granted = asked.min(self.max);
        (granted, self.extended.filter(|_| is_for_pod_and_api && granted == AUTOMOUNT_SECONDS))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_flag_and_the_signer_bound_a_pods_token() {
        #[rustfmt::skip]
        let cases = [
            (None,       None,       true,  Some((3607, Some(EXTENDED_SECONDS)))),
            (None,       None,       false, Some((3607, None))),
            (Some(3600), None,       true,  Some((3600, None))),
            (None,       Some(600),  true,  Some((600, None))),
            (None,       Some(7200), true,  Some((3607, Some(7200)))),
            (Some(7201), Some(7200), true,  None),
            (Some(3599), None,       true,  None),
        ];
        for (flag, signer, extends_tokens, expected) in cases {
            let max_token_lifetime = flag.map(Duration::from_secs);
            let settings = Settings { max_token_lifetime, extends_tokens, ..Settings::default() };
            let granted = Lifetimes::new(&settings, signer).ok().map(|it| it.grant(AUTOMOUNT_SECONDS, true));
            assert_eq!(granted, expected, "{flag:?} {signer:?} {extends_tokens}");
        }
    }
}
