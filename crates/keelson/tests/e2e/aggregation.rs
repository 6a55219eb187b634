//! Group versions that an extension server serves, and the APIServices of those that Keelson serves.

#[path = "../conformance/extension_server.rs"]
mod extension_server;

use std::time::Duration;

use keelson_e2e::{Api, Cluster, becomes, find_condition, until};
use keelson_pki::Authority;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use self::extension_server::{API_SERVICES, ExtensionServer, GROUP, ROOT};
use crate::fixtures::*;

const WARDLE: &str = "/apis/apiregistration.k8s.io/v1/apiservices/v1alpha1.wardle.example.com";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const WITH_CONTROLLERS: [&str; 2] = ["--components", "api,controllers"];

#[track_caller]
fn wait_for_reason(api: &Api, path: &str, reason: &str) {
    let condition = || find_condition(&api.find(path)?, "Available").cloned();
    becomes(|| condition().map(|it| if it["reason"] == reason { json!(reason) } else { it }), Some(json!(reason)));
}

fn with_extension(flags: &[&str]) -> (Cluster, Api, ExtensionServer) {
    let mut cluster = cluster();
    let api = cluster.up(flags);
    let extension = ExtensionServer::start(&api, "default", "127.0.0.1");
    api.create(SERVICES, &extension.service());
    api.create(API_SERVICES, &extension.api_service(GROUP, "v1alpha1"));
    wait_for_reason(&api, WARDLE, "Passed");
    (cluster, api, extension)
}

/// The first version of `group` in aggregated discovery.
fn discovered(api: &Api, group: &str) -> Value {
    let accept = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
    let list = api.call("GET", "/apis").header("accept", accept).send().ok();
    list.items_at("items").iter().find(|it| it.name() == group).map(|it| it["versions"][0].clone()).unwrap_or_default()
}

#[test]
fn requests_are_authorized_here_and_passed_on_under_the_users_name() {
    let (_cluster, api, _extension) = with_extension(&API_ONLY);
    let as_ada = || api.call("GET", &format!("{ROOT}/headers")).header("impersonate-user", "ada");
    as_ada().send().refused(403, "cannot list resource \"headers\"");
    let answer = as_ada()
        .header("impersonate-group", "system:masters")
        .header("impersonate-uid", "7")
        .header("impersonate-extra-example.com%2fscope", "read")
        .header("authorization", "Bearer unused")
        .header("x-remote-user", "eve")
        .header("x-remote-extra-made-up", "yes")
        .send();
    let mut seen = answer.ok();
    assert_eq!(seen["audit-id"][0], answer.headers["audit-id"].to_str().unwrap());
    let identifies = |name: &str| ["x-remote", "impersonate", "authorization"].iter().any(|it| name.starts_with(it));
    seen.as_object_mut().unwrap().retain(|name, _| identifies(name));
    let expected = json!({
        "x-remote-user": ["ada"], "x-remote-uid": ["7"], "x-remote-group": ["system:masters", "system:authenticated"],
        "x-remote-extra-example.com%2fscope": ["read"],
    });
    assert_eq!(seen, expected);
    api.call("GET", &format!("{ROOT}/redirects")).send().refused(502, "attempted to redirect");
    api.call("GET", &format!("{ROOT}/flunders/a/../../headers")).send().refused(400, "segment");
}

#[test]
fn large_bodies_watches_and_upgrades_pass_through() {
    let (mut cluster, api, _extension) = with_extension(&API_ONLY);
    let (flunders, large) =
        (format!("{ROOT}/flunders"), json!({"metadata": {"name": "a"}, "spec": "x".repeat(4 << 20)}));
    assert!(api.create(&flunders, &large) == large);
    api.replace(&format!("{flunders}/a"), &json!({"metadata": {"name": "a"}}));
    let mut events = api.call("GET", &format!("{flunders}?watch=1")).events();
    assert_eq!(events.next().unwrap()["object"].name(), "a");

    let echoed = api.http1(async |mut stream| {
        let request = format!("GET {ROOT}/echoes HTTP/1.1\r\nhost: a\r\nconnection: Upgrade\r\nupgrade: echo\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap().into());
        }
        assert!(head.starts_with("HTTP/1.1 101"), "{head}");
        stream.write_u32(42).await.unwrap();
        stream.read_u32().await.unwrap()
    });
    assert_eq!(echoed, 42);
    cluster.stop();
    assert_eq!(cluster.up(&API_ONLY).list(&flunders).len(), 1, "it is served from the first request after a restart");
}

#[test]
fn a_watch_outlives_the_timeout_of_requests() {
    let (_cluster, api, _extension) = with_extension(&API_ONLY);
    let flunders = format!("{ROOT}/flunders");
    api.create(&flunders, &json!({"metadata": {"name": "a"}}));
    // No exchange with an extension is this quick.
    let mut events = api.call("GET", &format!("{flunders}?watch=1&timeout=1ns")).events();
    assert_eq!(events.next().unwrap()["object"].name(), "a");
}

