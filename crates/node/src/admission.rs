//! Whether a pod may run here. The scheduler usually checked already, but a pod can name its node itself.

use keelson_rules::{Resources, TaintEffect};
use serde::Deserialize;

use crate::machine::OPERATING_SYSTEM;
use crate::pod::Pod;
use crate::pod::status::Waiting;
use crate::registration::NodeRecord;

/// Why `pod` cannot join the `active` ones on `node`, in upstream's terms.
pub fn objection<'a>(pod: &Pod, node: &NodeRecord, active: impl Iterator<Item = &'a Pod>) -> Option<Waiting> {
    let needs = &pod.needs;
    let (mut used, mut port_taken) = (Resources::default(), false);
    for other in active {
        used.add(&other.needs.requests);
        port_taken |= needs.ports_conflict(&other.needs.host_ports);
    }
    let allocatable = Resources::deserialize(&node.status["allocatable"]).unwrap_or_default();
    let reject = |reason: &str, why: &str| Some(Waiting::new(reason, format!("Pod was rejected: {why}")));
    if let Some(name) = needs.requests.shortfalls(&used, &allocatable).next() {
        let [requested, used, capacity] = [&needs.requests, &used, &allocatable].map(|list| list.get(name));
        let figures = format!("requested: {requested}, used: {used}, capacity: {capacity}");
        reject(&format!("OutOf{name}"), &format!("Node didn't have enough resource: {name}, {figures}"))
    } else if pod.spec.os.as_ref().is_some_and(|os| os.name != OPERATING_SYSTEM) {
        reject("PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS")
    } else if !needs.matches_node(&node.metadata.name, &node.metadata.labels) {
        reject("NodeAffinity", "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector")
    } else if port_taken {
        reject("NodePorts", "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports")
    } else if needs.untolerated(&node.spec.taints, &[TaintEffect::NoExecute]).next().is_some() {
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
}
