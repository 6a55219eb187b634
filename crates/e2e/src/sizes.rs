//! Containers' requests and limits: as a spec has them, and as the kernel does.

use keelson_primitives::{JsonExt, Quantity};
use serde_json::{Value, json};

use crate::{Api, find_condition, until};

/// A request and a limit for CPU in thousandths, and for memory in mebibytes. Zero leaves one out.
#[derive(Debug, Clone, Copy, Default)]
pub struct Size {
    pub cpu: [i64; 2],
    pub memory: [i64; 2],
}

impl Size {
    pub fn guaranteed(cpu: i64, memory: i64) -> Self {
        Self { cpu: [cpu; 2], memory: [memory; 2] }
    }

    /// As a `resources` field.
    pub fn written(self) -> Value {
        let mut resources = json!({});
        for (i, list) in ["requests", "limits"].into_iter().enumerate() {
            let amounts =
                [("cpu", Quantity::from_milli(self.cpu[i])), ("memory", Quantity::from_bytes(self.memory[i] << 20))];
            for (name, amount) in amounts.into_iter().filter(|(_, amount)| !amount.is_zero()) {
                resources[list][name] = amount.into();
            }
        }
        resources
    }
}

impl Api {
    /// Checks a container's cgroup from inside it, on either cgroup version.
    #[track_caller]
    pub fn assert_limits(&self, path: &str, container: &str, size: Size) {
        let (_, found) = self.run_tool_in(path, container, &["limits"]);
        let shares = (size.cpu[0] * 1024 / 1000).max(2);
        let weight = if found.starts_with("weight") {
            let log = (shares as f64).log2();
            format!("weight={}", (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil())
        } else {
            format!("shares={shares}")
        };
        let limit = |asked, value: i64| if asked == 0 { "max".to_owned() } else { value.to_string() };
        let (quota, memory) =
            (limit(size.cpu[1], size.cpu[1].max(10) * 100), limit(size.memory[1], size.memory[1] << 20));
        assert_eq!(found.trim(), format!("{weight} quota={quota} memory={memory}"), "{container}");
    }

    /// Asks for a change to the `spec` of the pod at `path`, through its `resize` subresource.
    #[track_caller]
    pub fn resize(&self, path: &str, spec: &Value) {
        let patch = json!({"spec": spec}).to_string();
        self.call("PATCH", &format!("{path}/resize")).body("application/strategic-merge-patch+json", patch).send().ok();
    }

    /// Waits until a pod is ready and its status has the resources that its spec asks for, and returns it.
    #[track_caller]
    pub fn wait_until_resized(&self, path: &str) -> Value {
        let is_resized = |pod: &Value| {
            let spec_of = |status: &Value| {
                pod.items_at("spec.containers").iter().find(|it| it.str_at("name") == status.str_at("name"))
            };
            let mut containers =
                pod.items_at("status.containerStatuses").iter().filter_map(|it| Some((spec_of(it)?, it)));
            pod["status"]["observedGeneration"] == pod["metadata"]["generation"]
                && ["PodResizePending", "PodResizeInProgress"].iter().all(|kind| find_condition(pod, kind).is_none())
                && containers.all(|(spec, status)| spec["resources"] == status["resources"])
                && crate::is_ready(pod)
        };
        until(&format!("{path} to be resized"), || self.find(path).filter(is_resized))
    }
}
