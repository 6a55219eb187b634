//! Tests of classes, claims and slices.

use keelson_primitives::{FeatureGates, JsonExt};
use serde_json::{Value, json};

use super::claim::{CLAIM, TEMPLATE};
use super::{class, slice};
use crate::testing::{check_creates, check_updates, create, row, update, with};
use crate::{Context, Permission, Request};

fn claim() -> Value {
    json!({"spec": {"devices": {"requests": [
        {"name": "a", "exactly": {"deviceClassName": "gpu"}},
        {"name": "b", "firstAvailable": [{"name": "c", "deviceClassName": "gpu"}]},
    ]}}})
}

fn slice() -> Value {
    json!({"spec": {
        "driver": "gpu.io", "pool": {"name": "p/q", "resourceSliceCount": 1}, "nodeName": "n",
        "devices": [{"name": "d", "allowMultipleAllocations": true, "capacity": {"ram": {"value": "8"}}}],
    }})
}

#[test]
fn class_rules() {
    let opaque = |parameters| json!([{"opaque": {"driver": "GPU.io", "parameters": parameters}}]);
    #[rustfmt::skip]
    check_creates(&class::RESOURCE, json!({"spec": {}}), &[
        ("/spec/selectors",            json!([{}]),       &["spec.selectors[0].cel Required"]),
        ("/spec/selectors",            json!([{"cel": {"expression": "1".repeat(10_241)}}]), &["spec.selectors[0].cel.expression TooLong"]),
        ("/spec/selectors",            json!([{"cel": {"expression": "device.attributes['a.io'].fast"}}]), &[]),
        ("/spec/selectors",            json!([{"cel": {"expression": "device.capacity['a.io'].size.isGreaterThan(quantity('1'))"}}]), &[]),
        ("/spec/selectors",            json!([{"cel": {"expression": "cel.bind(a, device.attributes['a.io'], a.all(b, a.exists(c, b == c)))"}}]), &[]),
        ("/spec/selectors",            json!([{"cel": {"expression": "device.driver"}}]), &["spec.selectors[0].cel.expression Invalid"]),
        ("/spec/selectors",            json!([{"cel": {"expression": "device.attributes.all(a, ".repeat(4) + "true))))"}}]), &["spec.selectors[0].cel.expression Forbidden"]),
        ("/spec/config",               opaque(json!({})), &[]),
        ("/spec/config",               opaque(json!(1)),  &["spec.config[0].opaque.parameters Invalid"]),
        ("/spec/extendedResourceName", json!("cpu"),      &["spec.extendedResourceName Invalid"]),
    ]);
}

#[test]
fn claim_rules() {
    let constraint = |request| json!([{"requests": [request], "matchAttribute": "a.io/b"}]);
    #[rustfmt::skip]
    check_creates(&CLAIM, claim(), &[
        ("/spec/devices/requests/1/name",                json!("a"),          &["spec.devices.requests[1].name Duplicate"]),
        ("/spec/devices/requests/0/exactly",             json!(null),         &["spec.devices.requests[0] Required"]),
        ("/spec/devices/requests/0/exactly/count",       json!(-1),           &["spec.devices.requests[0].exactly.count Invalid"]),
        ("/spec/devices/requests/0/exactly/adminAccess", json!(true),         &["spec.devices.requests[0].adminAccess Forbidden"]),
        ("/spec/devices/constraints",                    json!([{"matchAttribute": "a/b/c"}]), &[]),
        ("/spec/devices/constraints",                    constraint("b/c"),   &[]),
        ("/spec/devices/constraints",                    constraint("a/c"),   &["spec.devices.constraints[0].requests[0] Invalid"]),
        ("/spec/devices/constraints",                    constraint("b/c/d"), &["spec.devices.constraints[0].requests[0] Invalid"]),
    ]);
    let changed = ("/spec/devices/requests/0/exactly/count", json!(2), &["spec Invalid"][..]);
    check_updates(&CLAIM, &create(&CLAIM, claim()), "", &[changed]);
    let named = ("/spec/metadata/name", json!("a"), &["spec.metadata.name Forbidden"][..]);
    check_creates(&TEMPLATE, json!({"spec": claim()}), &[named]);
}

