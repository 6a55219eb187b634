//! Tries every verb on everything that discovery lists, and on the kubelet API, as callers who were given no role.
//!
//! Bodies and watch options are malformed, so a request that is let in changes nothing and ends at once.

use std::collections::BTreeSet;
use std::time::Duration;

use keelson_e2e::{Api, Cluster};
use keelson_pki::{ClusterPki, Credentials};
use keelson_primitives::JsonExt;
use serde_json::json;

use crate::fixtures::{cluster, running_node};

const METHODS: [&str; 5] = ["GET", "POST", "PUT", "PATCH", "DELETE"];

/// A line is a resource and its verbs.
const AUTHENTICATED: &str = "
    authentication.k8s.io/selfsubjectreviews        create
    authorization.k8s.io/selfsubjectaccessreviews   create
    authorization.k8s.io/selfsubjectrulesreviews    create";

/// What a node may try with objects that have nothing to do with it. NodeRestriction then judges its writes to nodes,
/// pods, CSINodes and slices by their content.
const NODE: &str = "
    /endpoints                                      get
    /events                                         create update patch
    /nodes                                          create update patch
    /nodes/status                                   update patch
    /pods                                           create delete
    /pods/eviction                                  create
    /pods/status                                    update patch
    /services                                       get list watch
    authentication.k8s.io/tokenreviews              create
    authorization.k8s.io/localsubjectaccessreviews  create
    authorization.k8s.io/subjectaccessreviews       create
    certificates.k8s.io/certificatesigningrequests  create get list watch
    events.k8s.io/events                            create update patch
    node.k8s.io/runtimeclasses                      get list watch
    resource.k8s.io/resourceslices                  create
    storage.k8s.io/csidrivers                       get list watch
    storage.k8s.io/csinodes                         create";

/// Paths that may be read, and nothing more. A star stands for any rest.
const PUBLIC_PATHS: &str = "/healthz /livez /readyz /version";
const DISCOVERY_PATHS: &str = "/api /api/* /apis /apis/* /openapi/*";
const ISSUER_PATHS: &str = "/.well-known/openid-configuration /openid/v1/jwks";
const UNLISTED_PATHS: &str = "/ /debug/pprof/ /debug/flags/v /logs/ /configz /flagz /statusz /healthzx /version/x";

const KUBELET_PATHS: &str = "/ /healthz /healthz/ping /configz /pods /runningpods/ /metrics /metrics/resource
    /metrics/cadvisor /metrics/probes /stats/summary /logs/ /containerLogs/a/b/c /exec/a/b/c /attach/a/b/c
    /portForward/a/b /run/a/b/c /checkpoint/a/b/c /debug/pprof/";

/// An anonymous caller, a service account and a node, connected to `server`.
fn callers(cluster: &Cluster, admin: &Api, server: &str, server_name: Option<&str>) -> [Api; 3] {
    let authority = ClusterPki::open(&cluster.data_dir().join("pki")).unwrap().authority;
    let accounts = "/api/v1/namespaces/default/serviceaccounts";
    admin.create(accounts, &json!({"metadata": {"name": "idle"}}));
    let token = admin.create(&format!("{accounts}/idle/token"), &json!({"spec": {}})).str_at("status.token").to_owned();
    let node = authority.issue_client("system:node:worker", Some("system:nodes"), Duration::from_hours(1)).unwrap();
    [(None, None), (None, Some(token)), (Some(node), None)].map(|(identity, token)| {
        let tls = keelson_pki::client_config(authority.certificate(), identity.as_ref()).unwrap();
        Api::connect(Credentials { server: server.into(), tls, server_name: server_name.map(Into::into), token })
    })
}

fn gets_in(caller: &Api, method: &str, path: &str) -> bool {
    let call = caller.call(method, path);
    let call = if method == "GET" { call } else { call.body("application/json", "{") };
    !matches!(call.send().code, 401 | 403)
}

