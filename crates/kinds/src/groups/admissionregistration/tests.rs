//! Tests of webhooks, policies and bindings.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::Resource;
use crate::testing::{check_creates, check_updates, create, row, update, with};

fn kind(name: &str) -> &'static Resource {
    super::RESOURCES.iter().find(|resource| resource.kind == name).unwrap()
}

fn rules() -> Value {
    json!([{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}])
}

fn webhooks() -> Value {
    json!({"webhooks": [{
        "name": "a.b.io", "rules": rules(), "sideEffects": "None", "admissionReviewVersions": ["v1"],
        "clientConfig": {"service": {"namespace": "n", "name": "s"}},
    }]})
}

#[test]
fn webhook_rules() {
    let url = |url: &str| json!({"url": url});
    #[rustfmt::skip]
    check_creates(kind("ValidatingWebhookConfiguration"), webhooks(), &[
        ("/webhooks/0/name",                      json!("b.io"),            &["webhooks[0].name Invalid"]),
        ("/webhooks/0/sideEffects",               json!("Some"),            &["webhooks[0].sideEffects NotSupported"]),
        ("/webhooks/0/timeoutSeconds",            json!(0),                 &["webhooks[0].timeoutSeconds Invalid"]),
        ("/webhooks/0/admissionReviewVersions",   json!(["v2"]),            &["webhooks[0].admissionReviewVersions Invalid"]),
        ("/webhooks/0/clientConfig/url",          json!("https://a"),       &["webhooks[0].clientConfig Required"]),
        ("/webhooks/0/clientConfig",              url("https://[::1]:8/a"), &[]),
        ("/webhooks/0/clientConfig",              url("http://a"),          &["webhooks[0].clientConfig.url Invalid"]),
        ("/webhooks/0/clientConfig",              url("https://u@a"),       &["webhooks[0].clientConfig.url Invalid"]),
        ("/webhooks/0/clientConfig",              url("https://a:b"),       &["webhooks[0].clientConfig.url Required"]),
        ("/webhooks/0/clientConfig/service/path", json!("/a/b/"),           &[]),
        ("/webhooks/0/clientConfig/service/path", json!("/a//b"),           &["webhooks[0].clientConfig.service.path Invalid"]),
        ("/webhooks/0/rules/0/apiGroups",         json!(["*", "a"]),        &["webhooks[0].rules[0].apiGroups Invalid"]),
        ("/webhooks/0/rules/0/resources",         json!(["*", "a/b"]),      &[]),
        ("/webhooks/0/rules/0/resources",         json!(["*", "a"]),        &["webhooks[0].rules[0].resources Invalid"]),
        ("/webhooks/0/rules/0/resources",         json!(["a/*", "a/b"]),    &["webhooks[0].rules[0].resources[1] Invalid"]),
        ("/webhooks/0/matchConditions",           json!([{"name": "a"}]),   &["webhooks[0].matchConditions[0].expression Required"]),
    ]);
}

#[test]
fn webhooks_get_defaults_and_a_generation() {
    let resource = kind("MutatingWebhookConfiguration");
    let stored = create(resource, webhooks());
    let hook = &stored["webhooks"][0];
    assert_eq!((hook.str_at("reinvocationPolicy"), hook.int_at("clientConfig.service.port")), ("Never", 443));
    assert_eq!(update(resource, &stored, "", "/webhooks/0/timeoutSeconds", json!(1)).int_at("metadata.generation"), 2);
    assert_eq!(row(resource, &stored), "a|1|5m");
}

