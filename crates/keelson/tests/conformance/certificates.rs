//! The built-in signers, the approver, and who may approve and sign.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_e2e::{Api, Scene, find_condition};
use keelson_pki::{Credentials, Identity, Issued, Kubeconfig, client_config};
use keelson_primitives::JsonExt;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};

use crate::fixtures::{api_server, control_plane};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const MERGE: &str = "application/merge-patch+json";
const CLIENT: &str = "kubernetes.io/kube-apiserver-client";
const KUBELET_CLIENT: &str = "kubernetes.io/kube-apiserver-client-kubelet";
const KUBELET_SERVING: &str = "kubernetes.io/kubelet-serving";

fn request(key: &KeyPair, [user, group]: [&str; 2], hosts: &[&str], signer: &str, purpose: &str) -> Value {
    let mut params = CertificateParams::new(hosts.iter().map(|host| (*host).to_owned()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, group);
    params.distinguished_name.push(DnType::CommonName, user);
    let pem = params.serialize_request(key).unwrap().pem().unwrap();
    json!({"metadata": {"generateName": "e2e-"}, "spec": {
        "request": BASE64_STANDARD.encode(pem), "signerName": signer,
        "usages": ["digital signature", purpose], "expirationSeconds": 3600,
    }})
}

/// Creates `request` as `user`, and returns its path.
fn submit(scene: &Scene, user: &str, request: &Value) -> String {
    let created = scene.api.call("POST", REQUESTS).header("impersonate-user", user).json(request).send().ok();
    let path = format!("{REQUESTS}/{}", created.name());
    scene.adopt(path.clone());
    path
}

/// A new user who may ask for certificates, and do what `rules` allow.
fn user_with(scene: &Scene, user: &str, rules: &[Value]) -> String {
    let rules = [rules, &[rule("create", "certificatesigningrequests", &[])]].concat();
    let role =
        scene.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": {"generateName": "e2e-"}, "rules": rules}));
    let binding = json!({
        "metadata": {"name": role.name()},
        "roleRef": {"kind": "ClusterRole", "name": role.name()}, "subjects": [{"kind": "User", "name": user}],
    });
    scene.create(&format!("{RBAC}/clusterrolebindings"), &binding);
    user.to_owned()
}

fn rule(verb: &str, resource: &str, names: &[&str]) -> Value {
    json!({"apiGroups": ["certificates.k8s.io"], "verbs": [verb], "resources": [resource], "resourceNames": names})
}

fn condition(kind: &str) -> Value {
    json!({"status": {"conditions": [{"type": kind, "status": "True"}]}})
}

fn certificate(api: &Api, path: &str) -> String {
    let issued = api.wait_for(path, |request| request.has("status.certificate"));
    String::from_utf8(BASE64_STANDARD.decode(issued.str_at("status.certificate")).unwrap()).unwrap()
}

#[test]
fn an_approved_request_yields_a_certificate_that_logs_in() {
    let scene = control_plane();
    let (api, asker) = (&scene.api, user_with(&scene, "asker", &[]));
    let authority = Kubeconfig::load(scene.kubeconfig()).unwrap().authority().unwrap();
    for algorithm in [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519] {
        let key = KeyPair::generate_for(algorithm).unwrap();
        let path = submit(&scene, &asker, &request(&key, ["jane", "staff"], &[], CLIENT, "client auth"));
        api.patch(&format!("{path}/approval"), &condition("Approved"));
        let identity = Identity { certificate: certificate(api, &path), key: key.serialize_pem() };
        let issued = Issued::from_pem(&identity.certificate).unwrap();
        assert!([3600, 3900].contains(&(issued.not_after.as_second() - issued.issued_at.as_second())));

        let tls = client_config(&authority, Some(&identity)).unwrap();
        let jane = Api::connect(Credentials { tls, token: None, ..api.credentials().clone() });
        let review = jane.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}));
        assert_eq!(review.str_at("status.userInfo.username"), "jane");
        assert_eq!(*review.at("status.userInfo.groups"), json!(["staff", "system:authenticated"]));
    }
}

#[test]
fn a_node_renews_its_own_client_certificate_and_gets_no_other_unasked() {
    let scene = control_plane();
    let (api, key) = (&scene.api, KeyPair::generate().unwrap());
    let node = user_with(&scene, "system:node:a", &[rule("create", "certificatesigningrequests/selfnodeclient", &[])]);
    let ask = |name, hosts, signer, purpose| {
        submit(&scene, &node, &request(&key, [name, "system:nodes"], hosts, signer, purpose))
    };
    let stranger = user_with(&scene, "stranger", &[rule("create", "certificatesigningrequests/selfnodeclient", &[])]);
    let foreign = request(&key, ["system:node:a", "system:nodes"], &[], KUBELET_CLIENT, "client auth");
    let foreign = submit(&scene, &stranger, &foreign);
    let serving = ask("system:node:a", &["10.0.0.1"], KUBELET_SERVING, "server auth");
    let nameless = ask("system:node:a", &[], KUBELET_SERVING, "server auth");
    let own = ask("system:node:a", &[], KUBELET_CLIENT, "client auth");
    certificate(api, &own);
    assert_eq!(api.get(&own).items_at("status.conditions")[0]["reason"], "AutoApproved");

    for path in [&serving, &nameless] {
        assert!(!api.get(path).has("status.conditions"));
        api.patch(&format!("{path}/approval"), &condition("Approved"));
    }
    certificate(api, &serving);
    let failed = api.wait_for_condition(&nameless, "Failed");
    assert_eq!(find_condition(&failed, "Failed").unwrap()["reason"], "SignerValidationFailure");
    assert!(!failed.has("status.certificate") && !api.get(&foreign).has("status.conditions"));
}

#[test]
fn approving_and_signing_need_a_right_to_the_signer() {
    let (scene, key) = (api_server(), KeyPair::generate().unwrap());
    let rules = [
        rule("patch", "certificatesigningrequests/approval", &[]),
        rule("patch", "certificatesigningrequests/status", &[]),
        rule("approve", "signers", &["a.example/*"]),
        rule("sign", "signers", &["b.example/signer"]),
    ];
    let user = user_with(&scene, "clerk", &rules);
    let attempt = |signer, subresource, kind| {
        let path = submit(&scene, &user, &request(&key, ["jane", "staff"], &[], signer, "client auth"));
        let call = scene.api.call("PATCH", &format!("{path}/{subresource}")).header("impersonate-user", &user);
        call.body(MERGE, condition(kind).to_string()).send()
    };
    attempt("a.example/signer", "approval", "Approved").ok();
    attempt("b.example/signer", "approval", "Denied").refused(403, "not permitted to approve");
    attempt("b.example/signer", "status", "Failed").ok();
    attempt("a.example/signer", "status", "Failed").refused(403, "not permitted to sign");

    let master = request(&key, ["jane", "system:masters"], &[], CLIENT, "client auth");
    scene.api.call("POST", REQUESTS).json(&master).send().refused(403, "system:masters group is not allowed");
}
