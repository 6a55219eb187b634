//! Checks the PEM documents in a CertificateSigningRequest, which arrive in base64.

use aws_lc_rs::signature::{self as sig, UnparsedPublicKey, VerificationAlgorithm};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;

struct Block {
    label: String,
    has_headers: bool,
    der: Vec<u8>,
}

/// The well-formed blocks of a document. Like Go, this skips whatever else is there.
fn blocks(document: &str) -> Vec<Block> {
    let text = format!("\n{}", String::from_utf8_lossy(&STANDARD.decode(document).unwrap_or_default()));
    let read = |block: &str| {
        let (opening, rest) = block.split_once('\n')?;
        let label = opening.trim_end().strip_suffix("-----")?;
        let (body, _) = rest.split_once(&format!("-----END {label}-----"))?;
        let data = body.lines().skip_while(|line| line.contains(':')).flat_map(str::split_ascii_whitespace);
        let der = STANDARD.decode(data.collect::<String>()).ok()?;
        Some(Block { label: label.to_owned(), has_headers: body.contains(':'), der })
    };
    text.split("\n-----BEGIN ").skip(1).filter_map(read).collect()
}

/// Checks that the document begins with a PKCS #10 request, signed by the key that it holds.
pub fn check_request(document: &str) -> Result<(), String> {
    let block = blocks(document).into_iter().next().filter(|block| block.label == "CERTIFICATE REQUEST");
    let block = block.ok_or("PEM block type must be CERTIFICATE REQUEST")?;
    let (rest, request) =
        X509CertificationRequest::from_der(&block.der).map_err(|error| format!("x509: malformed request: {error}"))?;
    if !rest.is_empty() {
        return Err("x509: trailing data after the request".to_owned());
    }
    let (info, signature) = (&request.certification_request_info, &request.signature_value.data);
    let algorithm = request.signature_algorithm.algorithm.to_id_string();
    let candidates =
        algorithms(&algorithm).ok_or_else(|| format!("x509: unsupported signature algorithm {algorithm}"))?;
    let key = &info.subject_pki.subject_public_key.data;
    let verified = candidates.into_iter().any(|it| UnparsedPublicKey::new(it, key).verify(info.raw, signature).is_ok());
    if verified { Ok(()) } else { Err("x509: signature verification failure".to_owned()) }
}

/// What a signature with this identifier may be. The key's curve or the padding's hash decides among them.
fn algorithms(identifier: &str) -> Option<Vec<&'static dyn VerificationAlgorithm>> {
    #[rustfmt::skip]
    let candidates: Vec<&'static dyn VerificationAlgorithm> = match identifier {
        "1.2.840.113549.1.1.5"  => vec![&sig::RSA_PKCS1_1024_8192_SHA1_FOR_LEGACY_USE_ONLY],
        "1.2.840.113549.1.1.10" => vec![&sig::RSA_PSS_2048_8192_SHA256, &sig::RSA_PSS_2048_8192_SHA384, &sig::RSA_PSS_2048_8192_SHA512],
        "1.2.840.113549.1.1.11" => vec![&sig::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY],
        "1.2.840.113549.1.1.12" => vec![&sig::RSA_PKCS1_2048_8192_SHA384],
        "1.2.840.113549.1.1.13" => vec![&sig::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY],
        "1.2.840.10045.4.3.2"   => vec![&sig::ECDSA_P256_SHA256_ASN1, &sig::ECDSA_P384_SHA256_ASN1, &sig::ECDSA_P521_SHA256_ASN1],
        "1.2.840.10045.4.3.3"   => vec![&sig::ECDSA_P256_SHA384_ASN1, &sig::ECDSA_P384_SHA384_ASN1, &sig::ECDSA_P521_SHA384_ASN1],
        "1.2.840.10045.4.3.4"   => vec![&sig::ECDSA_P256_SHA512_ASN1, &sig::ECDSA_P384_SHA512_ASN1, &sig::ECDSA_P521_SHA512_ASN1],
        "1.3.101.112"           => vec![&sig::ED25519],
        _ => return None,
    };
    Some(candidates)
}

/// Checks that the document holds certificates and nothing else.
pub fn check_certificates(document: &str) -> Result<(), String> {
    let blocks = blocks(document);
    for Block { label, has_headers, der } in &blocks {
        if label != "CERTIFICATE" {
            return Err(format!("only CERTIFICATE PEM blocks are allowed, found {label:?}"));
        }
        if *has_headers {
            return Err("no PEM block headers are permitted".to_owned());
        }
        let mut rest = der.as_slice();
        while rest.len() == der.len() || !rest.is_empty() {
            (rest, _) = x509_parser::parse_x509_certificate(rest)
                .map_err(|error| format!("x509: malformed certificate: {error}"))?;
        }
    }
    if blocks.is_empty() { Err("must contain at least one CERTIFICATE PEM block".to_owned()) } else { Ok(()) }
}
