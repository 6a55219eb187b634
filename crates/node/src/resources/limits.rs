//! The cgroup settings that follow from requests and limits.

use std::collections::BTreeMap;

use keelson_rules::{QosClass, Requirements, Resources};
use keelson_runtime::GroupLimits;

use super::{MemoryReservation, ResourceSettings, requirements};
use crate::context::Context;
use crate::machine::{Machine, hugepages_name};
use crate::pod::{Pod, Role};

const NODE_CRITICAL_PRIORITY: i32 = 2_000_001_000;
const GUARANTEED_SCORE: i32 = -997;

/// What the limits depend on, besides the pods.
pub struct Rules<'a> {
    machine: &'a Machine,
    settings: &'a ResourceSettings,
}

impl<'a> Rules<'a> {
    pub fn of(context: &'a Context) -> Self {
        Self { machine: &context.machine, settings: &context.config.resources }
    }

    /// A container without a limit of its own has that of its pod, so that it can read it from its cgroup.
    pub fn container(&self, pod: &Pod, own: &Requirements) -> keelson_runtime::Resources {
        let mut limits = requirements(&pod.spec.resources).limits;
        own.limits.iter().for_each(|(name, amount)| limits.set(name, amount));
        let inherits_cpu = own.requests.milli_cpu == 0 && own.limits.milli_cpu == 0;
        let mut cgroup = self.cgroup(if inherits_cpu { limits.milli_cpu } else { own.requests.milli_cpu }, &limits);
        cgroup.unified = self.protection(pod.needs.qos_class, own.requests.memory);
        if self.machine.memory_qos && pod.needs.qos_class != QosClass::Guaranteed {
            let high = self.throttling_point(own.requests.memory, limits.memory);
            cgroup.unified.insert("memory.high".into(), high.map_or("max".into(), |bytes| bytes.to_string()));
        }
        cgroup
    }

    pub fn pod(&self, pod: &Pod) -> keelson_runtime::Resources {
        let needs = &pod.needs;
        keelson_runtime::Resources {
            pids_limit: self.settings.pod_max_pids,
            unified: self.protection(needs.qos_class, needs.requests.memory),
            ..self.cgroup(needs.requests.milli_cpu, &needs.limits)
        }
    }

    /// The eviction threshold is not taken off the limit on all pods, so that they are evicted before they are killed.
    pub fn groups<'p>(&self, pods: impl Iterator<Item = &'p Pod>) -> GroupLimits {
        let (mut guaranteed, mut burstable) = (Resources::default(), Resources::default());
        for pod in pods {
            match pod.needs.qos_class {
                QosClass::Guaranteed => guaranteed.add(&pod.needs.requests),
                QosClass::Burstable => burstable.add(&pod.needs.requests),
                QosClass::BestEffort => {}
            }
        }
        let (reserved, unreserved) = (self.settings.reserved(), &self.machine.unreserved);
        let mut all = self.cgroup(unreserved.milli_cpu, unreserved);
        all.cpu_quota_micros = None;
        all.pids_limit = positive(self.machine.max_pids - reserved.pids).filter(|_| reserved.pids > 0);
        // A child is protected no more than its parent.
        all.unified = self.protection(QosClass::Guaranteed, guaranteed.memory.saturating_add(burstable.memory));
        let soft = self.protection(QosClass::Burstable, burstable.memory);
        all.unified.extend(soft.clone());
        let weighted = |milli_cpu| keelson_runtime::Resources { cpu_shares: shares(milli_cpu), ..Default::default() };
        let burstable = keelson_runtime::Resources { unified: soft, ..weighted(burstable.milli_cpu) };
        GroupLimits { all, burstable, best_effort: weighted(0) }
    }

    fn cgroup(&self, requested_milli_cpu: i64, limits: &Resources) -> keelson_runtime::Resources {
        // Huge pages that were not asked for are denied.
        let pages = |&size: &u64| (size, positive(limits.get(&hugepages_name(size))).unwrap_or(0));
        keelson_runtime::Resources {
            cpu_shares: shares(requested_milli_cpu),
            cpu_quota_micros: positive(limits.milli_cpu).map(|milli| milli.saturating_mul(100).max(1000)),
            memory_limit_bytes: positive(limits.memory),
            hugepage_limits: self.machine.page_sizes.iter().map(pages).collect(),
            ..Default::default()
        }
    }

    fn protection(&self, class: QosClass, requested_memory: i64) -> BTreeMap<String, String> {
        let is_tiered = self.machine.memory_qos && self.settings.memory_reservation == MemoryReservation::Tiered;
        let file = match class {
            QosClass::Guaranteed if is_tiered => "memory.min",
            QosClass::Burstable if is_tiered => "memory.low",
            _ => return BTreeMap::new(),
        };
        [(file.to_owned(), requested_memory.to_string())].into()
    }

    /// The use, in whole pages, above which a container is slowed down.
    fn throttling_point(&self, request: i64, limit: i64) -> Option<i64> {
        let ceiling = if limit > 0 { limit } else { self.machine.allocatable.memory };
        let point = request as f64 + (ceiling - request) as f64 * self.settings.memory_throttling_factor;
        let page = rustix::param::page_size() as i64;
        Some(point as i64 / page * page).filter(|point| *point > request)
    }
}

fn positive(amount: i64) -> Option<u64> {
    u64::try_from(amount).ok().filter(|amount| *amount > 0)
}

/// The bounds are the kernel's.
fn shares(milli_cpu: i64) -> Option<u64> {
    Some((positive(milli_cpu).unwrap_or(0).saturating_mul(1024) / 1000).clamp(2, 262_144))
}

