//! The patch kinds that have a language of their own. Apply and managed fields are reached through `request`.

use keelson_patch::{json_patch, strategic_patch};
use keelson_primitives::Status;
use keelson_schema::json;
use serde_json::Value;

use crate::codecs::{pod, pod_type};
use crate::{Target, texts};

pub const JSON_PATCH: Target = Target {
    name: "json-patch",
    seeds: || {
        texts(&[
            r#"[{"op":"add","path":"/metadata/labels/a~1b","value":"c"},{"op":"remove","path":"/spec/volumes/0"}]"#,
            r#"[{"op":"copy","from":"/spec","path":"/spec/containers/-"},{"op":"move","from":"/kind","path":"/a"}]"#,
            r#"[{"op":"test","path":"/kind","value":"Pod"},{"op":"replace","path":"","value":{}}]"#,
        ])
    },
    check: |input| blames_the_client(input, json_patch),
};

pub const STRATEGIC_PATCH: Target = Target {
    name: "strategic-patch",
    seeds: || {
        texts(&[
            r#"{"spec":{"$setElementOrder/containers":[{"name":"b"},{"name":"a"}],"containers":[{"name":"b"}]}}"#,
            r#"{"spec":{"volumes":[{"name":"v","$retainKeys":["name"]}],"containers":[{"name":"a","$patch":"delete"}]}}"#,
            r#"{"metadata":{"$deleteFromPrimitiveList/finalizers":["a.b/c"],"labels":{"$patch":"replace","a":null}}}"#,
        ])
    },
    check: |input| blames_the_client(input, |object, patch| strategic_patch(pod_type(), object, patch)),
};

fn blames_the_client(input: &[u8], apply: fn(&mut Value, Value) -> Result<(), Status>) {
    if let Ok(patch) = json::decode(input)
        && let Err(status) = apply(&mut pod(), patch.value)
    {
        assert!((400..500).contains(&status.code), "{status}");
    }
}
