//! Whether a pod may run here. The scheduler usually checked already, but a pod can name its node itself.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelson_client::Resource;
use keelson_rules::{QosClass, Resources, Taint, TaintEffect};

use crate::context::Context;
use crate::eviction::Pressure;
use crate::machine::OPERATING_SYSTEM;
use crate::pod::Pod;
use crate::pod::status::Waiting;
use crate::registration::NodeRecord;
use crate::resources::is_critical;
use crate::worker::Eviction;

/// Why a new pod is rejected, if it is. If it is critical, others are preempted to make room for it.
pub async fn admit(context: &Arc<Context>, pod: &Pod) -> Option<Waiting> {
    if context.shutting_down.load(Ordering::Relaxed) {
        return Some(rejection("NodeShutdown", "Pod was rejected as the node is shutting down."));
    }
    let pressure = pressure_objection(pod, &context.pressures.current());
    if let Some(why) = pressure.or_else(|| crate::security::objection(pod, &context.config.security)) {
        return Some(why);
    }
    let decide = |node: &NodeRecord| {
        let active = context.snapshots().into_iter().filter(|snapshot| snapshot.holds_resources);
        make_room(pod, node, active.map(|snapshot| snapshot.pod).collect())
    };
    let name = &context.config.name;
    let known = context.record.get().and_then(|record| record.get("", name));
    let mut decision = decide(known.as_deref().unwrap_or(&NodeRecord::unregistered(context)));
    // Rejection and preemption are final, and the scheduler may have seen a change to the Node that our cache has not.
    if !pod.is_static()
        && !decision.as_ref().is_ok_and(Vec::is_empty)
        && let Ok(fresh) = context.client.api(&Resource::NODES, "").get(name).await.and_then(|reply| reply.json())
    {
        decision = decide(&fresh);
    }
    let victims = match decision {
        Ok(victims) => victims,
        Err(why) => return Some(why),
    };
    for victim in victims {
        let (context, message) = (context.clone(), "Preempted in order to admit critical pod".to_owned());
        let eviction = Eviction { reason: "Preempting", message, grace: None, disruption: true };
        // Waiting for the grace period would hold up every other pod.
        tokio::spawn(async move { context.evict(&victim.metadata.uid, eviction).await });
    }
    None
}

fn rejection(reason: &str, why: &str) -> Waiting {
    Waiting::new(reason, format!("Pod was rejected: {why}"))
}

/// Under memory pressure alone, only a pod that requests nothing is turned away.
fn pressure_objection(pod: &Pod, conditions: &BTreeSet<Pressure>) -> Option<Waiting> {
    let taint =
        Taint { key: "node.kubernetes.io/memory-pressure".into(), value: "".into(), effect: TaintEffect::NoSchedule };
    let bears_memory_pressure = pod.needs.qos_class != QosClass::BestEffort || pod.needs.tolerates(&taint);
    if is_critical(pod) || conditions.iter().all(|it| *it == Pressure::Memory && bears_memory_pressure) {
        return None;
    }
    let names: Vec<_> = conditions.iter().map(|condition| condition.name()).collect();
    Some(rejection("Evicted", &format!("The node had condition: [{}]. ", names.join(" "))))
}

/// The pods that must go for `pod` to run, which are none unless it is critical.
fn make_room(pod: &Pod, node: &NodeRecord, active: Vec<Arc<Pod>>) -> Result<Vec<Arc<Pod>>, Waiting> {
    let beside = |others: &[Arc<Pod>]| objection(pod, node, others.iter().map(|other| &**other));
    let Some(why) = beside(&active) else { return Ok(Vec::new()) };
    if !is_critical(pod) || !why.reason.starts_with("OutOf") {
        return Err(why);
    }
    // Only resources are taken by force, so a pod whose host port is wanted stays, and is in the way.
    let yields = |other: &Arc<Pod>| {
        (!is_critical(other) || other.needs.priority < pod.needs.priority)
            && !pod.needs.ports_conflict(&other.needs.host_ports)
    };
    let (mut candidates, mut staying): (Vec<_>, Vec<_>) = active.into_iter().partition(yields);
    if let Some(why) = beside(&staying) {
        return Err(why);
    }
    // Every pod that still fits is spared: the better class first, and in a class the smaller, so that few go.
    candidates.sort_by_key(|it| (Reverse(it.needs.qos_class), it.needs.requests.memory, it.needs.requests.milli_cpu));
    let mut victims = Vec::new();
    for candidate in candidates {
        staying.push(candidate);
        if beside(&staying).is_some() {
            victims.extend(staying.pop());
        }
    }
    Ok(victims)
}

