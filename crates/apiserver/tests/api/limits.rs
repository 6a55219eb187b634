//! Input past a limit gets a `Status`, and the server goes on.

use keelson_primitives::JsonExt;
use keelson_schema::STACK_BYTES;
use serde_json::json;

use crate::support::{Api, CONFIG_MAPS, JSON, MERGE, PROTOBUF, config_map};

const YAML: &str = "application/yaml";
const JSON_PATCH: &str = "application/json-patch+json";

#[test]
fn each_limit_has_its_status() {
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(check_limits());
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run).unwrap().join().unwrap();
}

async fn check_limits() {
    let api = Api::start().await;
    let stored = api.create(CONFIG_MAPS, config_map("a")).await;
    let nested = |levels: usize| r#"{"x":"#.repeat(levels) + "1" + &"}".repeat(levels);
    let aliases = (1..9).map(|i| format!("a{i}: &a{i} [{}]\n", vec![format!("*a{}", i - 1); 9].join(",")));
    let aliases = format!("a0: &a0 x\n{}", aliases.collect::<String>());
    let operations = json!(vec![json!({"op": "test", "path": "/data/a", "value": "1"}); 10_001]).to_string();
    let copies = (0..40).map(|i| json!({"op": "copy", "from": "/data", "path": format!("/data/{i}")}));
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "x".repeat(2 << 20), "uid": "1"});
    let unstorable = json!({"metadata": {"name": "b", "ownerReferences": [owner]}}).to_string();
    #[rustfmt::skip]
    let cases = [
        ("a body over 3 MiB",       "POST",  JSON,       " ".repeat((3 << 20) + 1),                    413),
        ("an object over 1.5 MiB",  "POST",  JSON,       unstorable,                                   413),
        ("deep JSON",               "POST",  JSON,       nested(1_001),                                400),
        ("deep YAML",               "POST",  YAML,       "[".repeat(100_000),                          400),
        ("a deep patch",            "PATCH", MERGE,      nested(1_001),                                400),
        ("a deep but legal body",   "POST",  JSON,       nested(1_000),                                422),
        ("an alias bomb",           "POST",  YAML,       aliases,                                      400),
        ("too many operations",     "PATCH", JSON_PATCH, operations,                                   413),
        ("a copy bomb",             "PATCH", JSON_PATCH, json!(copies.collect::<Vec<_>>()).to_string(), 422),
        ("protobuf that is cut off", "POST", PROTOBUF,   "k8s\0\x12\x7f".to_owned(),                   400),
    ];
    for (input, method, media_type, body, code) in cases {
        let path = if method == "POST" { CONFIG_MAPS.to_owned() } else { format!("{CONFIG_MAPS}/a") };
        let reply = api.raw(method, &path, &[("content-type", media_type)], body).await;
        assert_eq!(reply.code, code, "{input}");
        assert_eq!(reply.expect(code).str_at("kind"), "Status", "{input}");
    }
    assert_eq!(api.get(&format!("{CONFIG_MAPS}/a")).await.expect(200), stored);
}