/// When the machine runs out of memory, containers that asked for less of it are killed first.
pub fn oom_score_adj(pod: &Pod, index: usize, machine_memory: i64) -> i32 {
    match pod.needs.qos_class {
        _ if pod.needs.priority >= NODE_CRITICAL_PRIORITY => return GUARANTEED_SCORE,
        QosClass::Guaranteed => return GUARANTEED_SCORE,
        QosClass::BestEffort => return 1000,
        QosClass::Burstable => {}
    }
    let requests = pod.containers().map(|(role, container)| (role, requirements(&container.resources).requests.memory));
    let requests: Vec<_> = requests.collect();
    let with_role = |wanted: &'static [Role]| requests.iter().filter(|it| wanted.contains(&it.0)).map(|it| it.1);
    let request = match requests[index] {
        // A sidecar must not die before the containers that it serves.
        (Role::Sidecar, own) => own.max(with_role(&[Role::Main]).min().unwrap_or(0)),
        (_, own) => own,
    };
    // What the pod requests beyond its containers is shared equally among them.
    let claimed = with_role(&[Role::Main, Role::Sidecar]).fold(0, i64::saturating_add);
    let unclaimed = (requirements(&pod.spec.resources).requests.memory - claimed).max(0);
    let share = unclaimed / with_role(&[Role::Init, Role::Sidecar, Role::Main]).count().max(1) as i64;
    (1000 - request.saturating_add(share).saturating_mul(1000) / machine_memory.max(1)).clamp(3, 999) as i32
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const GI: i64 = 1 << 30;

    fn sized(requests: Value, limits: Value) -> Value {
        json!({"resources": {"requests": requests, "limits": limits}})
    }

    fn first_container(rules: &Rules, spec: Value) -> keelson_runtime::Resources {
        let pod = Pod::example(spec);
        rules.container(&pod, &requirements(&pod.container(0).resources))
    }

    #[test]
    fn cpu_amounts_stay_within_the_kernels_bounds() {
        let rules = Rules { machine: &Machine::example(), settings: &ResourceSettings::default() };
        for (cpu, shares, quota) in [("0", 2, None), ("1m", 2, Some(1000)), ("250m", 256, Some(25_000))] {
            let found =
                first_container(&rules, json!({"containers": [sized(json!({"cpu": cpu}), json!({"cpu": cpu}))]}));
            assert_eq!((found.cpu_shares, found.cpu_quota_micros), (Some(shares), quota));
        }
    }

    #[test]
    fn a_container_takes_the_limits_that_it_lacks_from_its_pod() {
        let rules = Rules { machine: &Machine::example(), settings: &ResourceSettings::default() };
        let shared = json!({"limits": {"cpu": "2", "memory": "1Gi", "hugepages-2Mi": "4Mi"}});
        let found = first_container(
            &rules,
            json!({"resources": shared, "containers": [sized(json!({}), json!({"cpu": "1"}))]}),
        );
        assert_eq!((found.cpu_quota_micros, found.memory_limit_bytes), (Some(100_000), Some(1 << 30)));
        assert_eq!(found.hugepage_limits, [(2 << 20, 4 << 20), (1 << 30, 0)].into());
    }

    #[test]
    fn memory_is_protected_by_class() {
        let settings = ResourceSettings {
            memory_reservation: MemoryReservation::Tiered,
            memory_throttling_factor: 0.5,
            ..ResourceSettings::default()
        };
        let rules = Rules { machine: &Machine { memory_qos: true, ..Machine::example() }, settings: &settings };
        let both = |memory| json!({"cpu": "1", "memory": memory});
        let files = |list: &[(&str, i64)]| list.iter().map(|it| (it.0.to_owned(), it.1.to_string())).collect();
        let cases = [
            (sized(both("1Gi"), both("1Gi")), files(&[("memory.min", GI)])),
            (sized(both("2Gi"), both("4Gi")), files(&[("memory.low", 2 * GI), ("memory.high", 3 * GI)])),
            (json!({}), files(&[("memory.high", 4 * GI)])),
        ];
        let mut pods = Vec::new();
        for (container, expected) in cases {
            let spec = json!({"containers": [container]});
            assert_eq!(first_container(&rules, spec.clone()).unified, expected, "{spec}");
            pods.push(Pod::example(spec));
        }
        let groups = rules.groups(pods.iter());
        assert_eq!(groups.all.unified, files(&[("memory.min", 3 * GI), ("memory.low", 2 * GI)]));
        assert_eq!((groups.burstable.cpu_shares, groups.best_effort.cpu_shares), (Some(1024), Some(2)));
    }

    #[test]
    fn the_oom_score_falls_with_the_request() {
        let asking = |memory| sized(json!({"memory": memory}), json!({}));
        let sidecar = json!({"restartPolicy": "Always"});
        #[rustfmt::skip]
        let cases = [
            ("best effort goes first",    json!({"containers": [{}]}), 1000),
            ("a tenth of the machine",    json!({"containers": [asking("100")]}), 900),
            ("never as safe as the node", json!({"containers": [asking("1000")]}), 3),
            ("a sidecar outlasts",        json!({"initContainers": [sidecar], "containers": [asking("200")]}), 800),
            ("the pod's rest is shared",  json!({"resources": {"requests": {"memory": "500"}}, "containers": [{}, asking("100")]}), 800),
            ("critical to the node",      json!({"priority": NODE_CRITICAL_PRIORITY, "containers": [{}]}), -997),
        ];
        for (rule, spec, score) in cases {
            assert_eq!(oom_score_adj(&Pod::example(spec), 0, 1000), score, "{rule}");
        }
    }
}
