//! What a node may read and write: the Node authorizer and NodeRestriction together.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::*;

const CORE: &str = "/api/v1/namespaces/default";
const NODES: &str = "/api/v1/nodes";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// An administrator and the node `a`, in a cluster with the nodes `a` and `b`.
async fn cluster() -> (Api, Api) {
    let api = Api::start().await;
    for name in ["a", "b"] {
        api.create(NODES, json!({"metadata": {"name": name}})).await;
    }
    (api.clone(), api.as_user("system:node:a"))
}

fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    object.set_at(path, value);
    object
}

#[track_caller]
fn refused(reply: Reply, phrase: &str) {
    let status = reply.expect(403);
    assert!(status.str_at("message").contains(phrase), "{status}");
}

#[tokio::test]
async fn a_node_reads_what_its_pods_need_from_binding_to_deletion() {
    let (api, node) = cluster().await;
    let secret = |name| json!({"namespace": "kube-system", "name": name});
    let csi = json!({"driver": "d", "volumeHandle": "h", "nodeStageSecretRef": secret("stage"), "controllerPublishSecretRef": secret("attach")});
    let claim = json!({"namespace": "default", "name": "data"});
    let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "claimRef": claim, "csi": csi});
    api.create("/api/v1/persistentvolumes", json!({"metadata": {"name": "disk"}, "spec": spec})).await;
    let volumes = json!([
        {"name": "unused", "secret": {"secretName": "used"}},
        {"name": "claim", "persistentVolumeClaim": {"claimName": "data"}},
    ]);
    api.create(PODS, with(pod("web", None), "spec.volumes", volumes)).await;

    let needed = [
        "namespaces/default/pods/web",
        "namespaces/default/secrets/used",
        "namespaces/default/secrets?fieldSelector=metadata.name%3Dused",
        "namespaces/default/configmaps/kube-root-ca.crt",
        "namespaces/default/serviceaccounts/default",
        "namespaces/default/persistentvolumeclaims/data",
        "persistentvolumes/disk",
        "namespaces/kube-system/secrets/stage",
    ];
    let others = [
        "namespaces/default/secrets/unused",
        "namespaces/default/configmaps/used",
        "namespaces/kube-system/secrets/used",
        "namespaces/kube-system/secrets/attach",
        "namespaces/default/secrets",
        "secrets?fieldSelector=metadata.name%3Dused",
        "pods?fieldSelector=spec.nodeName%3Db",
        "pods?fieldSelector=&fieldSelector=spec.nodeName%3Da",
    ];
    let readable = async |by: &Api| {
        let mut readable = Vec::new();
        for path in needed.into_iter().chain(others) {
            readable.extend((by.get(&format!("/api/v1/{path}")).await.code != 403).then_some(path));
        }
        readable
    };
    assert_eq!(readable(&node).await, [""; 0]);
    api.create(&format!("{PODS}/web/binding"), json!({"metadata": {"name": "web"}, "target": {"name": "a"}})).await;
    assert_eq!(readable(&node).await, needed);
    assert_eq!(readable(&api.as_user("system:node:c")).await, [""; 0]);
    assert_eq!(names(&node.get("/api/v1/pods?fieldSelector=spec.nodeName%3Da").await.expect(200)), ["web"]);
    api.delete(&format!("{PODS}/web?gracePeriodSeconds=0")).await.expect(200);
    assert_eq!(readable(&node).await, [""; 0]);
    refused(node.get(&format!("{CORE}/secrets/used")).await, "no relationship found between node 'a' and this object");
}

