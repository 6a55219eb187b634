//! What a PKCS #10 certificate request asks for.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::der_parser::asn1_rs::{Any, Tag};
use x509_parser::extensions::{GeneralName, ParsedExtension};
use x509_parser::prelude::FromDer;
use x509_parser::x509::X509Name;

use crate::PkiError;

/// The attributes of a subject, as the last number of their identifier 2.5.4.N.
pub(crate) const COMMON_NAME: u8 = 3;
pub(crate) const ORGANIZATION: u8 = 10;
/// Country, province, locality, street, postal code, organization and unit. As upstream, a certificate gets no others
/// but the common name and serial number, so that a requester cannot claim a uid.
const REPEATABLE: [u8; 7] = [6, 8, 7, 9, 17, ORGANIZATION, 11];
const SINGLE: [u8; 2] = [COMMON_NAME, 5];

/// A subject alternative name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum AltName {
    Dns(String),
    Email(String),
    /// Four or sixteen bytes.
    Ip(Vec<u8>),
    Uri(String),
}

/// The parts of a request that reach a certificate. Certificates are written from these, never from the request's own
/// bytes, so what was checked is what gets signed.
#[derive(Debug, Clone)]
pub struct CertificateRequest {
    pub(crate) subject: Vec<(u8, String)>,
    /// A whole SubjectPublicKeyInfo.
    pub(crate) public_key: Vec<u8>,
    pub alt_names: Vec<AltName>,
}

impl CertificateRequest {
    /// Reads the `spec.request` of a CertificateSigningRequest, whose signature the API server has checked.
    pub fn from_base64(encoded: &str) -> Result<Self, PkiError> {
        let malformed = || PkiError::Pem("certificate request");
        let pem = BASE64_STANDARD.decode(encoded).map_err(|_| malformed())?;
        let der = CertificateSigningRequestDer::from_pem_slice(&pem).map_err(|_| malformed())?;
        let (_, request) = X509CertificationRequest::from_der(&der).map_err(|_| malformed())?;
        let mut alt_names = Vec::new();
        for extension in request.requested_extensions().into_iter().flatten() {
            let ParsedExtension::SubjectAlternativeName(names) = extension else { continue };
            for name in &names.general_names {
                alt_names.push(match name {
                    GeneralName::DNSName(name) => AltName::Dns((*name).to_owned()),
                    GeneralName::RFC822Name(name) => AltName::Email((*name).to_owned()),
                    GeneralName::URI(name) => AltName::Uri((*name).to_owned()),
                    GeneralName::IPAddress(bytes) if matches!(bytes.len(), 4 | 16) => AltName::Ip(bytes.to_vec()),
                    GeneralName::IPAddress(_) | GeneralName::Invalid(..) => return Err(malformed()),
                    _ => continue,
                });
            }
        }
        let info = &request.certification_request_info;
        let subject = read_subject(&info.subject).ok_or_else(malformed)?;
        Ok(Self { subject, public_key: info.subject_pki.raw.to_vec(), alt_names })
    }

    /// The user that the certificate would name, or `""`.
    pub fn common_name(&self) -> &str {
        self.attributes(COMMON_NAME).next().unwrap_or_default()
    }

    /// Its groups.
    pub fn organizations(&self) -> impl Iterator<Item = &str> {
        self.attributes(ORGANIZATION)
    }

    fn attributes(&self, wanted: u8) -> impl Iterator<Item = &str> {
        self.subject.iter().filter(move |(kind, _)| *kind == wanted).map(|(_, text)| text.as_str())
    }
}

fn read_subject(name: &X509Name<'_>) -> Option<Vec<(u8, String)>> {
    let of_kind = |kind: u8| name.iter_attributes().filter(move |it| it.attr_type().as_bytes() == [0x55, 0x04, kind]);
    let repeatable = REPEATABLE.into_iter().flat_map(|kind| of_kind(kind).map(move |attribute| (kind, attribute)));
    let single = SINGLE.into_iter().filter_map(|kind| Some((kind, of_kind(kind).last()?)));
    repeatable.chain(single).map(|(kind, attribute)| Some((kind, read_text(attribute.attr_value())?))).collect()
}

fn read_text(value: &Any<'_>) -> Option<String> {
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::NumericString => {
            String::from_utf8(value.data.to_vec()).ok()
        }
        Tag::T61String => Some(value.data.iter().copied().map(char::from).collect()),
        Tag::BmpString => match value.data.as_chunks() {
            (pairs, []) => char::decode_utf16(pairs.iter().copied().map(u16::from_be_bytes)).map(Result::ok).collect(),
            _ => None,
        },
        _ => None,
    }
}
