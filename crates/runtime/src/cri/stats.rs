//! What pods use. Cgroups tell more than CRI does, so the runtime's figures serve only where those cannot be found.

use std::collections::HashMap;

use keelson_plugins::cri;

use super::images::disk_usage;
use super::{Node, status};
use crate::api::ContainerState;
use crate::error::Result;
use crate::files::blocking;
use crate::usage::{ContainerStats, Pressure, SandboxStats, Stall, Usage};

impl Node {
    pub async fn stats(&self, disk: bool) -> Result<Vec<SandboxStats>> {
        let filter = Some(cri::StatsFilter { label_selector: self.record.labels() });
        let listed = self.client.call(cri::LIST_CONTAINER_STATS, cri::ListStatsRequest { filter }).await?.stats;
        let reported: HashMap<_, _> =
            listed.into_iter().filter_map(|it| Some((it.attributes.clone()?.id, it))).collect();
        let (cgroups, (sandboxes, containers)) = (self.cgroups.clone(), self.watch.alive());
        blocking(move || {
            let measure = |sandbox: crate::SandboxStatus| {
                let uid = sandbox.metadata.uid;
                let running =
                    containers.iter().filter(|it| it.sandbox == sandbox.id && it.state == ContainerState::Running);
                let containers = running.filter_map(|container| {
                    let reported = reported.get(&container.id);
                    Some(ContainerStats {
                        id: container.id.clone(),
                        name: container.name.clone(),
                        usage: cgroups.container_usage(&uid, &container.id).or_else(|| usage(reported?))?,
                        writable_layer: reported
                            .filter(|_| disk)
                            .and_then(|it| it.writable_layer.as_ref())
                            .map(disk_usage),
                    })
                });
                let has_network = !status::is_on_host_network(&sandbox.annotations);
                Some(SandboxStats {
                    containers: containers.collect(),
                    usage: cgroups.usage(&uid).ok()?,
                    network_pid: cgroups.any_process(&uid).filter(|_| has_network),
                    id: sandbox.id,
                    pod_uid: uid,
                })
            };
            Ok(sandboxes.into_iter().filter_map(measure).collect())
        })
        .await
    }
}

fn usage(stats: &cri::ContainerStats) -> Option<Usage> {
    let (cpu, memory) = (stats.cpu.as_ref()?, stats.memory.as_ref()?);
    let count = |count: &Option<cri::UInt64Value>| count.as_ref().map_or(0, |count| count.value);
    Some(Usage {
        cpu_nanos: count(&cpu.usage_core_nano_seconds),
        memory_bytes: count(&memory.usage_bytes),
        working_set_bytes: count(&memory.working_set_bytes),
        rss_bytes: count(&memory.rss_bytes),
        page_faults: count(&memory.page_faults),
        major_page_faults: count(&memory.major_page_faults),
        cpu_pressure: cpu.psi.as_ref().map(pressure),
        memory_pressure: memory.psi.as_ref().map(pressure),
        io_pressure: stats.io.as_ref().and_then(|io| io.psi.as_ref()).map(pressure),
        ..Usage::default()
    })
}

fn pressure(psi: &cri::PsiStats) -> Pressure {
    let stall = |data: &Option<cri::PsiData>| {
        let cri::PsiData { total, avg10, avg60, avg300 } = data.clone().unwrap_or_default();
        // CRI counts nanoseconds here.
        Stall { total_micros: total / 1_000, avg10, avg60, avg300 }
    };
    Pressure { some: stall(&psi.some), full: stall(&psi.full) }
}
