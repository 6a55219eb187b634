//! ClusterRoles that are made of others.

use keelson_e2e::becomes;
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::control_plane;

const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";

#[test]
fn an_aggregated_role_gains_and_loses_the_rules_of_its_parts() {
    let scene = control_plane();
    let (whole, part) = (&scene.namespace, format!("{}-part", scene.namespace));
    let labels = json!({"part-of": whole});
    let selecting = json!({"clusterRoleSelectors": [{"matchLabels": labels}]});
    scene.create(ROLES, &json!({"metadata": {"name": whole}, "aggregationRule": selecting}));
    let rules = || scene.api.get(&format!("{ROLES}/{whole}")).items_at("rules").to_vec();
    let rule = json!({"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]});
    scene.create(ROLES, &json!({"metadata": {"name": part, "labels": labels}, "rules": [rule]}));
    becomes(rules, [rule]);
    scene.api.delete(&format!("{ROLES}/{part}"));
    becomes(|| rules().len(), 0);
}
