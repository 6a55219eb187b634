//! Which servers a client believes.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::{Endpoint, SetupError};

/// Read at the first handshake that needs them.
static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Who may vouch for a server.
#[derive(Clone, Debug)]
pub enum Trust {
    /// The machine's authorities, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    System,
    /// These PEM certificates and no others.
    Bundle(String),
    /// No certificate is checked.
    Anyone,
}

pub(super) fn client_config(endpoint: &Endpoint) -> Result<ClientConfig, SetupError> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier =
        Verifier { anchors: Anchors::new(&endpoint.trust)?, algorithms: provider.signature_verification_algorithms };
    let refused = |error| SetupError::Tls(format!("the client certificate or its key was refused: {error}"));
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(refused)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &endpoint.identity {
        None => builder.with_no_client_auth(),
        Some(own) => {
            let key = PrivateKeyDer::from_pem_slice(own.key.as_bytes());
            let key = key.map_err(|_| SetupError::Tls("the client key is not a PEM private key".into()))?;
            builder
                .with_client_auth_cert(certificates(&own.certificate, "client certificate")?, key)
                .map_err(refused)?
        }
    };
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

fn certificates(pem: &str, role: &str) -> Result<Vec<CertificateDer<'static>>, SetupError> {
    let parsed: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{feff}').as_bytes()).collect();
    let fault = || SetupError::Tls(format!("the {role} does not contain any valid PEM certificates"));
    parsed.ok().filter(|chain| !chain.is_empty()).ok_or_else(fault)
}

#[derive(Debug)]
enum Anchors {
    System,
    Bundle { roots: RootCertStore, members: Vec<CertificateDer<'static>> },
    Anyone,
}

impl Anchors {
    fn new(trust: &Trust) -> Result<Self, SetupError> {
        let pem = match trust {
            Trust::System => return Ok(Self::System),
            Trust::Anyone => return Ok(Self::Anyone),
            Trust::Bundle(pem) => pem,
        };
        let (mut roots, members) = (RootCertStore::empty(), certificates(pem, "certificate authority")?);
        for member in &members {
            let added = roots.add(member.clone());
            added.map_err(|error| SetupError::Tls(format!("the certificate authority was refused: {error}")))?;
        }
        Ok(Self::Bundle { roots, members })
    }
}

#[derive(Debug)]
struct Verifier {
    anchors: Anchors,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        let chains_to = |roots: &RootCertStore| {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, self.algorithms.all)
        };
        match &self.anchors {
            Anchors::Anyone => return Ok(ServerCertVerified::assertion()),
            // `openssl req -x509` makes a certificate that is its own authority. Go accepts that, and webpki does not.
            Anchors::Bundle { members, .. } if members.iter().any(|member| member[..] == leaf[..]) => {
                check_validity(leaf, now)?;
            }
            Anchors::Bundle { roots, .. } => chains_to(roots)?,
            Anchors::System => chains_to(&SYSTEM_ROOTS)?,
        }
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn check_validity(certificate: &[u8], now: UnixTime) -> Result<(), CertificateError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs().cast_signed() {
        now if now < parsed.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > parsed.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}
