use serde_json::json;

use super::*;

/// Whatever is named `mine` belongs to the node `a`.
struct Mine;

impl Graph for Mine {
    fn connects(&self, node: &str, _: Kind, _: &str, name: &str) -> bool {
        node == "a" && name == "mine"
    }
}

#[test]
fn a_node_reaches_its_own_objects_only() {
    #[rustfmt::skip]
    let cases = [
        ("get",    "/secrets",                       "team",          "mine",  "",                 true),
        ("watch",  "/configmaps",                    "team",          "mine",  "",                 true),
        ("get",    "/secrets",                       "team",          "other", "",                 false),
        ("list",   "/secrets",                       "team",          "",      "",                 false),
        ("list",   "/secrets",                       "",              "mine",  "",                 false),
        ("update", "/secrets",                       "team",          "mine",  "",                 false),
        ("patch",  "/persistentvolumeclaims/status", "team",          "mine",  "",                 true),
        ("patch",  "/persistentvolumeclaims",        "team",          "mine",  "",                 false),
        ("create", "/serviceaccounts/token",         "team",          "mine",  "",                 true),
        ("create", "/serviceaccounts/token",         "team",          "other", "",                 false),
        ("watch",  "/nodes",                         "",              "a",     "",                 true),
        ("get",    "/nodes",                         "",              "b",     "",                 false),
        ("delete", "/nodes",                         "",              "a",     "",                 false),
        ("get",    "/nodes/proxy",                   "",              "a",     "",                 false),
        ("list",   "/pods",                          "",              "",      "spec.nodeName=a",  true),
        ("list",   "/pods",                          "",              "",      "spec.nodeName!=a", false),
        ("list",   "/pods",                          "",              "",      "spec.nodeName=b",  false),
        ("create", "/pods/exec",                     "team",          "mine",  "",                 false),
        ("patch",  "coordination.k8s.io/leases",     LEASE_NAMESPACE, "a",     "",                 true),
        ("patch",  "coordination.k8s.io/leases",     LEASE_NAMESPACE, "b",     "",                 false),
        ("create", "coordination.k8s.io/leases",     "kube-system",   "",      "",                 false),
        ("get",    "example.com/secrets",            "team",          "mine",  "",                 false),
    ];
    for (verb, what, namespace, name, field_selector, expected) in cases {
        let (group, resource) = what.split_once('/').unwrap();
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let access =
            Access { verb, group, resource, subresource, namespace, name, field_selector, ..Access::default() };
        assert_eq!(decide("a", &access, &Mine, &FeatureGates::default()).is_allowed(), expected, "{access:?}");
    }
}

#[test]
fn a_node_needs_both_the_name_and_the_group() {
    assert_eq!(name_of(&UserInfo::new("system:node:a", &[GROUP])), Some("a"));
    assert_eq!(name_of(&UserInfo::new("system:node:a", &[])), None);
    assert_eq!(name_of(&UserInfo::new("a", &[GROUP])), None);
}

#[test]
fn every_place_in_a_pod_that_names_an_object_counts() {
    let pod = json!({"metadata": {"name": "p"}, "spec": {
        "serviceAccountName": "account",
        "imagePullSecrets": [{"name": "pull"}],
        "initContainers": [{"env": [{"valueFrom": {"secretKeyRef": {"name": "variable"}}}]}],
        "ephemeralContainers": [{"envFrom": [{"configMapRef": {"name": "whole"}}]}],
        "volumes": [
            {"name": "a", "csi": {"nodePublishSecretRef": {"name": "publish"}}},
            {"name": "b", "projected": {"sources": [{"configMap": {"name": "projected"}}]}},
            {"name": "c", "ephemeral": {"volumeClaimTemplate": {}}},
        ],
    }, "status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "generated"}]}});
    let found: Vec<_> = pod_references(&pod).iter().map(|(kind, name)| format!("{kind:?} {name}")).collect();
    let expected = "ServiceAccount account, Secret pull, Secret variable, ConfigMap whole, Secret publish, \
                    ConfigMap projected, ResourceClaim generated, PersistentVolumeClaim p-c";
    assert_eq!(found.join(", "), expected);
}

#[test]
fn a_csi_controllers_secret_is_not_for_the_node() {
    let secret = |name| json!({"namespace": "storage", "name": name});
    let csi = json!({"nodeStageSecretRef": secret("stage"), "controllerPublishSecretRef": secret("attach")});
    assert_eq!(volume_secrets(&json!({"spec": {"csi": csi}})), [("storage", "stage")]);
    let spec = json!({"claimRef": {"namespace": "team", "name": "data"}, "rbd": {"secretRef": {"name": "ceph"}}});
    assert_eq!(volume_secrets(&json!({"spec": spec})), [("team", "ceph")]);
}
