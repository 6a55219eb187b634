//! What the plugins do to nodes, storage and Ingresses.

use super::*;

const CLAIMS: &str = "persistentvolumeclaims";
const STORAGE_CLASSES: &str = "storageclasses.storage.k8s.io";

#[tokio::test]
async fn new_objects_get_their_taint_or_finalizer_once() {
    #[rustfmt::skip]
    let cases = [
        ("nodes", "spec.taints", json!({"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"})),
        (CLAIMS, "metadata.finalizers", json!("kubernetes.io/pvc-protection")),
        ("persistentvolumes", "metadata.finalizers", json!("kubernetes.io/pv-protection")),
        ("volumeattributesclasses.storage.k8s.io", "metadata.finalizers", json!("kubernetes.io/vac-protection")),
    ];
    let cluster = Cluster::with([]);
    for (resource, path, expected) in cases {
        let once = cluster.admit(resource, json!({}), None).await.unwrap();
        assert_eq!(cluster.admit(resource, json!({}), Some(&once)).await, Ok(json!({})), "{resource}");
        assert_eq!(cluster.admitted(resource, once, path).await, Ok(json!([expected])), "{resource}");
    }
}

#[tokio::test]
async fn the_newest_default_class_serves_those_that_name_none() {
    #[rustfmt::skip]
    let kinds = [
        (CLAIMS, "spec.storageClassName", "volume.beta.kubernetes.io/storage-class", STORAGE_CLASSES, "storageclass"),
        ("ingresses.networking.k8s.io", "spec.ingressClassName", "kubernetes.io/ingress.class", "ingressclasses.networking.k8s.io", "ingressclass"),
    ];
    for (resource, field, annotation, classes, kind) in kinds {
        let class = |(name, year, mark)| {
            let annotations = json!({format!("{kind}.kubernetes.io/is-default-class"): mark});
            (classes, json!({"metadata": {"name": name, "creationTimestamp": year, "annotations": annotations}}))
        };
        let all = [("a", "2020", "true"), ("c", "2021", "true"), ("b", "2021", "true"), ("d", "2022", "false")];
        let cluster = Cluster::with(all.map(class));
        for (object, expected) in [
            (json!({}), json!("b")),
            (with(json!({}), field, ""), json!("")),
            (json!({"metadata": {"annotations": {annotation: "a"}}}), Value::Null),
        ] {
            assert_eq!(cluster.admitted(resource, object, field).await, Ok(expected), "{resource}");
        }
    }
}

#[tokio::test]
async fn only_bound_claims_of_a_willing_class_grow() {
    let elastic = named("elastic", json!({"allowVolumeExpansion": true}));
    let cluster = Cluster::with([(STORAGE_CLASSES, elastic), (STORAGE_CLASSES, named("rigid", json!({})))]);
    for (class, phase, size, expected) in [
        ("elastic", "Bound", "2Gi", ""),
        ("rigid", "Pending", "1024Mi", ""),
        ("elastic", "Pending", "2Gi", "Only bound persistent"),
        ("rigid", "Bound", "2Gi", "only dynamically provisioned"),
    ] {
        let of_size = |size| with(with(claim(size), "spec.storageClassName", class), "status.phase", phase);
        let refusal = cluster.admit(CLAIMS, of_size(size), Some(&of_size("1Gi"))).await.err().unwrap_or_default();
        assert_eq!(refusal.split(' ').take(3).collect::<Vec<_>>().join(" "), expected);
    }
}

#[tokio::test]
async fn only_new_pod_security_labels_must_be_well_formed() {
    let (cluster, user) = (Cluster::with([]), UserInfo::named("someone"));
    #[rustfmt::skip]
    let cases = [
        ("warn", "baseline", true), ("warn", "strict", false), ("other", "strict", true),
        ("audit-version", "v1.30", true), ("audit-version", "v1.03", false),
    ];
    for (key, value, is_valid) in cases {
        let namespace = json!({"metadata": {"labels": {format!("pod-security.kubernetes.io/{key}"): value}}});
        let verdict = Chain::default().validate(&cluster.request(&user, "namespaces", None), &namespace).await;
        assert_eq!(verdict.is_ok(), is_valid, "{key}={value}");
        assert!(cluster.admit("namespaces", namespace.clone(), Some(&namespace)).await.is_ok());
    }
}
