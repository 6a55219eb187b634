//! The token that a pod finds in its file system.

use keelson_e2e::{Api, becomes};
use keelson_pki::{Credentials, client_config};
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::*;

const MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const ROLE_BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings";

#[test]
fn a_mounted_token_works_through_the_kubernetes_service_until_its_pod_is_gone() {
    let Some((mut cluster, api)) = running_node() else { return };
    api.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": "reader"}}));
    let binding = json!({
        "metadata": {"name": "reader"},
        "roleRef": {"kind": "ClusterRole", "name": "view"},
        "subjects": [{"kind": "ServiceAccount", "name": "reader"}],
    });
    api.create(ROLE_BINDINGS, &binding);
    let path = start_pod(&api, &pod("app", json!({"serviceAccountName": "reader", "containers": [server("")]})));

    let [token, authority, namespace] =
        ["token", "ca.crt", "namespace"].map(|file| api.run_tool(&path, &["cat", &format!("{MOUNT}/{file}")]).1);
    let (_, environment) = api.run_tool(&path, &["env"]);
    let [host, port] = ["KUBERNETES_SERVICE_HOST=", "KUBERNETES_SERVICE_PORT="]
        .map(|name| environment.lines().find_map(|line| line.strip_prefix(name)).unwrap());
    let as_pod = Api::connect(Credentials {
        server: format!("https://{host}:{port}"),
        tls: client_config(&authority, None).unwrap(),
        server_name: None,
        token: Some(token.clone()),
    });

    assert_eq!(as_pod.list(&format!("/api/v1/namespaces/{namespace}/pods"))[0].name(), "app");
    let secrets = as_pod.call("GET", "/api/v1/namespaces/default/secrets").send();
    secrets.refused(403, "system:serviceaccount:default:reader");
    let review = as_pod.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}));
    let extra = review.at("status.userInfo.extra");
    assert_eq!(extra["authentication.kubernetes.io/pod-uid"][0], api.get(&path)["metadata"]["uid"]);

    api.delete(&path);
    becomes(|| as_pod.call("GET", PODS).send().code, 401);
    assert!(!cluster.stop().contains(token.rsplit('.').next().unwrap()), "the token is in the log");
}
