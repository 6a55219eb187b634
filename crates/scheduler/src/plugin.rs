//! The names of the scheduling rules, their verdicts, and how rules with state of their own take part.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::pin::Pin;

use keelson_client::Client;
use keelson_reconcile::views::{NodeView, PodView};
use serde::Deserialize;

use crate::node::Node;
use crate::profile::Profile;

/// A rule, under the name that it has in a `KubeSchedulerConfiguration`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum Plugin {
    SchedulingGates,
    PrioritySort,
    NodeUnschedulable,
    NodeName,
    TaintToleration,
    NodeAffinity,
    NodePorts,
    NodeResourcesFit,
    VolumeRestrictions,
    NodeVolumeLimits,
    VolumeBinding,
    VolumeZone,
    PodTopologySpread,
    InterPodAffinity,
    DefaultPreemption,
    NodeResourcesBalancedAllocation,
    ImageLocality,
    DefaultBinder,
    /// Has no rule yet: a pod that claims devices is refused in its name.
    #[serde(skip)]
    DynamicResources,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PluginSet(u32);

impl PluginSet {
    pub const ALL: Self = Self(u32::MAX);

    pub fn without(self, plugin: Plugin) -> Self {
        Self(self.0 & !(1 << plugin as u32))
    }

    pub fn contains(self, plugin: Plugin) -> bool {
        self.0 & (1 << plugin as u32) != 0
    }

    pub fn contains_any(self, plugins: &[Plugin]) -> bool {
        plugins.iter().any(|plugin| self.contains(*plugin))
    }
}

impl FromIterator<Plugin> for PluginSet {
    fn from_iter<I: IntoIterator<Item = Plugin>>(plugins: I) -> Self {
        Self(plugins.into_iter().fold(0, |set, plugin| set | (1 << plugin as u32)))
    }
}

/// Why a pod may not go to a node. Tools match on the reasons, so they are upstream's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub plugin: Plugin,
    pub reasons: Vec<Cow<'static, str>>,
    /// Whether taking pods off the node might help.
    pub resolvable: bool,
}

impl Rejection {
    pub fn resolvable(plugin: Plugin, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { plugin, reasons: vec![reason.into()], resolvable: true }
    }

    pub fn unresolvable(plugin: Plugin, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { plugin, reasons: vec![reason.into()], resolvable: false }
    }
}

pub type Verdict = Result<(), Rejection>;

/// Judges nodes for one pod.
pub type NodeCheck<'a> = Box<dyn Fn(Node<'_>) -> Verdict + 'a>;

/// Filters that depend on objects other than pods and nodes. Their verdicts are never cached.
pub trait Extension: Any + Send {
    /// Whether the pod needs `prepare`, `reserve` and `unreserve`.
    fn concerns(&self, pod: &PodView) -> bool;

    /// Fails if the pod can go to no node at all.
    fn prepare<'a>(&'a self, pod: &'a PodView, profile: &'a Profile) -> Result<NodeCheck<'a>, Rejection>;

    /// Called for every pod that comes to a node, be it bound, being bound or on trial.
    fn pod_added(&mut self, pod: &PodView, node: &str);

    fn pod_removed(&mut self, pod: &PodView, node: &str);

    /// Holds what the pod will use on a node that passed the check.
    fn reserve(&mut self, pod: &PodView, node: &NodeView, profile: &Profile) -> Option<Box<dyn PreBind>>;

    /// Ends a reservation, whether or not the pod was bound.
    fn unreserve(&mut self, pod: &PodView);
}

/// Work that must succeed before a pod is bound. It may take minutes.
pub trait PreBind: Send + Sync {
    fn run<'a>(&'a self, client: &'a Client) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send + 'a>>;
}

/// Says that none of `total` nodes will do, with the number of nodes that gave each reason.
pub fn summary<'a>(total: usize, reasons: impl Iterator<Item = &'a str>) -> String {
    let mut counts = HashMap::<_, usize>::new();
    reasons.for_each(|reason| *counts.entry(reason).or_default() += 1);
    let mut counts: Vec<_> = counts.iter().map(|(reason, count)| format!("{count} {reason}")).collect();
    counts.sort();
    format!("0/{total} nodes are available: {}.", counts.join(", "))
}
