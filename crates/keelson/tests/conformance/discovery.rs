//! What the server says about itself, and how it treats a request that it cannot honour.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{IMAGE, api_server, assert_holds, template};
use crate::lifecycle::{discover, root};

/// A resource of each group version that every cluster serves.
const BUILT_IN: [(&str, &str); 21] = [
    ("v1", "namespaces"),
    ("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations"),
    ("apiextensions.k8s.io/v1", "customresourcedefinitions"),
    ("apiregistration.k8s.io/v1", "apiservices"),
    ("apps/v1", "deployments"),
    ("authentication.k8s.io/v1", "tokenreviews"),
    ("authorization.k8s.io/v1", "selfsubjectaccessreviews"),
    ("autoscaling/v1", "horizontalpodautoscalers"),
    ("autoscaling/v2", "horizontalpodautoscalers"),
    ("batch/v1", "jobs"),
    ("certificates.k8s.io/v1", "certificatesigningrequests"),
    ("coordination.k8s.io/v1", "leases"),
    ("discovery.k8s.io/v1", "endpointslices"),
    ("events.k8s.io/v1", "events"),
    ("flowcontrol.apiserver.k8s.io/v1", "flowschemas"),
    ("networking.k8s.io/v1", "ingresses"),
    ("node.k8s.io/v1", "runtimeclasses"),
    ("policy/v1", "poddisruptionbudgets"),
    ("rbac.authorization.k8s.io/v1", "roles"),
    ("scheduling.k8s.io/v1", "priorityclasses"),
    ("storage.k8s.io/v1", "csinodes"),
];

/// Covers: should find the server version
#[test]
fn the_version_is_in_whole_numbers() {
    let version = api_server().api.get("/version");
    let [major, minor] = ["major", "minor"].map(|part| version.str_at(part).parse::<u32>().expect(part));
    assert!(version.str_at("gitVersion").starts_with(&format!("v{major}.{minor}.")), "{version}");
}

/// Covers: should locate the groupVersion and a resource within each APIGroup
/// Covers: should validate PreferredVersion for each APIGroup
#[test]
fn every_group_has_resources_and_a_preferred_version() {
    let scene = api_server();
    for (api_version, resource) in BUILT_IN {
        discover(&scene, api_version, resource);
    }
    let groups = scene.api.get("/apis");
    // Other tests' groups come and go.
    for group in groups.items_at("groups").iter().filter(|group| !group.str_at("name").ends_with("example.com")) {
        let document = scene.api.get(&format!("/apis/{}", group.str_at("name")));
        assert!(document.items_at("versions").contains(&document["preferredVersion"]), "{document}");
        assert_eq!(document["preferredVersion"], group["preferredVersion"]);
        for version in document.items_at("versions") {
            let resources = scene.api.get(&root(version.str_at("groupVersion")));
            assert_eq!(resources["groupVersion"], version["groupVersion"]);
            assert!(!resources.items_at("resources").is_empty(), "{resources}");
        }
    }
}

/// Covers: should support raw aggregated discovery endpoint Accept headers
/// Covers: should support aggregated discovery interface [Conformance]
#[test]
fn aggregated_discovery_has_every_built_in_resource() {
    const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let scene = api_server();
    // Go's client offers the plain form too, and tells by the content type which one it got.
    for accept in [AGGREGATED, &format!("{AGGREGATED},application/json")] {
        let [core, groups] = ["/api", "/apis"].map(|path| {
            let answer = scene.api.call("GET", path).header("accept", accept).send();
            assert_eq!(answer.headers["content-type"], AGGREGATED);
            answer.ok()
        });
        for (api_version, _) in BUILT_IN {
            let (document, metadata, version) = match api_version.split_once('/') {
                Some((group, version)) => (&groups, json!({"name": group}), version),
                None => (&core, json!({"name": null}), api_version),
            };
            let plain = scene.api.get(&root(api_version));
            let resources = plain.items_at("resources").iter().filter(|entry| !entry.str_at("name").contains('/'));
            let resources = resources.map(|entry| {
                let scope = if entry.bool_at("namespaced") { "Namespaced" } else { "Cluster" };
                let kind = json!({"kind": entry["kind"]});
                json!({"resource": entry["name"], "responseKind": kind, "scope": scope, "verbs": entry["verbs"]})
            });
            let version = json!({"version": version, "freshness": "Current", "resources": Vec::from_iter(resources)});
            let items = json!([{"metadata": metadata, "versions": [version]}]);
            assert_holds(document, &json!({"kind": "APIGroupDiscoveryList", "items": items}));
        }
    }
}

/// Covers: should return a 406 for a backend which does not implement metadata
#[test]
fn a_review_cannot_be_a_table() {
    let scene = api_server();
    let review = json!({"spec": {"nonResourceAttributes": {"path": "/", "verb": "get"}}});
    let call = || scene.api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews").json(&review);
    call().send().ok();
    let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
    assert_eq!(call().header("accept", table).send().code, 406);
    assert_eq!(
        call().header("accept", &format!("{table},application/json")).send().ok()["kind"],
        "SelfSubjectAccessReview"
    );
}

/// Covers: should detect unknown and duplicate fields of a typed object
/// Covers: should detect unknown metadata fields of a typed object
#[test]
fn strict_validation_refuses_unknown_and_duplicate_fields() {
    let scene = api_server();
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", scene.namespace);
    let send = |metadata: &str, spec: &str| {
        let body = format!(
            r#"{{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {{{metadata} "name": "sample"}},
            "spec": {{{spec} "replicas": 0, "selector": {{"matchLabels": {{"app": "sample"}}}}, "template": {}}}}}"#,
            template(IMAGE),
        );
        scene.api.call("POST", &format!("{deployments}?fieldValidation=Strict")).body("application/json", body).send()
    };
    let both = r#"strict decoding error: unknown field "spec.odd", duplicate field "spec.replicas""#;
    send("", r#""odd": 1, "replicas": 2,"#).refused(400, both);
    send("", r#""odd": 1,"#).refused(400, r#"unknown field "spec.odd""#);
    send("", r#""replicas": 2,"#).refused(400, r#"duplicate field "spec.replicas""#);
    send(r#""odd": 1,"#, "").refused(400, r#"unknown field "metadata.odd""#);
    scene.adopt(format!("{deployments}/sample"));
    assert_eq!(send("", "").code, 201);
}
