//! An issuer's public keys, as a JSON Web Key Set gives them.

use aws_lc_rs::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::Algorithm;
use super::jwt::Jwt;

/// The tag of an elliptic point that has both coordinates.
const UNCOMPRESSED: u8 = 4;

#[derive(Default)]
pub struct KeySet(Vec<(String, Key)>);

enum Key {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    /// Each curve goes with one algorithm.
    Elliptic(Algorithm, UnparsedPublicKey<Vec<u8>>),
}

impl KeySet {
    /// Leaves out keys of other kinds and for other uses. `None` if `json` is no key set at all.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let document: Value = serde_json::from_slice(json).ok()?;
        let for_signing = document["keys"].as_array()?.iter().filter(|jwk| matches!(jwk.str_at("use"), "" | "sig"));
        Some(Self(for_signing.filter_map(|jwk| Some((jwk.str_at("kid").to_owned(), Key::parse(jwk)?))).collect()))
    }

    /// Whether the key that `token` names has signed it. One that names none may be any key's.
    pub fn has_signed(&self, token: &Jwt<'_>, algorithm: Algorithm) -> bool {
        let mut candidates = self.0.iter().filter(|(id, _)| token.key_id().is_none_or(|wanted| wanted == id));
        candidates.any(|(_, key)| key.verifies(algorithm, token.signed.as_bytes(), &token.signature))
    }
}

impl Key {
    fn parse(jwk: &Value) -> Option<Self> {
        let number = |name: &str| {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(jwk[name].as_str()?.trim_end_matches('=')).ok()?;
            Some(bytes.into_iter().skip_while(|byte| *byte == 0).collect::<Vec<u8>>())
        };
        let (algorithm, curve, width) = match (jwk.str_at("kty"), jwk.str_at("crv")) {
            ("RSA", _) => return Some(Self::Rsa(RsaPublicKeyComponents { n: number("n")?, e: number("e")? })),
            ("EC", "P-256") => (Algorithm::ES256, &signature::ECDSA_P256_SHA256_FIXED, 32_usize),
            ("EC", "P-384") => (Algorithm::ES384, &signature::ECDSA_P384_SHA384_FIXED, 48),
            ("EC", "P-521") => (Algorithm::ES512, &signature::ECDSA_P521_SHA512_FIXED, 66),
            _ => return None,
        };
        let mut point = vec![UNCOMPRESSED];
        for coordinate in [number("x")?, number("y")?] {
            point.resize(point.len() + width.checked_sub(coordinate.len())?, 0);
            point.extend(coordinate);
        }
        Some(Self::Elliptic(algorithm, UnparsedPublicKey::new(curve, point)))
    }

    fn verifies(&self, algorithm: Algorithm, message: &[u8], proof: &[u8]) -> bool {
        let key = match self {
            Self::Elliptic(own, key) => return *own == algorithm && key.verify(message, proof).is_ok(),
            Self::Rsa(key) => key,
        };
        let parameters = match algorithm {
            Algorithm::RS256 => &signature::RSA_PKCS1_2048_8192_SHA256,
            Algorithm::RS384 => &signature::RSA_PKCS1_2048_8192_SHA384,
            Algorithm::RS512 => &signature::RSA_PKCS1_2048_8192_SHA512,
            Algorithm::PS256 => &signature::RSA_PSS_2048_8192_SHA256,
            Algorithm::PS384 => &signature::RSA_PSS_2048_8192_SHA384,
            Algorithm::PS512 => &signature::RSA_PSS_2048_8192_SHA512,
            Algorithm::ES256 | Algorithm::ES384 | Algorithm::ES512 => return false,
        };
        key.verify(parameters, message, proof).is_ok()
    }
}