#[test]
fn policy_rules() {
    let policy =
        json!({"spec": {"matchConstraints": {"resourceRules": rules()}, "validations": [{"expression": "true"}]}});
    #[rustfmt::skip]
    check_creates(kind("ValidatingAdmissionPolicy"), policy, &[
        ("/spec/validations",           json!([]),     &["spec.auditAnnotations Required", "spec.validations Required"]),
        ("/spec/validations/0/message", json!("a\nb"), &["spec.validations[0].message Invalid"]),
        ("/spec/matchConstraints",      json!({}),     &["spec.matchConstraints.resourceRules Required"]),
        ("/spec/paramKind",             json!({"apiVersion": "a/b/c"}), &["spec.paramKind.apiVersion Invalid", "spec.paramKind.kind Required"]),
        ("/spec/variables",             json!([{"name": "if", "expression": "1"}]), &["spec.variables[0].name Invalid"]),
        ("/spec/auditAnnotations",      json!([{"key": "a/b", "valueExpression": "''"}]), &["spec.auditAnnotations[0].key Invalid"]),
    ]);
    let policy = json!({"spec": {
        "matchConstraints": {"resourceRules": rules()}, "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": "[JSONPatch{op: 'remove', path: '/a'}]"}}],
    }});
    #[rustfmt::skip]
    check_creates(kind("MutatingAdmissionPolicy"), policy, &[
        ("/spec/mutations/0/jsonPatch/expression", json!("Object{}"), &["spec.mutations[0].jsonPatch.expression Invalid"]),
        ("/spec/mutations/0",           json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": "Object{}"}}), &[]),
        ("/spec/reinvocationPolicy",    json!(null), &["spec.reinvocationPolicy Required"]),
        ("/spec/mutations/0/patchType", json!("ApplyConfiguration"), &["spec.mutations[0].applyConfiguration Required", "spec.mutations[0].jsonPatch Invalid"]),
        ("/spec/matchConstraints/resourceRules/0/operations", json!(["DELETE"]), &["spec.matchConstraints.resourceRules.operations NotSupported"]),
    ]);
}

fn policy_with_variables() -> Value {
    json!({"spec": {
        "matchConstraints": {"resourceRules": rules()},
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"},
        "matchConditions": [{"name": "a", "expression": "authorizer.requestResource.check('get').allowed()"}],
        "variables": [{"name": "a", "expression": "params.data.a"}, {"name": "b", "expression": "variables.a == 1"}],
        "validations": [{"expression": "variables.b", "messageExpression": "namespaceObject.metadata.name"}],
        "auditAnnotations": [{"key": "a", "valueExpression": "request.userInfo.username"}],
    }})
}

#[test]
fn each_expression_has_its_own_variables_and_result_type() {
    #[rustfmt::skip]
    check_creates(kind("ValidatingAdmissionPolicy"), policy_with_variables(), &[
        ("/spec/paramKind",                          json!(null),                 &["spec.variables[0].expression Invalid"]),
        ("/spec/variables/0/expression",             json!("variables.b"),        &["spec.variables[0].expression Invalid"]),
        ("/spec/matchConditions/0/expression",       json!("variables.b"),        &["spec.matchConditions[0].expression Invalid"]),
        ("/spec/validations/0/expression",           json!("object.a"),           &["spec.validations[0].expression Invalid"]),
        ("/spec/validations/0/expression",           json!("request.other == 1"), &["spec.validations[0].expression Invalid"]),
        ("/spec/validations/0/messageExpression",    json!("authorizer.path('/').check('get').reason()"), &["spec.validations[0].messageExpression Invalid"]),
        ("/spec/auditAnnotations/0/valueExpression", json!("null"),               &[]),
        ("/spec/auditAnnotations/0/valueExpression", json!("1"),                  &["spec.auditAnnotations[0].valueExpression Invalid"]),
    ]);
}

#[test]
fn a_stored_expression_does_not_block_an_update() {
    const EXPRESSION: &str = "/spec/validations/0/expression";
    let resource = kind("ValidatingAdmissionPolicy");
    let stored = with(&create(resource, policy_with_variables()), EXPRESSION, json!("unknown()"));
    #[rustfmt::skip]
    check_updates(resource, &stored, "", &[
        ("/spec/failurePolicy", json!("Ignore"),  &[]),
        (EXPRESSION,            json!("other()"), &["spec.validations[0].expression Invalid"]),
    ]);
}

#[test]
fn binding_rules() {
    let resource = kind("ValidatingAdmissionPolicyBinding");
    let params = json!({"name": "x", "parameterNotFoundAction": "Deny"});
    let binding = json!({"spec": {"policyName": "p", "validationActions": ["Deny"], "paramRef": params}});
    assert_eq!(row(resource, &create(resource, binding.clone())), "a|p|*/x|5m");
    #[rustfmt::skip]
    check_creates(resource, binding, &[
        ("/spec/validationActions", json!(["Deny", "Warn"]), &["spec.validationActions Invalid"]),
        ("/spec/paramRef/selector", json!({}), &["spec.paramRef.name Forbidden", "spec.paramRef.selector Forbidden"]),
        ("/spec/paramRef",          json!({}), &["spec.paramRef Required", "spec.paramRef.parameterNotFoundAction Required"]),
    ]);
}
