//! What the plugins do to pods.

use super::*;

#[tokio::test]
async fn a_limit_range_fills_in_what_containers_leave_out() {
    let limit = json!({"type": "Container", "default": {"cpu": "2", "memory": "1Gi"}, "defaultRequest": {"cpu": "1"}});
    let cluster = Cluster::with([("limitranges", json!({"spec": {"limits": [limit]}}))]);
    let given = with(sized(json!({"limits": {"cpu": "3"}})), "spec.initContainers", json!([{"name": "i"}]));
    let pod = cluster.admit("pods", given, None).await.unwrap();
    let expected = json!({"requests": {"cpu": "1"}, "limits": {"cpu": "3", "memory": "1Gi"}});
    assert_eq!(pod["spec"]["containers"][0]["resources"], expected);
    let note = "LimitRanger plugin set: cpu request for container c; memory limit for container c; \
                cpu request for init container i; cpu, memory limit for init container i";
    assert_eq!(pod.annotation("kubernetes.io/limit-ranger"), Some(note));
}

#[tokio::test]
async fn a_limit_range_bounds_containers_pods_and_claims() {
    let cpu = |request, limit| sized(json!({"requests": {"cpu": request}, "limits": {"cpu": limit}}));
    let twice = with(cpu("1", "2"), "spec.containers", vec![cpu("1", "2")["spec"]["containers"][0].clone(); 2]);
    #[rustfmt::skip]
    let cases = [
        ("Container", json!({"min": {"cpu": "1"}, "max": {"cpu": "2"}}), twice.clone(), ""),
        ("Container", json!({"min": {"cpu": "1"}}), cpu("500m", "2"), "minimum cpu usage per Container is 1, but request is 500m"),
        ("Container", json!({"max": {"cpu": "1"}}), twice.clone(), "maximum cpu usage per Container is 1, but limit is 2"),
        ("Container", json!({"maxLimitRequestRatio": {"cpu": "2"}}), cpu("2", "5"),
            "cpu max limit to request ratio per Container is 2, but provided ratio is 2.500000"),
        ("Pod", json!({"max": {"cpu": "3"}}), twice, "maximum cpu usage per Pod is 3, but limit is 4"),
        ("Pod", json!({"min": {"cpu": "1"}, "max": {"cpu": "3"}}), pod(json!({})),
            "[minimum cpu usage per Pod is 1.  No request is specified, maximum cpu usage per Pod is 3.  No limit is specified]"),
        ("PersistentVolumeClaim", json!({"max": {"storage": "1Gi"}}), claim("1Gi"), ""),
        ("PersistentVolumeClaim", json!({"max": {"storage": "1Gi"}}), claim("2Gi"),
            "maximum storage usage per PersistentVolumeClaim is 1Gi, but request is 2Gi"),
    ];
    for (kind, limit, object, expected) in cases {
        let cluster = Cluster::with([("limitranges", json!({"spec": {"limits": [with(limit, "type", kind)]}}))]);
        let resource = if kind == "PersistentVolumeClaim" { "persistentvolumeclaims" } else { "pods" };
        assert_eq!(cluster.admit(resource, object, None).await.err().unwrap_or_default(), expected);
    }
}

