//! The user behind a verified X.509 client certificate.

use std::collections::BTreeMap;
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_pki::Subject;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{Identity, UserInfo};

/// The attribute of a subject that holds the user's uid.
const UID_ATTRIBUTE: &str = "1.3.6.1.4.1.57683.2";

/// The user that a client certificate names: the common name, with the organizations as groups.
#[derive(Clone, Debug)]
pub struct ClientCertificate {
    user: UserInfo,
    not_after: SystemTime,
}

impl ClientCertificate {
    /// Takes the verified subject of the certificate `der`. `None` if it names nobody.
    pub fn new(subject: Subject, der: &[u8]) -> Option<Self> {
        Self::named(subject, String::new(), der)
    }

    /// As [`new`](Self::new), with the uid in the subject. `None` also if that is empty or given twice.
    pub fn with_uid(subject: Subject, der: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(der).ok()?;
        let attributes = certificate.subject().iter_attributes();
        let uids: Vec<_> = attributes.filter(|it| it.attr_type().to_id_string() == UID_ATTRIBUTE).collect();
        let uid = match uids[..] {
            [] => "",
            [uid] => uid.as_str().ok().filter(|uid| !uid.is_empty())?,
            _ => return None,
        };
        Self::named(subject, uid.to_owned(), der)
    }

    fn named(subject: Subject, uid: String, der: &[u8]) -> Option<Self> {
        let Subject { common_name: name, organizations: groups, not_after, .. } = subject;
        if name.is_empty() {
            return None;
        }
        let fingerprint: String = digest(&SHA256, der).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let credential =
            ("authentication.kubernetes.io/credential-id".into(), vec![format!("X509SHA256={fingerprint}")]);
        let identity = Identity { name, uid, groups, extra: BTreeMap::from([credential]) };
        Some(Self { user: UserInfo::authenticated(identity), not_after })
    }

    /// The user, unless the certificate has expired. A connection can outlive its certificate.
    pub fn user_at(&self, now: SystemTime) -> Option<&UserInfo> {
        (now <= self.not_after).then_some(&self.user)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    fn certificate(name: &str) -> Option<ClientCertificate> {
        let subject = Subject { common_name: name.into(), organizations: vec!["ops".into()], not_after: UNIX_EPOCH };
        ClientCertificate::new(subject, b"")
    }

    #[test]
    fn the_subject_names_the_user_until_expiry() {
        let certificate = certificate("ada").unwrap();
        let user = certificate.user_at(UNIX_EPOCH).unwrap();
        assert_eq!((user.name.as_str(), user.groups.join(" ").as_str()), ("ada", "ops system:authenticated"));
        assert!(certificate.user_at(UNIX_EPOCH + Duration::from_secs(1)).is_none());
    }

    #[test]
    fn a_certificate_without_a_common_name_is_nobody() {
        assert!(certificate("").is_none());
    }
}