/// Each request as what it stands for, its method and its path.
fn resource_requests(admin: &Api) -> Vec<(String, &'static str, String)> {
    let (groups, mut requests) = (admin.get("/apis"), Vec::new());
    let versions = groups.items_at("groups").iter().flat_map(|group| {
        group
            .items_at("versions")
            .iter()
            .map(move |it| (group.str_at("name"), format!("/apis/{}", it.str_at("groupVersion"))))
    });
    for (group, root) in versions.chain([("", "/api/v1".to_owned())]) {
        for listed in admin.get(&root).items_at("resources") {
            let name = listed.str_at("name");
            let (plural, subresource) = name.split_at(name.find('/').unwrap_or(name.len()));
            let scope = if listed.bool_at("namespaced") { "/namespaces/default" } else { "" };
            let collection = format!("{root}{scope}/{plural}");
            let mut add = |verb, method, path| requests.push((format!("{group}/{name} {verb}"), method, path));
            for (verb, method) in ["get", "create", "update", "patch", "delete"].into_iter().zip(METHODS) {
                add(verb, method, format!("{collection}/other{subresource}"));
            }
            if subresource.is_empty() {
                add("create", "POST", collection.clone());
                for path in [collection, format!("{root}/{plural}")] {
                    add("list", "GET", path.clone());
                    add("watch", "GET", format!("{path}?watch=1&timeoutSeconds=x"));
                    add("deletecollection", "DELETE", path);
                }
                add("watch", "GET", format!("{root}/watch{scope}/{plural}/other?timeoutSeconds=x"));
            }
        }
    }
    requests
}

#[test]
fn the_api_lets_in_only_what_is_listed() {
    let mut cluster = cluster();
    let admin = cluster.up(&["--components", "api"]);
    let Credentials { server, server_name, .. } = admin.credentials();
    let [anonymous, account, node] = callers(&cluster, &admin, server, server_name.as_deref());
    let (requests, index) = (resource_requests(&admin), admin.get("/"));
    let paths: Vec<_> = index.strings_at("paths").chain(UNLISTED_PATHS.split(' ')).collect();
    assert!(requests.len() > 800 && paths.len() > 50, "discovery lists too little");

    let cases: [(_, _, &[&str], &[&str]); 3] = [
        ("anonymous", anonymous, &[], &[PUBLIC_PATHS]),
        ("a service account", account, &[AUTHENTICATED], &[PUBLIC_PATHS, DISCOVERY_PATHS, ISSUER_PATHS]),
        ("a node", node, &[AUTHENTICATED, NODE], &[PUBLIC_PATHS, DISCOVERY_PATHS]),
    ];
    for (who, caller, resources, readable) in cases {
        let lines = resources.iter().flat_map(|list| list.lines()).filter_map(|line| line.trim().split_once(' '));
        let allowed: BTreeSet<_> = lines
            .flat_map(|(resource, verbs)| verbs.split_whitespace().map(move |verb| format!("{resource} {verb}")))
            .collect();
        for (what, method, path) in &requests {
            assert_eq!(gets_in(&caller, method, path), allowed.contains(what), "{who}: {what}: {method} {path}");
        }
        for (method, path) in METHODS.into_iter().flat_map(|method| paths.iter().map(move |path| (method, *path))) {
            let covers =
                |listed: &str| listed.strip_suffix('*').map_or(path == listed, |start| path.starts_with(start));
            let is_allowed = method == "GET" && readable.iter().flat_map(|list| list.split(' ')).any(covers);
            assert_eq!(gets_in(&caller, method, path), is_allowed, "{who}: {method} {path}");
        }
    }
}

#[test]
fn the_kubelet_api_lets_none_of_them_in() {
    let Some((cluster, admin)) = running_node() else { return };
    let node = keelson_e2e::until("the node", || admin.list("/api/v1/nodes").pop());
    let callers = callers(&cluster, &admin, "https://127.0.0.1:10250", Some(node.name()));
    for (caller, refusal) in callers.iter().zip([401, 403, 403]) {
        for path in KUBELET_PATHS.split_whitespace() {
            for method in METHODS {
                assert_eq!(caller.call(method, path).send().code, refusal, "{method} {path}");
            }
        }
    }
}

#[test]
fn a_node_that_cannot_see_the_others_is_given_a_free_pod_range() {
    let Some(mut control) = crate::fixtures::cluster_with_root() else { return };
    let admin = control.up(&["--components", "api,controllers"]);
    let taken = json!({"podCIDR": "10.244.0.0/24", "podCIDRs": ["10.244.0.0/24"]});
    admin.create("/api/v1/nodes", &json!({"metadata": {"name": "first"}, "spec": taken}));
    let authority = ClusterPki::open(&control.data_dir().join("pki")).unwrap().authority;
    let own = crate::fixtures::kubeconfig(control.folder(), &authority, "system:node:worker", Some("system:nodes"));
    let node = control.beside();
    let _process = node.spawn(&["up", "--components", "node", "--kubeconfig", own.to_str().unwrap()]);
    let joined = admin.wait_for_condition("/api/v1/nodes/worker", "Ready");
    assert_eq!(joined["spec"]["podCIDR"], "10.244.1.0/24");
}
