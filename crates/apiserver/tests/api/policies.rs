//! Validating and mutating admission policies.

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, CONFIG_MAPS, MERGE, PODS, Reply, config_map, pod};

pub const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

pub fn constraints(group: &str, resource: &str) -> Value {
    json!({"resourceRules": [{"apiGroups": [group], "apiVersions": ["v1"], "operations": ["*"], "resources": [resource]}]})
}

/// Creates a policy and its binding, both called `name`. The policy is for ConfigMaps unless it says otherwise.
async fn install(api: &Api, phase: &str, name: &str, mut policy: Value, mut binding: Value) {
    if !policy.has("matchConstraints") {
        policy["matchConstraints"] = constraints("", "configmaps");
    }
    binding["policyName"] = name.into();
    for (rest, spec) in [("policies", policy), ("policybindings", binding)] {
        api.create(&format!("{ADMISSION}/{phase}admission{rest}"), json!({"metadata": {"name": name}, "spec": spec}))
            .await;
    }
}

async fn deny(api: &Api, policy: Value) {
    install(api, "validating", "p", policy, json!({"validationActions": ["Deny"]})).await;
}

async fn edit(api: &Api, resource: &str, spec: Value) {
    api.patch(&format!("{ADMISSION}/{resource}/p"), MERGE, json!({"spec": spec})).await.expect(200);
}

async fn attempt(api: &Api, path: &str, object: Value) -> Reply {
    api.send("POST", &format!("{path}?dryRun=All"), &object).await
}

#[track_caller]
pub fn refused(reply: Reply, code: u16, phrase: &str) {
    let status = reply.expect(code);
    assert!(status.str_at("message").contains(phrase), "{status}");
}

async fn grant(api: &Api, user: &str, name: &str, rule: Value) {
    api.create(&format!("{RBAC}/clusterroles"), json!({"metadata": {"name": name}, "rules": [rule]})).await;
    let (role, subject) = (json!({"kind": "ClusterRole", "name": name}), json!({"kind": "User", "name": user}));
    let binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": [subject]});
    api.create(&format!("{RBAC}/clusterrolebindings"), binding).await;
}

#[tokio::test]
async fn a_denial_has_the_message_and_reason_of_the_current_policy() {
    let api = Api::start().await;
    deny(&api, json!({"validations": [{"expression": "true"}]})).await;
    #[rustfmt::skip]
    let cases = [
        (json!({"expression": " false "}),                                                  422, "failed expression: false"),
        (json!({"expression": "false", "message": "no", "reason": "Forbidden"}),            403, "no"),
        (json!({"expression": "false", "message": "no", "reason": "RequestEntityTooLarge"}), 413, "no"),
        (json!({"expression": "false", "messageExpression": "'in ' + namespaceObject.metadata.name"}), 422, "in default"),
        (json!({"expression": "false", "message": "fixed", "messageExpression": "'a\\nb'"}), 422, "fixed"),
        (json!({"expression": "false", "message": "fixed", "messageExpression": "string(object.x)"}), 422, "fixed"),
        (json!({"expression": "object.x == 1"}), 422, "expression 'object.x == 1' resulted in error: no such key: x"),
    ];
    for (validation, code, why) in cases {
        edit(&api, "validatingadmissionpolicies", json!({"validations": [validation]})).await;
        let status = attempt(&api, CONFIG_MAPS, config_map("c")).await.expect(code);
        let cause = format!("ValidatingAdmissionPolicy 'p' with binding 'p' denied request: {why}");
        assert_eq!(status["message"], format!("configmaps \"c\" is forbidden: {cause}"));
        assert_eq!(status["details"]["causes"], json!([{"message": cause}]));
    }
    edit(&api, "validatingadmissionpolicies", json!({"failurePolicy": "Ignore"})).await;
    attempt(&api, CONFIG_MAPS, config_map("c")).await.expect(201);
    let metrics = String::from_utf8(api.get("/metrics").await.bytes.to_vec()).unwrap();
    let labels = r#"enforcement_action="deny",error_type="no_error",policy="p",policy_binding="p""#;
    assert!(metrics.contains(&format!("apiserver_validating_admission_policy_check_total{{{labels}}} 6")));
}

#[tokio::test]
async fn conditions_and_bindings_narrow_a_policy_and_choose_its_action() {
    let api = Api::start().await;
    let condition = json!({"name": "deletes", "expression": "request.operation == 'DELETE' && object == null"});
    let policy = json!({"matchConditions": [condition], "validations": [{"expression": "oldObject.data.a != '1'"}]});
    deny(&api, policy).await;
    api.create(CONFIG_MAPS, config_map("c")).await;
    let path = format!("{CONFIG_MAPS}/c?dryRun=All");
    api.delete(&path).await.expect(422);

    edit(&api, "validatingadmissionpolicybindings", json!({"validationActions": ["Warn"]})).await;
    let warned = api.delete(&path).await;
    warned.expect(200);
    let warning = warned.headers["warning"].to_str().unwrap();
    assert!(warning.contains("Validation failed for ValidatingAdmissionPolicy 'p' with binding 'p': "), "{warning}");

    let elsewhere = json!({"objectSelector": {"matchLabels": {"checked": "yes"}}});
    edit(&api, "validatingadmissionpolicybindings", json!({"matchResources": elsewhere})).await;
    assert!(!api.delete(&path).await.headers.contains_key("warning"));
}

