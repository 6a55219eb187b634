//! What a pod asks of a node, summarised from its spec.

use std::net::IpAddr;

use compact_str::CompactString;
use keelson_primitives::Labels;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::pod_resources::{PodResources, Role};
use crate::{
    HostPort, NodeAffinity, Protocol, QosClass, Requirements, Resources, Taint, TaintEffect, Toleration,
    null_as_default,
};

/// A hard constraint that depends on objects other than the pod and the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constraint {
    /// Required pod affinity.
    PodAffinity,
    /// Required pod anti-affinity.
    PodAntiAffinity,
    /// A topology spread constraint with `DoNotSchedule`.
    TopologySpread,
    /// A persistent or generic ephemeral volume.
    VolumeClaim,
    /// A claim on devices.
    ResourceClaim,
    /// Membership of a group that is placed as a whole.
    SchedulingGroup,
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
    /// The taints that the pod ignores.
    pub tolerations: Box<[Toleration]>,
    /// Constraints that the fields above do not cover.
    pub constraints: Box<[Constraint]>,
    /// Higher goes first.
    pub priority: i32,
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
    topology_spread_constraints: Vec<Spread>,
    volumes: Vec<Volume>,
    resource_claims: Vec<IgnoredAny>,
    scheduling_group: Option<IgnoredAny>,
    scheduling_gates: Vec<IgnoredAny>,
    scheduler_name: CompactString,
    priority: i32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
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
    pod_affinity: PodAffinity,
    pod_anti_affinity: PodAffinity,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spread {
    when_unsatisfiable: CompactString,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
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
        let hard = |spread: &Spread| spread.when_unsatisfiable == "DoNotSchedule";
        let claimed = |volume: &Volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        let present = [
            (Constraint::PodAffinity, !self.affinity.pod_affinity.required.is_empty()),
            (Constraint::PodAntiAffinity, !self.affinity.pod_anti_affinity.required.is_empty()),
            (Constraint::TopologySpread, self.topology_spread_constraints.iter().any(hard)),
            (Constraint::VolumeClaim, self.volumes.iter().any(claimed)),
            (Constraint::ResourceClaim, !self.resource_claims.is_empty()),
            (Constraint::SchedulingGroup, self.scheduling_group.is_some()),
        ];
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
            node_selector: spec.node_selector,
            node_affinity: spec.affinity.node_affinity,
            tolerations: spec.tolerations,
            priority: spec.priority,
            scheduler_name: spec.scheduler_name,
            gated: !spec.scheduling_gates.is_empty(),
        }
    }
}
