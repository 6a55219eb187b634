//! The objects that configure the API server: webhooks, admission policies, definitions and flow control.

use keelson_e2e::becomes;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{api_server, condition, names, with};
use crate::lifecycle::Kind;

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const FLOW_CONTROL: &str = "flowcontrol.apiserver.k8s.io/v1";

/// Covers: should include webhook resources in discovery documents
/// Covers: create and update mutating webhook configurations with match conditions
/// Covers: create and update validating webhook configurations with match conditions
#[test]
fn webhook_configurations_keep_their_match_conditions() {
    let scene = api_server();
    // Without rules, it is never called.
    let webhook = |expression: &str| {
        json!({"webhooks": [{
            "name": "test.example.com", "sideEffects": "None", "admissionReviewVersions": ["v1"],
            "clientConfig": {"service": {"namespace": scene.namespace, "name": "nobody"}},
            "matchConditions": [{"name": "only", "expression": expression}],
        }]})
    };
    for resource in ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"] {
        Kind::new(&scene, ADMISSION, resource, webhook("object.metadata.name == 'one'"))
            .lives_with(webhook("object.metadata.name == 'two'"), webhook("object.metadata.name == 'three'"));
    }
}

/// A policy for a resource that does not exist.
fn policy(spec: Value) -> Value {
    let rule = json!({
        "apiGroups": ["example.com"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["nothings"],
    });
    json!({"spec": with(spec, &json!({"matchConstraints": {"resourceRules": [rule]}}))})
}

fn failure_policy(value: &str) -> Value {
    json!({"spec": {"failurePolicy": value}})
}

/// Covers: should support ValidatingAdmissionPolicy API operations
#[test]
fn validating_admission_policies() {
    let sample = policy(json!({"validations": [{"expression": "object.spec.replicas <= 100"}]}));
    Kind::new(&api_server(), ADMISSION, "validatingadmissionpolicies", sample)
        .lives_with(failure_policy("Ignore"), failure_policy("Fail"))
        .has_status(condition("Patched"), condition("Updated"));
}

/// Covers: should support ValidatingAdmissionPolicyBinding API operations
#[test]
fn validating_admission_policy_bindings() {
    let binding = |action: &str| json!({"spec": {"policyName": "nothing.example.com", "validationActions": [action]}});
    Kind::new(&api_server(), ADMISSION, "validatingadmissionpolicybindings", binding("Deny"))
        .lives_with(binding("Warn"), binding("Audit"));
}

/// Covers: should support MutatingAdmissionPolicy API operations
#[test]
fn mutating_admission_policies() {
    let scene = api_server();
    if scene.predates(36) {
        return;
    }
    let expression = "Object{spec: Object.spec{replicas: 100}}";
    let mutation = json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}});
    let sample = policy(json!({"reinvocationPolicy": "Never", "mutations": [mutation]}));
    Kind::new(&scene, ADMISSION, "mutatingadmissionpolicies", sample)
        .lives_with(failure_policy("Ignore"), failure_policy("Fail"));
}

/// Covers: should support MutatingAdmissionPolicyBinding API operations
#[test]
fn mutating_admission_policy_bindings() {
    let scene = api_server();
    if scene.predates(36) {
        return;
    }
    let binding = |policy: &str| json!({"spec": {"policyName": format!("{policy}.example.com")}});
    Kind::new(&scene, ADMISSION, "mutatingadmissionpolicybindings", binding("one"))
        .lives_with(binding("two"), binding("three"));
}

/// Covers: should include custom resource definition resources in discovery documents
/// Covers: creating/deleting custom resource definition objects works
/// Covers: listing custom resource definition objects works
/// Covers: getting/updating/patching custom resource definition status sub-resource works
#[test]
fn custom_resource_definitions() {
    let scene = api_server();
    let api = &scene.api;
    let version =
        json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let sample =
        json!({"spec": {"scope": "Namespaced", "names": {"plural": "things", "kind": "Thing"}, "versions": [version]}});
    let definitions = Kind::new(&scene, "apiextensions.k8s.io/v1", "customresourcedefinitions", sample)
        .distinguished_by(|_| {
            let group = format!("{}.example.com", keelson_primitives::names::generate("group-"));
            json!({"metadata": {"name": format!("things.{group}")}, "spec": {"group": group}})
        });
    definitions.lives();

    let bystander = definitions.create(0, "other");
    let mut paths: Vec<_> = (1..=10).map(|number| definitions.create(number, "ten")).collect();
    paths.sort();
    let ten = format!("{}{}", definitions.collection, definitions.selecting(",set=ten"));
    let listed = names(api, &ten).into_iter().map(|name| format!("{}/{name}", definitions.collection));
    assert_eq!(Vec::from_iter(listed), paths);
    api.delete(&ten);
    becomes(|| names(api, &ten).len(), 0);
    assert!(!api.get(&bystander).has("metadata.deletionTimestamp"));

    definitions.write_through(&bystander, "status", &condition("Patched"), &condition("Updated"));
}

/// Covers: should support FlowSchema API operations
#[test]
fn flow_schemas() {
    let precedence = |value: u16| json!({"spec": {"matchingPrecedence": value}});
    let rule = json!({
        "subjects": [{"kind": "User", "user": {"name": "nobody"}}],
        "nonResourceRules": [{"verbs": ["*"], "nonResourceURLs": ["*"]}],
    });
    let sample = json!({"spec": {"priorityLevelConfiguration": {"name": "global-default"}, "rules": [rule]}});
    Kind::new(&api_server(), FLOW_CONTROL, "flowschemas", with(sample, &precedence(9000)))
        .lives_with(precedence(9001), precedence(9002))
        .has_status(condition("Patched"), condition("Updated"));
}

/// Covers: should support PriorityLevelConfiguration API operations
#[test]
fn priority_levels() {
    let level = |shares: u8| {
        let limited = json!({"nominalConcurrencyShares": shares, "limitResponse": {"type": "Reject"}});
        json!({"spec": {"type": "Limited", "limited": limited}})
    };
    Kind::new(&api_server(), FLOW_CONTROL, "prioritylevelconfigurations", level(2))
        .lives_with(level(3), level(4))
        .has_status(condition("Patched"), condition("Updated"));
}