#[tokio::test]
async fn a_token_is_mounted_unless_declined_or_displaced() {
    let shy = json!({"automountServiceAccountToken": false, "imagePullSecrets": [{"name": "pull"}]});
    let cluster = Cluster::with([("serviceaccounts", named("shy", shy))]);
    let own = json!([{"name": "c", "volumeMounts": [{"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}]}]);
    #[rustfmt::skip]
    let cases = [
        ("by default",            json!({}), 1),
        ("the pod declines",      json!({"automountServiceAccountToken": false}), 0),
        ("the account declines",  json!({"serviceAccountName": "shy"}), 0),
        ("the pod overrules it",  json!({"serviceAccountName": "shy", "automountServiceAccountToken": true}), 1),
        ("the path is taken",     json!({"containers": own}), 0),
        ("a copied pod has one",  json!({"volumes": [{"name": "kube-api-access-abcde"}]}), 1),
    ];
    for (rule, spec, volumes) in cases {
        let pod = cluster.admit("pods", pod(spec), None).await.unwrap();
        assert_eq!(pod.items_at("spec.volumes").len(), volumes, "{rule}");
        assert_eq!(
            pod["spec"]["containers"][0]["volumeMounts"][0]["name"], pod["spec"]["volumes"][0]["name"],
            "{rule}"
        );
        assert_eq!(pod.has("spec.imagePullSecrets"), pod.str_at("spec.serviceAccountName") == "shy", "{rule}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_gets_no_more_than_its_account_has() {
    let enforcing = json!({"annotations": {"kubernetes.io/enforce-mountable-secrets": "true"}});
    let strict = named("strict", json!({"metadata": enforcing, "secrets": [{"name": "listed"}]}));
    let cluster = Cluster(vec![("namespaces", named("ns", json!({}))), ("serviceaccounts", strict)]);
    let strict = |spec| with(pod(spec), "spec.serviceAccountName", "strict");
    let mirror = |spec| with(pod(spec), "metadata.annotations", json!({"kubernetes.io/config.mirror": ""}));
    let volume = |secret| json!({"volumes": [{"secret": {"secretName": secret}}]});
    let whole = json!([{"name": "c", "envFrom": [{"secretRef": {"name": "s"}}]}]);
    let unlisted = "\"s\" is not allowed because service account strict does not reference that";
    #[rustfmt::skip]
    let cases = [
        (pod(json!({})), "error looking up service account ns/default: serviceaccount \"default\" not found".to_owned()),
        (strict(volume("listed")), String::new()),
        (strict(volume("s")), format!("volume with secret.secretName={unlisted} secret")),
        (strict(json!({"containers": whole})), format!("container c with envFrom referencing secret.secretName={unlisted} secret")),
        (strict(json!({"imagePullSecrets": [{"name": "s"}]})), format!("imagePullSecrets[0].name={unlisted} imagePullSecret")),
        (mirror(json!({})), String::new()),
        (mirror(volume("s")), "a mirror pod may not reference secrets".to_owned()),
        (mirror(json!({"serviceAccountName": "strict"})), "a mirror pod may not reference service accounts".to_owned()),
    ];
    for (pod, expected) in cases {
        assert_eq!(cluster.admit("pods", pod, None).await.err().unwrap_or_default(), expected);
    }
    let debugged = strict(json!({"ephemeralContainers": whole}));
    let refusal = cluster.admit("pods/ephemeralcontainers", debugged, Some(&strict(json!({})))).await.unwrap_err();
    assert!(refusal.starts_with("ephemeral container c with envFrom"), "{refusal}");
}

#[tokio::test]
async fn priority_comes_from_a_class() {
    const CLASSES: &str = "priorityclasses.scheduling.k8s.io";
    let usual = named("usual", json!({"value": 5, "globalDefault": true}));
    let high = named("high", json!({"value": 9, "preemptionPolicy": "Never"}));
    let cluster = Cluster::with([(CLASSES, usual.clone()), (CLASSES, high.clone())]);
    #[rustfmt::skip]
    let cases = [
        (json!({}), Ok(5)),
        (json!({"priorityClassName": "high", "priority": 9}), Ok(9)),
        (json!({"priorityClassName": "none"}), Err("no PriorityClass with name none was found")),
        (json!({"priority": 1}), Err("the integer value of priority (1) must not be provided in pod spec")),
        (json!({"preemptionPolicy": "Never"}), Err("the string value of PreemptionPolicy (Never) must not be provided in pod spec")),
    ];
    for (spec, expected) in cases {
        let outcome = cluster.admitted("pods", pod(spec), "spec.priority").await;
        assert_eq!(outcome.as_ref().map(|it| it.int_at("")).map_err(|why| why.split(';').next().unwrap()), expected);
    }
    assert_eq!(Cluster::with([]).admitted("pods", pod(json!({})), "spec.priority").await, Ok(json!(0)));
    let updated = cluster.admit("pods", pod(json!({})), Some(&pod(json!({"priority": 7})))).await.unwrap();
    assert_eq!(updated["spec"]["priority"], 7);

    assert!(cluster.admit(CLASSES, usual.clone(), Some(&usual)).await.is_ok());
    let refusal = cluster.admit(CLASSES, with(high.clone(), "globalDefault", true), Some(&high)).await.unwrap_err();
    assert_eq!(refusal, "PriorityClass usual is already marked as default. Only one default can exist");
}

#[tokio::test]
async fn failing_nodes_are_tolerated_unless_the_pod_has_its_own_terms() {
    let key = "node.kubernetes.io/unreachable";
    #[rustfmt::skip]
    let cases = [
        (json!({"key": "other"}), 2),
        (json!({"key": key, "effect": "NoSchedule"}), 2),
        (json!({"key": key, "effect": "NoExecute"}), 1),
        (json!({"operator": "Exists"}), 0),
    ];
    for (own, added) in cases {
        let pod = Cluster::with([]).admit("pods", pod(json!({"tolerations": [own]})), None).await.unwrap();
        let seconds: Vec<_> =
            pod.items_at("spec.tolerations")[1..].iter().map(|it| it.int_at("tolerationSeconds")).collect();
        assert_eq!(seconds, vec![300; added], "{own}");
    }
}

#[tokio::test]
async fn a_runtime_class_adds_overhead_and_placement() {
    let scheduling = json!({"nodeSelector": {"a": "1"}, "tolerations": [{"operator": "Exists"}]});
    let class = named("vm", json!({"overhead": {"podFixed": {"cpu": "1"}}, "scheduling": scheduling}));
    let cluster = Cluster::with([("runtimeclasses.node.k8s.io", class)]);
    let in_vm = |spec| with(pod(spec), "spec.runtimeClassName", "vm");
    let spec = cluster.admitted("pods", in_vm(json!({"nodeSelector": {"b": "2"}})), "spec").await.unwrap();
    assert_eq!(
        json!([spec["overhead"], spec["nodeSelector"], spec["tolerations"]]),
        json!([{"cpu": "1"}, {"a": "1", "b": "2"}, [{"operator": "Exists"}]])
    );
    #[rustfmt::skip]
    let refused = [
        (pod(json!({"runtimeClassName": "none"})), "pod rejected: RuntimeClass \"none\" not found"),
        (pod(json!({"overhead": {"cpu": "1"}})), "pod rejected: Pod Overhead set without corresponding RuntimeClass defined Overhead"),
        (in_vm(json!({"overhead": {"cpu": "2"}})), "pod rejected: Pod's Overhead doesn't match RuntimeClass's defined Overhead"),
        (in_vm(json!({"nodeSelector": {"a": "2"}})), "conflict: runtimeClass.scheduling.nodeSelector[a] = 1; pod.spec.nodeSelector[a] = 2"),
    ];
    for (pod, expected) in refused {
        assert_eq!(cluster.admit("pods", pod, None).await.unwrap_err(), expected);
    }
}

#[tokio::test]
async fn a_placed_pod_learns_its_zone() {
    let zone = json!({"topology.kubernetes.io/zone": "z"});
    let node = named("n", json!({"metadata": {"labels": with(zone.clone(), "other", "x")}}));
    let cluster = Cluster::with([("nodes", node)]);
    for (target, object, expected) in [
        ("pods", pod(json!({"nodeName": "n"})), &zone),
        ("pods", pod(json!({})), &Value::Null),
        ("pods/binding", json!({"target": {"name": "n"}}), &zone),
    ] {
        assert_eq!(&cluster.admitted(target, object, "metadata.labels").await.unwrap(), expected, "{target}");
    }
}

#[tokio::test]
async fn a_resize_must_fit_the_node() {
    let node = named("n", json!({"status": {"allocatable": {"cpu": "2"}}}));
    let foreign = named("w", json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}}));
    let cluster = Cluster::with([("nodes", node), ("nodes", foreign)]);
    for (node, cpu, expected) in [
        ("n", "2", ""),
        ("", "3", ""),
        ("n", "3", "node didn't have enough allocatable resources: cpu, requested: 3000, allocatable: 2000"),
        ("w", "2", "pod resize is only supported on linux nodes, node \"w\" is \"windows\""),
        ("gone", "2", "node \"gone\" not found"),
    ] {
        let asking = |cpu| with(sized(json!({"requests": {"cpu": cpu}})), "spec.nodeName", node);
        let outcome = cluster.admit("pods/resize", asking(cpu), Some(&asking("1"))).await;
        assert_eq!(outcome.err().unwrap_or_default(), expected);
    }
}
