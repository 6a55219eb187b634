//! ConfigMaps, Secrets, events and leases: the kinds that only hold data.

use serde_json::{Value, json};

use crate::fixtures::{api_server, try_edit, update, with};
use crate::lifecycle::Kind;

const MICRO_TIME: &str = "2024-05-06T07:08:09.000123Z";
const LATER: &str = "2024-05-06T07:09:00.000456Z";

/// Data that suits both a ConfigMap and a Secret, as long as `value` is base64.
fn data(value: &str) -> Value {
    json!({"data": {"key": value}})
}

/// Covers: ConfigMap should run through a ConfigMap lifecycle
/// Covers: ConfigMap should update ConfigMap successfully
#[test]
fn config_maps() {
    Kind::new(&api_server(), "v1", "configmaps", data("one")).lives_with(data("two"), data("three"));
}

/// Covers: Secrets should patch a secret
#[test]
fn secrets() {
    Kind::new(&api_server(), "v1", "secrets", data("b25l")).lives_with(data("dHdv"), data("c2l4"));
}

/// Covers: should fail to create ConfigMap with empty key
/// Covers: should fail to create secret due to empty secret key
#[test]
fn an_empty_key_is_refused() {
    let scene = api_server();
    for resource in ["configmaps", "secrets"] {
        let object = json!({"metadata": {"name": "sample"}, "data": {"": "b25l"}});
        scene.api.call("POST", &scene.core(resource)).json(&object).send().refused(422, "a valid config key");
        assert_eq!(scene.api.find(&scene.core(&format!("{resource}/sample"))), None);
    }
}

/// Covers: ConfigMap should be immutable if
/// Covers: Secrets should be immutable if
#[test]
fn immutable_data_stays() {
    let scene = api_server();
    let api = &scene.api;
    for resource in ["configmaps", "secrets"] {
        let path = Kind::new(&scene, "v1", resource, data("b25l")).create(1, "main");
        update(api, &path, &data("dHdv"));
        update(api, &path, &json!({"immutable": true}));
        for change in [data("c2l4"), json!({"immutable": false})] {
            try_edit(api, &path, &|object| with(object, &change)).refused(422, "field is immutable");
        }
        let relabelled = update(api, &path, &json!({"metadata": {"labels": {"new": "label"}}}));
        assert_eq!(relabelled["data"], data("dHdv")["data"]);
        api.delete(&path);
        assert_eq!(api.find(&path), None);
    }
}

/// Covers: Events should manage the lifecycle of an event
/// Covers: Events should delete a collection of events
#[test]
fn core_events() {
    let scene = api_server();
    let event = json!({
        "involvedObject": {"kind": "Pod", "namespace": scene.namespace, "name": "sample"},
        "type": "Normal", "reason": "Tested", "message": "first", "count": 1,
    });
    let series = json!({"series": {"count": 100, "lastObservedTime": LATER}});
    Kind::new(&scene, "v1", "events", event).lives_with(json!({"message": "second"}), series);
}

/// The note of such an event cannot change through its own group, only as the message of the core shape.
///
/// Covers: Events API should ensure that an event can be fetched, patched, deleted, and listed
/// Covers: Events API should delete a collection of events
#[test]
fn events_of_the_events_group() {
    let scene = api_server();
    let event = json!({
        "regarding": {"kind": "Pod", "namespace": scene.namespace, "name": "sample"},
        "eventTime": MICRO_TIME, "reportingController": "example.com/test", "reportingInstance": "one",
        "type": "Normal", "action": "Test", "reason": "Tested", "note": "first",
    });
    let series = |count: u8| json!({"series": {"count": count, "lastObservedTime": LATER}});
    let events = Kind::new(&scene, "events.k8s.io/v1", "events", event);
    let path = events.lives_with(series(2), series(100)).create(4, "note");
    let core_path = path.replace("/apis/events.k8s.io/", "/api/");
    assert_eq!(scene.api.get(&core_path)["message"], "first");
    scene.api.patch(&core_path, &json!({"message": "second"}));
    assert_eq!(scene.api.get(&path)["note"], "second");
}

/// Covers: lease API should be available
#[test]
fn leases() {
    let lease = |holder: &str, renewed: &str, transitions: u8| {
        json!({"spec": {
            "holderIdentity": holder, "leaseDurationSeconds": 30 + transitions, "leaseTransitions": transitions,
            "acquireTime": MICRO_TIME, "renewTime": renewed,
        }})
    };
    Kind::new(&api_server(), "coordination.k8s.io/v1", "leases", lease("one", MICRO_TIME, 0))
        .lives_with(lease("two", LATER, 1), lease("three", MICRO_TIME, 2));
}
