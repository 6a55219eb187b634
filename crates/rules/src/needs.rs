//! What a pod asks of a node, summarised from its spec.

use std::net::IpAddr;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_primitives::Labels;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::pod_resources::{PodResources, Role};
use crate::{
    HostPort, ImageName, NodeAffinity, PodAffinity, PodTerms, Protocol, QosClass, Requirements, Resources,
    SpreadConstraint, Taint, TaintEffect, Toleration, null_as_default,
};

/// A hard constraint that depends on objects other than the pod and the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constraint {
    /// A claim on devices.
    ResourceClaim,
}

/// What a pod asks of a node. Deserializes from a pod's `spec`; replicas of one template compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Spec")]
pub struct PodNeeds {
    /// What the node reserves: the peak over init containers, sidecars and containers, with overhead, and one pod slot.
    pub requests: Resources,
    /// Limits on the pod as a whole; zero where there is none.
    pub limits: Resources,
    /// The CPU request, with a small default for each container that has none. For comparing nodes only.
    pub assumed_milli_cpu: i64,
    /// The same for memory, in bytes.
    pub assumed_memory: i64,
    /// The quality of service.
    pub qos_class: QosClass,
    /// Ports claimed on the node by containers and sidecars.
    pub host_ports: Box<[HostPort]>,
    /// Labels that the node must have.
    pub node_selector: Labels,
    /// Required and preferred node affinity.
    pub node_affinity: Option<Box<NodeAffinity>>,
    /// The pods that it seeks and avoids.
    pub pod_affinity: Option<Arc<PodAffinity>>,
    /// Its topology spread constraints.
    pub spread: Box<[SpreadConstraint]>,
    /// The image of each container.
    pub images: Box<[ImageName]>,
    /// The taints that the pod ignores.
    pub tolerations: Box<[Toleration]>,
    /// Constraints that the fields above do not cover.
    pub constraints: Box<[Constraint]>,
    /// Higher goes first.
    pub priority: i32,
    /// Whether it waits rather than displace pods of lower priority.
    pub never_preempts: bool,
    /// The name of its PodGroup; empty if it has none.
    pub group: CompactString,
    /// The scheduler that places the pod.
    pub scheduler_name: CompactString,
    /// Whether scheduling gates hold the pod back.
    pub gated: bool,
}

impl PodNeeds {
    /// Whether the node meets the node selector and the required node affinity.
    pub fn matches_node(&self, name: &str, labels: &Labels) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.node_affinity.as_ref().is_none_or(|affinity| affinity.allows(name, labels))
    }

    /// Whether any toleration covers `taint`.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates(taint))
    }

    /// The taints with one of these effects that the pod does not tolerate.
    pub fn untolerated<'a>(
        &'a self,
        taints: &'a [Taint],
        effects: &'a [TaintEffect],
    ) -> impl Iterator<Item = &'a Taint> {
        taints.iter().filter(|taint| effects.contains(&taint.effect) && !self.tolerates(taint))
    }

    /// Whether any of the pod's host ports conflicts with one in use.
    pub fn ports_conflict(&self, in_use: &[HostPort]) -> bool {
        self.host_ports.iter().any(|port| in_use.iter().any(|used| port.conflicts_with(used)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Container>,
    #[serde(deserialize_with = "null_as_default")]
    containers: Vec<Container>,
    resources: Requirements,
    overhead: Resources,
    node_selector: Labels,
    affinity: Affinity,
    tolerations: Box<[Toleration]>,
    topology_spread_constraints: Box<[SpreadConstraint]>,
    resource_claims: Vec<IgnoredAny>,
    scheduling_group: Option<SchedulingGroup>,
    preemption_policy: CompactString,
    scheduling_gates: Vec<IgnoredAny>,
    scheduler_name: CompactString,
    priority: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    image: ImageName,
    resources: Requirements,
    restart_policy: CompactString,
    ports: Vec<Port>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    container_port: u16,
    host_port: u16,
    #[serde(rename = "hostIP")]
    host_ip: CompactString,
    protocol: Protocol,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: Option<Box<NodeAffinity>>,
    pod_affinity: PodTerms,
    pod_anti_affinity: PodTerms,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SchedulingGroup {
    pod_group_name: CompactString,
}

impl Spec {
    fn containers(&self) -> impl Iterator<Item = (Role, &Container)> {
        let role = |init: &Container| if init.restart_policy == "Always" { Role::Sidecar } else { Role::Init };
        let init = self.init_containers.iter().map(move |container| (role(container), container));
        init.chain(self.containers.iter().map(|container| (Role::Main, container)))
    }

    fn host_ports(&self) -> Box<[HostPort]> {
        let lasting = self.containers().filter(|(role, _)| *role != Role::Init);
        let ports = lasting.flat_map(|(_, container)| &container.ports).filter(|port| port.host_port != 0);
        let claim = |port: &Port| HostPort {
            address: port.host_ip.parse().ok().filter(|address: &IpAddr| !address.is_unspecified()),
            protocol: port.protocol,
            port: port.host_port,
            container_port: port.container_port,
        };
        ports.map(claim).collect()
    }

    fn constraints(&self) -> Box<[Constraint]> {
        let present = [(Constraint::ResourceClaim, !self.resource_claims.is_empty())];
        present.into_iter().filter_map(|(constraint, present)| present.then_some(constraint)).collect()
    }
}

impl From<Spec> for PodNeeds {
    fn from(spec: Spec) -> Self {
        let resources = PodResources {
            containers: spec.containers().map(|(role, container)| (role, &container.resources)).collect(),
            pod_level: &spec.resources,
            overhead: &spec.overhead,
        };
        let (assumed_milli_cpu, assumed_memory) = resources.assumed_usage();
        let mut requests = resources.requests();
        requests.pods = 1;
        Self {
            requests,
            limits: resources.limits(),
            assumed_milli_cpu,
            assumed_memory,
            qos_class: resources.qos_class(),
            host_ports: spec.host_ports(),
            constraints: spec.constraints(),
            images: spec.containers().map(|(_, container)| container.image).collect(),
            pod_affinity: Some(PodAffinity {
                near: spec.affinity.pod_affinity,
                apart: spec.affinity.pod_anti_affinity,
            })
            .filter(|affinity| *affinity != PodAffinity::default())
            .map(Arc::new),
            spread: spec.topology_spread_constraints,
            node_selector: spec.node_selector,
            node_affinity: spec.affinity.node_affinity,
            tolerations: spec.tolerations,
            priority: spec.priority,
            never_preempts: spec.preemption_policy == "Never",
            group: spec.scheduling_group.unwrap_or_default().pod_group_name,
            scheduler_name: spec.scheduler_name,
            gated: !spec.scheduling_gates.is_empty(),
        }
    }
}
