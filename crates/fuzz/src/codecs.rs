//! JSON, YAML and protobuf, and the normal form that follows them.

use keelson_schema::{Catalog, Type, json, normalize, protobuf, yaml};
use serde_json::Value;

use crate::{POD, Target, texts};

pub const JSON: Target = Target {
    name: "json",
    seeds: || texts(&[POD, r#"{"a":[1,-2.5e3,"\u00e9\n",null,true],"a":{}}"#]),
    check: |input| {
        let Ok(json::Decoded { mut value, .. }) = json::decode(input) else { return };
        if normalize(pod_type(), &mut value).is_ok() {
            assert_is_normal(pod_type(), &value);
        }
    },
};

pub const YAML: Target = Target {
    name: "yaml",
    seeds: || {
        texts(&[POD, "a: &x {b: yes, c: 0644}\nd: {<<: *x}\ne: |\n  text\n---\n- 1e3\n- !!str 5\n- ~\n- '0x1F'\n"])
    },
    check: |input| {
        for document in yaml::decode_all(input).into_iter().flatten() {
            let text = yaml::encode(&document.value);
            assert!(yaml::decode_all(text.as_bytes()).is_ok(), "what we write must be readable: {text}");
        }
    },
};

pub const PROTOBUF: Target = Target {
    name: "protobuf",
    seeds: || vec![protobuf::encode(pod_type(), &pod()).expect("a pod")],
    check: |input| {
        let Ok(value) = protobuf::decode(input) else { return };
        if value["apiVersion"] == "v1" && value["kind"] == "Pod" {
            let encoded = protobuf::encode(pod_type(), &value).expect("what was decoded can be encoded");
            assert_eq!(protobuf::decode(&encoded).expect("our own encoding"), value);
        }
    },
};

pub fn pod_type() -> Type<'static> {
    Catalog::builtin().kind("", "v1", "Pod").expect("Pod")
}

pub fn pod() -> Value {
    let mut pod = json::parse(POD.as_bytes()).expect("JSON");
    normalize(pod_type(), &mut pod).expect("a pod");
    pod
}

fn assert_is_normal(ty: Type<'_>, value: &Value) {
    let mut again = value.clone();
    normalize(ty, &mut again).expect("normal form is valid");
    assert_eq!(&again, value, "normalising twice changes nothing");
}
