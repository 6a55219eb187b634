//! A certificate authority and the certificates that it issues.

use std::fmt;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::signer::BACKDATE;
use crate::{PkiError, Signer};

pub(crate) const YEAR: Duration = Duration::from_hours(365 * 24);

/// A certificate with its private key, both as PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl fmt::Debug for Identity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Identity").field("certificate", &self.certificate).finish_non_exhaustive()
    }
}

/// Signs certificates. Keys are ECDSA P-256, which takes microseconds to make where RSA takes a tenth of a second.
pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// A new authority, valid for ten years.
    pub fn generate(common_name: &str) -> Result<Self, PkiError> {
        Self::self_signed(common_name, generate_key()?)
    }

    pub(crate) fn self_signed(common_name: &str, key: KeyPair) -> Result<Self, PkiError> {
        let mut params = template(Vec::new(), common_name, 10 * YEAR)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    pub(crate) fn from_parts(certificate: String, key: KeyPair) -> Result<Self, PkiError> {
        Ok(Self { issuer: Issuer::from_ca_cert_pem(&certificate, key)?, certificate })
    }

    /// The authority's own certificate, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Issues a certificate that authenticates as `user`, in `group` if there is one.
    pub fn issue_client(&self, user: &str, group: Option<&str>, lifetime: Duration) -> Result<Identity, PkiError> {
        self.signer()?.issue_client(user, group.as_slice(), lifetime)
    }

    /// What signs certificate requests in this authority's name.
    pub fn signer(&self) -> Result<Signer, PkiError> {
        Signer::new(&self.certificate, &self.issuer.key().serialize_pem())
    }

    /// Issues a year's serving certificate for `hosts`, each a DNS name or an IP address.
    pub fn issue_server(&self, common_name: &str, hosts: Vec<String>) -> Result<Identity, PkiError> {
        let mut params = template(hosts, common_name, YEAR)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        params.use_authority_key_identifier_extension = true;
        let key = generate_key()?;
        Ok(Identity { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
    }
}

/// The curve is named because the library's default is P-384, which makes every handshake slower.
pub(crate) fn generate_key() -> Result<KeyPair, PkiError> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

fn template(hosts: Vec<String>, common_name: &str, lifetime: Duration) -> Result<CertificateParams, PkiError> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages.push(KeyUsagePurpose::DigitalSignature);
    let now = SystemTime::now();
    params.not_before = (now - BACKDATE.unsigned_abs()).into();
    params.not_after = (now + lifetime).into();
    Ok(params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn issued_keys_are_p256() {
        let authority = Authority::generate("test").unwrap();
        let server = authority.issue_server("server", vec!["localhost".into()]).unwrap();
        for identity in [server, authority.issue_client("user", None, YEAR).unwrap()] {
            assert_eq!(KeyPair::from_pem(&identity.key).unwrap().algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
        }
    }
}