#[test]
fn an_allocation_is_fixed_until_it_is_released() {
    let device = json!({"driver": "gpu.io", "pool": "p", "device": "d"});
    let consumers = json!([{"resource": "pods", "name": "p", "uid": "u"}]);
    let pending = create(&CLAIM, claim());
    check_updates(&CLAIM, &pending, "status", &[("/status/reservedFor", consumers, &["status.reservedFor Forbidden"])]);
    let results = [with(&device, "/request", json!("a"))];
    let status = json!({"allocation": {"devices": {"results": results}}, "devices": [device]});
    let allocated = update(&CLAIM, &pending, "status", "/status", status);
    assert_eq!([row(&CLAIM, &pending), row(&CLAIM, &allocated)], ["a|pending|5m", "a|allocated|5m"]);
    #[rustfmt::skip]
    check_updates(&CLAIM, &allocated, "status", &[
        ("/status/allocation/devices/results/0/request", json!("b"),             &["status.allocation Invalid"]),
        ("/status/devices/0/device",                     json!("e"),             &["status.devices[0] Invalid"]),
        ("/status/devices/0/networkData/ips",            json!(["10.0.0.1/24"]), &[]),
        ("/status/devices/0/networkData/ips",            json!(["10.0.0.1"]),    &["status.devices[0].networkData.ips[0] Invalid"]),
    ]);
    assert_eq!(update(&CLAIM, &allocated, "status", "/status/allocation", Value::Null).at("status"), &json!({}));
}

/// The agent of the driver `gpu.io` on a node, in a namespace that allows admin access.
struct Agent(&'static str);

impl Request for Agent {
    fn namespace_label(&self, _: &str) -> Option<String> {
        Some("true".to_owned())
    }

    fn node(&self) -> Option<&str> {
        Some(self.0)
    }

    fn authorize(&self, wanted: Permission) -> Result<(), String> {
        let is_own = (wanted.verb_prefix, wanted.subresource, wanted.name) == ("associated-node:", "driver", "gpu.io");
        is_own.then_some(()).ok_or_else(String::new)
    }
}

#[test]
fn a_driver_reports_only_on_its_node_and_cannot_bind() {
    let device = json!({"driver": "gpu.io", "pool": "p", "device": "d"});
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["here"]}]}]);
    let results = [with(&device, "/request", json!("a"))];
    let allocation = json!({"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": terms}});
    let pending = create(&CLAIM, claim());
    let allocated = update(&CLAIM, &pending, "status", "/status/allocation", allocation);
    let reported = with(&allocated, "/status/devices", json!([device]));
    let gates = &FeatureGates::default();
    let may = |node, new, old| {
        CLAIM.validate_update(new, old, Context { gates, subresource: "status", request: &Agent(node) }).is_ok()
    };
    assert!(may("here", &reported, &allocated));
    assert!(!may("there", &reported, &allocated) && !may("there", &allocated, &reported));
    assert!(!may("here", &allocated, &pending));

    let admin = with(&pending, "/spec/devices/requests/0/exactly/adminAccess", json!(true));
    assert!(CLAIM.validate_create(&admin, Context { gates, subresource: "", request: &Agent("") }).is_ok());
}

#[test]
fn slice_rules() {
    let policy = "/spec/devices/0/capacity/ram/requestPolicy";
    #[rustfmt::skip]
    check_creates(&slice::RESOURCE, slice(), &[
        ("/spec/nodeName",             json!(null), &["spec Required"]),
        ("/spec/allNodes",             json!(true), &["spec Invalid"]),
        ("/spec/devices/0/nodeName",   json!("n"),  &["spec.devices[0] Invalid"]),
        ("/spec/devices/0/attributes", json!({"a": {"version": "1.0"}}), &["spec.devices[0].attributes[a].version Invalid"]),
        ("/spec/devices/0/attributes", json!({"a-b": {"int": 0}}),       &["spec.devices[0].attributes Invalid"]),
        // Lists are gated off, which leaves the attribute without a value.
        ("/spec/devices/0/attributes", json!({"a": {"ints": [1]}}),      &["spec.devices[0].attributes[a] Required"]),
        ("/spec/devices/0/bindingConditions", json!(["Ready"]),          &["spec.devices[0].bindingFailureConditions Invalid"]),
        (policy, json!({"default": "3", "validRange": {"min": "1", "step": "2"}}), &[]),
        (policy, json!({"default": "2", "validRange": {"min": "1", "step": "2"}}), &["spec.devices[0].capacity[ram].requestPolicy.validRange.step Invalid"]),
        (policy, json!({"default": "2", "validRange": {"min": "1", "step": "0"}}), &["spec.devices[0].capacity[ram].requestPolicy.validRange.step Invalid"]),
        (policy, json!({"default": "1", "validValues": ["1", "9"]}),               &["spec.devices[0].capacity[ram].requestPolicy.validValues[1] Invalid"]),
    ]);
    let stored = create(&slice::RESOURCE, slice());
    check_updates(&slice::RESOURCE, &stored, "", &[("/spec/pool/name", json!("r"), &["spec.pool.name Invalid"])]);
    assert_eq!(row(&slice::RESOURCE, &stored), "a|n|gpu.io|p/q|5m");
}
