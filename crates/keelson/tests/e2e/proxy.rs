//! Reaching pods through the API server.

use keelson_e2e::until;
use keelson_primitives::JsonExt;

use crate::fixtures::*;

#[test]
fn the_proxy_reaches_a_pod_and_the_pods_of_a_service() {
    let Some((_cluster, api)) = running_node() else { return };
    deploy_web(&api, "proxied");
    let get = |path: String| api.call("GET", &path).send().text();
    for pod in web_pods(&api, 2) {
        let (name, expected) = (pod.name(), format!("proxied\npod: {}\n", pod.name()));
        assert_eq!(get(format!("{PODS}/{name}:8080/proxy/a/b?c=d")), expected);
        until("the pod's log", || get(format!("{PODS}/{name}/log")).contains("GET /a/b?c=d ").then_some(()));
        until("the pod's turn", || (get(format!("{SERVICES}/web:80/proxy/")) == expected).then_some(()));
        api.call("GET", &format!("{PODS}/{name}:8081/proxy/")).send().refused(503, "error trying to reach service");
    }
}
