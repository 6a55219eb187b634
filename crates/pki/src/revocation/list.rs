//! Which certificates are revoked, as the data of a ConfigMap says.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;

use crate::tls::certificates;
use crate::{PkiError, serial};

/// The namespace of the ConfigMap that lists revocations.
pub const REVOCATIONS_NAMESPACE: &str = "kube-system";
/// Its name.
pub const REVOCATIONS_NAME: &str = "keelson-revoked-certificates";

/// What identifies a certificate, read without verifying it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issued {
    /// In hexadecimal.
    pub serial: String,
    pub common_name: String,
    pub issued_at: Timestamp,
    pub not_after: Timestamp,
}

impl Issued {
    /// Reads the first certificate of `pem`.
    pub fn from_pem(pem: &str) -> Result<Self, PkiError> {
        Self::from_der(&certificates(pem)?[0]).ok_or(PkiError::Pem("certificate"))
    }

    pub(crate) fn from_der(der: &[u8]) -> Option<Self> {
        let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
        let common_name = certificate.subject().iter_common_name().last().and_then(|name| name.as_str().ok());
        let [not_before, not_after] = [certificate.validity().not_before, certificate.validity().not_after]
            .map(|time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX));
        Some(Self {
            serial: serial::normalize(&serial::hex(certificate.raw_serial()))?,
            common_name: common_name.unwrap_or_default().to_owned(),
            issued_at: serial::issue_time(certificate.raw_serial(), not_before),
            not_after,
        })
    }
}

/// The ConfigMap's data. `serial.HEX` revokes one certificate, and `user.SHA256` those issued to a user up to a time.
/// Each value is the time of revocation and, after a space, the user if known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RevocationList(pub BTreeMap<String, String>);

impl RevocationList {
    /// Revokes the certificate with this hexadecimal serial number. `user` is only a note.
    pub fn add_serial(&mut self, serial: &str, user: &str, now: Timestamp) -> Result<(), PkiError> {
        let serial = serial::normalize(serial).ok_or_else(|| PkiError::Serial(serial.to_owned()))?;
        self.0.insert(serial_key(&serial), format!("{now:.3} {user}").trim_end().to_owned());
        Ok(())
    }

    /// Revokes every certificate that `user` has been given so far.
    pub fn add_user(&mut self, user: &str, now: Timestamp) {
        self.0.insert(user_key(user), format!("{now:.3} {user}"));
    }

    /// Whether `certificate` is revoked.
    pub fn covers(&self, certificate: &Issued) -> bool {
        // An entry whose time cannot be read must not let anyone back in.
        let time =
            |entry: &String| entry.split(' ').next().and_then(|time| time.parse().ok()).unwrap_or(Timestamp::MAX);
        self.0.contains_key(&serial_key(&certificate.serial))
            || self.0.get(&user_key(&certificate.common_name)).is_some_and(|it| certificate.issued_at <= time(it))
    }
}

fn serial_key(serial: &str) -> String {
    format!("serial.{serial}")
}

/// User names hold characters that a ConfigMap's keys cannot.
fn user_key(user: &str) -> String {
    format!("user.{}", serial::hex(digest(&SHA256, user.as_bytes()).as_ref()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Authority;

    fn issue(user: &str) -> Issued {
        let identity = Authority::generate("test").unwrap().issue_client(user, None, Duration::from_hours(1)).unwrap();
        Issued::from_pem(&identity.certificate).unwrap()
    }

    #[test]
    fn a_serial_is_known_in_any_spelling() {
        let certificate = Issued { serial: "a0b".to_owned(), ..issue("jane") };
        for spelling in ["a0b", "0A0B", "00:0a:0b", "0xA0B", "serial=0A0B\n"] {
            let mut list = RevocationList::default();
            list.add_serial(spelling, "", Timestamp::now()).unwrap();
            assert!(list.covers(&certificate) && !list.covers(&issue("jane")), "{spelling}");
        }
        for rubbish in ["", "jane", "0x"] {
            assert!(RevocationList::default().add_serial(rubbish, "", Timestamp::now()).is_err(), "{rubbish}");
        }
    }

    #[test]
    fn revoking_a_user_spares_later_certificates_to_the_millisecond() {
        let certificate = issue("jane doe");
        let covered_at = |user, time| {
            let mut list = RevocationList::default();
            list.add_user(user, time);
            list.covers(&certificate)
        };
        assert!(covered_at("jane doe", certificate.issued_at));
        assert!(!covered_at("jane doe", certificate.issued_at - Duration::from_millis(1)));
        assert!(!covered_at("jane", certificate.issued_at));
        assert!(RevocationList([(user_key("jane doe"), "soon".to_owned())].into()).covers(&certificate));
    }
}
