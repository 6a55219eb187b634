//! Which subsets pods become, and which slices mirror them.

use std::net::{IpAddr, Ipv4Addr};

use keelson_primitives::IntOrString;
use keelson_reconcile::views::{NamedPort, PodView, ServicePort, ServiceView};
use serde_json::{Value, json};

use super::reflection::{is_mirrored, plan, reflect};
use super::subsets::{subsets, truncate};
use super::view::{EndpointsView, Subset};
use crate::testing::{at, ready_pod};

fn pod(number: u32) -> PodView {
    PodView { addresses: [IpAddr::from(Ipv4Addr::from(number))].into(), ..ready_pod(&number.to_string()) }
}

fn service(targets: &[IntOrString]) -> ServiceView {
    let port = |(i, target): (usize, &IntOrString)| ServicePort {
        name: i.to_string().into(),
        target_port: Some(target.clone()),
        ..ServicePort::default()
    };
    let mut service = ServiceView::default();
    service.spec.ports = targets.iter().enumerate().map(port).collect();
    service
}

/// The ready addresses, the others and the ports of each subset.
fn sizes(subsets: &[Subset]) -> Vec<[usize; 3]> {
    subsets.iter().map(|it| [it.addresses.len(), it.not_ready_addresses.len(), it.ports.len()]).collect()
}

#[test]
fn pods_are_listed_by_readiness_and_grouped_by_ports() {
    let unready = PodView { ready_since: None, ..pod(1) };
    let mut leaving = pod(2);
    leaving.meta.deletion = Some(at(0));
    let named =
        PodView { named_ports: [NamedPort { name: "dns".into(), port: 53, ..Default::default() }].into(), ..pod(3) };
    let pods = [&unready, &leaving, &named, &pod(4), &ready_pod("no address")];
    let (mut publishing, mut headless) = (service(&[80.into()]), service(&[]));
    publishing.spec.publish_not_ready_addresses = true;
    headless.spec.cluster_ips = vec!["None".into()];
    #[rustfmt::skip]
    let cases = [
        ("ports of the same pods",   service(&[80.into(), 81.into()]),                        vec![[2, 1, 2]]),
        ("a name that one pod has",  service(&[80.into(), IntOrString::String("dns".into())]), vec![[2, 1, 1], [1, 0, 1]]),
        ("publishing the unready",   publishing,                                              vec![[4, 0, 1]]),
        ("headless without ports",   headless,                                                vec![[2, 1, 0]]),
    ];
    for (rule, service, expected) in cases {
        assert_eq!(sizes(&subsets(&service, &pods)), expected, "{rule}");
    }
}

#[test]
fn over_capacity_the_unready_go_first() {
    for (ready, unready, kept, is_cut) in
        [(900, 100, [900, 100], false), (900, 200, [900, 100], true), (1100, 5, [1000, 0], true)]
    {
        let pods = (0..ready + unready).map(|n| PodView { ready_since: (n >= unready).then(|| at(0)), ..pod(n) });
        let pods: Vec<_> = pods.collect();
        let mut subsets = subsets(&service(&[80.into()]), &pods.iter().collect::<Vec<_>>());
        assert_eq!((truncate(&mut subsets), sizes(&subsets)), (is_cut, vec![[kept[0], kept[1], 1]]));
    }
}

fn endpoints(metadata: Value, ips: &[&str]) -> EndpointsView {
    let addresses: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
    let subsets = json!([{"addresses": addresses, "ports": [{"port": 80}]}]);
    serde_json::from_str(&json!({"metadata": metadata, "subsets": subsets}).to_string()).unwrap()
}

#[test]
fn mirrors_are_reused_and_settle() {
    let before = reflect(&endpoints(json!({}), &["10.0.0.1", "fd00::1"])).slices;
    let annotated = |name: &str| json!({"annotations": {name: "x"}});
    #[rustfmt::skip]
    let cases = [
        ("order and spelling", json!({}),                      vec!["FD00::1", "10.0.0.1", "bad"], [0, 0, 0]),
        ("another address",    json!({}),                      vec!["10.0.0.2", "fd00::1"],        [0, 1, 0]),
        ("a family ends",      json!({}),                      vec!["10.0.0.1"],                   [0, 0, 1]),
        ("an annotation",      annotated("note"),              vec!["10.0.0.1", "fd00::1"],        [0, 2, 0]),
        ("a private one",      annotated(super::TRIGGER_TIME), vec!["10.0.0.1", "fd00::1"],        [0, 0, 0]),
        ("another owner",      json!({"uid": "new"}),          vec!["10.0.0.1"],                   [0, 1, 1]),
    ];
    for (rule, metadata, ips, expected) in cases {
        let plan = plan(reflect(&endpoints(metadata, &ips)).slices, before.iter().collect());
        let updates = plan.write.iter().filter(|(_, replaced)| replaced.is_some()).count();
        assert_eq!([plan.write.len() - updates, updates, plan.delete.len()], expected, "{rule}");
    }
}

#[test]
fn only_endpoints_that_nothing_else_publishes_are_mirrored() {
    let (plain, mut service) = (endpoints(json!({}), &[]), service(&[]));
    let skipped = endpoints(json!({"labels": {"endpointslice.kubernetes.io/skip-mirror": "true"}}), &[]);
    assert!(is_mirrored(&plain, &service) && !is_mirrored(&skipped, &service));
    service.spec.selector = Some([("app", "web")].into_iter().collect());
    assert!(!is_mirrored(&plain, &service));
}
