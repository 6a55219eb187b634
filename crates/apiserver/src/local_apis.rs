//! The APIService objects that stand for the group versions which this server serves itself.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::registry::Registry;

/// Upstream's priorities, which decide where in discovery a group from another server goes.
#[rustfmt::skip]
const GROUP_PRIORITIES: [(&str, u32); 21] = [
    ("",                             18_000), ("apps",                         17_800),
    ("events.k8s.io",                17_750), ("authentication.k8s.io",        17_700),
    ("authorization.k8s.io",         17_600), ("autoscaling",                  17_500),
    ("batch",                        17_400), ("certificates.k8s.io",          17_300),
    ("networking.k8s.io",            17_200), ("policy",                       17_100),
    ("rbac.authorization.k8s.io",    17_000), ("storage.k8s.io",               16_800),
    ("admissionregistration.k8s.io", 16_700), ("apiextensions.k8s.io",         16_700),
    ("scheduling.k8s.io",            16_600), ("coordination.k8s.io",          16_500),
    ("node.k8s.io",                  16_300), ("discovery.k8s.io",             16_200),
    ("resource.k8s.io",              16_200), ("flowcontrol.apiserver.k8s.io", 16_100),
    ("metrics.k8s.io",                  100),
];

/// The label of the APIServices that the server keeps.
pub const AUTOMANAGED: &str = "kube-aggregator.kubernetes.io/automanaged";
/// Its value for the group version of a custom resource.
pub const WHILE_DEFINED: &str = "true";
/// The one built-in group version that another server may take over.
pub const METRICS: &str = "v1beta1.metrics.k8s.io";

/// Where a group version goes in discovery. Higher is earlier.
#[derive(Clone, Copy)]
pub struct Priority {
    pub group: i64,
    pub version: i64,
}

const OF_DEFINITIONS: Priority = Priority { group: 1000, version: 100 };

fn builtin_priority(group: &str, version: &str) -> Option<Priority> {
    let (_, of_group) = GROUP_PRIORITIES.iter().find(|(name, _)| *name == group)?;
    let version = match (group, version) {
        ("", _) => 1,
        (_, "v2") => 30,
        (_, "v1alpha2") => 1,
        ("flowcontrol.apiserver.k8s.io" | "resource.k8s.io", _) => 21,
        // As metrics-server has it, so that a server-side apply of its manifest meets no conflict.
        ("metrics.k8s.io", _) => 100,
        _ => 15,
    };
    Some(Priority { group: (*of_group).into(), version })
}

/// The priority of any group version that this server serves.
pub fn priority(group: &str, version: &str) -> Priority {
    match group {
        "apiregistration.k8s.io" => Priority { group: i64::MAX, version: 15 },
        _ => builtin_priority(group, version).unwrap_or(OF_DEFINITIONS),
    }
}

fn builtin_versions(registry: &Registry) -> BTreeSet<(&str, &str)> {
    registry.all().iter().map(|it| (&it.resource.group[..], &it.resource.version[..])).collect()
}

/// The names of the APIServices that cannot have a Service, because the server itself relies on their resources.
pub fn reserved_names(registry: &Registry) -> impl Iterator<Item = String> {
    let names = builtin_versions(registry).into_iter().map(|(group, version)| format!("{version}.{group}"));
    names.filter(|name| name != METRICS)
}

/// One APIService for each built-in group version. As upstream, the group of APIService itself has none.
pub fn api_services(registry: &Registry) -> impl Iterator<Item = Value> {
    let builtin = |(group, version)| Some(api_service(group, version, builtin_priority(group, version)?, "onstart"));
    builtin_versions(registry).into_iter().filter_map(builtin)
}

/// The APIService for a version that a CustomResourceDefinition serves.
pub fn for_definition(group: &str, version: &str) -> Value {
    api_service(group, version, OF_DEFINITIONS, WHILE_DEFINED)
}

fn api_service(group: &str, version: &str, priority: Priority, label: &str) -> Value {
    json!({
        "metadata": {"name": format!("{version}.{group}"), "labels": {AUTOMANAGED: label}},
        "spec": {
            "group": group, "version": version,
            "groupPriorityMinimum": priority.group, "versionPriority": priority.version,
        },
    })
}
