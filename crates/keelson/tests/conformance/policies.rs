//! Admission policies at work.

use keelson_e2e::{Answer, Scene, becomes};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, api_server, control_plane, template, with};

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

/// Creates a policy for a resource in the scene's namespace, and returns its path.
fn define(scene: &Scene, phase: &str, (group, resource): (&str, &str), spec: Value) -> String {
    let rule = json!({"apiGroups": [group], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": scene.namespace}});
    let spec = with(spec, &json!({"matchConstraints": {"resourceRules": [rule], "namespaceSelector": here}}));
    let (policies, name) = (format!("{ADMISSION}/{phase}admissionpolicies"), format!("{}-{resource}", scene.namespace));
    scene.create(&policies, &json!({"metadata": {"name": name}, "spec": spec}));
    format!("{policies}/{name}")
}

fn bind_to_deployments(scene: &Scene, phase: &str, policy: Value, binding: Value) {
    let path = define(scene, phase, ("apps", "deployments"), policy);
    let name = path.rsplit('/').next();
    let binding = json!({"metadata": {"name": name}, "spec": with(binding, &json!({"policyName": name}))});
    scene.create(&format!("{ADMISSION}/{phase}admissionpolicybindings"), &binding);
}

fn try_create(scene: &Scene, resource: &str, replicas: u8) -> Answer {
    let template = template(IMAGE);
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template});
    let path = scene.path("apps/v1", &format!("{resource}?dryRun=All"));
    scene.api.call("POST", &path).json(&json!({"metadata": {"name": "app"}, "spec": spec})).send()
}

/// Covers: should validate against a Deployment
#[test]
fn a_policy_refuses_a_deployment() {
    let scene = api_server();
    let validations = json!([
        {"expression": "object.spec.replicas > 1", "messageExpression": "'too few: ' + string(object.spec.replicas)"},
        {"expression": format!("namespaceObject.metadata.name == '{}'", scene.namespace)},
    ]);
    bind_to_deployments(
        &scene,
        "validating",
        json!({"validations": validations}),
        json!({"validationActions": ["Deny"]}),
    );
    becomes(|| try_create(&scene, "deployments", 1).text().contains("too few: 1"), true);
    try_create(&scene, "deployments", 1).refused(422, "denied request");
    try_create(&scene, "deployments", 2).ok();
    try_create(&scene, "replicasets", 1).ok();
}

/// Covers: should allow expressions to refer variables
#[test]
fn variables_build_on_each_other() {
    let scene = api_server();
    let policy = json!({
        "variables": [
            {"name": "replicas", "expression": "object.spec.replicas"},
            {"name": "isOdd", "expression": "variables.replicas % 2 == 1"},
        ],
        "validations": [{"expression": "variables.replicas > 1"}, {"expression": "variables.isOdd"}],
    });
    bind_to_deployments(&scene, "validating", policy, json!({"validationActions": ["Deny"]}));
    becomes(|| try_create(&scene, "deployments", 1).text().contains("variables.replicas > 1"), true);
    try_create(&scene, "deployments", 2).refused(422, "variables.isOdd");
    try_create(&scene, "deployments", 3).ok();
}

/// A scene in which new Deployments get `configuration`, unless the server is too old.
fn mutating_with(configuration: &str) -> Option<Scene> {
    let scene = Some(api_server()).filter(|scene| !scene.predates(36))?;
    let mutation = json!({"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": configuration}});
    bind_to_deployments(&scene, "mutating", json!({"reinvocationPolicy": "Never", "mutations": [mutation]}), json!({}));
    Some(scene)
}

/// Covers: should mutate a Deployment [Conformance]
#[test]
fn a_policy_changes_a_deployment() {
    let Some(scene) = mutating_with("Object{spec: Object.spec{replicas: object.spec.replicas + 100}}") else { return };
    becomes(|| try_create(&scene, "deployments", 1).ok().int_at("spec.replicas"), 101);
    assert_eq!(try_create(&scene, "replicasets", 1).ok().int_at("spec.replicas"), 1);
}

/// Covers: should mutate a Deployment with annotations
#[test]
fn a_policy_annotates_a_deployment() {
    let Some(scene) = mutating_with("Object{metadata: Object.metadata{annotations: {'seen': 'yes'}}}") else { return };
    becomes(|| try_create(&scene, "deployments", 1).ok().annotation("seen") == Some("yes"), true);
}

#[test]
fn the_status_reports_type_errors_against_built_in_and_custom_kinds() {
    let scene = control_plane();
    let group = format!("{}.example.com", scene.namespace);
    let spec = json!({"type": "object", "properties": {"replicas": {"type": "integer"}}});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    let definition = json!({"metadata": {"name": format!("things.{group}")}, "spec": {
        "group": group, "scope": "Namespaced", "names": {"plural": "things", "kind": "Thing"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    }});
    scene.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    becomes(|| scene.api.find(&format!("/openapi/v3/apis/{group}/v1")).is_some(), true);

    for (group, resource, kind) in [("apps", "deployments", "Deployment"), (&group, "things", "Thing")] {
        let sound = json!({"expression": "object.spec.replicas > 1 && object.metadata.labels.a == 'b'"});
        let path = define(&scene, "validating", (group, resource), json!({"validations": [sound]}));
        let warnings_at = |generation| {
            becomes(|| scene.api.get(&path).int_at("status.observedGeneration"), generation);
            scene.api.get(&path).items_at("status.typeChecking.expressionWarnings").to_vec()
        };
        assert_eq!(warnings_at(1), [] as [Value; 0]);
        assert_eq!(scene.api.get(&path)["status"]["typeChecking"], json!({}));

        let unsound =
            json!({"expression": "object.spec.replicas > '1'", "messageExpression": "string(object.spec.nothing)"});
        scene.api.patch(&path, &json!({"spec": {"validations": [sound, unsound]}}));
        let warnings = warnings_at(2);
        let places: Vec<_> = warnings.iter().map(|warning| warning.str_at("fieldRef")).collect();
        assert_eq!(places, ["spec.validations[1].expression", "spec.validations[1].messageExpression"]);
        for (warning, phrase) in warnings.iter().zip(["found no matching overload", "undefined field 'nothing'"]) {
            let text = warning.str_at("warning");
            assert!(text.starts_with(&format!("{group}/v1, Kind={kind}: ERROR")) && text.contains(phrase), "{text}");
        }
    }
}
