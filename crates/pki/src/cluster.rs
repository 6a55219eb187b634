//! The keys of one cluster, kept in a folder under kubeadm's names.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

use rcgen::KeyPair;
use rustls::sign::CertifiedKey;

use crate::authority::YEAR;
use crate::files::read_if_present;
use crate::tls::{certificates, private_key, provider};
use crate::{Authority, ClientVerifier, Kubeconfig, PkiError, write_private};

const TOKEN_KEY: &str = "sa.key";
const RETIRED_TOKEN_KEYS: &str = "sa-retired.pub";

/// The certificate authority and the service-account signing key.
pub struct ClusterPki {
    pub authority: Authority,
    /// PKCS#8 PEM.
    pub service_account_key: String,
    /// The PEM public keys that signed tokens before it, or nothing.
    pub retired_service_account_keys: String,
}

impl ClusterPki {
    /// Loads the keys in `folder`, creating those that it has never had. A damaged file is never replaced.
    pub fn open(folder: &Path) -> Result<Self, PkiError> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        created.map_err(|source| PkiError::Write { file: folder.to_owned(), source })?;
        let service_account_key = open_key(&folder.join(TOKEN_KEY))?.serialize_pem();
        let retired_service_account_keys = read_if_present(&folder.join(RETIRED_TOKEN_KEYS))?.unwrap_or_default();
        Ok(Self {
            authority: open_authority(folder, "ca", "kubernetes")?,
            service_account_key,
            retired_service_account_keys,
        })
    }

    /// Loads or creates the authority behind the API server's certificate towards extension servers. Whoever has a
    /// certificate from it can speak for any user there, so it must not be the one that signs users' certificates.
    pub fn open_front_proxy_authority(folder: &Path) -> Result<Authority, PkiError> {
        open_authority(folder, "front-proxy-ca", "front-proxy-ca")
    }

    /// Replaces the service-account key in `folder`, keeping its public half so that its tokens stay valid.
    pub fn rotate_token_key(folder: &Path) -> Result<(), PkiError> {
        let (key_file, retired_file) = (folder.join(TOKEN_KEY), folder.join(RETIRED_TOKEN_KEYS));
        let (retired, public) =
            (read_if_present(&retired_file)?.unwrap_or_default(), open_key(&key_file)?.public_key_pem());
        // First, so that a crash in between loses nothing.
        if !retired.contains(&public) {
            write_private(&retired_file, (retired + &public).as_bytes())?;
        }
        write_private(&key_file, crate::authority::generate_key()?.serialize_pem().as_bytes())
    }

    /// Drops the retired service-account keys in `folder`, and with them every token that they signed.
    pub fn forget_retired_token_keys(folder: &Path) -> Result<(), PkiError> {
        write_private(&folder.join(RETIRED_TOKEN_KEYS), b"")
    }

    /// Makes `file` an administrator's kubeconfig for `server`. One that will do for another half year is left as it
    /// is, since people keep their current namespace in it.
    pub fn ensure_admin_kubeconfig(&self, file: &Path, server: &str) -> Result<(), PkiError> {
        if Kubeconfig::load(file).is_ok_and(|existing| self.is_current(&existing, server)) {
            return Ok(());
        }
        self.write_admin_kubeconfig(file, server)
    }

    /// Makes `file` an administrator's kubeconfig for `server`, with a new certificate.
    pub fn write_admin_kubeconfig(&self, file: &Path, server: &str) -> Result<(), PkiError> {
        let user = "kubernetes-admin";
        let identity = self.authority.issue_client(user, Some("system:masters"), YEAR)?;
        write_private(file, Kubeconfig::render(server, self.authority.certificate(), user, &identity).as_bytes())
    }

    fn is_current(&self, config: &Kubeconfig, server: &str) -> bool {
        let subject = || {
            let chain = certificates(&config.identity().ok()??.certificate).ok()?;
            ClientVerifier::new(self.authority.certificate()).ok()?.verify(&chain).ok()
        };
        config.current().is_ok_and(|credentials| credentials.server == server)
            && subject().is_some_and(|subject| subject.not_after > SystemTime::now() + YEAR / 2)
    }
}

