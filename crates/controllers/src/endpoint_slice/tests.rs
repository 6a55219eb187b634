//! Which endpoints pods become, and how few writes keep the slices right.

use std::net::{IpAddr, Ipv4Addr};

use keelson_client::Resource;
use keelson_reconcile::views::{
    DnsName, Endpoint, EndpointSliceView, NamedPort, NodeView, PodPhase, PodView, ServicePort, ServiceView,
};
use keelson_reconcile::{Meta, OwnerReference};

use super::endpoints::wanted;
use super::plan::{labels, plan};
use crate::testing::{at, ready_pod};

struct Cluster {
    service: ServiceView,
    node: Option<NodeView>,
    pods: Vec<PodView>,
    slices: Vec<EndpointSliceView>,
    created: usize,
}

impl Cluster {
    fn new(pods: u32) -> Self {
        let meta = Meta { name: "web".into(), uid: "service".into(), ..Meta::default() };
        let mut service = ServiceView { meta, ..ServiceView::default() };
        service.spec.ip_families = vec!["IPv4".into()];
        service.spec.ports = vec![ServicePort { port: 80, target_port: Some(8080.into()), ..ServicePort::default() }];
        let mut cluster =
            Self { service, node: Some(NodeView::default()), pods: Vec::new(), slices: Vec::new(), created: 0 };
        cluster.add_pods(0..pods);
        cluster.reconcile();
        cluster
    }

    fn add_pods(&mut self, numbers: std::ops::Range<u32>) {
        let pod = |n| PodView { addresses: [IpAddr::from(Ipv4Addr::from(n))].into(), ..ready_pod(&format!("{n:04}")) };
        self.pods.extend(numbers.map(pod));
    }

    /// Applies a plan, checks that none follows it, and returns its creates, updates and deletes.
    fn reconcile(&mut self) -> [usize; 3] {
        let writes = self.apply_plan();
        assert_eq!(self.apply_plan(), [0; 3], "the slices did not settle");
        writes
    }

    fn apply_plan(&mut self) -> [usize; 3] {
        let before = self.slices.clone();
        let pods: Vec<_> = self.pods.iter().map(|pod| (pod, self.node.as_ref())).collect();
        let plan = plan(&self.service, wanted(&self.service, &pods), &before.iter().collect::<Vec<_>>());
        let updated: Vec<_> = plan.write.iter().filter_map(|slice| slice.existing).collect();
        let writes = [plan.write.len() - updated.len(), updated.len(), plan.delete.len()];
        self.slices.retain(|slice| !plan.delete.contains(&slice) && !updated.contains(&slice));
        for slice in plan.write {
            self.created += 1;
            let meta = Meta {
                name: slice.existing.map_or(format!("{:04}", self.created).into(), |old| old.meta.name.clone()),
                labels: labels(&self.service),
                owners: [OwnerReference::controller(&Resource::SERVICES, &self.service.meta)].into(),
                ..Meta::default()
            };
            let (address_type, ports) = (slice.group.address_type, slice.group.ports);
            self.slices.push(EndpointSliceView { meta, address_type, ports, endpoints: slice.endpoints });
        }
        self.slices.sort_by_key(|slice| slice.meta.name.clone());
        writes
    }

    fn sizes(&self) -> Vec<usize> {
        self.slices.iter().map(|slice| slice.endpoints.len()).collect()
    }

    fn only_endpoint(&mut self) -> Option<&Endpoint> {
        self.reconcile();
        self.slices[0].endpoints.first()
    }
}

type Edit = fn(&mut Cluster);

#[test]
fn writes_as_few_slices_as_it_can() {
    #[rustfmt::skip]
    let cases: [(&str, u32, Edit, _, Vec<usize>); 10] = [
        ("the first pod reuses the empty slice",  0,   |c| c.add_pods(0..1),                           [0, 1, 0], vec![1]),
        ("the last pod leaves an empty slice",    250, |c| c.pods.clear(),                             [0, 1, 2], vec![0]),
        ("one change is one write",               250, |c| c.pods[120].ready_since = None,             [0, 1, 0], vec![100, 100, 50]),
        ("a few pods join a slice with room",     250, |c| c.add_pods(250..260),                       [0, 1, 0], vec![100, 100, 60]),
        ("more pods get a slice of their own",    250, |c| c.add_pods(250..320),                       [1, 0, 0], vec![100, 100, 50, 70]),
        ("a replacement takes the freed place",   250, |c| { c.pods.remove(0); c.add_pods(250..251) }, [0, 1, 0], vec![100, 100, 50]),
        ("an emptied slice is deleted",           250, |c| c.pods.truncate(200),                       [0, 0, 1], vec![100, 100]),
        ("a new port rewrites slices in place",   150, |c| c.service.spec.ports[0].target_port = None, [0, 2, 0], vec![100, 50]),
        ("a recreated Service starts afresh",     1,   |c| c.service.meta.uid = "new".into(),          [1, 0, 1], vec![1]),
        ("each family has a slice",               1,   |c| c.service.spec.ip_families.push("IPv6".into()), [1, 0, 0], vec![1, 0]),
    ];
    for (rule, pods, edit, writes, sizes) in cases {
        let mut cluster = Cluster::new(pods);
        edit(&mut cluster);
        assert_eq!((cluster.reconcile(), cluster.sizes()), (writes, sizes), "{rule}");
    }
}

