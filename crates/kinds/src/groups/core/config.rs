//! ConfigMap and Secret.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use keelson_primitives::{JsonExt, names};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, SelectableField, Strategy};

const MAX_BYTES: usize = 1024 * 1024;

const DATA: Column = Column::count("Data", "The number of keys.", |object| {
    (object.entries_at("data").count() + object.entries_at("binaryData").count()) as i64
})
.typed("string");

pub const CONFIG_MAPS: Resource = Resource {
    short_names: &["cm"],
    columns: &[Column::NAME, DATA, Column::AGE],
    ..Resource::new(super::V1, "ConfigMap", "configmaps", &ConfigMap)
};

pub const SECRETS: Resource = Resource {
    selectable_fields: &[SelectableField::at(&["type"])],
    columns: &[Column::NAME, Column::string("Type", "What the secret is for.", "type"), DATA, Column::AGE],
    ..Resource::new(super::V1, "Secret", "secrets", &Secret)
};

struct ConfigMap;

impl Strategy for ConfigMap {
    fn validate(&self, map: Field, _: Context) {
        let bytes =
            validate_entries(map.field("data"), str::len) + validate_entries(map.field("binaryData"), decoded_len);
        for (key, entry) in map.optional("data").entries() {
            entry
                .when(map.at("binaryData").get(key).is_some())
                .invalid_value(key, "duplicate of key present in binaryData");
        }
        map.when(bytes > MAX_BYTES).key("").too_long(MAX_BYTES);
    }

    fn validate_update(&self, map: Field, old: &Value, context: Context) {
        validate_still_immutable(map, old);
        self.validate(map, context);
    }
}

struct Secret;

impl Strategy for Secret {
    fn default(&self, secret: &mut Value) {
        secret.or_set_text("type", "Opaque");
        for (key, text) in secret.remove_at("stringData").unwrap_or_default().entries_at("") {
            secret.ensure_object("data").insert(key.to_owned(), BASE64.encode(text.str_at("")).into());
        }
    }

    fn validate(&self, secret: Field, _: Context) {
        let data = secret.field("data");
        data.when(validate_entries(data, decoded_len) > MAX_BYTES).too_long(MAX_BYTES);
        let absent = |key| data.get(key).is_none();
        let require = |key| data.key(key).when(absent(key)).missing("");
        let require_json = |key| {
            let decoded = BASE64.decode(data.key(key).str()).unwrap_or_default();
            match serde_json::from_slice::<Option<serde_json::Map<String, Value>>>(&decoded) {
                Err(_) if !absent(key) => {
                    data.key(key).invalid_value("<secret contents redacted>", "must be a JSON object")
                }
                _ => require(key),
            }
        };
        match secret.str_at("type") {
            "kubernetes.io/service-account-token" => {
                secret.field("metadata.annotations").key("kubernetes.io/service-account.name").require("");
            }
            "kubernetes.io/dockercfg" => require_json(".dockercfg"),
            "kubernetes.io/dockerconfigjson" => require_json(".dockerconfigjson"),
            "kubernetes.io/basic-auth" if absent("username") && absent("password") => {
                ["username", "password"].into_iter().for_each(require);
            }
            "kubernetes.io/ssh-auth" => _ = data.key("ssh-privatekey").require(""),
            "kubernetes.io/tls" => ["tls.crt", "tls.key"].into_iter().for_each(require),
            _ => {}
        }
    }

    fn validate_update(&self, secret: Field, old: &Value, context: Context) {
        validate_still_immutable(secret.keeps("type", old), old);
        self.validate(secret, context);
    }

    fn warn(&self, secret: Field, _: &Value) {
        if secret.str_at("type") == "kubernetes.io/tls" {
            let [certificate, key] =
                ["tls.crt", "tls.key"].map(|name| BASE64.decode(secret["data"][name].str_at("")).unwrap_or_default());
            check_key_pair(&certificate, &key).unwrap_or_else(|fault| secret.warn(&format!("tls: {fault}")));
        }
    }
}

