//! Secrets stay off the disk and out of the log.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_e2e::{Api, Cluster, becomes};
use keelson_primitives::JsonExt;
use keelson_schema::yaml;
use keelson_store::GeneratedKeys;
use serde_json::{Value, json};

use crate::fixtures::*;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const CANARY: &str = "canary-value-2718";

fn secret() -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"key": CANARY}})
}

fn assert_intact(api: &Api) {
    assert_eq!(api.get(&format!("{SECRETS}/s")).str_at("data.key"), BASE64_STANDARD.encode(CANARY));
}

fn on_disk(cluster: &Cluster, text: &str) -> bool {
    let read = |name| fs::read(cluster.data_dir().join(name)).unwrap_or_default();
    String::from_utf8_lossy(&["state.db", "state.db-wal"].map(read).concat()).contains(text)
}

fn generated(cluster: &Cluster) -> GeneratedKeys {
    let bytes = fs::read(cluster.data_dir().join("pki/encryption.yaml")).unwrap();
    GeneratedKeys::parse(&yaml::decode(&bytes).unwrap().value).unwrap()
}

fn prefix(keys: &GeneratedKeys) -> String {
    let name = keys.document()["resources"][0]["providers"][0]["aesgcm"]["keys"][0]["name"].take();
    format!("k8s:enc:aesgcm:v1:{}:", name.as_str().unwrap())
}

#[test]
fn the_generated_key_rotates_running_stopped_or_cut_short() {
    let mut cluster = cluster();
    cluster.up(&API_ONLY).create(SECRETS, &secret());
    let file = cluster.data_dir().join("pki/encryption.yaml");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!on_disk(&cluster, &BASE64_STANDARD.encode(CANARY)));
    for way in ["running", "stopped", "cut short"] {
        let old = generated(&cluster);
        assert!(on_disk(&cluster, &prefix(&old)), "{way}");
        match way {
            "running" => drop(cluster.run(&["secrets", "rotate-key"]).succeeded()),
            "stopped" => {
                cluster.kill();
                cluster.run(&["secrets", "rotate-key"]).succeeded();
            }
            _ => {
                fs::write(&file, old.clone().with_new_key().document().to_string()).unwrap();
                assert_intact(&cluster.up(&API_ONLY));
            }
        }
        assert!(!on_disk(&cluster, &prefix(&old)) && !generated(&cluster).is_rotating(), "{way}");
    }

    cluster.kill();
    let kept = fs::read(&file).unwrap();
    fs::remove_file(&file).unwrap();
    cluster
        .run(&["up", "--components", "api", "--listen", "127.0.0.1:0"])
        .refused(&["not configured", "encryption.yaml"]);
    assert!(!file.exists());
    fs::write(&file, kept).unwrap();
    assert_intact(&cluster.up(&API_ONLY));
}

#[test]
fn a_plain_database_is_encrypted_and_a_configuration_takes_over_and_reloads() {
    let mut cluster = cluster();
    let file = cluster.folder().join("encryption.yaml");
    let configure = |provider: Value| {
        let rules = json!([{"resources": ["secrets", "*.apps"], "providers": [provider]}]);
        let document =
            json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": rules});
        fs::write(&file, format!("\u{feff}{}", yaml::encode(&document).replace('\n', "\r\n"))).unwrap();
    };
    let key = |kind: &str| json!({kind: {"keys": [{"name": "k", "secret": BASE64_STANDARD.encode([7; 32])}]}});
    let given =
        ["--encryption-provider-config", file.to_str().unwrap(), "--encryption-provider-config-automatic-reload"];
    let (flags, plain) = ([&API_ONLY[..], &given].concat(), BASE64_STANDARD.encode(CANARY));

    configure(json!({"identity": {}}));
    cluster.up(&flags).create(SECRETS, &secret());
    assert!(cluster.stop().contains("leaves Secrets unencrypted") && on_disk(&cluster, &plain));
    assert_intact(&cluster.up(&API_ONLY));
    assert!(!on_disk(&cluster, &plain));
    cluster.kill();

    configure(key("aescbc"));
    assert_intact(&cluster.up(&flags));
    cluster.run(&["secrets", "rotate-key"]).refused(&["--encryption-provider-config"]);
    configure(json!({"kms": {}}));
    cluster.server().line_after("the kms provider is not supported");
    configure(key("secretbox"));
    becomes(
        || ["aesgcm", "aescbc", "secretbox"].map(|it| on_disk(&cluster, &format!("k8s:enc:{it}:"))),
        [false, false, true],
    );
    cluster.kill();
    assert_intact(&cluster.up(&flags));
}

#[test]
fn no_refusal_event_or_log_line_quotes_a_secret() {
    let mut cluster = cluster();
    let api = cluster.up(&["--log-level", "trace"]);
    api.create(SECRETS, &with(secret(), json!({"immutable": true})));
    let (one, other) = (format!("{SECRETS}/s?fieldManager=x&fieldValidation=Strict"), format!("{CANARY}!"));
    let changed = |fields| with(secret(), fields).to_string();
    #[rustfmt::skip]
    let attempts = [
        ("POST",  "json",                       secret().to_string()),
        ("POST",  "json",                       changed(json!({"data": {"key": CANARY}}))),
        ("POST",  "json",                       changed(json!({"data": CANARY}))),
        ("POST",  "json",                       changed(json!({"stringData": {"bad key": CANARY}}))),
        ("POST",  "json",                       changed(json!({"type": "kubernetes.io/dockercfg", "stringData": {".dockercfg": CANARY}}))),
        ("POST",  "json",                       format!("{{\"stringData\": {{\"key\": \"{CANARY}")),
        ("POST",  "yaml",                       format!("stringData:\n  key: \"{CANARY}\n x: [")),
        ("PUT",   "json",                       changed(json!({"stringData": {"key": other}}))),
        ("PATCH", "merge-patch+json",           json!({"data": {"key": CANARY}}).to_string()),
        ("PATCH", "strategic-merge-patch+json", json!({"stringData": {"key": CANARY}, "unknown": 1}).to_string()),
        ("PATCH", "json-patch+json",            json!([{"op": "test", "path": "/data/key", "value": CANARY}]).to_string()),
        ("PATCH", "apply-patch+yaml",           changed(json!({"data": {"key": BASE64_STANDARD.encode(&other)}}))),
        ("PATCH", "apply-patch+yaml",           changed(json!({"stringData": [CANARY]}))),
    ];
    let mut said = String::new();
    for (method, format, body) in attempts {
        let path = if method == "POST" { SECRETS } else { &one };
        let answer = api.call(method, path).body(&format!("application/{format}"), body.clone()).send();
        assert!(answer.code >= 400, "{body}");
        said += &answer.text();
    }
    if cluster.is_isolated() {
        keelson_e2e::until("the default account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
        let uses =
            json!({"envFrom": [{"secretRef": {"name": "s"}}], "volumeMounts": [{"name": "s", "mountPath": "/s"}]});
        let volumes = json!([{"name": "s", "secret": {"secretName": "s"}}]);
        let spec =
            json!({"containers": [with(server(""), uses)], "volumes": volumes, "imagePullSecrets": [{"name": "s"}]});
        said += &api.get(&start_pod(&api, &pod("user", spec))).to_string();
    }
    said += &api.get("/api/v1/events").to_string();
    said += &cluster.stop();
    for spelling in [CANARY, &BASE64_STANDARD.encode(CANARY)[..20]] {
        assert!(!said.contains(spelling), "{said}");
    }
}
