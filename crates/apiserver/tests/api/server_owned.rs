//! What the server itself reports or fills in: component statuses and requesters.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_primitives::{JsonExt, time};
use rcgen::{CertificateParams, KeyPair};
use serde_json::json;

use crate::support::{Api, MERGE, PROTOBUF, names};

#[tokio::test]
async fn a_component_is_healthy_if_it_runs_here_or_holds_its_lease() {
    const COMPONENTS: &str = "/api/v1/componentstatuses";
    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
    let api = Api::start().await;
    let healthy = async || {
        let mut list = api.get(COMPONENTS).await.expect(200);
        list.ensure_array("items").retain(|component| component.at("conditions")[0].str_at("status") == "True");
        names(&list).join(",")
    };
    assert_eq!(healthy().await, "etcd-0");

    api.server.add_local_component("controller-manager");
    let renewed = time::now().replace('Z', ".000000Z");
    let spec = json!({"holderIdentity": "a", "leaseDurationSeconds": 600, "renewTime": renewed});
    api.create(LEASES, json!({"metadata": {"name": "kube-scheduler"}, "spec": spec})).await;
    assert_eq!(healthy().await, "controller-manager,etcd-0,scheduler");

    let expired = json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}});
    api.patch(&format!("{LEASES}/kube-scheduler"), MERGE, expired).await.expect(200);
    assert_eq!(healthy().await, "controller-manager,etcd-0");

    let selected = api.get(&format!("{COMPONENTS}?fieldSelector=metadata.name%3Detcd-0")).await.expect(200);
    assert_eq!(names(&selected), ["etcd-0"]);
    assert_eq!(api.get_as(COMPONENTS, PROTOBUF).await.code, 200);
    api.get(&format!("{COMPONENTS}/other")).await.expect(404);
    api.delete(&format!("{COMPONENTS}/scheduler")).await.expect(405);
}

#[tokio::test]
async fn a_signing_request_names_its_real_requester() {
    let api = Api::start().await;
    let pem = CertificateParams::default().serialize_request(&KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let mut spec = json!({"request": STANDARD.encode(pem), "signerName": "example.com/a", "usages": ["client auth"]});
    spec.set_at("username", "claimed");
    spec.set_at("extra.claimed", vec!["yes"]);
    let request = json!({"metadata": {"name": "a"}, "spec": spec});
    let created = api.create("/apis/certificates.k8s.io/v1/certificatesigningrequests", request).await;
    assert!(!matches!(created.str_at("spec.username"), "" | "claimed") && !created.has("spec.extra"));
    assert!(created.strings_at("spec.groups").any(|group| group == "system:authenticated"));
}
