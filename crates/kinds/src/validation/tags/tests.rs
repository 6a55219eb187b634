//! Tests of the tags alone, without the hand-written rules that they repeat.

use serde_json::json;

use super::*;
use crate::testing::with;

const CLAIM: [&str; 3] = ["resource.k8s.io", "v1", "ResourceClaim"];
const SLICE: [&str; 3] = ["resource.k8s.io", "v1", "ResourceSlice"];
const CLASS: [&str; 3] = ["resource.k8s.io", "v1", "DeviceClass"];
const LEVEL: [&str; 3] = ["flowcontrol.apiserver.k8s.io", "v1", "PriorityLevelConfiguration"];
const SCALER: [&str; 3] = ["autoscaling", "v2", "HorizontalPodAutoscaler"];
const REQUEST: [&str; 3] = ["certificates.k8s.io", "v1", "CertificateSigningRequest"];
const ENDPOINTS: [&str; 3] = ["discovery.k8s.io", "v1", "EndpointSlice"];

fn faults([group, version, kind]: [&str; 3], object: &Value, old: Option<&Value>, gates: &str) -> String {
    let mut errors = FieldErrors::new();
    Node::of_kind(group, version, kind).unwrap().add_errors(object, old, &gates.parse().unwrap(), &mut errors);
    crate::table::join(errors.iter().map(|error| format!("{} {:?}", error.path, error.kind)), ", ")
}

#[test]
fn every_tag_of_the_catalog_is_understood() {
    let types = Catalog::builtin().named_types();
    let tags: Vec<_> = types.flat_map(|ty| ty.fields().flat_map(|field| field.tags()).chain(ty.tags())).collect();
    assert!(tags.len() > 500);
    assert_eq!(tags.into_iter().find(|tag| Tag::parse(tag).is_none()), None);
}

#[test]
fn a_kind_without_tags_compiles_to_nothing() {
    assert!(Node::of_kind("", "v1", "Pod").is_none());
    assert!(Node::of_kind("apiextensions.k8s.io", "v1", "CustomResourceDefinition").is_none());
}

#[test]
fn each_sort_of_tag_finds_its_fault_unless_it_is_unchanged() {
    let requests = |requests| json!({"spec": {"devices": {"requests": requests}}});
    let conditions = |a, b| json!({"status": {"conditions": [{"type": a}, {"type": b}]}});
    #[rustfmt::skip]
    let cases = [
        (ENDPOINTS, json!({"addressType": "IPv5"}),                           "addressType NotSupported"),
        (ENDPOINTS, json!({"addressType": "IPv4", "endpoints": [{}]}),        "endpoints[0].addresses Required"),
        (SCALER,    json!({"spec": {"minReplicas": 0, "maxReplicas": 1}}),    "spec.minReplicas Invalid"),
        (CLASS,     json!({"metadata": {"name": "A"}}),                       "metadata.name Invalid"),
        (CLAIM,     requests(json!([{"name": "a"}, {"name": "a"}])),          "spec.devices.requests[1] Duplicate"),
        (CLAIM,     requests(json!(vec![json!({}); 33])),                     "spec.devices.requests TooMany"),
        (LEVEL,     json!({"spec": {"type": "Limited", "exempt": {}}}),       "spec.exempt Forbidden, spec.limited Required"),
        (REQUEST,   conditions("Approved", "Denied"),                         "status.conditions Invalid"),
        (REQUEST,   conditions("Failed", "Failed"),                           ""),
        (SLICE,     json!({"spec": {"devices": [{"attributes": {"a": {}}}]}}),         "spec.devices[0].attributes[a] Invalid"),
        (SLICE,     json!({"spec": {"devices": [{"attributes": {"a": {"int": 0}}}]}}), ""),
        (SLICE,     json!({"spec": {"sharedCounters": [{"name": "a", "counters": {"B": {}}}]}}), "spec.sharedCounters[0].counters Invalid"),
    ];
    for (kind, object, expected) in cases {
        assert_eq!(faults(kind, &object, None, ""), expected, "{object}");
        assert_eq!(faults(kind, &with(&object, "/metadata/labels/a", json!("b")), Some(&object), ""), "", "{object}");
    }
}

#[test]
fn gates_choose_between_tags() {
    let scaler = json!({"spec": {"minReplicas": 0, "maxReplicas": 1}});
    assert_eq!(faults(SCALER, &scaler, None, "HPAScaleToZero=true"), "");
}

#[test]
fn changes_are_judged_against_the_old_value() {
    let old = json!({"addressType": "IPv4", "endpoints": [{}]});
    let change = |pointer, value| faults(ENDPOINTS, &with(&old, pointer, value), Some(&old), "");
    assert_eq!(change("/addressType", json!("IPv6")), "addressType Invalid");
    assert_eq!(change("/endpoints", json!([{"addresses": ["10.0.0.1"]}, {}])), "");

    let allocated = |time| json!({"status": {"allocation": {"allocationTimestamp": time}}});
    assert_eq!(faults(CLAIM, &allocated("a"), Some(&json!({"status": {}})), ""), "");
    assert_eq!(faults(CLAIM, &allocated("a"), Some(&allocated("b")), ""), "status.allocation Invalid");
}

#[test]
fn hand_written_errors_are_not_repeated() {
    let mut errors = FieldErrors::new();
    errors.required("addressType", "by hand");
    let root = Node::of_kind(ENDPOINTS[0], ENDPOINTS[1], ENDPOINTS[2]).unwrap();
    root.add_errors(&json!({}), None, &FeatureGates::default(), &mut errors);
    assert_eq!(errors.len(), 1);
}
