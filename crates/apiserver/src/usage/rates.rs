//! Turns the counters in two of a kubelet's summaries into rates.

use std::collections::HashMap;
use std::time::Duration;

use keelson_primitives::Quantity;
use keelson_primitives::time::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

/// The part of `/stats/summary` that is needed.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Summary {
    node: Counters,
    pods: Option<Vec<Pod>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Pod {
    pod_ref: Reference,
    containers: Option<Vec<Counters>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Reference {
    uid: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Counters {
    name: String,
    start_time: Option<Timestamp>,
    cpu: Cpu,
    memory: Memory,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cpu {
    time: Option<Timestamp>,
    usage_core_nano_seconds: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Memory {
    working_set_bytes: Option<u64>,
}

/// What a node and its pods use.
#[derive(Default)]
pub struct Rates {
    pub node: Option<Rate>,
    /// The containers of each pod, by its uid. A pod is left out unless all of them are known.
    pub pods: HashMap<String, Vec<(String, Rate)>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub at: Timestamp,
    pub window: Duration,
    nano_cores: u64,
    working_set_bytes: u64,
}

impl Rate {
    pub fn usage(&self) -> Value {
        let cpu = Quantity::parse(&format!("{}n", self.nano_cores)).unwrap_or_default();
        json!({"cpu": cpu, "memory": Quantity::from_bytes(self.working_set_bytes.try_into().unwrap_or(i64::MAX))})
    }
}

impl Rates {
    pub fn between(earlier: &Summary, later: &Summary) -> Self {
        let before: HashMap<_, _> = earlier.pods.iter().flatten().map(|pod| (&pod.pod_ref.uid, pod)).collect();
        let of_pod = |pod: &Pod| {
            let known = before.get(&pod.pod_ref.uid).and_then(|pod| pod.containers.as_deref()).unwrap_or_default();
            let of_container =
                |now: &Counters| Some((now.name.clone(), rate(known.iter().find(|it| it.name == now.name), now)?));
            Some((pod.pod_ref.uid.clone(), pod.containers.iter().flatten().map(of_container).collect::<Option<_>>()?))
        };
        let pods = later.pods.iter().flatten().filter_map(of_pod).collect();
        Self { node: rate(Some(&earlier.node), &later.node), pods }
    }
}

/// Counts from the start if there is no earlier reading of the same run. Upstream's kubelet repeats one for a while.
fn rate(earlier: Option<&Counters>, now: &Counters) -> Option<Rate> {
    let (at, used) = (now.cpu.time?, now.cpu.usage_core_nano_seconds?);
    let reading = earlier.filter(|it| it.start_time == now.start_time);
    let reading = reading.and_then(|it| it.cpu.time.zip(it.cpu.usage_core_nano_seconds));
    let (since, used_then) =
        reading.filter(|(since, then)| *since < at && *then <= used).or(now.start_time.map(|start| (start, 0)))?;
    let window = Duration::try_from(at.duration_since(since)).ok().filter(|window| window.as_millis() > 0)?;
    let nano_cores = ((used - used_then) as f64 / window.as_secs_f64()) as u64;
    Some(Rate { at, window, nano_cores, working_set_bytes: now.memory.working_set_bytes? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(start: i64, now: i64, cpu_millis: u64) -> Counters {
        Counters {
            name: String::new(),
            start_time: Timestamp::from_second(start).ok(),
            cpu: Cpu { time: Timestamp::from_second(now).ok(), usage_core_nano_seconds: Some(cpu_millis * 1_000_000) },
            memory: Memory { working_set_bytes: Some(1 << 20) },
        }
    }

    #[test]
    fn a_rate_spans_two_readings_of_one_run() {
        #[rustfmt::skip]
        let cases = [
            ("two readings",       Some(counters(0, 90, 1000)),  counters(0, 100, 6000),   Some(("500m", 10))),
            ("the first reading",  None,                         counters(0, 100, 6000),   Some(("60m", 100))),
            ("a repeated reading", Some(counters(0, 100, 6000)), counters(0, 100, 6000),   Some(("60m", 100))),
            ("a restart",          Some(counters(0, 90, 1000)),  counters(96, 100, 2000),  Some(("500m", 4))),
            ("no time has passed", None,                         counters(100, 100, 2000), None),
        ];
        for (rule, earlier, now, expected) in cases {
            let found = rate(earlier.as_ref(), &now).map(|rate| (rate.usage(), rate.window.as_secs()));
            assert_eq!(found, expected.map(|(cpu, window)| (json!({"cpu": cpu, "memory": "1Mi"}), window)), "{rule}");
        }
    }
}
