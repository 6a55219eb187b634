//! Accepts service-account tokens, and describes their issuer to others who do.

use std::net::SocketAddr;
use std::slice;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{AUTHORIZATION, CACHE_CONTROL, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderMap, HeaderValue, StatusCode};
use jiff::Timestamp;
use keelson_auth::UserInfo;
use keelson_auth::token::{Holder, Issuer, KeyError, LEEWAY_SECONDS, ObjectRef, SigningKey, TokenError, Verified};
use keelson_primitives::{JsonExt, time};
use keelson_store::{Collection, Object};
use serde_json::{Value, json};

use crate::Config;
use crate::registry::Registry;
use crate::wire::body::{self, Response};

/// Browsers cannot set headers on a WebSocket, so they pass their token as a subprotocol.
const WEBSOCKET_BEARER: &str = "base64url.bearer.authorization.k8s.io.";

/// The issuer, and the objects that its tokens depend on.
pub struct Tokens {
    pub issuer: Issuer,
    accounts: Collection,
    pub(super) pods: Collection,
    pub(super) secrets: Collection,
    pub(super) nodes: Collection,
}

impl Tokens {
    pub fn new(config: &Config, registry: &Registry) -> Result<Self, KeyError> {
        let key = SigningKey::from_pem(&config.service_account_key_pem)?;
        let [accounts, pods, secrets, nodes] =
            ["serviceaccounts", "pods", "secrets", "nodes"].map(|name| registry.builtin(name).collection.clone());
        Ok(Self { issuer: Issuer::new(config.service_account_issuer.clone(), key), accounts, pods, secrets, nodes })
    }

    /// The audiences that this server answers to.
    pub fn audiences(&self) -> &[String] {
        slice::from_ref(self.issuer.url())
    }

    /// The user behind a request: the one that its certificate names, or else its token's.
    ///
    /// The token is taken out of the headers either way, so that no proxy passes it on.
    pub fn authenticate(&self, certified: Option<&UserInfo>, headers: &mut HeaderMap) -> Option<UserInfo> {
        let token = take_bearer(headers).or(take_websocket_bearer(headers));
        certified.cloned().or_else(|| {
            let verified = self.verify(&token?, self.audiences());
            Some(verified.inspect_err(|error| tracing::debug!("token refused: {error}")).ok()?.user.clone())
        })
    }

    /// Checks a token for one of `audiences`. It dies the moment that its account or bound object goes.
    pub fn verify(&self, token: &str, audiences: &[String]) -> Result<Arc<Verified>, TokenError> {
        let now = Timestamp::now().as_second();
        let verified = self.issuer.verify(token, audiences, now)?;
        let Holder { namespace, account, pod, secret, node, .. } = &verified.claims.holder;
        let lives = |collection: &Collection, namespace: &str, object: &ObjectRef| {
            collection.get(namespace, &object.name).is_some_and(|it| it.uid() == object.uid && !is_overdue(&it, now))
        };
        let all_live = lives(&self.accounts, namespace, account)
            && pod.iter().all(|pod| lives(&self.pods, namespace, pod))
            && secret.iter().all(|secret| lives(&self.secrets, namespace, secret))
            && (pod.is_some() || node.iter().all(|node| lives(&self.nodes, "", node)));
        if all_live { Ok(verified) } else { Err(TokenError::Invalidated) }
    }

    /// The OpenID discovery document of a server at `address`.
    pub fn configuration(&self, address: SocketAddr) -> Response {
        let document = json!({
            "issuer": self.issuer.url(),
            "jwks_uri": format!("https://{address}/openid/v1/jwks"),
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": [self.issuer.key().algorithm()],
        });
        cacheable("application/json", &document)
    }

    /// The public keys of the issuer.
    pub fn key_set(&self) -> Response {
        cacheable("application/jwk-set+json", &json!({"keys": [self.issuer.key().jwk()]}))
    }
}

fn cacheable(media_type: &'static str, document: &Value) -> Response {
    let mut response = body::whole(StatusCode::OK, media_type, document.to_string());
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("public, max-age=3600"));
    response
}

/// Whether the object should be gone by now, and only finalizers keep it.
fn is_overdue(object: &Object, now: i64) -> bool {
    let deletion = || time::parse(object.to_value().str_at("metadata.deletionTimestamp"));
    object.is_terminating() && deletion().is_some_and(|due| due.as_second() < now - LEEWAY_SECONDS)
}

fn take_bearer(headers: &mut HeaderMap) -> Option<String> {
    let header = headers.remove(AUTHORIZATION)?;
    let (scheme, token) = header.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.to_owned())
}

fn take_websocket_bearer(headers: &mut HeaderMap) -> Option<String> {
    let offered = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|header| header.to_str().ok());
    let protocols = offered.flat_map(|list| list.split(',')).map(str::trim);
    let (bearers, others): (Vec<_>, Vec<_>) = protocols.partition(|protocol| protocol.starts_with(WEBSOCKET_BEARER));
    let token = BASE64_URL_SAFE_NO_PAD.decode(&bearers.first()?[WEBSOCKET_BEARER.len()..]);
    headers.insert(SEC_WEBSOCKET_PROTOCOL, others.join(",").try_into().ok()?);
    String::from_utf8(token.ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_taken_out_of_the_headers() {
        let mut headers = HeaderMap::new();
        headers.insert(AUTHORIZATION, "bEARER one".parse().unwrap());
        headers.insert(SEC_WEBSOCKET_PROTOCOL, format!("{WEBSOCKET_BEARER}dHdv, v5.channel.k8s.io").parse().unwrap());
        assert_eq!(take_bearer(&mut headers).unwrap(), "one");
        assert_eq!(take_websocket_bearer(&mut headers).unwrap(), "two");
        assert_eq!(headers.values().collect::<Vec<_>>(), ["v5.channel.k8s.io"]);
    }
}
