//! Decoding JSON.

use keelson_schema::{MAX_DEPTH, STACK_BYTES, json, normalize, protobuf, yaml};
use serde_json::json;

use crate::ty;

#[test]
fn duplicates_are_reported_once_and_the_last_wins() {
    let decoded = json::decode(br#"{"a": [0, {"b": 1, "b": 2, "b": 3}], "c": 1, "\u0063": 2}"#).unwrap();
    assert_eq!(decoded.value, json!({"a": [0, {"b": 3}], "c": 2}));
    assert_eq!(decoded.duplicates, ["a[1].b", "c"]);
}

#[test]
fn a_typed_decode_adds_up_repeated_objects() {
    let text = br#"{"a": {"b": {"x": 1}, "c": [1]}, "a": {"b": {"y": 2}, "c": [2]}}"#;
    assert_eq!(json::decode_typed(text).unwrap().value, json!({"a": {"b": {"x": 1, "y": 2}, "c": [2]}}));
    assert_eq!(json::decode(text).unwrap().value, json!({"a": {"b": {"y": 2}, "c": [2]}}));
}

#[test]
fn strict_errors_follow_the_document() {
    let text = br#"{"spec": {"zebra": {"a": 1, "a": 2}, "nodeName": "a", "nodeName": "b",
        "containers": [{"name": "a"}, {"imag": "b"}]}, "apple": 1}"#;
    let mut decoded = json::decode_typed(text).unwrap();
    let report = normalize(ty("core.v1.Pod"), &mut decoded.value).unwrap();
    let expected = [
        r#"unknown field "spec.zebra""#,
        r#"duplicate field "spec.nodeName""#,
        r#"unknown field "spec.containers[1].imag""#,
        r#"unknown field "apple""#,
    ];
    assert_eq!(report.strict_errors_in(text, &decoded.duplicates), expected);
}

#[test]
fn broken_unicode_is_mended() {
    let cases: [(&[u8], &str); 3] = [
        (b"\"a\xffb\"", "a\u{FFFD}b"),
        (br#""\ud83d \ud83d\ude00 \ude00""#, "\u{FFFD} \u{1F600} \u{FFFD}"),
        (br#""\\ud83d \ud83d""#, "\\ud83d \u{FFFD}"),
    ];
    for (bytes, expected) in cases {
        assert_eq!(json::parse(bytes).unwrap(), expected);
    }
}

#[test]
fn malformed_input_is_refused() {
    for (text, expected) in [("", "unexpected end"), (r#"{"a":"#, "unexpected end"), ("{} x", "line 1 column 4")] {
        let error = json::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn the_deepest_accepted_tree_passes_every_codec() {
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(check_depth_limit).unwrap().join().unwrap();
}

fn check_depth_limit() {
    let crd = |levels: usize| {
        let schema = r#"{"not":"#.repeat(levels - 6) + "{}" + &"}".repeat(levels - 6);
        let head = r#"{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition""#;
        format!(r#"{head},"spec":{{"versions":[{{"schema":{{"openAPIV3Schema":{schema}}}}}]}}}}"#)
    };
    let ty = ty("apiextensions.v1.CustomResourceDefinition");
    let mut deepest = json::parse(crd(MAX_DEPTH).as_bytes()).unwrap();
    normalize(ty, &mut deepest).unwrap();
    assert!(protobuf::decode(&protobuf::encode(ty, &deepest).unwrap()).unwrap() == deepest);
    assert!(yaml::decode(yaml::encode(&deepest).as_bytes()).unwrap().value == deepest);

    let innermost = format!("/spec/versions/0/schema/openAPIV3Schema{}", "/not".repeat(MAX_DEPTH - 6));
    deepest.pointer_mut(&innermost).unwrap()["not"] = json!({});
    let errors = [
        json::parse(crd(MAX_DEPTH + 1).as_bytes()).unwrap_err(),
        json::parse("[".repeat(1_000_000).as_bytes()).unwrap_err(),
        yaml::decode(yaml::encode(&deepest).as_bytes()).unwrap_err(),
        protobuf::decode(&protobuf::encode(ty, &deepest).unwrap()).unwrap_err(),
    ];
    for error in errors {
        assert!(error.to_string().contains("exceeded max depth"), "{error}");
    }
    assert!(yaml::decode("[".repeat(100_000).as_bytes()).is_err());
}
