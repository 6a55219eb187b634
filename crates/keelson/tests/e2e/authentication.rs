//! The ways to log in, from their flags to the user that the server sees.

use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_e2e::{Api, Cluster, becomes, until};
use keelson_pki::{Authority, Credentials, Identity, client_config};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::cluster;

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const SYSTEM: &str = "/api/v1/namespaces/kube-system";
const WHO_AM_I: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

fn connect(cluster: &Cluster, admin: &Api, identity: Option<&Identity>, token: Option<&str>) -> Api {
    let authority = fs::read_to_string(cluster.data_dir().join("pki/ca.crt")).unwrap();
    Api::connect(Credentials {
        server: admin.credentials().server.clone(),
        tls: client_config(&authority, identity).unwrap(),
        server_name: None,
        token: token.map(str::to_owned),
    })
}

/// The caller's name and groups, or else the code of the refusal.
fn who(api: &Api, headers: &[(&str, &str)]) -> String {
    let call = headers.iter().fold(api.call("POST", WHO_AM_I), |call, (name, value)| call.header(name, value));
    let answer = call.json(&json!({})).send();
    let user = answer.json()["status"].at("userInfo").clone();
    let words: Vec<_> = [user.str_at("username")].into_iter().chain(user.strings_at("groups")).collect();
    if answer.code == 201 { words.join(" ").replace(" system:authenticated", "") } else { answer.code.to_string() }
}

fn file_flag(cluster: &Cluster, flag: &str, content: &str) -> String {
    let file = cluster.folder().join(flag);
    fs::write(&file, content).unwrap();
    format!("--{flag}={}", file.display())
}

fn issue(authority: &Authority, user: &str) -> Identity {
    authority.issue_client(user, None, Duration::from_secs(3600)).unwrap()
}

fn decoded(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].str_at("")).unwrap()).unwrap()
}

#[test]
fn anonymous_callers_get_health_and_version_whatever_rbac_grants() {
    let mut cluster = cluster();
    let admin = cluster.up(&["--components=api"]);
    let binding = json!({
        "metadata": {"name": "mistake"},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "Group", "name": "system:unauthenticated"}],
    });
    admin.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", &binding);
    let paths = ["/healthz", "/livez", "/readyz?verbose", "/version/", "/api", "/metrics", SECRETS];
    let codes = |api: Api| paths.map(|path| api.call("GET", path).send().code);
    assert_eq!(codes(connect(&cluster, &admin, None, None)), [200, 200, 200, 200, 401, 401, 401]);
    assert_eq!(codes(connect(&cluster, &admin, None, Some("wrong"))), [401; 7]);
    let stranger = issue(&Authority::generate("other").unwrap(), "ada");
    assert_eq!(codes(connect(&cluster, &admin, Some(&stranger), None)), [401; 7]);
    cluster.stop();

    let admin = cluster.up(&["--components=api", "--anonymous-auth=false"]);
    assert_eq!(codes(connect(&cluster, &admin, None, None)), [401; 7]);
}

