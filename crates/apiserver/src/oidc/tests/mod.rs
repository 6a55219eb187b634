//! An issuer on loopback, and the tests that use it.

mod configuration;
mod tokens;
mod webhook;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair as RsaKeyPair, KeySize};
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::outbound::testing::{Remote, reply};

const DISCOVERY: &str = "/.well-known/openid-configuration";

pub struct TestIssuer {
    remote: Remote,
    /// By path.
    pages: Arc<Mutex<Value>>,
}

impl TestIssuer {
    pub async fn start() -> Self {
        let pages = Arc::new(Mutex::new(json!({})));
        let served = pages.clone();
        let remote = Remote::start(move |request| match &served.lock()[request.uri().path()] {
            Value::Null => reply(404, ""),
            Value::String(text) => reply(200, text),
            document => reply(200, document),
        })
        .await;
        pages.lock()[DISCOVERY] = json!({"issuer": remote.url, "jwks_uri": format!("{}/keys", remote.url)});
        Self { remote, pages }
    }

    pub fn publish(&self, signers: &[&Signer]) {
        self.pages.lock()["/keys"] = json!({"keys": signers.iter().map(|it| &it.jwk).collect::<Vec<_>>()});
    }

    /// An item of `jwt` for it.
    pub fn entry(&self) -> Value {
        json!({
            "issuer": {"url": self.remote.url, "certificateAuthority": self.remote.certificate, "audiences": ["cli"]},
            "claimMappings": {
                "username": {"claim": "sub", "prefix": "oidc:"},
                "groups": {"claim": "groups", "prefix": "team:"},
            },
        })
    }

    /// Those of a good token, with `changes`.
    pub fn claims(&self, changes: Value) -> Value {
        merged(json!({"iss": self.remote.url, "aud": "cli", "sub": "ann", "exp": now() + 600}), changes)
    }
}

enum PrivateKey {
    Rsa(Arc<RsaKeyPair>, &'static dyn signature::RsaEncoding),
    Elliptic(EcdsaKeyPair),
}

pub struct Signer {
    header: Value,
    jwk: Value,
    key: PrivateKey,
}

impl Signer {
    pub fn elliptic(algorithm: &str, id: &str) -> Self {
        let (curve, parameters) = match algorithm {
            "ES256" => ("P-256", &signature::ECDSA_P256_SHA256_FIXED_SIGNING),
            "ES384" => ("P-384", &signature::ECDSA_P384_SHA384_FIXED_SIGNING),
            _ => ("P-521", &signature::ECDSA_P521_SHA512_FIXED_SIGNING),
        };
        let key = EcdsaKeyPair::generate(parameters).unwrap();
        let point = &key.public_key().as_ref()[1..];
        let (x, y) = point.split_at(point.len() / 2);
        let jwk = json!({"kty": "EC", "kid": id, "crv": curve, "x": encode(x), "y": encode(y)});
        Self { header: json!({"alg": algorithm, "kid": id}), jwk, key: PrivateKey::Elliptic(key) }
    }

    /// One for each RSA algorithm, with the same key.
    fn rsa() -> [Self; 6] {
        let key = Arc::new(RsaKeyPair::generate(KeySize::Rsa2048).unwrap());
        let public = signature::RsaPublicKeyComponents::<Vec<u8>>::from(key.public_key());
        let jwk = json!({"kty": "RSA", "kid": "rsa", "n": encode(&public.n), "e": encode(&public.e)});
        let encodings: [(_, &'static dyn signature::RsaEncoding); 6] = [
            ("RS256", &signature::RSA_PKCS1_SHA256),
            ("RS384", &signature::RSA_PKCS1_SHA384),
            ("RS512", &signature::RSA_PKCS1_SHA512),
            ("PS256", &signature::RSA_PSS_SHA256),
            ("PS384", &signature::RSA_PSS_SHA384),
            ("PS512", &signature::RSA_PSS_SHA512),
        ];
        encodings.map(|(algorithm, encoding)| Self {
            header: json!({"alg": algorithm, "kid": "rsa"}),
            jwk: jwk.clone(),
            key: PrivateKey::Rsa(key.clone(), encoding),
        })
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_with(json!({}), claims)
    }

    fn sign_with(&self, header_changes: Value, claims: &Value) -> String {
        let header = merged(self.header.clone(), header_changes);
        let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let proof = match &self.key {
            PrivateKey::Elliptic(key) => encode(key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()),
            PrivateKey::Rsa(key, encoding) => {
                let mut proof = vec![0; key.public_modulus_len()];
                key.sign(*encoding, &SystemRandom::new(), signed.as_bytes(), &mut proof).unwrap();
                encode(proof)
            }
        };
        format!("{signed}.{proof}")
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn now() -> i64 {
    Timestamp::now().as_second()
}

/// As a JSON merge patch does it.
fn merged(mut target: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    if !target.is_object() {
        target = json!({});
    }
    for (key, change) in changes {
        let old = target.as_object_mut().unwrap().remove(&key).unwrap_or_default();
        if !change.is_null() {
            target[key] = merged(old, change);
        }
    }
    target
}

/// Replaces `file` in one step.
pub fn write_configuration(file: &Path, fields: Value) {
    let head = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AuthenticationConfiguration"});
    let draft = file.with_extension("draft");
    fs::write(&draft, keelson_schema::yaml::encode(&merged(head, fields))).unwrap();
    fs::rename(draft, file).unwrap();
}

fn start(settings: Settings) -> Result<External, ConfigError> {
    let context = Context {
        api_audiences: vec!["api".into()],
        service_account_issuers: vec!["https://kubernetes.default.svc".into()],
        stopping: CancellationToken::new(),
    };
    External::start(settings, context).map(Option::unwrap)
}

/// A server's authenticators, with the folder that holds their configuration.
fn start_with(entries: &[Value]) -> (External, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config");
    write_configuration(&file, json!({"jwt": entries}));
    let configuration = Some(Configuration::from_file(&file).unwrap());
    (start(Settings { configuration, webhook: None }).unwrap(), folder)
}

/// The user's name and groups, `nobody`, or why the token was refused.
async fn verdict(external: &External, token: &str) -> String {
    match external.authenticate(token, &["api".into()]).await {
        Ok(Some(Accepted { user, .. })) => format!("{} {:?}", user.name, user.groups),
        Ok(None) => "nobody".into(),
        Err(reason) => reason,
    }
}