#[tokio::test]
async fn a_node_changes_only_its_own_node_and_lease() {
    let (_, node) = cluster().await;
    let label = |key: &str| json!({"metadata": {"labels": {key: "x"}}});
    let owner = json!([{"apiVersion": "v1", "kind": "Pod", "name": "p", "uid": "1"}]);
    let cases = [
        ("b", label("team"), r#"not allowed to modify node "b""#),
        ("b/status", json!({"status": {"phase": "Running"}}), r#"not allowed to modify node "b""#),
        ("a", label("node-restriction.kubernetes.io/safe"), "not allowed to modify labels"),
        ("a/status", label("node-role.kubernetes.io/control-plane"), "not allowed to modify labels"),
        ("a", json!({"spec": {"taints": null}}), "not allowed to modify taints"),
        ("a", json!({"metadata": {"ownerReferences": owner}}), "not allowed to modify ownerReferences"),
    ];
    for (path, patch, phrase) in cases {
        refused(node.patch(&format!("{NODES}/{path}"), MERGE, patch).await, phrase);
    }
    node.patch(&format!("{NODES}/a"), MERGE, label("topology.kubernetes.io/zone")).await.expect(200);

    let named = |name| json!({"metadata": {"name": name}, "spec": {}});
    refused(node.send("POST", NODES, &named("c")).await, "not allowed to modify node");
    for path in ["coordination.k8s.io/v1/namespaces/kube-node-lease/leases", "storage.k8s.io/v1/csinodes"] {
        refused(node.send("POST", &format!("/apis/{path}"), &named("b")).await, "with the same name");
        node.create(&format!("/apis/{path}"), named("a")).await;
    }
}

#[tokio::test]
async fn a_node_writes_only_its_own_pods_and_makes_only_plain_mirrors() {
    let (api, node) = cluster().await;
    api.create(PODS, pod("mine", Some("a"))).await;
    api.create(PODS, pod("theirs", Some("b"))).await;
    let status = async |name, patch| node.patch(&format!("{PODS}/{name}/status"), MERGE, patch).await;
    status("mine", json!({"status": {"phase": "Running"}})).await.expect(200);
    refused(status("theirs", json!({"status": {"phase": "Running"}})).await, "spec.nodeName set to itself");
    refused(status("mine", json!({"metadata": {"labels": {"app": "bank"}}})).await, "cannot update labels");
    let claims = json!({"status": {"resourceClaimStatuses": [{"name": "x", "resourceClaimName": "y"}]}});
    refused(status("mine", claims).await, "cannot update resource claim");
    refused(node.delete(&format!("{PODS}/theirs")).await, "can only delete pods");
    let evict =
        async |name| node.send("POST", &format!("{PODS}/{name}/eviction"), &json!({"metadata": {"name": name}})).await;
    refused(evict("theirs").await, "can only evict pods");
    evict("mine").await.expect(201);

    let uid = api.get(&format!("{NODES}/a")).await.expect(200).at("metadata.uid").clone();
    let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": uid, "controller": true}]);
    let mirror = with(pod("static", Some("a")), "metadata.annotations", json!({"kubernetes.io/config.mirror": "1"}));
    let mirror = with(mirror, "metadata.ownerReferences", owner);
    let cases = [
        ("metadata.annotations", json!({}), "can only create mirror pods"),
        ("spec.nodeName", json!("b"), "spec.nodeName set to itself"),
        ("metadata.ownerReferences", json!([]), "an owner reference set to itself"),
        ("spec.volumes", json!([{"name": "v", "configMap": {"name": "c"}}]), "reference configmaps"),
        ("spec.volumes", json!([{"name": "v", "csi": {"driver": "d"}}]), "reference csidrivers"),
    ];
    for (path, value, phrase) in cases {
        refused(node.send("POST", PODS, &with(mirror.clone(), path, value)).await, phrase);
    }
    node.create(PODS, mirror).await;
}

#[tokio::test]
async fn a_node_gets_tokens_only_for_its_pods_and_their_audiences() {
    let (api, node) = cluster().await;
    let (mine, theirs) =
        (api.create(PODS, pod("mine", Some("a"))).await, api.create(PODS, pod("theirs", Some("b"))).await);
    let ask = async |pod: Option<&Value>, audiences: &[&str]| {
        let bound =
            pod.map(|it| json!({"apiVersion": "v1", "kind": "Pod", "name": it.name(), "uid": it.at("metadata.uid")}));
        let request = json!({"spec": {"boundObjectRef": bound, "audiences": audiences}});
        node.send("POST", &format!("{CORE}/serviceaccounts/default/token"), &request).await
    };
    ask(Some(&mine), &[]).await.expect(201);
    refused(ask(None, &[]).await, "not bound to a pod");
    refused(ask(Some(&theirs), &[]).await, "on a different node");
    refused(ask(Some(&mine), &["vault"]).await, r#"audience "vault" not found in pod spec"#);

    let verbs = ["request-serviceaccounts-token-audience"];
    let rule = json!({"verbs": verbs, "apiGroups": [""], "resources": ["vault"], "resourceNames": ["default"]});
    api.create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": "vault"}, "rules": [rule]})).await;
    let (role, nodes) =
        (json!({"kind": "ClusterRole", "name": "vault"}), json!({"kind": "Group", "name": "system:nodes"}));
    let binding = json!({"metadata": {"name": "vault"}, "roleRef": role, "subjects": [nodes]});
    api.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
    ask(Some(&mine), &["vault"]).await.expect(201);
    refused(ask(Some(&mine), &["vault", "other"]).await, "0 or 1 audiences");
}

#[tokio::test]
async fn a_node_reports_only_the_size_of_its_claims() {
    let (api, node) = cluster().await;
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    api.create(&format!("{CORE}/persistentvolumeclaims"), json!({"metadata": {"name": "data"}, "spec": spec})).await;
    let volumes = json!([{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]);
    api.create(PODS, with(pod("web", Some("a")), "spec.volumes", volumes)).await;
    let status = format!("{CORE}/persistentvolumeclaims/data/status");
    node.patch(&status, MERGE, json!({"status": {"capacity": {"storage": "2Gi"}}})).await.expect(200);
    refused(node.patch(&status, MERGE, json!({"status": {"phase": "Lost"}})).await, "fields other than");
}

#[tokio::test]
async fn a_node_asks_for_certificates_in_its_own_name_only() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let (_, node) = cluster().await;
    for (name, code) in [("b", 403), ("a", 201)] {
        let mut wanted = rcgen::CertificateParams::default();
        wanted.distinguished_name.push(rcgen::DnType::CommonName, format!("system:node:{name}"));
        let pem = wanted.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
        let signer = "kubernetes.io/kube-apiserver-client-kubelet";
        let spec = json!({"request": BASE64_STANDARD.encode(pem), "signerName": signer, "usages": ["client auth"]});
        let request = json!({"metadata": {"name": name}, "spec": spec});
        node.send("POST", "/apis/certificates.k8s.io/v1/certificatesigningrequests", &request).await.expect(code);
    }
}

#[tokio::test]
async fn an_older_cluster_loses_the_wide_binding_of_nodes() {
    let (api, node) = cluster().await;
    let binding = format!("{RBAC}/clusterrolebindings/system:node");
    let subjects = json!([{"kind": "Group", "name": "system:nodes"}, {"kind": "User", "name": "legacy"}]);
    api.patch(&binding, MERGE, json!({"subjects": subjects})).await.expect(200);
    node.get("/api/v1/secrets").await.expect(200);

    let api = Api::start_with(config(), api.store.clone()).await;
    api.as_user("system:node:a").get("/api/v1/secrets").await.expect(403);
    api.as_user("legacy").get("/api/v1/secrets").await.expect(200);
}
