//! Policies and webhooks that come from a folder.

use std::fs;
use std::path::Path;
use std::time::Duration;

use keelson_apiserver::{ApiServer, Options};
use keelson_store::Store;
use serde_json::{Value, json};

use crate::policies::{ADMISSION, constraints, refused};
use crate::support::{Api, CONFIG_MAPS, PATIENCE, config, config_map};

const NAME: &str = "guard.static.k8s.io";
const POLICIES: &str = "ValidatingAdmissionPolicy";
const WEBHOOKS: &str = "ValidatingAdmissionWebhook";

fn options(plugin: &str, folder: &Path) -> Options {
    let kind = if plugin == WEBHOOKS { "WebhookAdmission" } else { plugin };
    let version = "apiserver.config.k8s.io/v1";
    let configuration =
        json!({"apiVersion": version, "kind": format!("{kind}Configuration"), "staticManifestsDir": folder});
    let plugins = json!([{"name": plugin, "configuration": configuration}]);
    let mut options = Options::default();
    let document = json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": plugins});
    options.admission.configure(&document, |path| Err(path.to_owned())).unwrap();
    options
}

fn object(kind: &str, name: &str, field: &str, content: Value) -> Value {
    json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, field: content})
}

/// A policy that refuses objects of any kind that are called `banned`.
fn policy(name: &str, banned: &str) -> Value {
    let validation = json!({"expression": format!("request.name != '{banned}'")});
    object(POLICIES, name, "spec", json!({"matchConstraints": constraints("*", "*"), "validations": [validation]}))
}

fn binding(name: &str) -> Value {
    object("ValidatingAdmissionPolicyBinding", name, "spec", json!({"policyName": NAME, "validationActions": ["Deny"]}))
}

fn webhooks(client: Value) -> Value {
    let hook = json!({
        "name": "hook.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"], "clientConfig": client,
        "rules": constraints("admissionregistration.k8s.io", "*")["resourceRules"],
    });
    object("ValidatingWebhookConfiguration", NAME, "webhooks", json!([hook]))
}

fn write(folder: &Path, text: String) {
    fs::write(folder.join("next"), text).unwrap();
    fs::rename(folder.join("next"), folder.join("guard.yaml")).unwrap();
}

async fn wait_for_reload(api: &Api, status: &str) {
    let series = format!("reloads_total{{plugin=\"{POLICIES}\",status=\"{status}\"}}");
    let counted = async {
        while !String::from_utf8_lossy(&api.get("/metrics").await.bytes).contains(&series) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, counted).await.unwrap();
}

#[tokio::test]
async fn a_folder_holds_from_the_start_and_follows_only_valid_changes() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), format!("{}\n---\n{}\n---\n", policy(NAME, "one"), binding(NAME)));
    let api = Api::with_options(options(POLICIES, folder.path())).await;
    let code = async |name| api.send("POST", &format!("{CONFIG_MAPS}?dryRun=All"), &config_map(name)).await.code;
    assert_eq!([code("one").await, code("two").await], [422, 201]);

    let policies = format!("{ADMISSION}/validatingadmissionpolicies");
    api.delete(&format!("{policies}/{NAME}")).await.expect(404);
    refused(api.send("POST", &policies, &policy(NAME, "none")).await, 422, "reserved for static manifest-based");
    refused(api.send("POST", &policies, &policy("one", "none")).await, 422, "denied request");

    write(folder.path(), format!("{}\n---\nkind: [", policy(NAME, "two")));
    wait_for_reload(&api, "failure").await;
    assert_eq!([code("one").await, code("two").await], [422, 201]);
    write(
        folder.path(),
        json!({"apiVersion": "v1", "kind": "List", "items": [policy(NAME, "two"), binding(NAME)]}).to_string(),
    );
    wait_for_reload(&api, "success").await;
    assert_eq!([code("one").await, code("two").await], [201, 422]);
}

#[tokio::test]
async fn a_webhook_from_a_folder_sees_the_configuration_of_admission() {
    // It hangs up on every caller.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), webhooks(json!({"url": url})).to_string());
    let api = Api::with_options(options(WEBHOOKS, folder.path())).await;
    let reply = api.send("POST", &format!("{ADMISSION}/validatingadmissionpolicies"), &policy("p", "none")).await;
    refused(reply, 500, "failed calling webhook \"hook.example.com\"");
}

#[tokio::test]
async fn without_a_folder_the_suffix_draws_a_warning() {
    let api = Api::start().await;
    let reply = api.send("POST", &format!("{ADMISSION}/validatingadmissionpolicies"), &policy(NAME, "none")).await;
    reply.expect(201);
    assert!(reply.headers["warning"].to_str().unwrap().contains("reserved"));
}

#[tokio::test]
async fn an_invalid_folder_stops_the_start() {
    let changed = |field: &str, value: Value| {
        let mut policy = policy(NAME, "one");
        policy["spec"][field] = value;
        vec![policy]
    };
    #[rustfmt::skip]
    let cases = [
        (POLICIES, vec![policy("guard", "one")],                                       "must end with"),
        (POLICIES, vec![policy(NAME, "one"), policy(NAME, "two")],                     "duplicate"),
        (POLICIES, vec![binding(NAME)],                                                "there is no policy"),
        (POLICIES, changed("colour", json!("red")),                                    "unknown field"),
        (POLICIES, changed("validations", json!([{"expression": "1 +"}])),             "compilation failed"),
        (POLICIES, changed("paramKind", json!({"apiVersion": "v1", "kind": "Secret"})), "spec.paramKind"),
        (POLICIES, vec![json!("text")],                                                "expected a"),
        (WEBHOOKS, vec![policy(NAME, "one")],                                          "expected a ValidatingWebhookConfiguration"),
        (WEBHOOKS, vec![webhooks(json!({"service": {"namespace": "a", "name": "b"}}))], "clientConfig.service"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let start =
        async |options| ApiServer::start_with(config(), options, Store::in_memory()).await.err().unwrap().to_string();
    for (plugin, objects, phrase) in cases {
        write(folder.path(), objects.iter().map(|object| format!("---\n{object}\n")).collect());
        let fault = start(options(plugin, folder.path())).await;
        assert!(fault.contains(phrase) && fault.contains("guard.yaml"), "{phrase}: {fault}");
    }
    assert!(start(options(POLICIES, &folder.path().join("absent"))).await.contains("cannot read"));
}

#[tokio::test]
async fn a_policy_cannot_keep_the_server_from_starting() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), format!("{}\n---\n{}", policy(NAME, "kube-system"), binding(NAME)));
    let api = Api::with_options(options(POLICIES, folder.path())).await;
    api.get("/api/v1/namespaces/kube-system").await.expect(200);
    refused(api.send("POST", CONFIG_MAPS, &config_map("kube-system")).await, 422, "denied request");
}
