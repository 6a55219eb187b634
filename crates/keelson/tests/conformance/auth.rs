//! Service accounts, their tokens, reviews and certificate requests.

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_e2e::becomes;
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{api_server, assert_holds};
use crate::lifecycle::Kind;

/// Covers: should run through the lifecycle of a ServiceAccount
/// Covers: should update a ServiceAccount
#[test]
fn service_accounts() {
    let automount = |value: bool| json!({"automountServiceAccountToken": value});
    Kind::new(&api_server(), "v1", "serviceaccounts", json!({})).lives_with(automount(false), automount(true));
}

/// Covers: should create a serviceAccountToken and ensure a successful TokenReview
#[test]
fn a_requested_token_passes_review() {
    let scene = api_server();
    let account = scene.create(&scene.core("serviceaccounts"), &json!({"metadata": {"name": "robot"}}));
    let request = scene.api.create(&scene.core("serviceaccounts/robot/token"), &json!({"spec": {}}));
    let token = request.str_at("status.token");
    assert_ne!(token, "");
    let review = |token: &str| {
        scene.api.create("/apis/authentication.k8s.io/v1/tokenreviews", &json!({"spec": {"token": token}}))
    };
    let user = json!({
        "username": format!("system:serviceaccount:{}:robot", scene.namespace), "uid": account.at("metadata.uid"),
    });
    assert_holds(&review(token), &json!({"status": {"authenticated": true, "error": null, "user": user}}));
    assert!(!review("not-a-token").bool_at("status.authenticated"));
}

/// Covers: should support SubjectReview API operations
#[test]
fn access_reviews_agree_with_real_requests() {
    let scene = api_server();
    let (api, namespace) = (&scene.api, &scene.namespace);
    scene.create(&scene.core("serviceaccounts"), &json!({"metadata": {"name": "robot"}}));
    let user = format!("system:serviceaccount:{namespace}:robot");
    let verdicts = |resource: &str| {
        let review = json!({"spec": {
            "user": user,
            "groups": ["system:authenticated", "system:serviceaccounts", format!("system:serviceaccounts:{namespace}")],
            "resourceAttributes": {"verb": "list", "version": "v1", "resource": resource, "namespace": namespace},
        }});
        let allowed = |path: &str| {
            api.create(&format!("/apis/authorization.k8s.io/v1/{path}"), &review).bool_at("status.allowed")
        };
        let code = api.call("GET", &scene.core(resource)).header("impersonate-user", &user).send().code;
        (code, allowed("subjectaccessreviews"), allowed(&format!("namespaces/{namespace}/localsubjectaccessreviews")))
    };
    assert_eq!(verdicts("configmaps"), (403, false, false));

    let rbac = format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}");
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list"]});
    scene.create(&format!("{rbac}/roles"), &json!({"metadata": {"name": "reader"}, "rules": [rule]}));
    let binding = json!({
        "metadata": {"name": "reader"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount", "name": "robot", "namespace": namespace}],
    });
    scene.create(&format!("{rbac}/rolebindings"), &binding);
    becomes(|| verdicts("configmaps"), (200, true, true));
    assert_eq!(verdicts("secrets"), (403, false, false));
}

/// Covers: should support CSR API operations
#[test]
fn certificate_signing_requests() {
    let scene = api_server();
    let request = json!({"spec": {
        "request": BASE64_STANDARD.encode(include_str!("request.pem")),
        "signerName": "example.com/test", "usages": ["digital signature", "server auth"], "expirationSeconds": 3600,
    }});
    let requests = Kind::new(&scene, "certificates.k8s.io/v1", "certificatesigningrequests", request);
    let path = requests.lives().create(4, "signed");
    let approved = |reason: &str| json!({"type": "Approved", "status": "True", "reason": reason});
    let [patched, updated] = ["Patched", "Updated"].map(|reason| json!({"status": {"conditions": [approved(reason)]}}));
    requests.write_through(&path, "approval", &patched, &updated);

    let issued = json!({"status": {"certificate": BASE64_STANDARD.encode(include_str!("certificate.pem"))}});
    let mut conditions = scene.api.get(&path).items_at("status.conditions").to_vec();
    conditions.push(json!({"type": "Tested", "status": "True"}));
    requests.write_through(&path, "status", &issued, &json!({"status": {"conditions": conditions}}));
}
