//! RBAC and impersonation.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, MERGE, PODS, config_map, pod};

const CLUSTER_ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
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

fn binding(name: &str, role: &str, user: &str) -> Value {
    let subjects = json!([{"kind": "User", "name": user}]);
    json!({"metadata": {"name": name}, "roleRef": {"kind": "ClusterRole", "name": role}, "subjects": subjects})
}

fn role(name: &str, verbs: &[&str], resource: &str) -> Value {
    json!({"metadata": {"name": name}, "rules": [{"verbs": verbs, "apiGroups": ["*"], "resources": [resource]}]})
}

#[tokio::test]
async fn granting_more_than_one_holds_needs_escalate_or_bind() {
    let api = Api::start().await;
    let (ada, roles, bindings) = (api.as_user("ada"), format!("{RBAC}/roles"), format!("{RBAC}/rolebindings"));
    api.create(&bindings, binding("ada", "admin", "ada")).await;
    ada.create(&bindings, binding("bob", "view", "bob")).await;
    ada.send("POST", &bindings, &binding("later", "not-yet", "ada")).await.expect(404);
    let wide = [(&roles, role("wide", &["get"], "nodes")), (&bindings, binding("wide", "cluster-admin", "ada"))];
    for (path, object) in &wide {
        let refusal = ada.send("POST", path, object).await.expect(403);
        assert!(refusal.str_at("message").contains("attempting to grant RBAC permissions not currently held"));
    }

    api.create(&roles, role("nodes", &["get"], "nodes")).await;
    let nodes = format!("{roles}/nodes");
    ada.patch(&nodes, MERGE, json!({"metadata": {"finalizers": ["orphan"]}})).await.expect(200);
    ada.patch(&nodes, MERGE, role("nodes", &["*"], "nodes")).await.expect(403);

    api.create(CLUSTER_ROLES, role("trusted", &["escalate", "bind"], "*")).await;
    api.create(&bindings, binding("trusted", "trusted", "ada")).await;
    for (path, object) in wide {
        ada.create(path, object).await;
    }
}

#[tokio::test]
async fn aggregating_needs_every_right() {
    let api = Api::start().await;
    api.create(CLUSTER_ROLES, role("author", &["create"], "clusterroles")).await;
    api.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding("ada", "author", "ada")).await;
    let all = json!({"metadata": {"name": "all"}, "aggregationRule": {"clusterRoleSelectors": [{}]}});
    let refusal = api.as_user("ada").send("POST", CLUSTER_ROLES, &all).await.expect(403);
    assert!(refusal.str_at("message").contains("cluster-admin privileges"));
}

#[tokio::test]
async fn reviews_tell_what_a_user_may_do_and_why() {
    let api = Api::start().await;
    grant(&api, "ada", json!({"verbs": ["get"], "resources": ["pods"]})).await;
    let ada = api.as_user("ada");
    let ask = async |api: &Api, resource: &str, spec: Value| {
        api.send("POST", &format!("/apis/authorization.k8s.io/v1/{resource}"), &json!({"spec": spec})).await
    };
    let pods = |namespace| json!({"namespace": namespace, "verb": "get", "resource": "pods"});
    let about_ada = |namespace| json!({"user": "ada", "resourceAttributes": pods(namespace)});
    let local = "namespaces/default/localsubjectaccessreviews";
    let reason = r#"RBAC: allowed by RoleBinding "ada/default" of Role "ada" to User "ada""#;
    let allowed = [
        ask(&api, "subjectaccessreviews", about_ada("default")).await,
        ask(&api, local, about_ada("default")).await,
        ask(&ada, "selfsubjectaccessreviews", json!({"resourceAttributes": pods("default")})).await,
    ];
    for reply in allowed {
        assert_eq!(reply.expect(201)["status"], json!({"allowed": true, "reason": reason}));
    }
    let elsewhere = ask(&api, "namespaces/absent/localsubjectaccessreviews", about_ada("absent")).await;
    assert_eq!(elsewhere.expect(201)["status"], json!({"allowed": false}));
    ask(&api, local, about_ada("other")).await.expect(422);
    ask(&api, "subjectaccessreviews", json!({"resourceAttributes": pods("default")})).await.expect(422);
    ask(&ada, "subjectaccessreviews", about_ada("default")).await.expect(403);

    let rules = ask(&ada, "selfsubjectrulesreviews", json!({"namespace": "default"})).await.expect(201);
    let granted = json!({"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]});
    assert_eq!(rules.items_at("status.resourceRules").last(), Some(&granted));
}
