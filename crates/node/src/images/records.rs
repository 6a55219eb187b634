//! Which images the node pulled, and who has shown a right to them.
//!
//! Without these, any pod could run a private image that another pod had brought onto the node.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_runtime::{Image, Reference, RegistryAuth};
use serde::{Deserialize, Serialize};

use super::keyring::Login;

/// Bounds a record where short-lived credentials each pull once.
const MAX_PROOFS: usize = 100;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Records {
    /// By image id, and then by repository.
    pulled: BTreeMap<String, BTreeMap<String, Access>>,
    /// The image of each pull with credentials that is under way. One that lands before its record is not open to all.
    pub intents: Vec<String>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Access {
    /// A pull without credentials succeeded.
    public: bool,
    /// Oldest first.
    proofs: Vec<Proof>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Proof {
    secret_uid: String,
    credentials_hash: String,
}

impl Proof {
    fn of(login: &Login) -> Self {
        let credentials = match &login.auth {
            RegistryAuth::Basic { username, password } => format!("basic\0{username}\0{password}"),
            RegistryAuth::Token(token) => format!("token\0{token}"),
        };
        let credentials_hash = STANDARD.encode(digest(&SHA256, credentials.as_bytes()));
        Self { secret_uid: login.secret_uid.clone(), credentials_hash }
    }
}

impl Access {
    /// The same Secret counts after its password has changed, and the same password in another Secret.
    fn admits(&self, login: &Login) -> bool {
        let shown = Proof::of(login);
        self.proofs
            .iter()
            .any(|known| known.secret_uid == shown.secret_uid || known.credentials_hash == shown.credentials_hash)
    }
}

/// `REGISTRY/PATH` of an image's name.
pub fn repository(name: &str) -> String {
    Reference::parse(name).map_or_else(|_| name.to_owned(), |name| format!("{}/{}", name.registry(), name.repository()))
}

fn repositories(image: &Image) -> BTreeSet<String> {
    image.tags.iter().chain(&image.digests).map(|name| repository(name)).collect()
}

impl Records {
    pub fn is_empty(&self) -> bool {
        self.pulled.is_empty()
    }

    /// Notes a pull that succeeded with `login`, or without one.
    pub fn grant(&mut self, id: &str, name: &str, login: Option<&Login>) {
        let access = self.access(id, name);
        match login.map(Proof::of) {
            None => *access = Access { public: true, proofs: Vec::new() },
            Some(proof) if access.public || access.proofs.contains(&proof) => {}
            Some(proof) => {
                access.proofs.drain(..access.proofs.len().saturating_sub(MAX_PROOFS - 1));
                access.proofs.push(proof);
            }
        }
    }

    /// Notes an image that was pulled with credentials that are not known.
    pub fn restrict(&mut self, id: &str, name: &str) {
        self.access(id, name);
    }

    fn access(&mut self, id: &str, name: &str) -> &mut Access {
        self.pulled.entry(id.to_owned()).or_default().entry(repository(name)).or_default()
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.pulled.retain(|id, _| keep(id));
    }

    /// Whether a pod with `logins` may use `image`, which it calls `name`, without asking the registry.
    pub fn admits(&self, image: &Image, name: &str, logins: &[Login]) -> bool {
        let records = self.pulled.get(&image.id);
        let admits = |repository: &String| match records.and_then(|records| records.get(repository)) {
            Some(access) => access.public || logins.iter().any(|login| access.admits(login)),
            // The node did not pull it under this name, so an administrator put it here.
            None => !self.intents.iter().any(|name| self::repository(name) == *repository),
        };
        let (asked, mut known) = (repository(name), repositories(image));
        if known.contains(&asked) {
            return admits(&asked);
        }
        // It was named by its id, which gives no more right to it than its names do.
        known.extend(records.into_iter().flat_map(|records| records.keys().cloned()));
        known.is_empty() || known.iter().any(admits)
    }

    /// Whether the node pulled the image from every repository that it is named for, and so can fetch it again.
    pub fn can_pull_again(&self, image: &Image) -> bool {
        let records = self.pulled.get(&image.id);
        records.is_some_and(|records| repositories(image).iter().all(|name| records.contains_key(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRIVATE: &str = "reg.example/private:1";

    fn login(secret_uid: &str, token: &str) -> Login {
        Login { auth: RegistryAuth::Token(token.into()), secret_uid: secret_uid.into() }
    }

    fn image(tags: &[&str]) -> Image {
        let tags = tags.iter().map(|tag| tag.to_string()).collect();
        Image { id: "sha256:abc".into(), tags, digests: vec![], size_bytes: 0, user: String::new() }
    }

    #[test]
    fn a_private_image_needs_credentials_that_have_pulled_it() {
        let mut records = Records::default();
        records.grant("sha256:abc", PRIVATE, Some(&login("a", "right")));
        #[rustfmt::skip]
        let cases = [
            ("no credentials",                  PRIVATE,      vec![],                    false),
            ("other credentials",               PRIVATE,      vec![login("b", "wrong")], false),
            ("the same in another Secret",      PRIVATE,      vec![login("b", "right")], true),
            ("the same Secret, with new ones",  PRIVATE,      vec![login("a", "new")],   true),
            ("by id",                           "sha256:abc", vec![],                    false),
        ];
        for (rule, name, logins, expected) in cases {
            assert_eq!(records.admits(&image(&[PRIVATE]), name, &logins), expected, "{rule}");
        }
        records.grant("sha256:abc", PRIVATE, None);
        assert!(records.admits(&image(&[PRIVATE]), PRIVATE, &[]), "it proved to be public");
    }

    #[test]
    fn an_imported_name_is_open_to_all_and_never_collected() {
        let (mut records, both) = (Records::default(), image(&[PRIVATE, "docker.io/library/imported:1"]));
        records.intents.push(PRIVATE.into());
        assert!(!records.admits(&both, PRIVATE, &[]), "a pull is under way");
        records.grant("sha256:abc", PRIVATE, Some(&login("a", "right")));
        assert!(records.admits(&both, "imported:1", &[]));
        assert!(!records.can_pull_again(&both) && records.can_pull_again(&image(&[PRIVATE])));
    }
}