#[test]
fn discovery_and_openapi_include_the_extension_until_it_is_deleted() {
    let (_cluster, api, _extension) = with_extension(&API_ONLY);
    let version = discovered(&api, GROUP);
    assert_eq!([&version["freshness"], &version["resources"][0]["resource"]], ["Current", "flunders"]);
    let groups = || api.get("/apis").items_at("groups").iter().map(|it| it["name"].clone()).collect::<Vec<_>>();
    let before = groups();
    assert_eq!(before.last().unwrap(), GROUP);
    api.patch(WARDLE, &json!({"spec": {"groupPriorityMinimum": 17_900}}));
    assert_eq!(groups()[1], GROUP);

    let v2 = until("v2", || Some(api.get("/openapi/v2")).filter(|it| it["definitions"]["wardle.Flunder"].is_object()));
    let paths = [&format!("{ROOT}/flunders"), "/api/v1/pods", "/api/v1/intruders"];
    assert_eq!(paths.map(|path| v2["paths"][path].is_object()), [true, true, false]);
    let protobuf = "application/com.github.proto-openapi.spec.v2@v1.0+protobuf";
    assert!(api.call("GET", "/openapi/v2").header("accept", protobuf).send().text().contains("wardle.Flunder"));
    let v3 = || api.get("/openapi/v3")["paths"][&ROOT[1..]]["serverRelativeURL"].as_str().map(str::to_owned);
    assert_eq!(api.get(&until("v3", v3)).str_at("info.title"), "Wardle");

    api.delete(WARDLE);
    assert_eq!((v3(), groups().as_slice()), (None, &before[..before.len() - 1]));
    assert_eq!(api.call("GET", ROOT).send().code, 404);
}

#[test]
fn the_condition_names_what_is_missing() {
    let (_cluster, api, extension) = with_extension(&API_ONLY);
    let stranger = ExtensionServer::start(&api, "default", "127.0.0.1").api_service(GROUP, "v1alpha1");
    api.patch(WARDLE, &json!({"spec": {"caBundle": stranger.at("spec.caBundle")}}));
    wait_for_reason(&api, WARDLE, "FailedDiscoveryCheck");
    api.patch(WARDLE, &json!({"spec": {"caBundle": null, "insecureSkipTLSVerify": true}}));
    wait_for_reason(&api, WARDLE, "Passed");

    let service = format!("{SERVICES}/api");
    api.delete(&service);
    wait_for_reason(&api, WARDLE, "ServiceNotFound");
    api.call("GET", &format!("{ROOT}/flunders")).send().refused(503, "ServiceNotFound");
    api.create(SERVICES, &json!({"metadata": {"name": "api"}, "spec": {"ports": [{"port": 1}]}}));
    wait_for_reason(&api, WARDLE, "ServicePortError");
    api.patch(&service, &json!({"spec": {"ports": [{"port": extension.address.port()}]}}));
    wait_for_reason(&api, WARDLE, "EndpointsNotFound");
    api.create(SLICES, &slice(&json!([]), 1));
    wait_for_reason(&api, WARDLE, "MissingEndpoints");
}

fn slice(endpoints: &Value, port: u16) -> Value {
    let metadata = json!({"name": "api", "labels": {"kubernetes.io/service-name": "api"}});
    json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints, "ports": [{"port": port}]})
}

#[test]
fn a_dead_extension_is_stale_and_named_by_the_namespace_that_it_blocks() {
    let (_cluster, api, extension) = with_extension(&WITH_CONTROLLERS);
    let namespace = format!("/api/v1/namespaces/{}", api.namespace());
    drop(extension);
    assert_eq!(api.call("GET", &format!("{ROOT}/flunders")).send().code, 503);
    wait_for_reason(&api, WARDLE, "FailedDiscoveryCheck");
    let version = discovered(&api, GROUP);
    assert_eq!([&version["freshness"], &version["resources"][0]["resource"]], ["Stale", "flunders"]);
    assert_eq!(discovered(&api, "apps")["freshness"], "Current");

    api.delete(&namespace);
    api.wait_for(&namespace, |it| it.at("status.conditions").to_string().contains(GROUP));
    api.delete(WARDLE);
    api.wait_until_gone(&namespace);
}

#[test]
fn a_given_client_certificate_is_shown_and_a_broken_one_is_refused() {
    let (files, authority) = (tempfile::tempdir().unwrap(), Authority::generate("ours").unwrap());
    let identity = authority.issue_client("aggregator", None, Duration::from_hours(1)).unwrap();
    let flag = |name: &str, content: &str| {
        std::fs::write(files.path().join(name), content).unwrap();
        format!("--{name}={}", files.path().join(name).display())
    };
    let (certificate, key) =
        (flag("proxy-client-cert-file", &identity.certificate), flag("proxy-client-key-file", "no"));
    cluster().run(&["up", "--components=api", "--listen=127.0.0.1:0", &certificate, &key]).refused(&["--proxy-client"]);

    let (key, ca) =
        (flag("proxy-client-key-file", &identity.key), flag("requestheader-client-ca-file", authority.certificate()));
    let (_cluster, api, _extension) = with_extension(&["--components=api", &certificate, &key, &ca]);
    let published = api.get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication");
    assert_eq!(published.str_at("data.requestheader-client-ca-file"), authority.certificate());
}

