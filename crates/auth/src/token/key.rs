//! The key that signs tokens, and the compact form of JSON Web Signatures.

use std::fmt;

use aws_lc_rs::encoding::{AsDer, PublicKeyX509Der};
use aws_lc_rs::error::{KeyRejected, Unspecified};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, KeyPair, RsaKeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::Serialize;
use serde_json::{Value, json};

use super::PublicKey;

/// The key cannot sign tokens.
#[derive(Debug, thiserror::Error)]
#[error("the service-account key cannot sign tokens; it must be a P-256, P-384, P-521 or RSA private key")]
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

pub(super) struct Curve {
    pub name: &'static str,
    pub algorithm: &'static str,
    pub coordinate_bytes: usize,
    signing: &'static signature::EcdsaSigningAlgorithm,
    pub verifying: &'static signature::EcdsaVerificationAlgorithm,
}

pub(super) static CURVES: [Curve; 3] = [
    Curve {
        name: "P-256",
        algorithm: "ES256",
        coordinate_bytes: 32,
        signing: &signature::ECDSA_P256_SHA256_FIXED_SIGNING,
        verifying: &signature::ECDSA_P256_SHA256_FIXED,
    },
    Curve {
        name: "P-384",
        algorithm: "ES384",
        coordinate_bytes: 48,
        signing: &signature::ECDSA_P384_SHA384_FIXED_SIGNING,
        verifying: &signature::ECDSA_P384_SHA384_FIXED,
    },
    Curve {
        name: "P-521",
        algorithm: "ES512",
        coordinate_bytes: 66,
        signing: &signature::ECDSA_P521_SHA512_FIXED_SIGNING,
        verifying: &signature::ECDSA_P521_SHA512_FIXED,
    },
];

enum Pair {
    Elliptic(EcdsaKeyPair),
    /// What a cluster that kubeadm made has.
    Rsa(RsaKeyPair),
}

/// A private key for service-account tokens.
pub struct SigningKey {
    pair: Pair,
    public: PublicKey,
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SigningKey({})", self.public.id)
    }
}

impl SigningKey {
    /// Reads a P-256, P-384, P-521 or RSA key.
    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        Self::from_der(PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(|_| KeyError)?.secret_der())
    }

    pub(super) fn from_der(der: &[u8]) -> Result<Self, KeyError> {
        let pair = match CURVES.iter().find_map(|curve| EcdsaKeyPair::from_private_key_der(curve.signing, der).ok()) {
            Some(pair) => Pair::Elliptic(pair),
            None => Pair::Rsa(RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der))?),
        };
        let public: PublicKeyX509Der<'_> = match &pair {
            Pair::Elliptic(pair) => pair.public_key().as_der()?,
            Pair::Rsa(pair) => pair.public_key().as_der()?,
        };
        Ok(Self { public: PublicKey::from_der(public.as_ref()).map_err(|_| KeyError)?, pair })
    }

    /// The public half.
    pub fn public(&self) -> &PublicKey {
        &self.public
    }

    /// The `alg` of its signatures.
    pub fn algorithm(&self) -> &'static str {
        self.public.algorithm()
    }

    /// The public half, as a JSON Web Key.
    pub fn jwk(&self) -> Value {
        self.public.jwk()
    }

    /// A token that states `claims`.
    pub fn sign(&self, claims: &impl Serialize) -> Result<String, KeyError> {
        let header = json!({"alg": self.algorithm(), "kid": self.public.id}).to_string();
        let payload = serde_json::to_vec(claims).expect("claims are strings and numbers");
        let signed = format!("{}.{}", BASE64.encode(header), BASE64.encode(payload));
        let signature = match &self.pair {
            Pair::Elliptic(pair) => BASE64.encode(pair.sign(&SystemRandom::new(), signed.as_bytes())?),
            Pair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut bytes)?;
                BASE64.encode(bytes)
            }
        };
        Ok(format!("{signed}.{signature}"))
    }
}
