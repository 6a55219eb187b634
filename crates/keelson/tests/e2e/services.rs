//! A Deployment behind a Service.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use keelson_e2e::{becomes, fetch, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::*;

fn answers(address: SocketAddr) -> BTreeSet<String> {
    (0..30).map(|_| fetch(address).unwrap_or_else(|error| error.to_string())).collect()
}

fn pages(text: &str, pods: &[Value]) -> BTreeSet<String> {
    pods.iter().map(|pod| format!("{text}\npod: {}\n", pod.name())).collect()
}

#[test]
fn every_replica_answers_through_the_cluster_ip_and_the_node_port() {
    let Some((_cluster, api)) = running_node() else { return };
    let address = deploy_web(&api, "one");
    let pods = web_pods(&api, 2);
    becomes(|| answers(address), pages("one", &pods));

    let port = api.get(&format!("{SERVICES}/web")).items_at("spec.ports")[0].int_at("nodePort");
    let node_port = format!("{}:{port}", pods[0].str_at("status.hostIP")).parse().unwrap();
    becomes(|| answers(node_port), pages("one", &pods));

    // A pod reaches its own Service, also when it is chosen itself.
    let from_inside = || api.run_tool(&format!("{PODS}/{}", pods[0].name()), &["get", &address.to_string()]);
    for page in pages("one", &pods) {
        becomes(from_inside, (0, page));
    }
}

#[test]
fn an_update_rolls_out_and_deletion_cascades() {
    let Some((_cluster, api)) = running_node() else { return };
    let address = deploy_web(&api, "one");
    web_pods(&api, 2);
    let web = format!("{DEPLOYMENTS}/web");
    api.patch(&web, &json!({"spec": {"template": {"spec": {"containers": [server("two")]}}}}));
    until("only the new version", || (answers(address) == pages("two", &web_pods(&api, 2))).then_some(()));

    api.patch(&format!("{web}/scale"), &json!({"spec": {"replicas": 1}}));
    let last = web_pods(&api, 1);
    becomes(|| answers(address), pages("two", &last));

    api.delete(&web);
    becomes(|| api.list(PODS).len() + api.list("/apis/apps/v1/replicasets").len(), 0);
    becomes(|| fetch(address).map_err(|error| error.kind()), Err(std::io::ErrorKind::ConnectionRefused));
}
