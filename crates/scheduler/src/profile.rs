//! The rules and weights with which the pods of one `schedulerName` are placed.

use std::collections::BTreeMap;
use std::time::Duration;

use compact_str::CompactString;
use keelson_rules::{NodeAffinity, SpreadConstraint, WhenUnsatisfiable};

use crate::SCHEDULER_NAME;
use crate::plugin::{Plugin, PluginSet};

/// Every plugin that can be configured, with the default weight of its score.
pub const PLUGINS: [(Plugin, i64); 18] = [
    (Plugin::SchedulingGates, 0),
    (Plugin::PrioritySort, 0),
    (Plugin::NodeUnschedulable, 0),
    (Plugin::NodeName, 0),
    (Plugin::TaintToleration, 3),
    (Plugin::NodeAffinity, 2),
    (Plugin::NodePorts, 0),
    (Plugin::NodeResourcesFit, 1),
    (Plugin::VolumeRestrictions, 0),
    (Plugin::NodeVolumeLimits, 0),
    (Plugin::VolumeBinding, 0),
    (Plugin::VolumeZone, 0),
    (Plugin::PodTopologySpread, 2),
    (Plugin::InterPodAffinity, 2),
    (Plugin::DefaultPreemption, 0),
    (Plugin::NodeResourcesBalancedAllocation, 1),
    (Plugin::ImageLocality, 1),
    (Plugin::DefaultBinder, 0),
];

/// How the fullness of a resource becomes a mark.
#[derive(Clone, Debug, PartialEq)]
pub enum Strategy {
    Least,
    Most,
    /// Points of fullness and mark, both from 0 to 100, in rising order of fullness.
    Curve(Vec<(i64, i64)>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub name: CompactString,
    /// The plugins whose main step, other than scoring, is on.
    pub enabled: PluginSet,
    pub weights: BTreeMap<Plugin, i64>,
    pub strategy: Strategy,
    /// With their weights.
    pub scored_resources: Vec<(CompactString, i64)>,
    pub balanced_resources: Vec<CompactString>,
    /// Extended resources that are not checked, by name and by the part before the slash.
    pub ignored_resources: Vec<CompactString>,
    pub ignored_resource_groups: Vec<CompactString>,
    /// Applies besides each pod's own.
    pub added_affinity: Option<NodeAffinity>,
    /// How much a node gains from a pod that requires the newcomer's company.
    pub hard_affinity_weight: i64,
    pub ignore_preferences_of_residents: bool,
    /// For the pods of Services and workloads that have no spread of their own.
    pub default_spread: Vec<SpreadConstraint>,
    /// Whether `default_spread` is the built-in one, which also serves nodes that have no zone.
    pub system_spread: bool,
    pub bind_timeout: Duration,
    pub min_candidates_percentage: usize,
    pub min_candidates: usize,
}

impl Default for Profile {
    fn default() -> Self {
        let spread = |key: &str, max_skew| SpreadConstraint {
            max_skew,
            topology_key: key.into(),
            when_unsatisfiable: WhenUnsatisfiable::ScheduleAnyway,
            ..SpreadConstraint::default()
        };
        Self {
            name: SCHEDULER_NAME.into(),
            enabled: PLUGINS.iter().map(|(plugin, _)| *plugin).collect(),
            weights: PLUGINS.into_iter().filter(|(_, weight)| *weight > 0).collect(),
            strategy: Strategy::Least,
            scored_resources: vec![("cpu".into(), 1), ("memory".into(), 1)],
            balanced_resources: vec!["cpu".into(), "memory".into()],
            ignored_resources: Vec::new(),
            ignored_resource_groups: Vec::new(),
            added_affinity: None,
            hard_affinity_weight: 1,
            ignore_preferences_of_residents: false,
            default_spread: vec![spread("kubernetes.io/hostname", 3), spread("topology.kubernetes.io/zone", 5)],
            system_spread: true,
            bind_timeout: Duration::from_secs(600),
            min_candidates_percentage: 10,
            min_candidates: 100,
        }
    }
}

impl Profile {
    /// Whether the plugin filters nodes or, for one that has no filter, does its own job.
    pub fn filters(&self, plugin: Plugin) -> bool {
        self.enabled.contains(plugin)
    }

    /// Zero for a plugin that does not score.
    pub fn weight(&self, plugin: Plugin) -> i64 {
        self.weights.get(&plugin).copied().unwrap_or(0)
    }

    /// How many of `nodes` preemption must find usable before it picks the best.
    pub fn preemption_candidates(&self, nodes: usize) -> usize {
        (nodes * self.min_candidates_percentage / 100).max(self.min_candidates).max(1).min(nodes)
    }

    /// Whether a node's supply of this resource is left unchecked.
    pub fn ignores(&self, resource: &str) -> bool {
        resource.split_once('/').is_some_and(|(group, _)| {
            self.ignored_resources.iter().any(|ignored| ignored == resource)
                || self.ignored_resource_groups.iter().any(|ignored| ignored == group)
        })
    }
}
