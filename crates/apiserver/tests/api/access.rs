//! RBAC and impersonation.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, PODS, config_map, pod};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";

async fn grant(api: &Api, user: &str, mut rule: Value) {
    rule.set_at("apiGroups", json!([""]));
    api.create(&format!("{RBAC}/roles"), json!({"metadata": {"name": user}, "rules": [rule]})).await;
    let binding = json!({
        "metadata": {"name": user},
        "roleRef": {"kind": "Role", "name": user},
        "subjects": [{"kind": "User", "name": user}],
    });
    api.create(&format!("{RBAC}/rolebindings"), binding).await;
}

#[tokio::test]
async fn a_binding_holds_from_its_creation_to_its_deletion() {
    let api = Api::start().await;
    let ada = api.as_user("ada");
    ada.get("/apis").await.expect(200);
    let expected = r#"configmaps is forbidden: User "ada" cannot list resource "configmaps" in API group "" in the namespace "default""#;
    assert_eq!(ada.get(CONFIG_MAPS).await.expect(403).str_at("message"), expected);

    grant(&api, "ada", json!({"verbs": ["list"], "resources": ["configmaps"], "resourceNames": ["a"]})).await;
    let one = format!("{CONFIG_MAPS}?fieldSelector=metadata.name%3Da");
    ada.get(&one).await.expect(200);
    ada.get(CONFIG_MAPS).await.expect(403);
    ada.get("/api/v1/configmaps?fieldSelector=metadata.name%3Da").await.expect(403);

    api.delete(&format!("{RBAC}/rolebindings/ada")).await.expect(200);
    ada.get(&one).await.expect(403);
}

#[tokio::test]
async fn only_the_entitled_may_impersonate() {
    let api = Api::start().await;
    let as_ada = [("impersonate-user", "ada")];
    assert!(api.raw("GET", CONFIG_MAPS, &as_ada, "").await.expect(403).str_at("message").contains(r#"User "ada""#));
    let as_master = [("impersonate-user", "ada"), ("impersonate-group", "system:masters")];
    api.raw("GET", CONFIG_MAPS, &as_master, "").await.expect(200);
    let refusal = api.as_user("ada").raw("GET", CONFIG_MAPS, &as_master, "").await.expect(403);
    assert!(refusal.str_at("message").contains("cannot impersonate"));
}

#[tokio::test]
async fn creating_by_patch_and_exec_by_get_need_create() {
    let api = Api::start().await;
    api.create(PODS, pod("a", Some("node"))).await;
    grant(&api, "ada", json!({"verbs": ["get", "patch"], "resources": ["configmaps", "pods/exec"]})).await;
    let mut object = config_map("a");
    object.set_at("apiVersion", "v1");
    object.set_at("kind", "ConfigMap");

    let ada = api.as_user("ada");
    let applied = ada.patch(&format!("{CONFIG_MAPS}/a?fieldManager=m"), "application/apply-patch+yaml", object).await;
    for reply in [applied, ada.get(&format!("{PODS}/a/exec?command=id")).await] {
        assert!(reply.expect(403).str_at("message").contains("cannot create"));
    }
}
