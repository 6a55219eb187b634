//! Protobuf, against bytes assembled by hand.

use keelson_schema::protobuf::{self, ListEncoder};
use serde_json::json;

use crate::ty;

/// A length-delimited field of under 128 bytes.
fn field(number: u8, contents: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, contents.len() as u8], contents].concat()
}

fn envelope(api_version: &str, kind: &str, contents: &[u8]) -> Vec<u8> {
    let type_meta = [field(1, api_version.as_bytes()), field(2, kind.as_bytes())].concat();
    [b"k8s\0".to_vec(), field(1, &type_meta), field(2, contents), field(3, b""), field(4, b"")].concat()
}

#[test]
fn zeros_are_written_unless_behind_a_nil_pointer() {
    let options = json!({"apiVersion": "apps/v1", "kind": "DeleteOptions", "gracePeriodSeconds": 0, "dryRun": ["All"]});
    let options_bytes = envelope("apps/v1", "DeleteOptions", &[&[1 << 3, 0][..], &field(5, b"All")].concat());

    let status = json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "reason": "Gone", "code": 410});
    let list_meta = [field(1, b""), field(2, b""), field(3, b"")].concat();
    let fields = [field(1, &list_meta), field(2, b""), field(3, b""), field(4, b"Gone"), vec![6 << 3, 0x9a, 0x03]];
    let status_bytes = envelope("v1", "Status", &fields.concat());

    for (name, value, bytes) in
        [("meta.v1.DeleteOptions", options, options_bytes), ("meta.v1.Status", status, status_bytes)]
    {
        assert_eq!(protobuf::encode(ty(name), &value).unwrap(), bytes, "{name}");
        assert_eq!(protobuf::decode(&bytes).unwrap(), value, "{name}");
    }
}

#[test]
fn other_encoders_may_pack_split_and_add_fields() {
    let security = |contents: &[u8]| field(2, &field(14, contents));
    let contents = [security(&field(4, &[7, 8])), field(15, b"unknown"), security(&[4 << 3, 9])].concat();
    let pod = protobuf::decode_or(&envelope("", "", &contents), "v1", "Pod").unwrap();
    assert_eq!(pod["spec"]["securityContext"], json!({"supplementalGroups": [7, 8, 9]}));
    assert_eq!(pod["kind"], "Pod");
}

#[test]
fn a_list_encodes_the_same_an_item_at_a_time() {
    let items = [json!({"metadata": {"name": "a".repeat(20_000)}}), json!({"data": {"k": "v"}})];
    let metadata = json!({"resourceVersion": "7"});
    let mut encoder = ListEncoder::new(ty("core.v1.ConfigMapList"), "v1", &metadata).unwrap();
    items.iter().for_each(|item| encoder.push(item).unwrap());
    let bytes = encoder.finish();
    let list = json!({"apiVersion": "v1", "kind": "ConfigMapList", "metadata": metadata, "items": items});
    assert_eq!(bytes, protobuf::encode(ty("core.v1.ConfigMapList"), &list).unwrap());
    assert_eq!(protobuf::decode(&bytes).unwrap()["items"][0], items[0]);
}

#[test]
fn a_watch_frame_has_a_length_and_no_envelope() {
    let event = [field(1, b"ADDED"), field(2, &field(1, b"object"))].concat();
    assert_eq!(protobuf::watch_frame("ADDED", b"object"), [&[0, 0, 0, event.len() as u8], &event[..]].concat());
}

#[test]
fn errors_name_their_cause() {
    let cases = [
        (b"{}".to_vec(), "does not appear to be a protobuf message"),
        (envelope("v1", "Boat", b""), r#"no kind "Boat" is registered for version "v1""#),
        (envelope("v1", "Pod", &field(1, &[1 << 3, 1])), "wrong wireType for field ObjectMeta.name"),
        (envelope("v1", "Pod", &[1 << 3 | 2, 100]), "unexpected EOF"),
        (envelope("v1", "Pod", &[0]), "illegal tag 0"),
        (envelope("meta.k8s.io/v1", "Table", b""), "does not implement the protobuf"),
    ];
    for (bytes, expected) in cases {
        let error = protobuf::decode(&bytes).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}
