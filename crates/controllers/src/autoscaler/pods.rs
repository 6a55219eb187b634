//! The pods of a scale target, and whether their figures can be believed.

use jiff::{SignedDuration, Timestamp};
use keelson_primitives::{JsonExt, Quantity, time};
use serde_json::Value;

/// A pod may burn CPU for this long after its start without being under load.
const WARM_UP: SignedDuration = SignedDuration::from_mins(5);
/// A pod whose readiness last changed this soon after its start has never been ready.
const FIRST_READINESS: SignedDuration = SignedDuration::from_secs(30);

/// One figure of one pod, in thousandths.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub milli: i64,
    /// When the time that it averages over began.
    pub since: Timestamp,
}

/// What a pod contributes to an average.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Measured(i64),
    Unmeasured,
    Unready,
}

/// `None` for a pod that is on its way out.
pub fn standing(pod: &Value, sample: Option<Sample>, is_cpu: bool, now: Timestamp) -> Option<Standing> {
    let phase = pod.str_at("status.phase");
    if pod.has("metadata.deletionTimestamp") || phase == "Failed" {
        return None;
    }
    Some(match sample {
        _ if phase == "Pending" => Standing::Unready,
        None => Standing::Unmeasured,
        Some(sample) if is_cpu && is_starting(pod, sample, now).unwrap_or(true) => Standing::Unready,
        Some(sample) => Standing::Measured(sample.milli),
    })
}

fn is_starting(pod: &Value, sample: Sample, now: Timestamp) -> Option<bool> {
    let (started, ready) = (time::parse(pod.str_at("status.startTime"))?, readiness(pod)?);
    let changed = time::parse(ready.str_at("lastTransitionTime")).unwrap_or_default();
    let unready = ready.str_at("status") == "False";
    Some(if now.duration_since(started) < WARM_UP {
        unready || sample.since < changed
    } else {
        unready && changed.duration_since(started) < FIRST_READINESS
    })
}

fn readiness(pod: &Value) -> Option<&Value> {
    pod.items_at("status.conditions").iter().find(|condition| condition.str_at("type") == "Ready")
}

pub fn is_ready(pod: &Value) -> bool {
    pod.str_at("status.phase") == "Running" && readiness(pod).is_some_and(|ready| ready.str_at("status") == "True")
}

/// What the pod requests of `resource`, in thousandths; or just one of its containers, if that is not empty.
pub fn request(pod: &Value, resource: &str, container: &str) -> Result<i64, String> {
    let of = |owner: &Value| Quantity::from_json(&owner.at("resources.requests")[resource]).map(Quantity::milli_value);
    if let Some(whole) = of(pod.at("spec")).filter(|_| container.is_empty()) {
        return Ok(whole);
    }
    let sidecars = pod.items_at("spec.initContainers").iter().filter(|it| it.str_at("restartPolicy") == "Always");
    let running = pod.items_at("spec.containers").iter().chain(sidecars);
    let counted = running.filter(|it| container.is_empty() || it.str_at("name") == container).map(|it| {
        of(it).ok_or_else(|| {
            format!("missing request for {resource} in container {} of Pod {}", it.str_at("name"), pod.name())
        })
    });
    let total = counted.reduce(|a, b| Ok(a?.saturating_add(b?)));
    total.unwrap_or_else(|| Err(format!("container {container} not found in Pod {}", pod.name())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::at;

    #[test]
    fn cpu_counts_only_once_a_pod_has_started() {
        use Standing::{Measured, Unready};
        #[rustfmt::skip]
        let cases = [
            ("a ready pod counts",                     "True",  10,  20,  60,  Measured(5)),
            ("not with a sample from before that",     "True",  10,  5,   60,  Unready),
            ("nor a young one that is not ready",      "False", 50,  55,  60,  Unready),
            ("an old one counts though it is unready", "False", 500, 590, 600, Measured(5)),
            ("unless it has never been ready",         "False", 1,   590, 600, Unready),
        ];
        for (rule, ready, changed, since, now, expected) in cases {
            let ready = json!({"type": "Ready", "status": ready, "lastTransitionTime": at(changed)});
            let pod = json!({"status": {"phase": "Running", "startTime": at(0), "conditions": [ready]}});
            let sample = Some(Sample { milli: 5, since: at(since) });
            assert_eq!(standing(&pod, sample, true, at(now)), Some(expected), "{rule}");
            assert_eq!(standing(&pod, sample, false, at(now)), Some(Measured(5)), "{rule}");
        }
    }

    #[test]
    fn requests_include_sidecars_and_must_all_be_there() {
        let asking =
            |name, policy| json!({"name": name, "restartPolicy": policy, "resources": {"requests": {"cpu": "1"}}});
        let spec = json!({"containers": [asking("a", "")], "initContainers": [asking("b", "Always"), asking("c", "")]});
        let pod = json!({"metadata": {"name": "p"}, "spec": spec});
        assert_eq!((request(&pod, "cpu", ""), request(&pod, "cpu", "b")), (Ok(2000), Ok(1000)));
        assert_eq!(request(&pod, "memory", "").unwrap_err(), "missing request for memory in container a of Pod p");
        assert_eq!(request(&pod, "cpu", "c").unwrap_err(), "container c not found in Pod p");
    }
}
