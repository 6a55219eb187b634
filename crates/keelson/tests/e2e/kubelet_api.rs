//! The node's own port: what it reports, and to whom.

use std::time::Duration;

use keelson_e2e::{Api, becomes, until};
use keelson_pki::{Authority, ClusterPki, Credentials};
use keelson_primitives::JsonExt;
use keelson_streams::client;
use serde_json::json;

use crate::fixtures::*;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";

/// Gives a new service account `verb` on one subresource of nodes, and returns its token.
fn token_for(api: &Api, verb: &str, subresource: &str) -> String {
    let name = format!("{verb}-{subresource}");
    let (accounts, metadata) = ("/api/v1/namespaces/default/serviceaccounts", json!({"name": name}));
    api.create(accounts, &json!({"metadata": metadata}));
    let rule = json!({"apiGroups": [""], "resources": [format!("nodes/{subresource}")], "verbs": [verb]});
    api.create(&format!("{RBAC}/clusterroles"), &json!({"metadata": metadata, "rules": [rule]}));
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name});
    let subject = json!({"kind": "ServiceAccount", "namespace": "default", "name": name});
    let binding = json!({"metadata": metadata, "roleRef": role, "subjects": [subject]});
    api.create(&format!("{RBAC}/clusterrolebindings"), &binding);
    api.create(&format!("{accounts}/{name}/token"), &json!({"spec": {}})).str_at("status.token").to_owned()
}

#[test]
fn every_call_is_authenticated_and_authorized() {
    let Some((cluster, api)) = running_node() else { return };
    start_pod(&api, &pod("web", json!({"containers": [server("hello")]})));
    let authority = ClusterPki::open(&cluster.data_dir().join("pki")).unwrap().authority;
    let node = api.list("/api/v1/nodes")[0].name().to_owned();
    let connect = |identity: Option<keelson_pki::Identity>, token: Option<String>| {
        let tls = keelson_pki::client_config(authority.certificate(), identity.as_ref()).unwrap();
        Api::connect(Credentials {
            server: "https://127.0.0.1:10250".into(),
            tls,
            server_name: Some(node.clone()),
            token,
        })
    };
    let certified =
        |by: &Authority, group| connect(by.issue_client("alice", group, Duration::from_hours(1)).ok(), None);
    let bearer = |verb, subresource| connect(None, Some(token_for(&api, verb, subresource)));
    let foreign = Authority::generate("kubernetes").unwrap();

    // A stream that is let through is refused next for being no upgrade.
    let paths = [
        "/healthz",
        "/pods",
        "/configz",
        "/metrics",
        "/stats/summary",
        "/containerLogs/default/web/web",
        "/portForward/default/web",
    ];
    #[rustfmt::skip]
    let cases = [
        ("nobody",            connect(None, None),                           [401; 7]),
        ("a false token",     connect(None, Some("false".into())),           [401; 7]),
        ("another authority", certified(&foreign, Some("system:masters")),   [401; 7]),
        ("no rights",         certified(&authority, None),                   [403; 7]),
        ("an administrator",  certified(&authority, Some("system:masters")), [200, 200, 200, 200, 200, 200, 400]),
        ("get healthz",       bearer("get", "healthz"),                      [200, 403, 403, 403, 403, 403, 403]),
        ("get pods",          bearer("get", "pods"),                         [403, 200, 403, 403, 403, 403, 403]),
        ("get configz",       bearer("get", "configz"),                      [403, 403, 200, 403, 403, 403, 403]),
        ("get metrics",       bearer("get", "metrics"),                      [403, 403, 403, 200, 403, 403, 403]),
        ("get stats",         bearer("get", "stats"),                        [403, 403, 403, 403, 200, 403, 403]),
        ("get proxy",         bearer("get", "proxy"),                        [200, 200, 200, 403, 403, 200, 403]),
        ("create proxy",      bearer("create", "proxy"),                     [403, 403, 403, 403, 403, 403, 400]),
    ];
    for (who, caller, expected) in cases {
        assert_eq!(paths.map(|path| caller.call("GET", path).send().code), expected, "{who}");
    }

    let url = "/exec/default/web/web?output=1&command=/keelson&command=tool&command=echo&command=hi";
    let exec = |group| certified(&authority, group).http1(async |io| client::exec(io, url, b"").await);
    assert_eq!(exec(Some("system:masters")).unwrap().stdout, b"hi\n");
    assert!(matches!(exec(None), Err(client::Error::Refused { code: 403, .. })));
}

#[test]
fn the_node_reports_on_itself_through_the_proxy() {
    let Some((_cluster, api)) = running_node() else { return };
    let web = api.get(&start_pod(&api, &pod("web", json!({"containers": [server("hello")]}))));
    let url = |path: &str| format!("/api/v1/nodes/{}/proxy/{path}", web.str_at("spec.nodeName"));
    let [known, running] = ["pods", "runningpods/"].map(|path| api.list(&url(path)).remove(0));
    assert_eq!(known["spec"], web["spec"]);
    assert!(is_ready(&known) && known["status"]["podIP"] == web["status"]["podIP"], "{known}");
    assert_eq!(running["metadata"]["uid"], web["metadata"]["uid"]);
    assert_eq!(running["spec"]["containers"][0]["name"], "web");
    assert_eq!(api.get(&url("configz"))["kubeletconfig"]["maxPods"], 110);

    let text = |method, path| api.call(method, &url(path)).send().text();
    assert_eq!(text("GET", "healthz"), "ok");
    assert_eq!(text("POST", "run/default/web/web?cmd=/keelson+tool+echo+hi"), "hi\n");
    assert!(text("GET", "metrics").contains("kubelet_running_containers{container_state=\"running\"} 1\n"));
    api.delete(&format!("{PODS}/web"));
    becomes(|| api.list(&url("pods")).len() + api.list(&url("runningpods")).len(), 0);
}

#[test]
fn a_node_with_an_untrusted_certificate_gives_only_logs_and_only_on_request() {
    let Some(mut control) = cluster_with_root() else { return };
    let trusted = control.folder().join("kubelets.crt");
    std::fs::write(&trusted, Authority::generate("kubelets").unwrap().certificate()).unwrap();
    let flags =
        ["--components", "api,controllers,scheduler", "--kubelet-certificate-authority", trusted.to_str().unwrap()];
    let (api, node) = (control.up(&flags), control.beside());
    let _process = node.spawn(&["up", "--components", "node", "--kubeconfig", control.kubeconfig().to_str().unwrap()]);
    until("the default service account", || api.find("/api/v1/namespaces/default/serviceaccounts/default"));
    let web = start_pod(&api, &pod("web", json!({"containers": [server("hello")]})));
    let get = |rest: &str| api.call("GET", &format!("{web}/{rest}")).send();
    get("log").refused(503, "invalid peer certificate");
    assert!(get("log?insecureSkipTLSVerifyBackend=true").text().starts_with("listening"));
}
