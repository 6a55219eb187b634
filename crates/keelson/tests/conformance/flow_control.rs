//! FlowSchemas and priority levels in use. Their API operations are in `extension`.

use keelson_e2e::{becomes, find_condition};
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::api_server;

const SCHEMAS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas";
const LEVELS: &str = "/apis/flowcontrol.apiserver.k8s.io/v1/prioritylevelconfigurations";

#[test]
fn a_schema_classifies_requests_once_its_level_exists() {
    let scene = api_server();
    let (api, name) = (&scene.api, scene.namespace.as_str());
    let rule = json!({
        "subjects": [{"kind": "User", "user": {"name": name}}],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    });
    let spec = json!({"priorityLevelConfiguration": {"name": name}, "rules": [rule]});
    let schema = scene.create(SCHEMAS, &json!({"metadata": {"name": name}, "spec": spec}));
    let dangling = || {
        let schema = api.get(&format!("{SCHEMAS}/{name}"));
        find_condition(&schema, "Dangling").map(|it| format!("{} {}", it.str_at("status"), it.str_at("reason")))
    };
    let matched = |user: &str| {
        let headers = api.call("GET", "/version").header("impersonate-user", user).send().headers;
        ["flowschema", "prioritylevel"]
            .map(|it| headers[format!("x-kubernetes-pf-{it}-uid")].to_str().unwrap().to_owned())
    };
    let default =
        [SCHEMAS, LEVELS].map(|path| api.get(&format!("{path}/global-default")).str_at("metadata.uid").to_owned());
    becomes(dangling, Some("True NotFound".to_owned()));
    assert_eq!(matched(name), default);

    let limited = json!({"nominalConcurrencyShares": 1, "limitResponse": {"type": "Reject"}});
    let level =
        scene.create(LEVELS, &json!({"metadata": {"name": name}, "spec": {"type": "Limited", "limited": limited}}));
    becomes(dangling, Some("False Found".to_owned()));
    becomes(|| matched(name), [&schema, &level].map(|object| object.str_at("metadata.uid")));
    assert_eq!(matched("someone-else"), default);
}
