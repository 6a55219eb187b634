//! Checks the parts of the documents that kubectl reads.

use keelson_schema::Catalog;

use super::*;

const ALL_VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

fn strings(words: &[&str]) -> Vec<String> {
    words.iter().map(|word| (*word).to_owned()).collect()
}

fn resource(group: &str, version: &str, kind: &str, subresources: Vec<Subresource>) -> Resource {
    let (group, version, plural) = (group.to_owned(), version.to_owned(), kind.to_lowercase() + "s");
    Resource {
        group,
        version,
        plural,
        kind: kind.into(),
        namespaced: true,
        returns_deleted_object: kind == "Pod",
        verbs: strings(&ALL_VERBS),
        subresources,
    }
}

fn subresource(name: &str, group: &str, kind: &str, verbs: &[&str]) -> Subresource {
    Subresource {
        name: name.into(),
        group: group.into(),
        version: "v1".into(),
        kind: kind.into(),
        verbs: strings(verbs),
    }
}

fn served() -> OpenApi {
    let scale = subresource("scale", "autoscaling", "Scale", &["get", "patch", "update"]);
    let streams =
        vec![subresource("exec", "", "PodExecOptions", &["create", "get"]), subresource("log", "", "Pod", &["get"])];
    OpenApi::new(vec![resource("apps", "v1", "Deployment", vec![scale]), resource("", "v1", "Pod", streams)])
}

fn parse(document: &Document) -> Value {
    serde_json::from_slice(&document.bytes).unwrap()
}

fn parameter_names(operation: &Value) -> Vec<&str> {
    operation["parameters"].as_array().unwrap().iter().map(|parameter| parameter["name"].as_str().unwrap()).collect()
}

fn references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| references(item, found)),
        Value::Object(members) => {
            found.extend(members.get("$ref").and_then(Value::as_str));
            members.values().for_each(|member| references(member, found));
        }
        _ => {}
    }
}

#[test]
fn index_gives_each_hash_without_building_the_documents() {
    let api = served();
    let index = parse(api.index());
    assert!(api.group_versions.values().all(|group_version| group_version.document.get().is_none()));
    for path in ["api", "api/v1", "apis", "apis/apps", "apis/apps/v1", "version"] {
        let url = format!("/openapi/v3/{path}?hash={}", api.document(path).unwrap().hash);
        assert_eq!(index["paths"][path]["serverRelativeURL"], url);
    }
    assert!(api.document("apis/batch/v1").is_none());

    let without_scale = parse(OpenApi::new(vec![resource("apps", "v1", "Deployment", vec![])]).index());
    assert_ne!(without_scale["paths"]["apis/apps/v1"], index["paths"]["apis/apps/v1"]);
}

#[test]
fn operations_name_their_kind_and_parameters() {
    let api = served();
    let apps = parse(api.document("apis/apps/v1").unwrap());
    let item = "/apis/apps/v1/namespaces/{namespace}/deployments/{name}";
    let patch = &apps["paths"][item]["patch"];
    assert_eq!(patch["operationId"], "patchAppsV1NamespacedDeployment");
    assert_eq!(
        patch["x-kubernetes-group-version-kind"],
        json!({"group": "apps", "version": "v1", "kind": "Deployment"})
    );
    assert_eq!(parameter_names(patch), ["dryRun", "fieldManager", "fieldValidation", "force"]);
    assert!(patch["requestBody"]["content"]["application/strategic-merge-patch+json"].is_object());
    assert_eq!(parameter_names(&apps["paths"][item]), ["namespace", "name", "pretty"]);
    assert_eq!(apps["paths"][format!("{item}/scale")]["put"]["x-kubernetes-group-version-kind"]["kind"], "Scale");
    assert_eq!(apps["paths"]["/apis/apps/v1/deployments"]["get"]["x-kubernetes-action"], "list");

    let core = parse(api.document("api/v1").unwrap());
    let answer =
        |document: &Value, path: &str| document["paths"][path]["delete"]["responses"]["200"]["content"].to_string();
    assert!(answer(&apps, item).contains("v1.Status"));
    assert!(answer(&core, "/api/v1/namespaces/{namespace}/pods/{name}").contains("v1.Pod"));
    let exec = &core["paths"]["/api/v1/namespaces/{namespace}/pods/{name}/exec"]["post"];
    assert_eq!(exec["operationId"], "connectCoreV1PostNamespacedPodExec");
    assert!(parameter_names(exec).contains(&"tty"));
    let log = &core["paths"]["/api/v1/namespaces/{namespace}/pods/{name}/log"]["get"];
    assert!(parameter_names(log).contains(&"tailLines"));
}

#[test]
fn models_carry_what_apply_and_explain_need() {
    let document = parse(served().document("apis/apps/v1").unwrap());
    let model = |name: &str| &document["components"]["schemas"][format!("io.k8s.api.{name}")];
    #[rustfmt::skip]
    let cases = [
        ("core.v1.PodSpec", "/properties/containers/x-kubernetes-patch-merge-key", json!("name")),
        ("core.v1.PodSpec", "/properties/volumes/x-kubernetes-patch-strategy", json!("merge,retainKeys")),
        ("core.v1.PodSpec", "/properties/nodeSelector/x-kubernetes-map-type", json!("atomic")),
        ("core.v1.PodSpec", "/required", json!(["containers"])),
        ("core.v1.Container", "/properties/ports/x-kubernetes-list-map-keys", json!(["containerPort", "protocol"])),
        ("core.v1.ContainerPort", "/properties/protocol/default", json!("TCP")),
        ("core.v1.ContainerPort", "/properties/protocol/enum", json!(["SCTP", "TCP", "UDP"])),
        ("core.v1.Volume", "/properties/emptyDir/allOf/0/$ref", json!("#/components/schemas/io.k8s.api.core.v1.EmptyDirVolumeSource")),
        ("apps.v1.Deployment", "/x-kubernetes-group-version-kind/0/kind", json!("Deployment")),
    ];
    for (name, pointer, expected) in cases {
        assert_eq!(model(name).pointer(pointer), Some(&expected), "{name}{pointer}");
    }
    assert!(
        model("apps.v1.DeploymentSpec")["properties"]["replicas"]["description"].as_str().unwrap().contains("pods")
    );

    let mut found = Vec::new();
    references(&document, &mut found);
    assert!(found.len() > 100);
    for reference in found {
        assert!(document.pointer(&reference[1..]).is_some_and(Value::is_object), "{reference} dangles");
    }
}

#[test]
fn every_listable_kind_has_a_description() {
    let catalog = Catalog::builtin();
    descriptions::with(|descriptions| {
        for ty in catalog.named_types().filter(|ty| ty.is_kind()) {
            let (group, version) = ty.group_version().unwrap();
            let listable = catalog.kind(group, version, &format!("{}List", ty.name())).is_some();
            // These are served by other servers, or are views of other kinds.
            let foreign = group.ends_with("metrics.k8s.io") || group == "meta.k8s.io" || group == "apidiscovery.k8s.io";
            assert!(!listable || foreign || descriptions.contains_key(ty.model_name().unwrap().as_str()), "{ty:?}");
        }
    });
}
