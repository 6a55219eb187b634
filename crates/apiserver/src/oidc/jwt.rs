//! A JSON Web Token in compact form, and the checks on it that need no key.

use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

/// How far an issuer's clock may be ahead of ours.
const LEEWAY_SECONDS: f64 = 60.0;

/// The ways in which a token may be signed. `none` and HMAC are not among them: a public key is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    RS256,
    RS384,
    RS512,
    PS256,
    PS384,
    PS512,
    ES256,
    ES384,
    ES512,
}

impl Algorithm {
    pub(super) const ALL: [Self; 9] = {
        use Algorithm::*;
        [RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, ES512]
    };
}

impl FromStr for Algorithm {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|known| format!("{known:?}") == name);
        found.ok_or_else(|| format!("unsupported signing alg; the choices are {:?}", Self::ALL))
    }
}

/// What a token must be, besides signed by its issuer.
pub struct Expectations {
    /// It must be for one of these.
    pub audiences: Vec<String>,
    pub algorithms: Vec<Algorithm>,
}

/// Nothing in it is true until its signature has been checked.
pub struct Jwt<'a> {
    header: Value,
    pub claims: Value,
    pub signed: &'a str,
    pub signature: Vec<u8>,
}

impl<'a> Jwt<'a> {
    /// `None` for some other kind of token.
    pub fn parse(token: &'a str) -> Option<Self> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let bytes = |part: &str| BASE64_URL_SAFE_NO_PAD.decode(part).ok();
        let object = |part: &str| serde_json::from_slice(&bytes(part)?).ok().filter(Value::is_object);
        Some(Self { header: object(header)?, claims: object(claims)?, signed, signature: bytes(signature)? })
    }

    pub fn issuer(&self) -> &str {
        match self.claims["iss"].as_str().unwrap_or_default() {
            // OpenID Connect makes this exception by name.
            "accounts.google.com" => "https://accounts.google.com",
            issuer => issuer,
        }
    }

    pub fn key_id(&self) -> Option<&str> {
        self.header["kid"].as_str().filter(|id| !id.is_empty())
    }

    /// In seconds since the epoch. A token without one has always expired.
    pub fn expiry(&self) -> f64 {
        seconds(&self.claims["exp"]).unwrap_or(0.0)
    }

    /// Checks the header, the audience and the times, and returns how the token claims to be signed.
    pub fn check(&self, expected: &Expectations, now: f64) -> Result<Algorithm, String> {
        let algorithm = self.header["alg"].as_str().and_then(|name| name.parse().ok());
        let Some(algorithm) = algorithm.filter(|it| expected.algorithms.contains(it)) else {
            return Err(format!("id token signed with unsupported algorithm, expected {:?}", expected.algorithms));
        };
        let audience = &self.claims["aud"];
        let audiences = audience.as_array().map_or(std::slice::from_ref(audience), Vec::as_slice);
        let start = &self.claims["nbf"];
        if !self.header["crit"].is_null() {
            Err("the token has a critical header extension".into())
        } else if !expected.audiences.iter().any(|wanted| audiences.iter().any(|audience| audience == wanted)) {
            Err(format!("expected audience in {:?}", expected.audiences))
        } else if self.expiry() <= now {
            Err("token is expired".into())
        } else if !start.is_null() && seconds(start).is_none_or(|start| start > now + LEEWAY_SECONDS) {
            Err("current time is before the nbf (not before) time".into())
        } else {
            Ok(algorithm)
        }
    }
}

/// Some issuers quote their times.
fn seconds(time: &Value) -> Option<f64> {
    time.as_f64().or_else(|| time.as_str()?.parse().ok()).filter(|seconds: &f64| seconds.is_finite())
}
