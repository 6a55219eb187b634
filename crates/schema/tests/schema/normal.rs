//! Normal form and defaults.

use keelson_schema::{apply_defaults, normalize};
use serde_json::json;

use crate::ty;

#[test]
fn values_become_what_go_writes() {
    const SCHEMA: &str = "apiextensions.v1.JSONSchemaProps";
    #[rustfmt::skip]
    let cases = [
        ("zeros go unless pointed at", "core.v1.PodSpec",
            json!({"hostNetwork": false, "nodeName": "", "priority": 0, "volumes": [], "nodeSelector": {}, "affinity": {}}),
            json!({"priority": 0, "affinity": {}, "containers": null})),
        ("structs and required scalars appear", "core.v1.Container", json!({"livenessProbe": null}), json!({"name": "", "resources": {}})),
        ("an int-or-string is never omitted", "core.v1.ServicePort", json!({"targetPort": null}), json!({"port": 0, "targetPort": 0})),
        ("null items and entries are zeros", "meta.v1.ObjectMeta",
            json!({"finalizers": [null], "labels": {"a": null}, "creationTimestamp": null}),
            json!({"finalizers": [""], "labels": {"a": ""}})),
        ("a stored empty list is null", "rbac.v1.Role", json!({"rules": []}), json!({"metadata": {}, "rules": null})),
        ("but not a list's items", "core.v1.PodList", json!({"items": []}), json!({"metadata": {}, "items": []})),
        ("inlined members", "core.v1.Volume", json!({"emptyDir": {"medium": ""}}), json!({"name": "", "emptyDir": {}})),
        ("quantities", "core.v1.ResourceList",
            json!({"a": "1000m", "b": 0.5, "c": " 1024Mi ", "d": null}), json!({"a": "1", "b": "500m", "c": "1Gi", "d": "0"})),
        ("an unset time is null", "core.v1.PodCondition",
            json!({"lastProbeTime": "0001-01-01T00:00:00Z"}),
            json!({"type": "", "status": "", "lastProbeTime": null, "lastTransitionTime": null})),
        ("times are UTC seconds", "meta.v1.Time", json!("2026-03-01T01:30:00.987+02:00"), json!("2026-02-28T23:30:00Z")),
        ("the last day", "meta.v1.Time", json!("9999-12-31T23:59:59Z"), json!("9999-12-31T23:59:59Z")),
        ("microseconds", "meta.v1.MicroTime", json!("2026-03-01T01:30:00.000120-00:30"), json!("2026-03-01T02:00:00.000120Z")),
        ("long durations", "meta.v1.Duration", json!("1.5h.25s"), json!("1h30m0.25s")),
        ("short durations", "meta.v1.Duration", json!("-1500ns"), json!("-1.5µs")),
        ("base64", "core.v1.Secret",
            json!({"data": {"a": "aG\r\nk=", "b": "aGl=", "c": [104, 105], "d": null}}),
            json!({"metadata": {}, "data": {"a": "aGk=", "b": "aGk=", "c": "aGk=", "d": ""}})),
        ("floats and raw JSON", SCHEMA,
            json!({"maximum": 10.0, "minimum": 0.5, "default": {"x": ""}, "example": null, "enum": [null, 0]}),
            json!({"maximum": 10, "minimum": 0.5, "default": {"x": ""}, "enum": [null, 0]})),
        ("schema unions", SCHEMA,
            json!({"additionalProperties": false, "items": {"type": "", "x": 1}, "dependencies": {"a": ["b"], "c": 1}}),
            json!({"additionalProperties": false, "items": {}, "dependencies": {"a": ["b"], "c": null}})),
    ];
    for (rule, name, mut value, expected) in cases {
        assert_eq!(normalize(ty(name), &mut value).unwrap().unknown, [""; 0], "{rule}");
        assert_eq!(value, expected, "{rule}");
    }
}

#[test]
fn unknown_fields_are_pruned_and_reported() {
    let mut pod = json!({"Kind": "Pod", "spec": {"containers": [{"name": "a"}, {"name": "b", "imag": null}]}});
    let report = normalize(ty("core.v1.Pod"), &mut pod).unwrap();
    assert_eq!(
        report.strict_errors(&["metadata.name".to_owned()]),
        [r#"duplicate field "metadata.name""#, r#"unknown field "Kind""#, r#"unknown field "spec.containers[1].imag""#]
    );
    assert_eq!(pod["spec"]["containers"][1], json!({"name": "b", "resources": {}}));
    assert!(pod.get("Kind").is_none());
}

#[test]
fn errors_name_the_field() {
    #[rustfmt::skip]
    let cases = [
        ("apps.v1.Deployment", json!({"spec": {"replicas": "2"}}), "string into Go struct field DeploymentSpec.spec.replicas of type int32"),
        ("apps.v1.Deployment", json!({"spec": {"replicas": 1.5}}), "number 1.5 into Go struct field DeploymentSpec.spec.replicas"),
        ("apps.v1.Deployment", json!({"spec": {"replicas": 1_u32 << 31}}), "number 2147483648 into"),
        ("core.v1.Pod", json!({"metadata": {"labels": {"a": 1}}}), "number into Go struct field ObjectMeta.metadata.labels of type string"),
        ("core.v1.Pod", json!({"spec": {"containers": {}}}), "object into Go struct field PodSpec.spec.containers of type []v1.Container"),
        ("core.v1.Pod", json!([]), "array into Go value of type v1.Pod"),
        ("core.v1.Secret", json!({"type": true}), "bool into Go struct field Secret.type of type v1.SecretType"),
        ("core.v1.Secret", json!({"data": {"k": "ab!d"}}), "illegal base64 data at input byte 2 (in field data.k)"),
        ("core.v1.Secret", json!({"data": {"k": "aGk"}}), "illegal base64 data at input byte 0"),
        ("core.v1.PodSpec", json!({"overhead": {"cpu": "lots"}}), "$' (in field overhead.cpu)"),
        ("meta.v1.Time", json!("2026-01-02"), r#"cannot parse "" as "T""#),
        ("meta.v1.Time", json!("2026-02-30T00:00:00Z"), "out of range"),
        ("meta.v1.MicroTime", json!("2026-01-02T03:04:05Z"), r#"cannot parse "Z" as ".000000""#),
        ("meta.v1.Duration", json!("5"), "invalid duration"),
        ("meta.v1.Duration", json!("9999999h"), "invalid duration"),
        ("apiextensions.v1.JSONSchemaProps", json!({"additionalProperties": 1}), "boolean or JSON schema expected"),
    ];
    for (name, mut value, expected) in cases {
        let error = normalize(ty(name), &mut value).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}

#[test]
fn defaults_fill_only_what_is_unset() {
    let ports = json!([{"containerPort": 80}, {"containerPort": 53, "protocol": "UDP"}]);
    let mut pod = json!({"spec": {"containers": [{"ports": ports}], "volumes": [{"azureDisk": {"fsType": ""}}]}});
    apply_defaults(ty("core.v1.Pod"), &mut pod);
    let ports = &pod["spec"]["containers"][0]["ports"];
    assert_eq!([&ports[0]["protocol"], &ports[1]["protocol"]], ["TCP", "UDP"]);
    let disk = json!({"fsType": "", "cachingMode": "ReadWrite", "kind": "Shared", "readOnly": false});
    assert_eq!(pod["spec"]["volumes"], json!([{"azureDisk": disk}]));
}
