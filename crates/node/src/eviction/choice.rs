//! Which pod is evicted, and what it is told. Clients match on the messages, so they are upstream's.

use std::cmp::Reverse;

use keelson_primitives::Quantity;
use keelson_runtime::DiskUsage;

use super::footprint::{ContainerFootprint, Footprint};
use super::monitor::Shortage;
use super::signal::Signal;
use crate::layout::PodDir;
use crate::pod::Pod;
use crate::resources::requirements;
use crate::volumes::on_disk;

/// Counts what evicting would give back of a signal.
#[derive(Clone, Copy)]
pub struct Meter {
    pub signal: Signal,
    /// Whether writable layers are on one file system, and logs and volumes on another.
    pub has_image_disk: bool,
}

impl Meter {
    fn pod(self, footprint: &Footprint) -> i64 {
        match self.signal {
            Signal::Memory => footprint.working_set_bytes as i64,
            Signal::Pids => footprint.tasks as i64,
            _ => {
                let containers = footprint.containers.iter().map(|container| self.container(container));
                containers.chain(footprint.volumes.iter().map(|(_, usage)| self.disk(usage, false))).sum()
            }
        }
    }

    fn container(self, container: &ContainerFootprint) -> i64 {
        match self.signal {
            Signal::Memory => container.working_set_bytes as i64,
            Signal::Pids => 0,
            _ => self.disk(&container.layer, true) + self.disk(&container.logs, false),
        }
    }

    fn disk(self, usage: &DiskUsage, is_layer: bool) -> i64 {
        let is_image_signal = matches!(self.signal, Signal::ImageBytes | Signal::ImageInodes);
        if self.has_image_disk && is_layer != is_image_signal {
            return 0;
        }
        (if self.signal.is_in_bytes() { usage.bytes } else { usage.inodes }) as i64
    }

    /// Pods that use more than they requested go first, then those of lower priority, then those furthest over.
    pub fn victim(self, footprints: &[Footprint]) -> Option<&Footprint> {
        footprints.iter().min_by_key(|footprint| {
            let needs = &footprint.pod.needs;
            let excess = self.pod(footprint).saturating_sub(needs.requests.get(self.signal.resource()));
            // Nobody can request inodes or process ids.
            (self.signal.is_in_bytes() && excess <= 0, needs.priority, Reverse(excess))
        })
    }

    pub fn explain(self, shortage: &Shortage, footprint: &Footprint) -> String {
        let (resource, is_in_bytes) = (self.signal.resource(), self.signal.is_in_bytes());
        let amount = if is_in_bytes { Quantity::from_bytes } else { Quantity::from_value };
        let (threshold, available) = (amount(shortage.threshold), amount(shortage.available));
        let mut message = format!(
            "The node was low on resource: {resource}. Threshold quantity: {threshold}, available: {available}. "
        );
        for ((_, spec), container) in footprint.pod.containers().zip(&footprint.containers) {
            let (used, request) = (self.container(container), requirements(&spec.resources).requests.get(resource));
            if is_in_bytes && used > request {
                let (name, used, request) = (&spec.name, amount(used), amount(request));
                message += &format!(
                    "Container {name} was using {used}, request is {request}, has larger consumption of {resource}. "
                );
            }
        }
        message
    }
}

pub fn has_storage_limit(dir: &PodDir, pod: &Pod) -> bool {
    pod.needs.limits.ephemeral_storage > 0 || on_disk(dir, pod).iter().any(|volume| volume.limit_bytes.is_some())
}

