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

/// One APIService for each served group version. As upstream, the group of APIService itself has none.
pub fn api_services(registry: &Registry) -> impl Iterator<Item = Value> {
    let served: BTreeSet<_> = registry.all().iter().map(|it| (it.resource.group, it.resource.version)).collect();
    served.into_iter().filter_map(|(group, version)| {
        let (_, group_priority) = GROUP_PRIORITIES.iter().find(|(name, _)| *name == group)?;
        let version_priority = match (group, version) {
            ("", _) => 1,
            (_, "v2") => 30,
            (_, "v1alpha2") => 1,
            ("flowcontrol.apiserver.k8s.io" | "resource.k8s.io", _) => 21,
            _ => 15,
        };
        let labels = json!({"kube-aggregator.kubernetes.io/automanaged": "onstart"});
        Some(json!({
            "metadata": {"name": format!("{version}.{group}"), "labels": labels},
            "spec": {
                "group": group, "version": version,
                "groupPriorityMinimum": group_priority, "versionPriority": version_priority,
            },
        }))
    })
}
