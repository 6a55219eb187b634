//! How the resources of containers add up to those of their pod, and the quality of service that follows.

use std::borrow::Cow;

use crate::{Requirements, Resources};

/// For spreading, a container that requests no CPU counts as this much, so that such pods do not pile up.
const ASSUMED_MILLI_CPU: i64 = 100;
/// The same for memory, in bytes.
const ASSUMED_MEMORY: i64 = 200 << 20;

/// A pod's quality of service, from the first to be evicted to the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QosClass {
    /// No CPU or memory is requested or limited.
    #[default]
    BestEffort,
    /// Some is.
    Burstable,
    /// CPU and memory are limited everywhere, to what is requested.
    Guaranteed,
}

impl QosClass {
    /// The value of `status.qosClass`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }
}

/// When a container runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Init,
    Sidecar,
    Main,
}

/// Everything in a pod's spec that bears on its resources. Init containers come first, in order.
pub(crate) struct PodResources<'a> {
    pub containers: Vec<(Role, &'a Requirements)>,
    pub pod_level: &'a Requirements,
    pub overhead: &'a Resources,
}

impl<'a> PodResources<'a> {
    pub fn requests(&self) -> Resources {
        self.requests_from(|container| Cow::Borrowed(&container.requests))
    }

    /// The CPU and memory that the pod is taken to use when nodes are compared.
    pub fn assumed_usage(&self) -> (i64, i64) {
        let total = self.requests_from(|container| {
            let or = |amount, assumed| if amount == 0 { assumed } else { amount };
            let mut usage = Resources::default();
            usage.milli_cpu = or(container.requests.milli_cpu, ASSUMED_MILLI_CPU);
            usage.memory = or(container.requests.memory, ASSUMED_MEMORY);
            Cow::Owned(usage)
        });
        (total.milli_cpu, total.memory)
    }

    /// Limits on the pod as a whole. One container without a CPU or memory limit leaves the pod without it.
    pub fn limits(&self) -> Resources {
        let mut total = self.peak(|container| Cow::Borrowed(&container.limits));
        for name in ["cpu", "memory"] {
            if self.containers.iter().any(|(_, container)| container.limits.get(name) == 0) {
                total.set(name, 0);
            }
        }
        self.pod_level.limits.iter().for_each(|(name, amount)| total.set(name, amount));
        for (name, overhead) in self.overhead.iter() {
            if total.get(name) != 0 {
                total.set(name, total.get(name).saturating_add(overhead));
            }
        }
        total
    }

    pub fn qos_class(&self) -> QosClass {
        let class = |of: &Requirements| {
            let (requests, limits) =
                ([of.requests.milli_cpu, of.requests.memory], [of.limits.milli_cpu, of.limits.memory]);
            if requests == [0, 0] && limits == [0, 0] {
                QosClass::BestEffort
            } else if requests == limits && !limits.contains(&0) {
                QosClass::Guaranteed
            } else {
                QosClass::Burstable
            }
        };
        if *self.pod_level != Requirements::default() {
            return class(self.pod_level);
        }
        let classes = self.containers.iter().map(|(_, container)| class(container));
        classes.reduce(|a, b| if a == b { a } else { QosClass::Burstable }).unwrap_or_default()
    }

    fn requests_from(&self, amounts: fn(&'a Requirements) -> Cow<'a, Resources>) -> Resources {
        let mut total = self.peak(amounts);
        self.pod_level.requests.iter().for_each(|(name, amount)| total.set(name, amount));
        total.add(self.overhead);
        total
    }

    /// The most that is in use at once: an init container runs beside the sidecars that started before it.
    fn peak(&self, amounts: fn(&'a Requirements) -> Cow<'a, Resources>) -> Resources {
        let (mut running, mut peak) = (Resources::default(), Resources::default());
        for (role, container) in &self.containers {
            if *role == Role::Init {
                let mut during = running.clone();
                during.add(&amounts(container));
                peak.raise_to(&during);
            } else {
                running.add(&amounts(container));
            }
        }
        peak.raise_to(&running);
        peak
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::PodNeeds;

    fn needs(spec: Value) -> PodNeeds {
        serde_json::from_value(spec).unwrap()
    }

    fn cpu(amount: &str) -> Value {
        json!({"resources": {"requests": {"cpu": amount}}})
    }

    fn sidecar(amount: &str) -> Value {
        json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": amount}}})
    }

    #[test]
    fn requests_are_the_peak_over_the_life_of_the_pod() {
        #[rustfmt::skip]
        let cases = [
            ("containers add up",          json!({"containers": [cpu("1"), cpu("2")]}), 3),
            ("init containers run alone",  json!({"initContainers": [cpu("4"), cpu("5")], "containers": [cpu("1")]}), 5),
            ("sidecars keep running",      json!({"initContainers": [sidecar("1")], "containers": [cpu("2")]}), 3),
            ("an earlier sidecar counts",  json!({"initContainers": [sidecar("1"), cpu("4")], "containers": [cpu("1")]}), 5),
            ("a later sidecar does not",   json!({"initContainers": [cpu("4"), sidecar("1")], "containers": [cpu("1")]}), 4),
            ("overhead is added",          json!({"overhead": {"cpu": "1"}, "containers": [cpu("1")]}), 2),
            ("the pod's own request wins", json!({"resources": {"requests": {"cpu": "7"}}, "containers": [cpu("1")]}), 7),
        ];
        for (rule, spec, cores) in cases {
            assert_eq!(needs(spec).requests.milli_cpu, cores * 1000, "{rule}");
        }
    }

    #[test]
    fn one_unlimited_container_leaves_the_pod_unlimited() {
        let limited = |limits| json!({"resources": {"limits": limits}});
        let containers = [limited(json!({"cpu": "1", "memory": "10"})), limited(json!({"memory": "5"}))];
        let limits = needs(json!({"overhead": {"cpu": "1", "memory": "1"}, "containers": containers})).limits;
        assert_eq!((limits.milli_cpu, limits.memory), (0, 16));
    }

    #[test]
    fn missing_requests_are_assumed_per_container() {
        let pod = needs(json!({"containers": [{}, cpu("1")]}));
        assert_eq!((pod.assumed_milli_cpu, pod.assumed_memory), (1100, 400 << 20));
    }

    #[test]
    fn qos_class_follows_cpu_and_memory() {
        use QosClass::{BestEffort, Burstable, Guaranteed};
        let both = json!({"cpu": "1", "memory": "1Gi"});
        let exact = json!({"requests": both, "limits": both});
        #[rustfmt::skip]
        let cases = [
            ("nothing asked",         json!({"containers": [{}]}), BestEffort),
            ("only other resources",  json!({"containers": [{"resources": {"limits": {"a.io/x": "1"}}}]}), BestEffort),
            ("a request",             json!({"containers": [cpu("1")]}), Burstable),
            ("requests equal limits", json!({"containers": [{"resources": exact}]}), Guaranteed),
            ("init containers count", json!({"initContainers": [{}], "containers": [{"resources": exact}]}), Burstable),
            ("the pod level decides", json!({"resources": exact, "containers": [{}]}), Guaranteed),
        ];
        for (rule, spec, class) in cases {
            assert_eq!(needs(spec).qos_class, class, "{rule}");
        }
    }
}
