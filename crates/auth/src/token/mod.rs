//! Bearer tokens. Those of service accounts are JSON Web Tokens that name an account, and perhaps an object that they
//! die with.

pub mod bootstrap;
mod claims;
mod key;
pub mod legacy;
mod public_key;
mod static_file;

use std::collections::HashMap;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub use self::claims::{Claims, Holder, ObjectRef};
pub use self::key::{KeyError, SigningKey};
pub use self::public_key::{PublicKey, PublicKeyError};
pub use self::static_file::{StaticTokens, TokenFileError};
use crate::UserInfo;

/// The cache keeps at least this many tokens, and at most twice as many.
const GENERATION_SIZE: usize = 2048;
/// How far the clocks of two servers may differ, and how long a token outlives the deletion time of its objects.
pub const LEEWAY_SECONDS: i64 = 60;

/// Why a token is not accepted. No message quotes the token.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum TokenError {
    /// It is no token of this issuer.
    #[error("invalid bearer token")]
    Foreign,

    /// It names this issuer, and a key that is not known.
    #[error("[invalid bearer token, no key with the token's key id is known]")]
    UnknownKey,

    /// It is past its expiry.
    #[error("[invalid bearer token, service account token has expired]")]
    Expired,

    /// It was issued in the future.
    #[error("[invalid bearer token, service account token is not valid yet]")]
    Early,

    /// It is meant for others.
    #[error("[invalid bearer token, token audiences {has:?} is invalid for the target audiences {wanted:?}]")]
    Audience { has: Vec<String>, wanted: Vec<String> },

    /// Its account or its bound object is gone.
    #[error("[invalid bearer token, service account token has been invalidated]")]
    Invalidated,
}

/// A token whose signature is good.
#[derive(Debug)]
pub struct Verified {
    /// What it states.
    pub claims: Claims,
    /// Whom it stands for.
    pub user: UserInfo,
}

impl Verified {
    /// Whether it is the token of a Secret, which has no audience of its own.
    pub fn is_legacy(&self) -> bool {
        self.claims.issuer == legacy::ISSUER
    }
}

/// Issues tokens with a key of its own, and checks them.
pub struct Issuer {
    url: String,
    key: SigningKey,
    verifier: Verifier,
}

impl Issuer {
    /// An issuer that calls itself `url`.
    pub fn new(url: String, key: SigningKey) -> Self {
        let verifier = Verifier::new(vec![url.clone()], vec![key.public().clone()]);
        Self { url, key, verifier }
    }

    /// Also accepts the tokens of its earlier names and keys.
    #[must_use]
    pub fn with_former(self, urls: &[String], keys: Vec<PublicKey>) -> Self {
        let urls = [&self.url].into_iter().chain(urls).cloned().collect();
        Self { verifier: Verifier::new(urls, [vec![self.key.public().clone()], keys].concat()), ..self }
    }

    /// The `iss` of its tokens.
    pub fn url(&self) -> &String {
        &self.url
    }

    /// The key that signs them.
    pub fn key(&self) -> &SigningKey {
        &self.key
    }

    /// What checks them.
    pub fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    /// As [`Verifier::verify`].
    pub fn verify(&self, token: &str, audiences: &[String], now: i64) -> Result<Arc<Verified>, TokenError> {
        self.verifier.verify(token, audiences, now)
    }
}

/// Checks tokens against a set of keys that may change.
pub struct Verifier {
    issuers: Vec<String>,
    trust: RwLock<Arc<Trust>>,
}

/// Keys, and the tokens that they signed. Both are replaced together, so that no token outlives its key.
#[derive(Default)]
struct Trust {
    keys: Vec<PublicKey>,
    recent: Mutex<Recent>,
}

/// What a token's header and payload say about who signed it.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Origin {
    iss: String,
    kid: String,
}

impl Verifier {
    /// Accepts what one of `keys` signed in the name of one of `issuers`, or for a Secret.
    pub fn new(issuers: Vec<String>, keys: Vec<PublicKey>) -> Self {
        let verifier = Self { issuers, trust: RwLock::default() };
        verifier.set_keys(keys);
        verifier
    }

    /// The keys in use.
    pub fn keys(&self) -> Vec<PublicKey> {
        self.trust.read().keys.clone()
    }

