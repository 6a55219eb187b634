//! Tokens that others issue, from their flags to a `TokenReview`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use keelson_e2e::{Api, Cluster, skip};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::cluster;

fn file_flag(cluster: &Cluster, flag: &str, content: &Value) -> String {
    let file = cluster.folder().join(flag);
    fs::write(&file, content.to_string()).unwrap();
    format!("--{flag}={}", file.display())
}

fn webhook_flag(cluster: &Cluster, url: &str) -> String {
    file_flag(cluster, "authentication-token-webhook-config-file", &json!({"clusters": [{"cluster": {"server": url}}]}))
}

fn review(admin: &Api, token: &str) -> Value {
    admin.create("/apis/authentication.k8s.io/v1/tokenreviews", &json!({"spec": {"token": token}}))["status"].take()
}

/// Answers one review, with a user named after its token.
fn answer_once(webhook: &TcpListener) {
    let mut stream = BufReader::new(webhook.accept().unwrap().0);
    let head: Vec<_> = stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap();
    let mut review: Value = serde_json::from_reader(stream.by_ref().take(length)).unwrap();
    review["status"] = json!({"authenticated": true, "user": {"username": review["spec"]["token"]}});
    write!(stream.get_mut(), "HTTP/1.0 200 OK\r\n\r\n{review}").unwrap();
}

#[test]
fn a_webhook_names_users_while_an_issuer_is_silent() {
    let mut cluster = cluster();
    let [webhook, silent] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let configuration = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AuthenticationConfiguration",
        "jwt": [{
            "issuer": {"url": format!("https://{}", silent.local_addr().unwrap()), "audiences": ["a"]},
            "claimMappings": {"username": {"expression": "claims.sub"}},
        }],
    });
    let issuers = file_flag(&cluster, "authentication-config", &configuration);
    let hook = webhook_flag(&cluster, &format!("http://{}", webhook.local_addr().unwrap()));
    let admin = cluster.up(&["--components=api", &issuers, &hook]);
    std::thread::spawn(move || answer_once(&webhook));
    // The second answer can only come from the cache.
    for _ in 0..2 {
        assert_eq!(review(&admin, "ann")["user"], json!({"username": "ann", "groups": ["system:authenticated"]}));
    }
}

#[test]
fn a_webhook_at_a_link_local_address_is_not_dialled() {
    let mut cluster = cluster();
    if !cluster.is_isolated() {
        return skip("needs a network namespace, from which nothing can leave if the guard fails");
    }
    for host in ["169.254.1.2", "[::ffff:169.254.1.2]", "[fe80::1]", "0xa9fe0102"] {
        let hook = webhook_flag(&cluster, &format!("http://{host}"));
        let status = review(&cluster.up(&["--components=api", &hook]), "ann");
        assert!(status.str_at("error").contains("address not allowed"), "{host}: {status}");
        cluster.stop();
    }
}