#[tokio::test]
async fn a_policy_for_everything_can_still_be_removed() {
    let api = Api::start().await;
    deny(&api, json!({"matchConstraints": constraints("*", "*"), "validations": [{"expression": "false"}]})).await;
    attempt(&api, CONFIG_MAPS, config_map("c")).await.expect(422);
    api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", json!({})).await;
    api.delete(&format!("{ADMISSION}/validatingadmissionpolicybindings/p")).await.expect(200);
    attempt(&api, CONFIG_MAPS, config_map("c")).await.expect(201);
}

#[tokio::test]
async fn parameters_are_found_by_name_or_selector() {
    let api = Api::start().await;
    let policy = json!({
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"}, "matchConstraints": constraints("", "pods"),
        "variables": [{"name": "banned", "expression": "params.metadata.name"}],
        "validations": [{"expression": "object.metadata.name != variables.banned"}],
    });
    let reference = json!({"name": "one", "parameterNotFoundAction": "Deny"});
    install(&api, "validating", "p", policy, json!({"validationActions": ["Deny"], "paramRef": reference})).await;
    let create = async |name| attempt(&api, PODS, pod(name, None)).await;
    let refer = async |change| edit(&api, "validatingadmissionpolicybindings", json!({"paramRef": change})).await;
    refused(create("one").await, 422, "failed to configure binding: no params found");
    refer(json!({"parameterNotFoundAction": "Allow"})).await;
    create("one").await.expect(201);

    for name in ["one", "two"] {
        api.create(CONFIG_MAPS, config_map(name)).await;
    }
    assert_eq!([create("one").await.code, create("two").await.code], [422, 201]);
    refer(json!({"name": null, "selector": {}})).await;
    assert_eq!([create("one").await.code, create("two").await.code, create("three").await.code], [422, 422, 201]);
    refer(json!({"namespace": "kube-public"})).await;
    create("one").await.expect(201);

    edit(&api, "validatingadmissionpolicies", json!({"paramKind": {"kind": "Node"}})).await;
    refused(create("one").await, 422, "paramRef.namespace must not be provided");
    edit(&api, "validatingadmissionpolicies", json!({"paramKind": {"kind": "Nothing"}})).await;
    refused(create("one").await, 422, "'p' denied request: failed to configure policy: failed to find resource");
}

#[tokio::test]
async fn custom_resources_are_parameters_and_subjects() {
    let api = Api::start().await;
    let spec = json!({"type": "object", "properties": {"size": {"type": "integer"}, "shape": {"type": "string", "default": "round"}}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    let definition = json!({"metadata": {"name": "things.example.com"}, "spec": {
        "group": "example.com", "scope": "Cluster", "names": {"plural": "things", "kind": "Thing"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    }});
    api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition).await;
    let things = "/apis/example.com/v1/things";
    let thing = |name| json!({"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": name}});
    let mut model = thing("model");
    model["spec"] = json!({"size": 3});
    api.create(things, model).await;

    let mut policy = mutating("example.com", "things", [merge("Object{spec: Object.spec{size: params.spec.size}}")]);
    policy["paramKind"] = json!({"apiVersion": "example.com/v1", "kind": "Thing"});
    install(&api, "mutating", "p", policy, json!({"paramRef": {"name": "model", "parameterNotFoundAction": "Deny"}}))
        .await;
    assert_eq!(api.create(things, thing("copy")).await["spec"], json!({"size": 3, "shape": "round"}));
}

#[tokio::test]
async fn naming_parameters_takes_the_right_to_read_them() {
    let api = Api::start().await;
    grant(
        &api,
        "ann",
        "policies",
        json!({"apiGroups": ["admissionregistration.k8s.io"], "resources": ["*"], "verbs": ["*"]}),
    )
    .await;
    let policy = json!({"metadata": {"name": "p"}, "spec": {
        "paramKind": {"apiVersion": "v1", "kind": "Secret"}, "matchConstraints": constraints("", "pods"),
        "validations": [{"expression": "true"}],
    }});
    let binding = |name| {
        let reference = json!({"name": name, "namespace": "default", "parameterNotFoundAction": "Allow"});
        json!({"metadata": {"name": "p"}, "spec": {"policyName": "p", "validationActions": ["Deny"], "paramRef": reference}})
    };
    let [policies, bindings] =
        ["policies", "policybindings"].map(|rest| format!("{ADMISSION}/validatingadmission{rest}"));
    let ann = api.as_user("ann");
    refused(attempt(&ann, &policies, policy.clone()).await, 422, "spec.paramKind: Forbidden");
    grant(
        &api,
        "ann",
        "one",
        json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": ["one"], "verbs": ["get"]}),
    )
    .await;
    // Until the policy exists, the name could be that of any kind.
    refused(attempt(&ann, &bindings, binding("one")).await, 422, "spec.paramRef: Forbidden");
    api.create(&policies, policy).await;
    edit(&ann, "validatingadmissionpolicies", json!({"failurePolicy": "Ignore"})).await;
    ann.create(&bindings, binding("one")).await;
    refused(ann.patch(&format!("{bindings}/p"), MERGE, binding("two")).await, 422, "spec.paramRef: Forbidden");
}

#[tokio::test]
async fn expressions_can_ask_the_authorizer_within_a_budget() {
    let api = Api::start().await;
    grant(&api, "ann", "maps", json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["create"]})).await;
    let check = json!({"expression": "authorizer.requestResource.check('approve').allowed()"});
    deny(&api, json!({"validations": [check]})).await;
    let create = async || attempt(&api.as_user("ann"), CONFIG_MAPS, config_map("c")).await;
    refused(create().await, 422, "failed expression");
    grant(&api, "ann", "approve", json!({"apiGroups": [""], "resources": ["configmaps"], "verbs": ["approve"]})).await;
    create().await.expect(201);
    edit(&api, "validatingadmissionpolicies", json!({"validations": vec![check; 30]})).await;
    refused(create().await, 422, "running out of cost budget");
}