    /// Replaces the keys. The tokens of one that is left out stop working at once.
    pub fn set_keys(&self, given: Vec<PublicKey>) {
        let mut keys = Vec::new();
        for key in given {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        let mut trust = self.trust.write();
        if trust.keys != keys {
            *trust = Arc::new(Trust { keys, recent: Mutex::default() });
        }
    }

    /// Checks a token's signature, its times against `now` in Unix seconds, and that it is for one of `audiences`.
    /// Whether its objects still exist is for the caller to check, as is the audience of a legacy token.
    pub fn verify(&self, token: &str, audiences: &[String], now: i64) -> Result<Arc<Verified>, TokenError> {
        let verified = self.check_signature(token)?;
        let claims = &verified.claims;
        if !verified.is_legacy() && !audiences.iter().any(|audience| claims.audiences.contains(audience)) {
            Err(TokenError::Audience { has: claims.audiences.clone(), wanted: audiences.to_vec() })
        } else if now - LEEWAY_SECONDS > claims.expires {
            Err(TokenError::Expired)
        } else if now + LEEWAY_SECONDS < claims.not_before {
            Err(TokenError::Early)
        } else {
            Ok(verified)
        }
    }

    fn check_signature(&self, token: &str) -> Result<Arc<Verified>, TokenError> {
        let (trust, hash) = (self.trust.read().clone(), hash(token));
        if let Some(known) = trust.recent.lock().get(hash) {
            return Ok(known);
        }
        // The tokens of other issuers cost no signature check.
        let issuer = segment::<Origin>(token, 1)?.iss;
        if issuer != legacy::ISSUER && !self.issuers.contains(&issuer) {
            return Err(TokenError::Foreign);
        }
        let id = segment::<Origin>(token, 0)?.kid;
        let mut candidates = trust.keys.iter().filter(|key| id.is_empty() || key.id == id).peekable();
        candidates.peek().ok_or(TokenError::UnknownKey)?;
        candidates.find(|key| key.signed(token)).ok_or(TokenError::Foreign)?;
        let claims = match issuer.as_str() {
            legacy::ISSUER => segment::<legacy::LegacyClaims>(token, 1)?.into_claims().ok_or(TokenError::Foreign)?,
            _ => segment::<Claims>(token, 1)?,
        };
        let verified = Arc::new(Verified { user: claims.user(), claims });
        trust.recent.lock().insert(hash, verified.clone());
        Ok(verified)
    }
}

fn segment<T: DeserializeOwned>(token: &str, index: usize) -> Result<T, TokenError> {
    let json = token.split('.').nth(index).and_then(|text| BASE64_URL_SAFE_NO_PAD.decode(text).ok());
    json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or(TokenError::Foreign)
}

type Hash = [u8; 32];

fn hash(token: &str) -> Hash {
    digest(&SHA256, token.as_bytes()).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// Tokens that need no further signature check, by their hash. One that goes unused for a generation is forgotten.
#[derive(Default)]
struct Recent {
    young: HashMap<Hash, Arc<Verified>>,
    old: HashMap<Hash, Arc<Verified>>,
}

impl Recent {
    fn get(&mut self, hash: Hash) -> Option<Arc<Verified>> {
        if let Some(young) = self.young.get(&hash) {
            return Some(young.clone());
        }
        let old = self.old.remove(&hash)?;
        self.insert(hash, old.clone());
        Some(old)
    }

    fn insert(&mut self, hash: Hash, token: Arc<Verified>) {
        if self.young.len() >= GENERATION_SIZE {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(hash, token);
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::encoding::AsDer;
    use aws_lc_rs::rsa::KeySize;
    use aws_lc_rs::signature::*;
    use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;

    fn key(der: &[u8]) -> SigningKey {
        let pem = format!("-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", BASE64_STANDARD.encode(der));
        SigningKey::from_pem(&pem).unwrap()
    }

    fn elliptic(curve: &'static EcdsaSigningAlgorithm) -> SigningKey {
        key(EcdsaKeyPair::generate(curve).unwrap().to_pkcs8v1().unwrap().as_ref())
    }

    fn issuer() -> Issuer {
        Issuer::new("here".into(), elliptic(&ECDSA_P256_SHA256_FIXED_SIGNING))
    }

    fn claims(issuer: &str) -> Claims {
        let account = ObjectRef { name: "bot".into(), uid: "1".into() };
        let holder = Holder { namespace: "team".into(), account, ..Holder::default() };
        Claims::new(issuer, "id".into(), holder, vec!["api".into()], 1000..2000)
    }

    fn user(issuer: &Issuer, token: &str, audience: &str, now: i64) -> Result<String, TokenError> {
        issuer.verify(token, &[audience.into()], now).map(|verified| verified.user.name.clone())
    }

    #[test]
    fn a_token_holds_for_its_time_and_audience_also_once_it_is_cached() {
        let issuer = issuer();
        let token = issuer.key().sign(&claims("here")).unwrap();
        assert_eq!(user(&issuer, &token, "api", 1500).unwrap(), "system:serviceaccount:team:bot");
        assert_eq!(user(&issuer, &token, "api", 2061), Err(TokenError::Expired));
        assert_eq!(user(&issuer, &token, "api", 939), Err(TokenError::Early));
        assert!(matches!(user(&issuer, &token, "vault", 1500), Err(TokenError::Audience { .. })));
    }

    #[test]
    fn only_what_this_issuer_signed_is_accepted() {
        let (issuer, other) = (issuer(), issuer());
        let good = issuer.key().sign(&claims("here")).unwrap();
        let (signed, signature) = good.rsplit_once('.').unwrap();
        let (header, payload) = signed.split_once('.').unwrap();
        let longer = serde_json::to_vec(&Claims { expires: 9000, ..claims("here") }).unwrap();
        let strange = other.key().sign(&claims("here")).unwrap();
        assert_eq!(user(&issuer, &strange, "api", 1500), Err(TokenError::UnknownKey));
        let cases = [
            ("another key", format!("{signed}.{}", strange.rsplit('.').next().unwrap())),
            ("another issuer", issuer.key().sign(&claims("there")).unwrap()),
            ("changed claims", format!("{header}.{}.{signature}", BASE64_URL_SAFE_NO_PAD.encode(longer))),
            ("unsigned", format!("{}.{payload}.", BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#))),
            ("rubbish", "..é".to_owned()),
        ];
        for (case, token) in cases {
            assert_eq!(user(&issuer, &token, "api", 1500), Err(TokenError::Foreign), "{case}");
        }
    }

    #[test]
    fn the_key_decides_the_algorithm() {
        let rsa = key(RsaKeyPair::generate(KeySize::Rsa2048).unwrap().as_der().unwrap().as_ref());
        let (p256, p384) = (elliptic(&ECDSA_P256_SHA256_FIXED_SIGNING), elliptic(&ECDSA_P384_SHA384_FIXED_SIGNING));
        let p521 = elliptic(&ECDSA_P521_SHA512_FIXED_SIGNING);
        for (key, algorithm, number, digits) in
            [(p256, "ES256", "y", 43), (p384, "ES384", "y", 64), (p521, "ES512", "y", 88), (rsa, "RS256", "n", 342)]
        {
            assert_eq!((key.algorithm(), key.jwk()[number].as_str().unwrap().len()), (algorithm, digits));
            assert!(key.public().signed(&key.sign(&claims("here")).unwrap()));
        }
    }

    #[test]
    fn a_former_name_and_key_hold_until_the_key_is_withdrawn() {
        let old = elliptic(&ECDSA_P256_SHA256_FIXED_SIGNING);
        let issuer = issuer().with_former(&["there".into()], vec![old.public().clone()]);
        let token = old.sign(&claims("there")).unwrap();
        assert!(user(&issuer, &token, "api", 1500).is_ok());
        issuer.verifier().set_keys(vec![issuer.key().public().clone()]);
        assert_eq!(user(&issuer, &token, "api", 1500), Err(TokenError::UnknownKey));
    }

    #[test]
    fn the_cache_is_bounded_and_keeps_what_is_used() {
        let (mut recent, claims) = (Recent::default(), claims("here"));
        let token = Arc::new(Verified { user: claims.user(), claims });
        recent.insert([255; 32], token.clone());
        for n in 0..3 * GENERATION_SIZE {
            let mut hash = [0; 32];
            hash[..size_of::<usize>()].copy_from_slice(&n.to_le_bytes());
            recent.insert(hash, token.clone());
            assert!(recent.get([255; 32]).is_some());
        }
        assert!(recent.young.len() + recent.old.len() <= 2 * GENERATION_SIZE);
    }
}
