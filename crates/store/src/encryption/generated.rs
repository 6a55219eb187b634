//! The keys that Keelson makes for a cluster whose operator gives none.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::Encryption;
use super::cipher::random;
use super::config::{API_VERSION, KIND};

/// AES-256-GCM keys for Secrets, newest first. More than one means that a rotation is under way.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct GeneratedKeys(Vec<Value>);

impl GeneratedKeys {
    /// Reads what [`document`](Self::document) gave, and nothing else.
    pub fn parse(document: &Value) -> Option<Self> {
        let keys = Self(document["resources"][0]["providers"][0].items_at("aesgcm.keys").to_vec());
        (keys.document() == *document && Encryption::parse(document).is_ok()).then_some(keys)
    }

    /// An EncryptionConfiguration that upstream reads too.
    pub fn document(&self) -> Value {
        let rule = json!({"resources": ["secrets"], "providers": [{"aesgcm": {"keys": self.0}}, {"identity": {}}]});
        json!({"apiVersion": API_VERSION, "kind": KIND, "resources": [rule]})
    }

    /// Writes Secrets with the newest key, and reads with all. Without keys, nothing is encrypted.
    pub fn encryption(&self) -> Encryption {
        Encryption::parse(&self.document()).unwrap_or_default()
    }

    /// These keys, behind a new one. Its name is random, so that another cluster's key is never taken for it.
    #[must_use]
    pub fn with_new_key(mut self) -> Self {
        let (id, secret) = random().zip(random::<32>()).expect("the system has random numbers");
        let name = format!("key-{:08x}", u32::from_be_bytes(id));
        self.0.insert(0, json!({"name": name, "secret": BASE64_STANDARD.encode(secret)}));
        self
    }

    /// Only the newest key.
    #[must_use]
    pub fn newest(&self) -> Self {
        Self(self.0.iter().take(1).cloned().collect())
    }

    /// Whether older keys wait to be dropped.
    pub fn is_rotating(&self) -> bool {
        self.0.len() > 1
    }
}