/// Says that there is too little of the resource `name`.
pub fn shortage(name: &str, requested: &Resources, used: &Resources, allocatable: &Resources) -> String {
    let [requested, used, capacity] = [requested, used, allocatable].map(|list| list.get(name));
    format!("Node didn't have enough resource: {name}, requested: {requested}, used: {used}, capacity: {capacity}")
}

/// Why `pod` cannot join the `active` ones on `node`, in upstream's terms.
pub fn objection<'a>(pod: &Pod, node: &NodeRecord, active: impl Iterator<Item = &'a Pod>) -> Option<Waiting> {
    let needs = &pod.needs;
    let (mut used, mut port_taken) = (Resources::default(), false);
    for other in active {
        used.add(&other.needs.requests);
        port_taken |= needs.ports_conflict(&other.needs.host_ports);
    }
    let allocatable = node.allocatable();
    let reject = |reason: &str, why: &str| Some(rejection(reason, why));
    if let Some(name) = needs.requests.shortfalls(&used, &allocatable).next() {
        reject(&format!("OutOf{name}"), &shortage(name, &needs.requests, &used, &allocatable))
    } else if pod.spec.os.as_ref().is_some_and(|os| os.name != OPERATING_SYSTEM) {
        reject("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS")
    } else if !needs.matches_node(&node.metadata.name, &node.metadata.labels) {
        reject("NodeAffinity", "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector")
    } else if port_taken {
        reject("NodePorts", "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports")
    } else if !pod.is_static() && needs.untolerated(&node.spec.taints, &[TaintEffect::NoExecute]).next().is_some() {
        reject("TaintToleration", "Predicate TaintToleration failed: node(s) had taints that the pod didn't tolerate")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_rejected_for_what_it_lacks() {
        let node = NodeRecord { status: json!({"allocatable": {"cpu": "2", "pods": "9"}}), ..NodeRecord::default() };
        let asking = |cpu, port| {
            let ports = json!([{"hostPort": port, "containerPort": 80, "protocol": "TCP"}]);
            json!({"containers": [{"resources": {"requests": {"cpu": cpu}}, "ports": ports}]})
        };
        let running = Pod::example(asking("1500m", 80));
        let cases = [
            (asking("500m", 81), None),
            (asking("501m", 81), Some("OutOfcpu")),
            (asking("1m", 80), Some("NodePorts")),
            (json!({"nodeSelector": {"disk": "ssd"}}), Some("NodeAffinity")),
            (json!({"os": {"name": "windows"}}), Some("PodOSNotSupported")),
        ];
        for (spec, expected) in cases {
            let found = objection(&Pod::example(spec.clone()), &node, [&running].into_iter());
            assert_eq!(found.map(|why| why.reason).as_deref(), expected, "{spec}");
        }
    }

    #[test]
    fn pressure_turns_pods_away() {
        let requesting = json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]});
        let cases = [
            (json!({}), Pressure::Memory, false),
            (json!({"tolerations": [{"operator": "Exists"}]}), Pressure::Memory, true),
            (requesting.clone(), Pressure::Memory, true),
            (requesting, Pressure::Disk, false),
            (json!({"priority": 2_000_000_000}), Pressure::Pid, true),
        ];
        for (spec, pressure, admitted) in cases {
            assert_eq!(
                pressure_objection(&Pod::example(spec.clone()), &[pressure].into()).is_none(),
                admitted,
                "{spec}"
            );
        }
    }

    #[test]
    fn a_critical_pod_preempts_as_little_as_it_can() {
        let node = NodeRecord { status: json!({"allocatable": {"cpu": "10", "pods": "9"}}), ..NodeRecord::default() };
        let asking = |cpu: &str, priority: i32| {
            Pod::example(json!({"priority": priority, "containers": [{"resources": {"requests": {"cpu": cpu}}}]}))
        };
        let critical = 2_000_000_000;
        let active = [asking("1", 0), asking("2", 0), asking("3", 0), asking("4", critical)].map(Arc::new);
        let cases = [
            ("1", 9, None),
            ("3", critical, Some(vec![3])),
            ("6", critical, Some(vec![1, 2, 3])),
            ("7", critical, None),
        ];
        for (cpu, priority, expected) in cases {
            let victims = make_room(&asking(cpu, priority), &node, active.to_vec()).ok();
            let cores =
                victims.map(|pods| pods.iter().map(|pod| pod.needs.requests.milli_cpu / 1000).collect::<Vec<_>>());
            assert_eq!(cores, expected, "{cpu} at {priority}");
        }
    }
}