fn merge(expression: &str) -> Value {
    json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}})
}

fn patch(expression: &str) -> Value {
    json!({"patchType": "JSONPatch", "jsonPatch": {"expression": expression}})
}

fn mutating<const N: usize>(group: &str, resource: &str, mutations: [Value; N]) -> Value {
    json!({"matchConstraints": constraints(group, resource), "reinvocationPolicy": "Never", "mutations": mutations.to_vec()})
}

#[tokio::test]
async fn mutations_build_on_each_other_and_get_defaults() {
    let api = Api::start().await;
    let mutations = [
        merge("Object{spec: Object.spec{containers: [Object.spec.containers{name: 'side', image: 'side:1'}]}}"),
        patch(
            "[JSONPatch{op: 'add', path: '/metadata/labels', value: {'pull': object.spec.containers[1].imagePullPolicy}}]",
        ),
        patch(
            "[JSONPatch{op: 'remove', path: '/metadata/labels'}, JSONPatch{op: 'test', path: '/kind', value: 'Job'}]",
        ),
    ];
    install(&api, "mutating", "p", mutating("", "pods", mutations), json!({})).await;
    let created = api.create(PODS, pod("p", None)).await;
    let containers = created.items_at("spec.containers");
    assert_eq!(containers.iter().map(|it| it.str_at("name")).collect::<Vec<_>>(), ["app", "side"]);
    assert_eq!(created["metadata"]["labels"], json!({"pull": "IfNotPresent"}));
    // The built-in plugins ran again.
    assert!(containers[1].has("volumeMounts"));
    api.delete(&format!("{PODS}/p")).await.expect(200);
}

#[tokio::test]
async fn a_mutation_that_does_not_fit_follows_the_failure_policy() {
    let api = Api::start().await;
    install(&api, "mutating", "p", mutating("", "pods", [merge("Object{}")]), json!({})).await;
    #[rustfmt::skip]
    let cases = [
        (merge("Object{spec: Object.spec{nodeSelector: {'a': 'b'}}}"),  "may not mutate atomic arrays, maps or structs: .spec.nodeSelector"),
        (merge("Object{spec: Object.spec{colour: 'red'}}"),             ".spec.colour: field not declared in schema"),
        (merge("Object{spec: Object.status{}}"),                        r#"unexpected type name "Object.status", expected "Object.spec""#),
        (patch("[JSONPatch{op: 'remove', path: '/spec/nothing'}]"),     "denied request: JSON Patch: "),
        (patch("[JSONPatch{op: 'test', path: '/no/such', value: 1}]"),  "the document has no such path"),
    ];
    for (mutation, phrase) in cases {
        edit(&api, "mutatingadmissionpolicies", json!({"mutations": [mutation], "failurePolicy": "Fail"})).await;
        refused(attempt(&api, PODS, pod("p", None)).await, 403, phrase);
        edit(&api, "mutatingadmissionpolicies", json!({"failurePolicy": "Ignore"})).await;
        attempt(&api, PODS, pod("p", None)).await.expect(201);
    }
}

#[tokio::test]
async fn a_policy_runs_again_after_a_later_change_if_it_asks_to() {
    let api = Api::start().await;
    let append =
        |letter| mutating("", "configmaps", [merge(&format!("Object{{data: {{'a': object.data.a + '{letter}'}}}}"))]);
    for name in ["p", "q"] {
        install(&api, "mutating", name, append(name), json!({})).await;
    }
    let result = async || attempt(&api, CONFIG_MAPS, config_map("c")).await.expect(201)["data"]["a"].clone();
    assert_eq!(result().await, "1pq");
    edit(&api, "mutatingadmissionpolicies", json!({"reinvocationPolicy": "IfNeeded"})).await;
    assert_eq!(result().await, "1pqp");
}