#[test]
fn local_api_services_come_back_and_follow_definitions() {
    let mut cluster = cluster();
    let api = cluster.up(&API_ONLY);
    let apps = format!("{API_SERVICES}/v1.apps");
    api.delete(&apps);
    wait_for_reason(&api, &apps, "Local");
    api.patch(&apps, &json!({"spec": {"service": {"namespace": "default", "name": "api"}}}));
    api.list(DEPLOYMENTS);
    api.wait_for(&apps, |it| !it.has("spec.service"));

    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    for (plural, kind, versions) in [("cats", "Cat", &["v1", "v2"][..]), ("dogs", "Dog", &["v1"])] {
        let schema = json!({"openAPIV3Schema": {"type": "object"}});
        let version = |name: &&str| json!({"name": name, "served": true, "storage": *name == "v1", "schema": schema});
        let versions: Value = versions.iter().map(version).collect();
        let spec = json!({"group": "a.io", "scope": "Cluster", "names": {"plural": plural, "kind": kind}, "versions": versions});
        api.create(definitions, &json!({"metadata": {"name": format!("{plural}.a.io")}, "spec": spec}));
    }
    let managed = format!("{API_SERVICES}?labelSelector=kube-aggregator.kubernetes.io/automanaged%3Dtrue");
    let names = || api.list(&managed).iter().map(JsonExt::name).collect::<Vec<_>>().join(" ");
    becomes(names, "v1.a.io v2.a.io");
    api.delete(&format!("{definitions}/cats.a.io"));
    becomes(names, "v1.a.io");
    api.delete(&format!("{definitions}/dogs.a.io"));
    becomes(names, "");
}

#[test]
fn a_metrics_server_takes_over_however_it_is_installed_and_ours_returns() {
    let (_cluster, api, extension) = with_extension(&WITH_CONTROLLERS);
    let (path, mut theirs) =
        (format!("{API_SERVICES}/v1beta1.metrics.k8s.io"), extension.api_service("metrics.k8s.io", "v1beta1"));
    // Not the stand-in's, which an apply would conflict with.
    theirs.set_at("spec.versionPriority", 7);
    let as_helm = || api.call("GET", &path).header("user-agent", "Helm/3.19.0").send().code;
    let install: [&dyn Fn() -> Value; 3] =
        [&|| api.create(API_SERVICES, &theirs), &|| api.patch(&path, &theirs), &|| {
            let apply = api.call("PATCH", &format!("{path}?fieldManager=test"));
            apply.body("application/apply-patch+yaml", theirs.to_string()).send().ok()
        }];
    for install in install {
        wait_for_reason(&api, &path, "Local");
        assert_eq!((api.list("/apis/metrics.k8s.io/v1beta1/nodes").len(), as_helm()), (0, 404));
        install();
        wait_for_reason(&api, &path, "Passed");
        assert_eq!((api.list("/apis/metrics.k8s.io/v1beta1/nodes").len(), as_helm()), (1, 200));
        api.call("POST", API_SERVICES).json(&theirs).send().refused(409, "already exists");
        api.delete(&path);
    }
}

#[test]
fn an_autoscaler_acts_on_custom_and_external_metrics_from_an_endpoint() {
    let Some((_cluster, api)) = running_node() else { return };
    let own = api.get(&format!("{SLICES}/kubernetes"))["endpoints"].take();
    let extension = ExtensionServer::start(&api, "default", own[0]["addresses"][0].as_str().unwrap());
    let port = extension.address.port();
    api.create(SERVICES, &json!({"metadata": {"name": "api"}, "spec": {"ports": [{"port": port}]}}));
    api.create(SLICES, &slice(&own, port));
    for (group, version) in [("custom.metrics.k8s.io", "v1beta2"), ("external.metrics.k8s.io", "v1beta1")] {
        let name = api.create(API_SERVICES, &extension.api_service(group, version)).name().to_owned();
        wait_for_reason(&api, &format!("{API_SERVICES}/{name}"), "Passed");
    }
    deploy_web(&api, "scaled");
    web_pods(&api, 2);
    let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"});
    let target = json!({"type": "AverageValue", "averageValue": "10"});
    let object =
        json!({"type": "Object", "object": {"describedObject": web, "metric": {"name": "30"}, "target": target}});
    let autoscalers = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers";
    let spec = json!({"scaleTargetRef": web, "maxReplicas": 9, "metrics": [object]});
    api.create(autoscalers, &json!({"metadata": {"name": "web"}, "spec": spec}));
    web_pods(&api, 3);
    let external = json!({"type": "External", "external": {"metric": {"name": "40"}, "target": target}});
    api.patch(&format!("{autoscalers}/web"), &json!({"spec": {"metrics": [external]}}));
    web_pods(&api, 4);
}
