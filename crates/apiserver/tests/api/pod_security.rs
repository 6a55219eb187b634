//! Pod Security admission, and the plugins that are off by default.

use keelson_apiserver::{AdmissionSettings, Options};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::support::{Api, MERGE, PODS, Reply, pod};

const NAMESPACE: &str = "/api/v1/namespaces/default";
const SERVICES: &str = "/api/v1/namespaces/default/services";

fn warnings(reply: &Reply) -> Vec<String> {
    let text = |header: &str| serde_json::from_str::<String>(header.strip_prefix("299 - ").unwrap()).unwrap();
    reply.headers.get_all("warning").iter().map(|header| text(header.to_str().unwrap())).collect()
}

async fn label(api: &Api, mode: &str, value: &str) -> Reply {
    let labels = json!({format!("pod-security.kubernetes.io/{mode}"): value});
    api.patch(NAMESPACE, MERGE, json!({"metadata": {"labels": labels}})).await
}

fn host_pod(name: &str) -> Value {
    let mut pod = pod(name, None);
    pod.set_at("spec.hostPID", true);
    pod
}

fn configured(pod_security: Value) -> Result<AdmissionSettings, String> {
    let mut configuration = pod_security;
    configuration.set_at("apiVersion", "pod-security.admission.config.k8s.io/v1");
    configuration.set_at("kind", "PodSecurityConfiguration");
    let document = json!({
        "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "path": "elsewhere.yaml"}],
    });
    let mut settings = AdmissionSettings::default();
    settings.configure(&document, |_| Ok(configuration.clone())).map(|()| settings)
}

#[tokio::test]
async fn a_tightened_namespace_names_its_old_pods_and_refuses_new_ones() {
    let api = Api::start().await;
    for name in ["a", "b"] {
        api.create(PODS, host_pod(name)).await;
    }
    label(&api, "enforce", "strict").await.expect(422);
    let expected = [
        r#"existing pods in namespace "default" violate the new PodSecurity enforce level "baseline:latest""#,
        "a (and 1 other pod): host namespaces",
    ];
    assert_eq!(warnings(&label(&api, "enforce", "baseline").await), expected);

    let complaint = r#"PodSecurity "baseline:latest": host namespaces (hostPID=true)"#;
    let refusal = api.send("POST", PODS, &host_pod("c")).await.expect(403);
    assert_eq!(refusal["message"], format!("pods \"c\" is forbidden: violates {complaint}"));
    let template = json!({"metadata": {"name": "t"}, "template": {"spec": host_pod("")["spec"]}});
    let accepted = api.send("POST", &format!("{NAMESPACE}/podtemplates"), &template).await;
    assert_eq!((accepted.code, warnings(&accepted)), (201, vec![format!("would violate {complaint}")]));

    let old = format!("{PODS}/a");
    api.patch(&old, MERGE, json!({"metadata": {"labels": {"a": "b"}}})).await.expect(200);
    let new_image = json!([{"op": "replace", "path": "/spec/containers/0/image", "value": "other"}]);
    api.patch(&old, "application/json-patch+json", new_image).await.expect(403);
}

#[tokio::test]
async fn an_ephemeral_container_is_held_to_the_level() {
    let api = Api::start().await;
    label(&api, "enforce", "baseline").await.expect(200);
    api.create(PODS, pod("p", None)).await;
    for (privileged, code) in [(true, 403), (false, 200)] {
        let container = json!({"name": "debug", "image": "i", "securityContext": {"privileged": privileged}});
        let patch = json!({"spec": {"ephemeralContainers": [container]}});
        api.patch(&format!("{PODS}/p/ephemeralcontainers"), MERGE, patch).await.expect(code);
    }
}

#[tokio::test]
async fn the_configuration_sets_defaults_and_exemptions() {
    let exemptions = [json!({}), json!({"usernames": ["admin"]}), json!({"namespaces": ["default"]})];
    for (exemptions, code) in exemptions.into_iter().zip([403, 201, 201]) {
        let admission = configured(json!({"defaults": {"enforce": "baseline"}, "exemptions": exemptions})).unwrap();
        let api = Api::with_options(Options { admission, ..Options::default() }).await;
        api.send("POST", PODS, &host_pod("p")).await.expect(code);
    }
    let faults = [
        (json!({"defaults": {"enforce": "strict"}}), "defaults.enforce"),
        (json!({"defaults": {"enforced": "baseline"}}), "defaults.enforced"),
        (json!({"exemptions": {"users": ["a"]}}), "`users`"),
        (json!({"exemptions": {"namespaces": ["a", "a"]}}), "namespaces[1]"),
    ];
    for (configuration, complaint) in faults {
        let fault = configured(configuration).unwrap_err();
        assert!(fault.contains(complaint), "{fault}");
    }
}

#[tokio::test]
async fn plugins_can_be_switched() {
    let service = json!({"metadata": {"name": "s"}, "spec": {"ports": [{"port": 80}], "externalIPs": ["192.0.2.1"]}});
    let by_default = Api::start().await.send("POST", SERVICES, &service).await;
    assert!(warnings(&by_default)[0].starts_with("spec.externalIPs is deprecated"));

    let mut admission = AdmissionSettings::default();
    for (name, is_on) in [("AlwaysPullImages", true), ("DenyServiceExternalIPs", true), ("PodSecurity", false)] {
        admission.switch(name, is_on).unwrap();
    }
    assert!(admission.clone().switch("PodSecurity", true).unwrap_err().contains("both"));
    assert!(admission.switch("EventRateLimit", true).unwrap_err().contains("no admission plugin"));
    let api = Api::with_options(Options { admission, ..Options::default() }).await;
    api.send("POST", SERVICES, &service).await.expect(403);
    label(&api, "enforce", "baseline").await.expect(200);

    let mut pod = host_pod("p");
    pod["spec"]["containers"][0].set_at("imagePullPolicy", "Never");
    assert_eq!(api.create(PODS, pod).await["spec"]["containers"][0]["imagePullPolicy"], "Always");
    let patch =
        json!({"spec": {"ephemeralContainers": [{"name": "debug", "image": "app", "imagePullPolicy": "Never"}]}});
    let debugged = api.patch(&format!("{PODS}/p/ephemeralcontainers"), MERGE, patch).await.expect(200);
    assert_eq!(debugged["spec"]["ephemeralContainers"][0]["imagePullPolicy"], "Always");
}
