//! Constrained impersonation: a grant for an identity, and a grant for what may be done under it.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, JSON, PODS};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const AUTHENTICATION: &str = "authentication.k8s.io";

async fn grant(api: &Api, user: &str, rules: Value) {
    api.create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": user}, "rules": rules})).await;
    let binding = json!({
        "metadata": {"name": user},
        "roleRef": {"kind": "ClusterRole", "name": user},
        "subjects": [{"kind": "User", "name": user}],
    });
    api.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
}

fn rule(verb: &str, group: &str, resource: &str, names: &[&str]) -> Value {
    json!({"verbs": [verb], "apiGroups": [group], "resources": [resource], "resourceNames": names})
}

#[tokio::test]
async fn a_constrained_grant_covers_only_its_identity_and_its_requests() {
    let api = Api::start().await;
    grant(&api, "ada", json!([rule("list", "", "pods", &[]), rule("list", "", "configmaps", &[])])).await;
    let rules = json!([
        rule("impersonate:user-info", AUTHENTICATION, "users", &["ada"]),
        rule("impersonate:user-info", AUTHENTICATION, "groups", &[]),
        rule("impersonate-on:user-info:list", "", "pods", &[]),
        rule("impersonate-on:user-info:list", "", "secrets", &[]),
    ]);
    grant(&api, "deputy", rules).await;
    #[rustfmt::skip]
    let cases = [
        ("ada", "ops",            PODS,              ""),
        ("ada", "ops",            CONFIG_MAPS,       r#"User "deputy" cannot impersonate resource "users""#),
        ("ada", "ops",            "/api/v1/secrets", r#"User "ada" cannot list"#),
        ("bob", "ops",            PODS,              "cannot impersonate:user-info"),
        ("ada", "system:masters", PODS,              "cannot impersonate"),
    ];
    for (user, group, path, complaint) in cases {
        let headers = [("impersonate-user", user), ("impersonate-group", group)];
        let reply = api.as_user("deputy").raw("GET", path, &headers, "").await;
        let body = reply.expect(if complaint.is_empty() { 200 } else { 403 });
        assert!(body.str_at("message").contains(complaint), "{body}");
    }
}

#[tokio::test]
async fn a_node_is_impersonated_by_its_name_alone() {
    let api = Api::start().await;
    let rules = json!([
        rule("impersonate:arbitrary-node", AUTHENTICATION, "nodes", &["a"]),
        rule("impersonate-on:arbitrary-node:create", AUTHENTICATION, "selfsubjectreviews", &[]),
    ]);
    grant(&api, "agent", rules).await;
    let ask = async |node| {
        let headers = [("content-type", JSON), ("impersonate-user", node)];
        api.as_user("agent").raw("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", &headers, "{}").await
    };
    let review = ask("system:node:a").await.expect(201);
    assert_eq!(review.at("status.userInfo.groups"), &json!(["system:nodes", "system:authenticated"]));
    ask("system:node:b").await.expect(403);
}

#[tokio::test]
async fn who_may_impersonate_anyone_gets_no_group_that_they_did_not_ask_for() {
    let api = Api::start().await;
    grant(&api, "root", json!([rule("*", "*", "*", &[])])).await;
    for name in ["system:node:a", "system:serviceaccount:Not:valid"] {
        let headers = [("content-type", JSON), ("impersonate-user", name)];
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let review = api.as_user("root").raw("POST", path, &headers, "{}").await.expect(201);
        assert_eq!(review.at("status.userInfo.groups"), &json!(["system:authenticated"]), "{name}");
    }
}