/// A key that cannot be loaded passes: it may be of a size or curve that only other programs support.
fn check_key_pair(certificate: &[u8], key: &[u8]) -> Result<(), &'static str> {
    let certificate =
        CertificateDer::from_pem_slice(certificate).or(Err("failed to find any PEM data in certificate input"))?;
    let key = PrivateKeyDer::from_pem_slice(key).or(Err("failed to find any PEM data in key input"))?;
    match CertifiedKey::from_der(vec![certificate], key, &rustls::crypto::aws_lc_rs::default_provider()) {
        Err(rustls::Error::InconsistentKeys(_)) => Err("private key does not match public key"),
        _ => Ok(()),
    }
}

/// Checks the keys of a map, and returns the size of its values.
fn validate_entries(map: Field, size: fn(&str) -> usize) -> usize {
    map.entries().map(|(key, entry)| size(entry.text_format(key, names::config_key).str())).sum()
}

fn decoded_len(base64: &str) -> usize {
    base64.trim_end_matches('=').len() * 3 / 4
}

fn validate_still_immutable(object: Field, old: &Value) {
    if old.bool_at("immutable") {
        for name in ["immutable", "data", "binaryData"] {
            object.field(name).if_changed(old.at(name)).forbidden("field is immutable when `immutable` is set");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn config_map_rules() {
        let map = json!({"data": {"a": "1"}, "immutable": true});
        #[rustfmt::skip]
        check_creates(&CONFIG_MAPS, map.clone(), &[
            ("/data/..b",     json!(""),                    &["data[..b] Invalid"]),
            ("/binaryData/a", json!("AA=="),                &["data[a] Invalid"]),
            ("/data/b",       json!("x".repeat(MAX_BYTES)), &["[] TooLong"]),
        ]);
        #[rustfmt::skip]
        check_updates(&CONFIG_MAPS, &create(&CONFIG_MAPS, map), "", &[
            ("/data/a",            json!("2"),   &["data Forbidden"]),
            ("/immutable",         json!(false), &["immutable Forbidden"]),
            ("/metadata/labels/a", json!("b"),   &[]),
        ]);
    }

    #[test]
    fn a_tls_secret_without_a_matching_pair_gets_a_warning() {
        let warnings = |certificate: &str, key: &str| {
            let data = json!({"tls.crt": certificate, "tls.key": key});
            crate::testing::warnings(&SECRETS, json!({"type": "kubernetes.io/tls", "stringData": data}))
        };
        let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["a.io".to_owned()]).unwrap());
        let certificate = own.cert.pem();
        assert!(warnings(&certificate, &own.signing_key.serialize_pem()).is_empty());
        assert_eq!(
            warnings(&certificate, &other.signing_key.serialize_pem()),
            ["tls: private key does not match public key"]
        );
        assert_eq!(warnings(&certificate, "?"), ["tls: failed to find any PEM data in key input"]);
    }

    #[test]
    fn secret_rules() {
        let secret = json!({"data": {"a": "AA=="}, "stringData": {"a": "hi", ".dockercfg": "hi"}});
        #[rustfmt::skip]
        check_creates(&SECRETS, secret.clone(), &[
            ("/type", json!("kubernetes.io/tls"),       &["data[tls.crt] Required", "data[tls.key] Required"]),
            ("/type", json!("kubernetes.io/dockercfg"), &["data[.dockercfg] Invalid"]),
        ]);
        let stored = create(&SECRETS, secret);
        assert_eq!((stored.str_at("data.a"), stored.has("stringData")), ("aGk=", false));
        assert_eq!(row(&SECRETS, &stored), "a|Opaque|2|5m");
        check_updates(&SECRETS, &stored, "", &[("/type", json!("other"), &["type Invalid"])]);
    }
}
