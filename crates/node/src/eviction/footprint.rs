//! Measures what pods use of the things that they can be evicted for.

use std::sync::Arc;

use keelson_runtime::{DiskUsage, SandboxStats, disk_usage};

use crate::context::{Context, blocking};
use crate::layout::PodDir;
use crate::pod::Pod;
use crate::volumes::{self, DiskVolume};

pub struct Footprint {
    pub pod: Arc<Pod>,
    pub working_set_bytes: u64,
    pub tasks: u64,
    /// In the order of the pod's containers.
    pub containers: Vec<ContainerFootprint>,
    pub volumes: Vec<(DiskVolume, DiskUsage)>,
}

#[derive(Default)]
pub struct ContainerFootprint {
    pub working_set_bytes: u64,
    pub layer: DiskUsage,
    pub logs: DiskUsage,
}

/// Without `disk`, which is slow, the figures for it are zero.
pub async fn measure(context: &Context, pods: Vec<Arc<Pod>>, disk: bool) -> Result<Vec<Footprint>, String> {
    let sandboxes = context.runtime.stats(disk).await.map_err(|error| error.to_string())?;
    let pods_dir = context.pods_dir.clone();
    let one = move |pod: Arc<Pod>| {
        let uid = &*pod.metadata.uid;
        let (stats, dir) = (sandboxes.iter().find(|it| it.pod_uid == uid), disk.then(|| PodDir::new(&pods_dir, uid)));
        footprint(pod, stats, dir)
    };
    blocking(move || Ok(pods.into_iter().map(one).collect())).await.map_err(|error| error.to_string())
}

fn footprint(pod: Arc<Pod>, stats: Option<&SandboxStats>, dir: Option<PodDir>) -> Footprint {
    let containers = pod.containers().map(|(_, spec)| {
        let running = stats.and_then(|stats| stats.containers.iter().find(|container| container.name == spec.name));
        let logs = dir.as_ref().and_then(|dir| dir.log(&spec.name, 0).parent().map(disk_usage));
        ContainerFootprint {
            working_set_bytes: running.map_or(0, |container| container.usage.working_set_bytes),
            layer: running.and_then(|container| container.writable_layer).unwrap_or_default(),
            logs: logs.unwrap_or_default(),
        }
    });
    let volumes = dir.iter().flat_map(|dir| volumes::on_disk(dir, &pod)).map(|volume| {
        let usage = disk_usage(&volume.path);
        (volume, usage)
    });
    Footprint {
        working_set_bytes: stats.map_or(0, |stats| stats.usage.working_set_bytes),
        tasks: stats.and_then(|stats| stats.usage.tasks).unwrap_or(0),
        containers: containers.collect(),
        volumes: volumes.collect(),
        pod,
    }
}