#[test]
fn only_the_front_proxy_names_users_in_headers() {
    let mut cluster = cluster();
    let [proxies, partners] = ["proxies", "partners"].map(|name| Authority::generate(name).unwrap());
    let admin = cluster.up(&[
        "--components=api",
        "--requestheader-allowed-names=gate",
        &file_flag(&cluster, "requestheader-client-ca-file", proxies.certificate()),
        &file_flag(&cluster, "api-client-ca-file", partners.certificate()),
        &file_flag(&cluster, "token-auth-file", "open-sesame,bob,7,\"dev,qa\"\r\n"),
    ]);
    let headers = [("x-remote-user", "ada"), ("x-remote-group", "ops"), ("x-remote-group", "sre")];
    let cases = [
        (Some(issue(&proxies, "gate")), None, "ada ops sre"),
        (Some(issue(&proxies, "other")), None, "401"),
        (Some(issue(&partners, "gate")), None, "gate"),
        (None, Some("open-sesame"), "bob dev qa"),
        (None, None, "401"),
    ];
    for (identity, token, expected) in cases {
        assert_eq!(who(&connect(&cluster, &admin, identity.as_ref(), token), &headers), expected);
    }
    assert_eq!(who(&connect(&cluster, &admin, Some(&issue(&proxies, "gate")), None), &[]), "401");

    let review = |audiences: &[&str]| {
        let review = json!({"spec": {"token": "open-sesame", "audiences": audiences}});
        admin.create("/apis/authentication.k8s.io/v1/tokenreviews", &review).bool_at("status.authenticated")
    };
    assert_eq!((review(&[]), review(&["vault"])), (true, false));

    let path = format!("{SYSTEM}/configmaps/extension-apiserver-authentication");
    let published = admin.get(&path)["data"].take();
    assert_eq!(published["requestheader-allowed-names"], r#"["gate"]"#);
    assert!(published.str_at("client-ca-file").contains(partners.certificate()));
    admin.patch(&path, &json!({"data": {"requestheader-allowed-names": "[]"}}));
    becomes(|| admin.get(&path)["data"].take(), published);
    assert!(!cluster.stop().contains("open-sesame"));
}

#[test]
fn tokens_survive_a_new_key_and_issuer_until_the_old_key_is_forgotten() {
    let mut cluster = cluster();
    let flags = ["--components=api", "--service-account-issuer=https://new.test", "--service-account-issuer=old"];
    let admin = cluster.up(&[flags[0], flags[2]]);
    admin.create(ACCOUNTS, &json!({"metadata": {"name": "bot"}}));
    let token = |admin: &Api| admin.create(&format!("{ACCOUNTS}/bot/token"), &json!({}))["status"]["token"].take();
    let mut tokens = vec![token(&admin)];
    for (option, keys, old_code) in [(None, 2, 200), (Some("--forget-retired"), 1, 401)] {
        cluster.stop();
        let command: Vec<_> = ["certs", "rotate-token-key"].into_iter().chain(option).collect();
        cluster.run(&command).succeeded();
        let admin = cluster.up(&flags);
        tokens.push(token(&admin));
        let code = |token: &Value| connect(&cluster, &admin, None, token.as_str()).call("GET", "/api").send().code;
        assert_eq!((code(&tokens[0]), code(&tokens[1])), (old_code, 200));
        assert_eq!(admin.get("/openid/v1/jwks").items_at("keys").len(), keys);
        assert_eq!(admin.get("/.well-known/openid-configuration")["issuer"], "https://new.test");
    }
}

#[test]
fn a_token_secret_is_filled_tracked_and_removed_with_its_account() {
    let mut cluster = cluster();
    let admin = cluster.up(&["--components=api,controllers", "--legacy-service-account-token-clean-up-period=0"]);
    let create = |name: &str, account: &str| {
        let metadata = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": account}});
        admin.create(SECRETS, &json!({"metadata": metadata, "type": "kubernetes.io/service-account-token"}));
        format!("{SECRETS}/{name}")
    };
    admin.create(ACCOUNTS, &json!({"metadata": {"name": "bot"}}));
    let (path, unused, orphan) = (create("manual", "bot"), create("generated", "bot"), create("orphan", "nobody"));
    let secret = admin.wait_for(&path, |secret| secret.has("data.token"));
    assert!(decoded(&secret, "namespace") == "default" && decoded(&secret, "ca.crt").contains("CERTIFICATE"));
    becomes(|| admin.find(&orphan), None);

    let token = decoded(&secret, "token");
    let bot = connect(&cluster, &admin, None, Some(&token));
    assert!(who(&bot, &[]).starts_with("system:serviceaccount:default:bot "));
    admin.wait_for(&path, |secret| secret.label("kubernetes.io/legacy-token-last-used").is_some());
    let invalid_since = "kubernetes.io/legacy-token-invalid-since";
    for (day, code) in [(Some("2020-01-01"), 401), (None, 200)] {
        admin.patch(&path, &json!({"metadata": {"labels": {invalid_since: day}}}));
        assert_eq!(bot.call("GET", "/api").send().code, code);
    }

    // The cleaner takes the Secrets that an account lists for generated ones.
    let tracking = format!("{SYSTEM}/configmaps/kube-apiserver-legacy-service-account-token-tracking");
    admin.patch(&tracking, &json!({"data": {"since": "2020-01-01"}}));
    admin.patch(&format!("{ACCOUNTS}/bot"), &json!({"secrets": [{"name": "generated"}]}));
    admin.wait_for(&unused, |secret| secret.label(invalid_since).is_some());
    admin.patch(&unused, &json!({"metadata": {"labels": {invalid_since: "2020-01-01"}}}));
    becomes(|| (admin.find(&unused), admin.get(&format!("{ACCOUNTS}/bot")).has("secrets")), (None, false));

    admin.delete(&format!("{ACCOUNTS}/bot"));
    assert_eq!(who(&bot, &[]), "401");
    becomes(|| admin.find(&path), None);
    assert!(!cluster.stop().contains(token.rsplit('.').next().unwrap()));
}

#[test]
fn a_bootstrap_token_logs_in_and_signs_until_it_expires() {
    let mut cluster = cluster();
    let admin = cluster.up(&["--components=api,controllers"]);
    let maps = "/api/v1/namespaces/kube-public/configmaps";
    admin.create(maps, &json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": "text"}}));
    let secret = json!({
        "metadata": {"name": "bootstrap-token-abcdef"},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "token-id": "abcdef", "token-secret": "0123456789abcdef", "auth-extra-groups": "system:bootstrappers:a",
            "usage-bootstrap-authentication": "true", "usage-bootstrap-signing": "true",
        },
    });
    admin.create(&format!("{SYSTEM}/secrets"), &secret);
    let as_token = |token| who(&connect(&cluster, &admin, None, Some(token)), &[]);
    assert_eq!(
        as_token("abcdef.0123456789abcdef"),
        "system:bootstrap:abcdef system:bootstrappers system:bootstrappers:a"
    );
    assert_eq!(as_token("abcdef.0123456789abcdeg"), "401");
    let signature = || admin.get(&format!("{maps}/cluster-info")).opt_at("data.jws-kubeconfig-abcdef").cloned();
    until("the signature", signature);

    let path = format!("{SYSTEM}/secrets/bootstrap-token-abcdef");
    admin.patch(&path, &json!({"stringData": {"expiration": "2020-01-01T00:00:00Z"}}));
    assert_eq!(as_token("abcdef.0123456789abcdef"), "401");
    becomes(|| (admin.find(&path), signature()), (None, None));
}

#[test]
fn a_setting_that_cannot_work_is_named() {
    let cluster = cluster();
    let authority = Authority::generate("both").unwrap();
    let shared = ["api-client-ca-file", "requestheader-client-ca-file"]
        .map(|it| file_flag(&cluster, it, authority.certificate()));
    let cases = [
        (shared.to_vec(), "--requestheader-allowed-names"),
        (vec![file_flag(&cluster, "token-auth-file", "open-sesame,bob")], "line 1 must have at least 3 columns"),
        (vec![file_flag(&cluster, "service-account-key-file", "rubbish")], "must hold P-256"),
        (vec!["--service-account-max-token-expiration=1m".into()], "between 1 hour"),
        (vec!["--service-account-jwks-uri=http://keys.test".into()], "must be an https URL"),
    ];
    for (flags, complaint) in cases {
        let command: Vec<_> = ["up", "--components=api", "--listen=127.0.0.1:0"]
            .into_iter()
            .chain(flags.iter().map(String::as_str))
            .collect();
        let done = cluster.run(&command);
        assert!(!done.status.success() && done.output.contains(complaint), "{}", done.output);
        assert!(!done.output.contains("open-sesame"));
    }
}
