//! What a service account gives to the pods of a namespace: a token, the cluster's authority, and issuer discovery.

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents, UnparsedPublicKey,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keelson_e2e::{Api, Scene, becomes, is_ready, server, until};
use keelson_pki::{Credentials, client_config};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{control_plane, pod, whole_cluster, with};

const MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Starts a pod of the account `robot`, and returns its path.
fn start(scene: &Scene, spec: &Value) -> String {
    scene.create(&scene.core("serviceaccounts"), &json!({"metadata": {"name": "robot"}}));
    let spec = with(json!({"serviceAccountName": "robot", "containers": [server("")]}), spec);
    scene.create(&scene.core("pods"), &json!({"metadata": {"name": "app"}, "spec": spec}));
    scene.api.wait_for(&scene.core("pods/app"), is_ready);
    scene.core("pods/app")
}

fn read(scene: &Scene, pod: &str, file: &str) -> String {
    let (code, text) = scene.api.run_tool(pod, &["cat", file]);
    assert_eq!(code, 0, "{text}");
    text
}

fn review(scene: &Scene, token: &str, audiences: &[&str]) -> Value {
    let review = json!({"spec": {"token": token, "audiences": audiences}});
    scene.api.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"].take()
}

fn decode(text: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text).unwrap()
}

fn segment(token: &str, index: usize) -> Value {
    serde_json::from_slice(&decode(token.split('.').nth(index).unwrap())).unwrap()
}

/// Covers: should mount an API token into pods
/// Covers: should support OIDC discovery of service account issuer
#[test]
fn a_pod_gets_a_token_that_the_published_keys_verify() {
    let Some(scene) = whole_cluster() else { return };
    let pod = start(&scene, &json!({}));
    let [token, authority, namespace] =
        ["token", "ca.crt", "namespace"].map(|file| read(&scene, &pod, &format!("{MOUNT}/{file}")));
    assert_eq!(namespace, scene.namespace);
    assert_eq!(scene.api.get(&scene.core("configmaps/kube-root-ca.crt"))["data"]["ca.crt"], authority);
    let user = review(&scene, &token, &[])["user"].take();
    assert_eq!(user["username"], format!("system:serviceaccount:{namespace}:robot"));
    assert_eq!(user["extra"]["authentication.kubernetes.io/pod-name"], json!(["app"]));

    let as_pod = Api::connect(Credentials {
        server: scene.api.credentials().server.clone(),
        tls: client_config(&authority, None).unwrap(),
        server_name: None,
        token: Some(token.clone()),
    });
    let discovery = as_pod.get("/.well-known/openid-configuration");
    assert_eq!(discovery["issuer"], segment(&token, 1)["iss"]);
    assert!(discovery.str_at("jwks_uri").ends_with("/openid/v1/jwks"));
    let (keys, header) = (as_pod.get("/openid/v1/jwks"), segment(&token, 0));
    assert!(discovery.items_at("id_token_signing_alg_values_supported").contains(&header["alg"]));
    let key = keys.items_at("keys").iter().find(|key| key["kid"] == header["kid"]).unwrap();
    let number = |name| decode(key.str_at(name));
    let (signed, signature) = token.rsplit_once('.').map(|(text, tag)| (text.as_bytes(), decode(tag))).unwrap();
    let outcome = if key["kty"] == "RSA" {
        RsaPublicKeyComponents { n: number("n"), e: number("e") }.verify(
            &RSA_PKCS1_2048_8192_SHA256,
            signed,
            &signature,
        )
    } else {
        let point = [vec![4], number("x"), number("y")].concat();
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(signed, &signature)
    };
    assert_eq!(outcome, Ok(()));
}

/// Covers: should mount projected service account token
#[test]
fn a_projected_token_has_the_audience_and_lifetime_asked_for() {
    let Some(scene) = whole_cluster() else { return };
    let source = json!({"serviceAccountToken": {"path": "token", "audience": "vault", "expirationSeconds": 3600}});
    let container = with(server(""), &json!({"volumeMounts": [{"name": "identity", "mountPath": "/identity"}]}));
    let volume = json!({"name": "identity", "projected": {"sources": [source]}});
    let pod = start(&scene, &json!({"containers": [container], "volumes": [volume]}));
    let token = read(&scene, &pod, "/identity/token");
    let claims = segment(&token, 1);
    assert_eq!(claims.int_at("exp") - claims.int_at("iat"), 3600);
    assert!(review(&scene, &token, &["vault"]).bool_at("authenticated"));
    assert!(!review(&scene, &token, &[]).bool_at("authenticated"));
}

/// Covers: should allow opting out of API token automount
#[test]
fn the_pod_and_then_its_account_decide_whether_a_token_is_mounted() {
    let scene = control_plane();
    let choices = [("unset", None), ("on", Some(true)), ("off", Some(false))];
    for (account, of_account) in choices {
        let object = json!({"metadata": {"name": account}, "automountServiceAccountToken": of_account});
        scene.create(&scene.core("serviceaccounts"), &object);
        for (name, of_pod) in choices {
            let spec = json!({"serviceAccountName": account, "automountServiceAccountToken": of_pod});
            let pod = scene.create(&scene.core("pods"), &pod(&format!("{account}-{name}"), spec));
            let is_mounted =
                pod["spec"]["containers"][0].items_at("volumeMounts").iter().any(|it| it["mountPath"] == MOUNT);
            assert_eq!(is_mounted, of_pod.or(of_account).unwrap_or(true), "{}", pod.name());
        }
    }
}

/// Covers: should guarantee kube-root-ca.crt exist in any namespace
#[test]
fn the_root_authority_is_published_and_restored() {
    let scene = control_plane();
    let path = scene.core("configmaps/kube-root-ca.crt");
    let data = || scene.api.find(&path).map(|mut map| map["data"].take());
    let published = until("the root authority", data);
    assert!(published["ca.crt"].str_at("").contains("BEGIN CERTIFICATE"));
    scene.api.delete(&path);
    becomes(data, Some(published.clone()));
    scene.api.patch(&path, &json!({"data": {"ca.crt": ""}}));
    becomes(data, Some(published));
}