fn open_key(file: &Path) -> Result<KeyPair, PkiError> {
    if let Some(pem) = read_if_present(file)? {
        return KeyPair::from_pem(&pem).map_err(|_| damaged(file, "is not a private key"));
    }
    let key = crate::authority::generate_key()?;
    write_private(file, key.serialize_pem().as_bytes())?;
    Ok(key)
}

fn open_authority(folder: &Path, stem: &str, common_name: &str) -> Result<Authority, PkiError> {
    let (certificate_file, key_file) = (folder.join(format!("{stem}.crt")), folder.join(format!("{stem}.key")));
    // The key is written first, so a key without a certificate is a first start that was cut short.
    let Some(certificate) = read_if_present(&certificate_file)? else {
        let authority = Authority::self_signed(common_name, open_key(&key_file)?)?;
        write_private(&certificate_file, authority.certificate().as_bytes())?;
        return Ok(authority);
    };
    if !key_file.exists() {
        return Err(damaged(&key_file, "is missing"));
    }
    let key = open_key(&key_file)?;
    let chain = certificates(&certificate).map_err(|_| damaged(&certificate_file, "is not a certificate"))?;
    let foreign = if stem == "ca" { "does not belong to ca.key" } else { "does not belong to the key beside it" };
    CertifiedKey::from_der(chain, private_key(&key.serialize_pem())?, &provider())
        .map_err(|_| damaged(&certificate_file, foreign))?;
    Authority::from_parts(certificate, key).map_err(|_| damaged(&certificate_file, "is not a certificate"))
}

fn damaged(file: &Path, fault: &'static str) -> PkiError {
    PkiError::Damaged { file: file.to_owned(), fault }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn keys_are_private_and_survive_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let first = ClusterPki::open(folder.path()).unwrap();
        let second = ClusterPki::open(folder.path()).unwrap();
        assert_eq!(first.authority.certificate(), second.authority.certificate());
        assert_eq!(first.service_account_key, second.service_account_key);
        for name in ["ca.key", "sa.key"] {
            assert_eq!(fs::metadata(folder.path().join(name)).unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        }
    }

    #[test]
    fn a_rotated_token_key_is_kept_until_it_is_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let open = || ClusterPki::open(folder.path()).unwrap();
        let old = open().service_account_key;
        ClusterPki::rotate_token_key(folder.path()).unwrap();
        assert_ne!(open().service_account_key, old);
        assert_eq!(open().retired_service_account_keys, KeyPair::from_pem(&old).unwrap().public_key_pem());
        ClusterPki::forget_retired_token_keys(folder.path()).unwrap();
        assert_eq!(open().retired_service_account_keys, "");
    }

    #[test]
    fn damage_is_named_and_left_in_place() {
        let foreign = Authority::generate("other").unwrap();
        let cases = [
            ("ca.key", "rubbish", "ca.key is not a private key"),
            ("sa.key", "", "sa.key is not a private key"),
            ("ca.crt", "rubbish", "ca.crt is not a certificate"),
            ("ca.crt", foreign.certificate(), "ca.crt does not belong to ca.key"),
        ];
        for (name, content, complaint) in cases {
            let folder = tempfile::tempdir().unwrap();
            ClusterPki::open(folder.path()).unwrap();
            fs::write(folder.path().join(name), content).unwrap();
            let message = ClusterPki::open(folder.path()).err().unwrap().to_string();
            assert!(message.contains(complaint), "{message}");
            assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), content);
        }
    }

    #[test]
    fn the_admin_kubeconfig_is_rewritten_only_when_it_no_longer_fits() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("admin.conf");
        let ensure = |keys: &str, server: &str| {
            ClusterPki::open(&folder.path().join(keys)).unwrap().ensure_admin_kubeconfig(&file, server).unwrap();
            fs::read_to_string(&file).unwrap()
        };
        let first = ensure("a", "https://127.0.0.1:1");
        assert_eq!(ensure("a", "https://127.0.0.1:1"), first);
        let moved = ensure("a", "https://127.0.0.1:2");
        assert!(moved.contains("https://127.0.0.1:2"));
        assert_ne!(ensure("b", "https://127.0.0.1:2"), moved, "a new authority needs a new certificate");
    }
}
