//! `keelson kubeconfig` and `keelson certs revoke`.

use std::fs;
use std::path::PathBuf;

use keelson_e2e::{Api, Cluster, becomes};
use keelson_pki::Credentials;
use keelson_primitives::JsonExt;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixtures::*;

const LIST: &str = "/api/v1/namespaces/kube-system/configmaps/keelson-revoked-certificates";

fn issue(cluster: &Cluster, file: &str, user: &str) -> PathBuf {
    let printed =
        cluster.run(&["kubeconfig", "--user", user, "--group", "system:masters", "--group", "b", "--ttl", "1h"]);
    let file = cluster.folder().join(file);
    fs::write(&file, printed.succeeded()).unwrap();
    file
}

fn code(credentials: &Credentials, path: &str) -> u16 {
    Api::connect(credentials.clone()).call("GET", path).send().code
}

/// Sends a GET that must be answered with `status` and stay open, runs `revoke`, and waits for the connection to end.
fn assert_cut(api: &Api, path: &str, headers: &str, status: &str, revoke: impl FnOnce()) {
    api.http1(async |mut stream| {
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").as_bytes()).await.unwrap();
        let mut line = [0; 12];
        stream.read_exact(&mut line).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&line), format!("HTTP/1.1 {status}"));
        revoke();
        let _ = stream.read_to_end(&mut Vec::new()).await;
    });
}

#[test]
fn a_revocation_ends_open_watches_and_outlasts_a_restart() {
    let mut cluster = cluster();
    cluster.run(&["kubeconfig", "--user", "jane"]).refused(&["there is no cluster"]);
    let admin = cluster.up(&API_ONLY);
    let files = [("first", "jane"), ("second", "jane"), ("joe", "joe")].map(|(file, user)| issue(&cluster, file, user));
    let [first, second, joe] = files.each_ref().map(|file| Api::open(file));
    let review = first.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}));
    assert_eq!(*review.at("status.userInfo.groups"), json!(["system:masters", "b", "system:authenticated"]));
    let revoke = |arguments: &[&str]| drop(cluster.run(&[&["certs", "revoke"], arguments].concat()).succeeded());

    assert_cut(&first, &format!("{PODS}?watch=1"), "", "200", || revoke(&[files[0].to_str().unwrap()]));
    assert_eq!([&first, &second].map(|api| code(api.credentials(), PODS)), [401, 200]);
    revoke(&["--user", "jane", "--user", "kubernetes-admin"]);
    let [later, renewed] = [issue(&cluster, "later", "jane"), cluster.kubeconfig()].map(|file| Api::open(&file));
    assert_eq!([&second, &admin, &later, &renewed].map(|api| code(api.credentials(), PODS)), [401, 401, 200, 200]);
    let heading = fs::read_to_string(&files[2]).unwrap();
    revoke(&["--serial", &heading.split([' ', ',']).nth(2).unwrap().to_uppercase()]);
    cluster.run(&["certs", "revoke", "--serial", "joe"]).refused(&["not a serial number"]);
    assert_eq!(cluster.run(&["certs", "revoked"]).succeeded().lines().count(), 5);

    cluster.kill();
    cluster.run(&["certs", "revoke", "--user", "x"]).refused(&["not running"]);
    let server = cluster.up(&API_ONLY).credentials().server.clone();
    let anew = |api: &Api| code(&Credentials { server: server.clone(), ..api.credentials().clone() }, PODS);
    assert_eq!([&first, &second, &joe, &later].map(anew), [401, 401, 401, 200]);
}

#[test]
fn the_right_to_write_config_maps_does_not_reach_the_revocations() {
    let mut cluster = cluster();
    let api = cluster.up(&API_ONLY);
    let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system";
    let (metadata, rule) = (json!({"name": "all"}), json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}));
    api.create(&format!("{rbac}/roles"), &json!({"metadata": metadata, "rules": [rule]}));
    let binding = json!({"roleRef": {"kind": "Role", "name": "all"}, "subjects": [{"kind": "User", "name": "joe"}]});
    api.create(&format!("{rbac}/rolebindings"), &with(binding, json!({"metadata": metadata})));
    let as_joe = |method, path| api.call(method, path).header("impersonate-user", "joe");
    let (collection, name) = LIST.rsplit_once('/').unwrap();

    as_joe("POST", collection).json(&json!({"metadata": {"name": name}})).send().refused(403, "revoke");
    cluster.run(&["certs", "revoke", "--user", "jane"]).succeeded();
    as_joe("PATCH", LIST).body("application/merge-patch+json", r#"{"data":null}"#).send().refused(403, "revoke");
    as_joe("DELETE", LIST).send().refused(403, "revoke");
    as_joe("DELETE", collection).send();
    assert_eq!(api.get(LIST).entries_at("data").count(), 1);
}

#[test]
fn a_revocation_ends_exec_and_reaches_the_kubelet_port() {
    let Some((cluster, api)) = running_node() else { return };
    let path = start_pod(&api, &pod("web", json!({"containers": [server("hello")]})));
    let revoke = |user| drop(cluster.run(&["certs", "revoke", "--user", user]).succeeded());
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                   Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Protocol: v5.channel.k8s.io\r\n";
    let exec = format!("{path}/exec?stdin=true&stdout=true&command=/keelson&command=tool&command=cat");
    assert_cut(&Api::open(&issue(&cluster, "jane", "jane")), &exec, upgrade, "101", || revoke("jane"));

    let kubelet = Credentials {
        server: "https://127.0.0.1:10250".into(),
        server_name: Some(api.list("/api/v1/nodes")[0].name().to_owned()),
        ..Api::open(&issue(&cluster, "joe", "joe")).credentials().clone()
    };
    let container = api.get(&path).items_at("spec.containers")[0].str_at("name").to_owned();
    let logs = format!("/containerLogs/default/web/{container}?follow=true");
    assert_cut(&Api::connect(kubelet.clone()), &logs, "", "200", || revoke("joe"));
    becomes(|| code(&kubelet, "/pods"), 401);
}
