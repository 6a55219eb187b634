//! Changing the configurations changes what is admitted.

use keelson_e2e::becomes;
use serde_json::json;

use super::*;
use crate::fixtures::try_edit;

/// Each collection, with a webhook that leaves its mark on a rehearsal.
const PHASES: [(&str, &str); 2] = [(MUTATING, "first"), (VALIDATING, "deny")];

fn is_hooked(bench: &Bench) -> bool {
    let answer = bench.rehearse();
    answer.code == 403 || answer.ok().has("data.first")
}

/// Covers: listing mutating webhooks should work
/// Covers: listing validating webhooks should work
#[test]
fn configurations_are_listed_and_deleted_by_label() {
    let bench = Bench::new();
    for (collection, name) in PHASES {
        for _ in 0..10 {
            bench.register(collection, &[bench.hook(name, &["configmaps"], json!({}))]);
        }
        let (api, ours) = (&bench.scene.api, format!("{collection}?labelSelector=test%3D{}", bench.scene.namespace));
        assert_eq!(api.list(&ours).len(), 10);
        assert!(is_hooked(&bench));
        api.delete(&ours);
        assert_eq!(api.list(&ours).len(), 0);
        becomes(|| is_hooked(&bench), false);
    }
}

/// Covers: patching/updating a mutating webhook should work
/// Covers: patching/updating a validating webhook should work
#[test]
fn a_rule_is_updated_and_patched() {
    let bench = Bench::new();
    for (collection, name) in PHASES {
        let (api, path) =
            (&bench.scene.api, bench.register(collection, &[bench.hook(name, &["configmaps"], json!({}))]));
        assert!(is_hooked(&bench));
        let only_updates = |mut configuration: Value| {
            configuration["webhooks"][1]["rules"][0]["operations"] = json!(["UPDATE"]);
            configuration
        };
        try_edit(api, &path, &only_updates).ok();
        becomes(|| is_hooked(&bench), false);
        let patch = json!([{"op": "replace", "path": "/webhooks/1/rules/0/operations", "value": ["CREATE"]}]);
        api.call("PATCH", &path).body("application/json-patch+json", patch.to_string()).send().ok();
        becomes(|| is_hooked(&bench), true);
        api.delete(&path);
    }
}

/// Covers: should not be able to mutate or prevent deletion of webhook configuration objects
#[test]
fn no_webhook_judges_a_configuration() {
    let bench = Bench::new();
    let resources = ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"];
    bench.register(MUTATING, &[bench.hook("label", &resources, json!({}))]);
    bench.register(VALIDATING, &[bench.hook("deny", &resources, json!({}))]);
    for collection in [MUTATING, VALIDATING] {
        let (api, path) = (&bench.scene.api, bench.register(collection, &[]));
        assert_eq!(api.get(&path).label("added"), None);
        api.delete(&path);
    }
    assert_eq!(bench.take_calls(), []);
}

/// Covers: should reject mutating webhook configurations with invalid match conditions
/// Covers: should reject validating webhook configurations with invalid match conditions
#[test]
fn a_match_condition_must_compile() {
    let bench = Bench::new();
    let hook = bench.hook("allow", &["configmaps"], json!({"matchConditions": [{"name": "a", "expression": "... ["}]}));
    let configuration = json!({"metadata": {"name": bench.scene.namespace}, "webhooks": [hook]});
    for collection in [MUTATING, VALIDATING] {
        bench.scene.api.call("POST", collection).json(&configuration).send().refused(422, "compilation failed");
    }
}
