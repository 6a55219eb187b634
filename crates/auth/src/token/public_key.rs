//! The keys that verify tokens.

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey, VerificationAlgorithm};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use rustls::pki_types::pem::{PemObject, SectionKind};
use serde_json::{Value, json};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate};
use x509_parser::public_key::PublicKey as Parsed;

use super::key::{CURVES, SigningKey};

/// The key cannot verify tokens.
#[derive(Debug, thiserror::Error)]
#[error("it must hold P-256, P-384 or P-521 keys, or RSA keys of 2048 to 8192 bits")]
pub struct PublicKeyError;

/// A public key for service-account tokens.
#[derive(Clone, Debug)]
pub struct PublicKey {
    /// The `kid`. By default a hash of the key.
    pub id: String,
    /// Whether issuer discovery lists it.
    pub is_published: bool,
    algorithm: &'static str,
    verifying: &'static dyn VerificationAlgorithm,
    bytes: Vec<u8>,
    /// The members of its JSON Web Key that depend on its type.
    numbers: Value,
}

impl PartialEq for PublicKey {
    fn eq(&self, other: &Self) -> bool {
        (&self.id, self.is_published, &self.bytes) == (&other.id, other.is_published, &other.bytes)
    }
}

impl PublicKey {
    /// Reads a DER SubjectPublicKeyInfo.
    pub fn from_der(der: &[u8]) -> Result<Self, PublicKeyError> {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).map_err(|_| PublicKeyError)?;
        let bytes = info.subject_public_key.data.to_vec();
        let (algorithm, verifying, numbers): (_, &'static dyn VerificationAlgorithm, _) = match info.parsed() {
            Ok(Parsed::RSA(key)) => {
                let [n, e] = [key.modulus, key.exponent].map(without_leading_zeros);
                if !(256..=1024).contains(&n.len()) {
                    return Err(PublicKeyError);
                }
                let numbers = json!({"kty": "RSA", "n": BASE64.encode(n), "e": BASE64.encode(e)});
                ("RS256", &RSA_PKCS1_2048_8192_SHA256, numbers)
            }
            Ok(Parsed::EC(_)) => {
                // An uncompressed point: a tag, then both coordinates.
                let curve =
                    CURVES.iter().find(|it| bytes.len() == 1 + 2 * it.coordinate_bytes).ok_or(PublicKeyError)?;
                let (x, y) = bytes[1..].split_at(curve.coordinate_bytes);
                let numbers = json!({"kty": "EC", "crv": curve.name, "x": BASE64.encode(x), "y": BASE64.encode(y)});
                (curve.algorithm, curve.verifying, numbers)
            }
            _ => return Err(PublicKeyError),
        };
        UnparsedPublicKey::new(verifying, &bytes).parse().map_err(|_| PublicKeyError)?;
        Ok(Self { id: BASE64.encode(digest(&SHA256, der)), is_published: true, algorithm, verifying, bytes, numbers })
    }

    /// Reads every public key, private key and certificate in `pem`. There must be one at least.
    pub fn all_from_pem(pem: &str) -> Result<Vec<Self>, PublicKeyError> {
        let read = |section: Result<(SectionKind, Vec<u8>), _>| match section.map_err(|_| PublicKeyError)? {
            (SectionKind::PublicKey, der) => Self::from_der(&der),
            (SectionKind::Certificate, der) => {
                Self::from_der(X509Certificate::from_der(&der).map_err(|_| PublicKeyError)?.1.public_key().raw)
            }
            (_, der) => Ok(SigningKey::from_der(&der).map_err(|_| PublicKeyError)?.public().clone()),
        };
        let keys = <(SectionKind, Vec<u8>)>::pem_slice_iter(pem.as_bytes()).map(read).collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() { Err(PublicKeyError) } else { Ok(keys) }
    }

    /// The `alg` of its signatures.
    pub fn algorithm(&self) -> &'static str {
        self.algorithm
    }

    /// The key as a JSON Web Key.
    pub fn jwk(&self) -> Value {
        let mut jwk = self.numbers.clone();
        for (member, value) in [("use", "sig"), ("kid", &self.id), ("alg", self.algorithm)] {
            jwk[member] = value.into();
        }
        jwk
    }

    /// Whether this key signed `token`. The key decides the algorithm; the token's header has no say.
    pub fn signed(&self, token: &str) -> bool {
        let Some((signed, signature)) = token.rsplit_once('.') else { return false };
        let key = UnparsedPublicKey::new(self.verifying, &self.bytes);
        BASE64.decode(signature).is_ok_and(|signature| key.verify(signed.as_bytes(), &signature).is_ok())
    }
}

fn without_leading_zeros(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|byte| **byte == 0).count()..]
}
