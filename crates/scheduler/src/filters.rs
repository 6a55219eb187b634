//! The rules that keep a pod off a node. Tools match on these messages, so they are upstream's.

use std::borrow::Cow;
use std::collections::HashMap;

use keelson_rules::{Constraint, PodNeeds, Taint, TaintEffect};

use crate::node::Node;

/// Returns whether the node passes. One that fails adds its reasons to the list, if there is a list.
type Filter = fn(&PodNeeds, Node, &mut Reasons) -> bool;

/// A node is reported under the first filter that it fails.
const FILTERS: [Filter; 5] = [not_cordoned, taints_tolerated, selected, ports_free, resources_fit];

/// How many nodes fail for each reason. Only gathered once a pod is known to fit nowhere.
struct Reasons(Option<HashMap<Cow<'static, str>, usize>>);

impl Reasons {
    fn add(&mut self, reason: impl FnOnce() -> Cow<'static, str>) {
        if let Some(counts) = &mut self.0 {
            *counts.entry(reason()).or_default() += 1;
        }
    }

    fn require(&mut self, passed: bool, otherwise: &'static str) -> bool {
        if !passed {
            self.add(|| otherwise.into());
        }
        passed
    }
}

/// Whether the pod may go to the node.
pub fn fits(pod: &PodNeeds, node: Node) -> bool {
    pod.constraints.is_empty() && passes(pod, node, &mut Reasons(None))
}

/// Says why the pod fits none of the nodes.
pub fn explain<'a>(pod: &PodNeeds, nodes: impl Iterator<Item = Node<'a>>) -> String {
    let mut reasons = Reasons(Some(HashMap::new()));
    let total = nodes.filter(|node| !pod.constraints.is_empty() || !passes(pod, *node, &mut reasons)).count();
    if !pod.constraints.is_empty() {
        let names: Vec<_> = pod.constraints.iter().copied().map(describe).collect();
        return format!("0/{total} nodes are available: this scheduler does not support {} yet.", names.join(" or "));
    }
    if total == 0 {
        return "no nodes available to schedule pods".into();
    }
    let mut counts: Vec<_> = reasons.0.iter().flatten().map(|(reason, count)| format!("{count} {reason}")).collect();
    counts.sort();
    format!("0/{total} nodes are available: {}.", counts.join(", "))
}

fn passes(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    FILTERS.iter().all(|filter| filter(pod, node, reasons))
}

/// Names a constraint that no filter checks. Placing its pod anyway would break a promise, so the pod waits.
fn describe(constraint: Constraint) -> &'static str {
    match constraint {
        Constraint::PodAffinity => "required pod affinity",
        Constraint::PodAntiAffinity => "required pod anti-affinity",
        Constraint::TopologySpread => "topology spread constraints with DoNotSchedule",
        Constraint::VolumeClaim => "persistent volume claims",
        Constraint::ResourceClaim => "resource claims",
        Constraint::SchedulingGroup => "scheduling groups",
    }
}

fn not_cordoned(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    let cordon =
        || Taint { key: "node.kubernetes.io/unschedulable".into(), value: "".into(), effect: TaintEffect::NoSchedule };
    reasons.require(!node.view.spec.unschedulable || pod.tolerates(&cordon()), "node(s) were unschedulable")
}

fn taints_tolerated(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    let mut repelling = pod.untolerated(&node.view.spec.taints, &[TaintEffect::NoSchedule, TaintEffect::NoExecute]);
    reasons.require(repelling.next().is_none(), "node(s) had untolerated taint(s)")
}

fn selected(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    let meta = &node.view.meta;
    reasons.require(pod.matches_node(&meta.name, &meta.labels), "node(s) didn't match Pod's node affinity/selector")
}

fn ports_free(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    reasons
        .require(!pod.ports_conflict(&node.usage.ports), "node(s) didn't have free ports for the requested pod ports")
}

fn resources_fit(pod: &PodNeeds, node: Node, reasons: &mut Reasons) -> bool {
    let mut fits = true;
    for resource in pod.requests.shortfalls(&node.usage.requested, &node.view.status.allocatable) {
        reasons.add(|| {
            if resource == "pods" { "Too many pods".into() } else { format!("Insufficient {resource}").into() }
        });
        fits = false;
    }
    fits
}