/// Which of its own limits on disk space a pod has broken.
pub fn broken_storage_limit(footprint: &Footprint) -> Option<String> {
    let (pod, meter) = (&footprint.pod, Meter { signal: Signal::NodeBytes, has_image_disk: false });
    let broken = |limit: i64, used: i64| (limit > 0 && used > limit).then(|| Quantity::from_bytes(limit));
    let volume = footprint.volumes.iter().find_map(|(volume, usage)| {
        let (name, limit) = (&volume.name, broken(volume.limit_bytes?, usage.bytes as i64)?);
        Some(format!("Usage of EmptyDir volume {name:?} exceeds the limit \"{limit}\". "))
    });
    let whole = broken(pod.needs.limits.ephemeral_storage, meter.pod(footprint))
        .map(|limit| format!("Pod ephemeral local storage usage exceeds the total limit of containers {limit}. "));
    let container = pod.containers().zip(&footprint.containers).find_map(|((_, spec), container)| {
        let limit = broken(requirements(&spec.resources).limits.ephemeral_storage, meter.container(container))?;
        Some(format!("Container {} exceeded its local ephemeral storage limit \"{limit}\". ", spec.name))
    });
    volume.or(whole).or(container)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn footprint(spec: Value, layers: &[u64], volumes: &[u64]) -> Footprint {
        let disk = |&bytes: &u64| DiskUsage { bytes, inodes: 1 };
        let pod = Pod::example(spec);
        let on_disk = on_disk(&PodDir::new("/pods".as_ref(), "u"), &pod);
        Footprint {
            pod: pod.into(),
            working_set_bytes: 0,
            tasks: 0,
            containers: layers.iter().map(|it| ContainerFootprint { layer: disk(it), ..Default::default() }).collect(),
            volumes: on_disk.into_iter().zip(volumes.iter().map(disk)).collect(),
        }
    }

    #[test]
    fn victims_are_ranked_by_excess_then_priority() {
        let using = |(priority, request, used): (i32, &str, u64)| {
            let spec = json!({"priority": priority, "containers": [{"resources": {"requests": {"memory": request}}}]});
            Footprint { working_set_bytes: used, ..footprint(spec, &[], &[]) }
        };
        #[rustfmt::skip]
        let cases = [
            ("over its request, whatever its priority", [(0, "50", 40), (9, "0", 1)]),
            ("lower priority",                          [(1, "0", 90), (0, "0", 1)]),
            ("further over its request",                [(0, "80", 90), (0, "0", 11)]),
        ];
        for (rule, pods) in cases {
            let footprints = pods.map(using);
            let victim = Meter { signal: Signal::Memory, has_image_disk: false }.victim(&footprints);
            assert_eq!(victim.unwrap().working_set_bytes, pods[1].2, "{rule}");
        }
    }

    #[test]
    fn each_disk_counts_what_is_on_it() {
        let pod = footprint(json!({"volumes": [{"emptyDir": {}}]}), &[1], &[10]);
        let count = |signal, has_image_disk| Meter { signal, has_image_disk }.pod(&pod);
        assert_eq!([count(Signal::NodeBytes, true), count(Signal::ImageBytes, true)], [10, 1]);
        assert_eq!([count(Signal::ImageBytes, false), count(Signal::NodeInodes, false)], [11, 2]);
    }

    #[test]
    fn each_storage_limit_is_named() {
        let limited = |name| json!({"name": name, "resources": {"limits": {"ephemeral-storage": "10"}}});
        let volumes =
            json!([{"name": "ram", "emptyDir": {"medium": "Memory"}}, {"name": "v", "emptyDir": {"sizeLimit": "5"}}]);
        let spec = json!({"containers": [limited("a"), limited("b")], "volumes": volumes});
        let cases = [
            ([10, 5], 5, None),
            ([0, 0], 6, Some("Usage of EmptyDir volume \"v\" exceeds the limit \"5\". ")),
            ([10, 6], 5, Some("Pod ephemeral local storage usage exceeds the total limit of containers 20. ")),
            ([0, 11], 0, Some("Container b exceeded its local ephemeral storage limit \"10\". ")),
        ];
        for (layers, volume, expected) in cases {
            assert_eq!(broken_storage_limit(&footprint(spec.clone(), &layers, &[volume])).as_deref(), expected);
        }
    }
}