#[test]
fn conditions_follow_the_pod() {
    #[rustfmt::skip]
    let cases: [(&str, Edit, _); 7] = [
        ("ready",        |_| {},                                     Some((true, true, false))),
        ("unready",      |c| c.pods[0].ready_since = None,           Some((false, false, false))),
        ("terminating",  |c| c.pods[0].meta.deletion = Some(at(0)),  Some((false, true, true))),
        ("finished",     |c| c.pods[0].phase = PodPhase::Succeeded,  None),
        ("no address",   |c| c.pods[0].addresses = [].into(),        None),
        ("node is gone", |c| c.node = None,                          None),
        ("published anyway", |c| (c.pods[0].ready_since, c.service.spec.publish_not_ready_addresses) = (None, true), Some((true, false, false))),
    ];
    for (rule, edit, expected) in cases {
        let mut cluster = Cluster::new(1);
        edit(&mut cluster);
        let conditions = cluster.only_endpoint().map(|endpoint| endpoint.conditions);
        assert_eq!(conditions.map(|state| (state.ready, state.serving, state.terminating)), expected, "{rule}");
    }
}

#[test]
fn a_named_port_is_looked_up_on_each_pod() {
    let mut cluster = Cluster::new(3);
    cluster.service.spec.ports[0].target_port = Some("http".into());
    for (pod, port) in cluster.pods.iter_mut().zip([81, 82]) {
        pod.named_ports = [NamedPort { name: "http".into(), port, ..NamedPort::default() }].into();
    }
    cluster.reconcile();
    let ports: Vec<_> = cluster.slices.iter().map(|slice| slice.ports.first().and_then(|port| port.port)).collect();
    assert_eq!((ports, cluster.sizes()), (vec![None, Some(81), Some(82)], vec![1, 1, 1]));
}

#[test]
fn a_hostname_shows_only_in_its_own_subdomain() {
    for (subdomain, expected) in [("web", Some("a")), ("other", None)] {
        let mut cluster = Cluster::new(1);
        cluster.pods[0].dns_name = Some(Box::new(DnsName { hostname: "a".into(), subdomain: subdomain.into() }));
        assert_eq!(cluster.only_endpoint().unwrap().hostname.as_deref(), expected);
    }
}

#[test]
fn hints_follow_the_traffic_distribution() {
    for (distribution, expected) in
        [(None, None), (Some("PreferSameZone"), Some((1, 0))), (Some("PreferSameNode"), Some((1, 1)))]
    {
        let mut cluster = Cluster::new(1);
        cluster.node.as_mut().unwrap().meta.labels = [("topology.kubernetes.io/zone", "a")].into_iter().collect();
        cluster.service.spec.traffic_distribution = distribution.map(Into::into);
        let endpoint = cluster.only_endpoint().unwrap();
        assert_eq!(endpoint.zone.as_deref(), Some("a"));
        assert_eq!(endpoint.hints.as_ref().map(|hints| (hints.for_zones.len(), hints.for_nodes.len())), expected);
    }
}

#[test]
fn labels_follow_the_service_and_foreign_slices_are_left_alone() {
    let mut cluster = Cluster::new(1);
    cluster.slices.push(EndpointSliceView::default());
    cluster.service.spec.cluster_ips = vec!["None".into()];
    cluster.service.meta.labels =
        [("team", "a"), (EndpointSliceView::SERVICE_NAME_LABEL, "other")].into_iter().collect();
    assert_eq!(cluster.reconcile(), [0, 1, 0]);
    let slice = &cluster.slices[1];
    assert_eq!((slice.service_name(), slice.meta.labels.get("team")), (Some("web"), Some("a")));
    assert!(slice.meta.labels.contains_key("service.kubernetes.io/headless"));
}
