//! Discovery, OpenAPI, version and health.

use keelson_primitives::JsonExt;
use serde_json::json;

use crate::support::{Api, PROTOBUF};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

#[tokio::test]
async fn everything_that_discovery_lists_is_served() {
    let api = Api::start().await;
    let (groups, index) = (api.get("/apis").await.expect(200), api.get("/openapi/v3").await.expect(200));
    let versions = groups.items_at("groups").iter().flat_map(|group| group.items_at("versions"));
    let roots = versions.map(|version| format!("apis/{}", version.str_at("groupVersion")));
    for root in roots.chain(["api/v1".to_owned()]) {
        assert!(index["paths"].get(&root).is_some(), "{root}");
        let listing = api.get(&format!("/{root}")).await.expect(200);
        for resource in
            listing.items_at("resources").iter().filter(|it| it.strings_at("verbs").any(|verb| verb == "list"))
        {
            let path = format!("/{root}/{}", resource.str_at("name"));
            assert_eq!(api.get(&path).await.expect(200)["kind"], format!("{}List", resource.str_at("kind")));
            assert_eq!(api.get_as(&path, PROTOBUF).await.code, 200, "{path}");
        }
    }
    api.get("/apis/apps/v9").await.expect(404);
}

#[tokio::test]
async fn aggregated_discovery_has_subresources_and_an_etag() {
    let api = Api::start().await;
    let reply = api.get_as("/apis", &format!("{AGGREGATED},application/json")).await;
    assert_eq!(reply.headers["content-type"], AGGREGATED);
    let list = reply.expect(200);
    let apps = list.items_at("items").iter().find(|group| group.name() == "apps").unwrap();
    let deployments =
        apps["versions"][0].items_at("resources").iter().find(|it| it["resource"] == "deployments").unwrap();
    let scale = deployments.items_at("subresources").iter().find(|it| it["subresource"] == "scale").unwrap();
    assert_eq!(scale["responseKind"], json!({"group": "autoscaling", "version": "v1", "kind": "Scale"}));

    let known = [("accept", AGGREGATED), ("if-none-match", reply.headers["etag"].to_str().unwrap())];
    assert_eq!(api.raw("GET", "/apis", &known, "").await.code, 304);
    assert_eq!(api.raw("GET", "/api", &known, "").await.code, 200);
}

#[tokio::test]
async fn openapi_v2_joins_all_groups() {
    let api = Api::start().await;
    let reply = api.get("/openapi/v2").await;
    let document = reply.expect(200);
    let text = String::from_utf8_lossy(&reply.bytes);
    assert!(["#/components/", "\"allOf\":[", "\"oneOf\":[", "requestBody"].iter().all(|v3| !text.contains(v3)));
    let spec = &document["definitions"]["io.k8s.api.apps.v1.Deployment"]["properties"]["spec"];
    assert_eq!(spec["$ref"], "#/definitions/io.k8s.api.apps.v1.DeploymentSpec");
    let create = &document["paths"]["/api/v1/namespaces"]["post"];
    assert_eq!(
        create.items_at("parameters").last().unwrap()["schema"]["$ref"],
        "#/definitions/io.k8s.api.core.v1.Namespace"
    );

    let binary = api.get_as("/openapi/v2", "application/com.github.proto-openapi.spec.v2@v1.0+protobuf").await;
    assert_eq!(binary.headers["content-type"], "application/com.github.proto-openapi.spec.v2.v1.0+protobuf");
    assert!(binary.bytes.starts_with(b"\x0a\x032.0\x12"));
}

#[tokio::test]
async fn openapi_version_and_health_answer() {
    let api = Api::start().await;
    let index = api.get("/openapi/v3").await.expect(200);
    let document = api.get(index["paths"]["apis/coordination.k8s.io/v1"].str_at("serverRelativeURL")).await;
    assert!(document.headers["cache-control"].to_str().unwrap().contains("immutable"));
    assert!(document.expect(200)["components"]["schemas"].get("io.k8s.api.coordination.v1.Lease").is_some());

    assert_eq!(api.get("/version").await.expect(200)["minor"], "36");
    for path in ["/healthz", "/livez", "/readyz", "/readyz/ping"] {
        assert_eq!(api.get(path).await.bytes, "ok", "{path}");
    }
}

#[tokio::test]
async fn discovery_speaks_every_encoding() {
    let api = Api::start().await;
    for (path, kind) in
        [("/api", "APIVersions"), ("/apis", "APIGroupList"), ("/apis/apps", "APIGroup"), ("/api/v1", "APIResourceList")]
    {
        let mut expected = api.get(path).await.expect(200);
        expected.set_at("apiVersion", "v1");
        assert_eq!(expected.str_at("kind"), kind);
        let yaml = api.get_as(path, "application/yaml").await.bytes;
        assert_eq!(keelson_schema::yaml::decode(&yaml).unwrap().value, expected);
        let protobuf = api.get_as(path, crate::support::PROTOBUF).await.bytes;
        assert_eq!(keelson_schema::protobuf::decode(&protobuf).unwrap().str_at("kind"), kind);
        api.get_as(path, "text/html").await.expect(406);
    }
    let core = api.get("/api/v1").await.expect(200);
    let maps = core.items_at("resources").iter().find(|resource| resource.str_at("name") == "configmaps").unwrap();
    assert_eq!(maps.str_at("storageVersionHash"), "qFsyl6wFWjQ=");
}
