//! The key that signs tokens, and the compact form of JSON Web Signatures.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::{AsDer, PublicKeyX509Der};
use aws_lc_rs::error::{KeyRejected, Unspecified};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::Claims;

/// The key cannot sign tokens.
#[derive(Debug, thiserror::Error)]
#[error("the service-account key cannot sign tokens; it must be a P-256, P-384 or RSA private key")]
pub struct KeyError;

impl From<Unspecified> for KeyError {
    fn from(_: Unspecified) -> Self {
        Self
    }
}

impl From<KeyRejected> for KeyError {
    fn from(_: KeyRejected) -> Self {
        Self
    }
}

struct Curve {
    name: &'static str,
    algorithm: &'static str,
    signing: &'static signature::EcdsaSigningAlgorithm,
    verifying: &'static signature::EcdsaVerificationAlgorithm,
}

static CURVES: [Curve; 2] = [
    Curve {
        name: "P-256",
        algorithm: "ES256",
        signing: &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
        verifying: &signature::ECDSA_P256_SHA256_FIXED,
    },
    Curve {
        name: "P-384",
        algorithm: "ES384",
        signing: &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
        verifying: &signature::ECDSA_P384_SHA384_FIXED,
    },
];

enum Pair {
    Elliptic(EcdsaKeyPair, &'static Curve),
    /// What a cluster that kubeadm made has.
    Rsa(RsaKeyPair),
}

/// A private key for service-account tokens.
pub struct SigningKey {
    pair: Pair,
    /// The `kid`: a hash of the public key.
    id: String,
}

impl SigningKey {
    /// Reads a P-256, P-384 or RSA key.
    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| KeyError)?;
        let der = key.secret_der();
        let on_curve = |curve: &'static Curve| {
            Some(Pair::Elliptic(EcdsaKeyPair::from_private_key_der(curve.signing, der).ok()?, curve))
        };
        let pair = match CURVES.iter().find_map(on_curve) {
            Some(pair) => pair,
            None => Pair::Rsa(RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der))?),
        };
        let public: PublicKeyX509Der<'_> = match &pair {
            Pair::Elliptic(pair, _) => pair.public_key().as_der()?,
            Pair::Rsa(pair) => pair.public_key().as_der()?,
        };
        Ok(Self { id: BASE64.encode(digest(&SHA256, public.as_ref())), pair })
    }

    /// The `alg` of its signatures.
    pub fn algorithm(&self) -> &'static str {
        match self.pair {
            Pair::Elliptic(_, curve) => curve.algorithm,
            Pair::Rsa(_) => "RS256",
        }
    }

    /// The public half, as a JSON Web Key.
    pub fn jwk(&self) -> Value {
        let mut jwk = match &self.pair {
            Pair::Elliptic(pair, curve) => {
                // An uncompressed point: a tag, then both coordinates.
                let point = &pair.public_key().as_ref()[1..];
                let (x, y) = point.split_at(point.len() / 2);
                json!({"kty": "EC", "crv": curve.name, "x": BASE64.encode(x), "y": BASE64.encode(y)})
            }
            Pair::Rsa(pair) => {
                let (n, e) = (pair.public_key().modulus(), pair.public_key().exponent());
                let [n, e] = [n, e].map(|number| BASE64.encode(number.big_endian_without_leading_zero()));
                json!({"kty": "RSA", "n": n, "e": e})
            }
        };
        for (member, value) in [("use", "sig"), ("kid", &self.id), ("alg", self.algorithm())] {
            jwk[member] = value.into();
        }
        jwk
    }

    /// A token that states `claims`.
    pub fn sign(&self, claims: &Claims) -> Result<String, KeyError> {
        let header = json!({"alg": self.algorithm(), "kid": self.id}).to_string();
        let payload = serde_json::to_vec(claims).expect("claims are strings and numbers");
        let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(payload));
        let signature = match &self.pair {
            Pair::Elliptic(pair, _) => BASE64.encode(pair.sign(&SystemRandom::new(), signed.as_bytes())?),
            Pair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut bytes)?;
                BASE64.encode(bytes)
            }
        };
        Ok(format!("{signed}.{signature}"))
    }

    /// The claims of a token that this key signed. The key decides the algorithm; the token's header has no say.
    pub(super) fn verify(&self, token: &str) -> Option<Claims> {
        let (signed, signature) = token.rsplit_once('.')?;
        let public = match &self.pair {
            Pair::Elliptic(pair, curve) => UnparsedPublicKey::new(curve.verifying, pair.public_key().as_ref()),
            Pair::Rsa(pair) => {
                UnparsedPublicKey::new(&signature::RSA_PKCS1_2048_8192_SHA256, pair.public_key().as_ref())
            }
        };
        public.verify(signed.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        serde_json::from_slice(&BASE64.decode(signed.split_once('.')?.1).ok()?).ok()
    }
}
