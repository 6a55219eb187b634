//! The part of the node lifecycle that keeps a Node's `NoSchedule` taints in step with its conditions.

use futures_util::future::BoxFuture;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_reconcile::views::NodeView;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, WorkQueue, drive};
use keelson_rules::{Taint, TaintEffect};
use serde_json::{Value, json};

use crate::Context;
use crate::writes::unless_gone;

/// Whether a node should have a taint.
type Cause = fn(&NodeView) -> bool;

const TAINTS: [(&str, Cause); 7] = [
    ("node.kubernetes.io/not-ready", |node| node.condition("Ready") == Some("False")),
    ("node.kubernetes.io/unreachable", |node| node.condition("Ready") == Some("Unknown")),
    ("node.kubernetes.io/memory-pressure", |node| node.condition("MemoryPressure") == Some("True")),
    ("node.kubernetes.io/disk-pressure", |node| node.condition("DiskPressure") == Some("True")),
    ("node.kubernetes.io/pid-pressure", |node| node.condition("PIDPressure") == Some("True")),
    ("node.kubernetes.io/network-unavailable", |node| node.condition("NetworkUnavailable") == Some("True")),
    ("node.kubernetes.io/unschedulable", |node| node.spec.unschedulable),
];

#[derive(Debug, Default, PartialEq)]
struct Plan {
    /// Positions in `spec.taints`, the last first.
    remove: Vec<usize>,
    add: Vec<&'static str>,
}

fn plan(node: &NodeView) -> Option<Plan> {
    let is = |taint: &Taint, key| taint.key == key && taint.effect == TaintEffect::NoSchedule;
    let is_stale = |taint: &Taint| TAINTS.iter().any(|&(key, cause)| is(taint, key) && !cause(node));
    let taints = &node.spec.taints;
    let missing = TAINTS.iter().filter(|&&(key, cause)| cause(node) && !taints.iter().any(|taint| is(taint, key)));
    let plan = Plan {
        remove: (0..taints.len()).rev().filter(|&i| is_stale(&taints[i])).collect(),
        add: missing.map(|(key, _)| *key).collect(),
    };
    (plan != Plan::default()).then_some(plan)
}

/// A JSON patch, which leaves other taints as they are, and conflicts if the node has changed.
fn patch(node: &NodeView, plan: &Plan) -> Vec<Value> {
    let version = node.meta.resource_version.to_string();
    let mut steps = vec![json!({"op": "replace", "path": "/metadata/resourceVersion", "value": version})];
    if node.spec.taints.is_empty() {
        steps.push(json!({"op": "add", "path": "/spec/taints", "value": []}));
    }
    steps.extend(plan.remove.iter().map(|i| json!({"op": "remove", "path": format!("/spec/taints/{i}")})));
    let added = plan.add.iter().map(|key| json!({"key": key, "effect": "NoSchedule"}));
    steps.extend(added.map(|taint| json!({"op": "add", "path": "/spec/taints/-", "value": taint})));
    steps
}

struct NodeTainter {
    client: Client,
    nodes: Cache<NodeView>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (nodes, queue) = (context.caches.get::<NodeView>(), WorkQueue::default());
    let changed = queue.clone();
    nodes.subscribe(move |_, new| {
        new.iter().filter(|node| plan(node).is_some()).for_each(|node| changed.add(node.meta.key()));
    });
    Box::pin(drive(NodeTainter { client: context.client("node-controller"), nodes }, queue, context.stop.clone()))
}

impl Controller for NodeTainter {
    type Key = Key;
    const NAME: &'static str = "the node lifecycle controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.nodes]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(steps) = self.nodes.get("", &key.name).and_then(|node| Some(patch(&node, &plan(&node)?))) else {
            return Ok(());
        };
        let reply = unless_gone(self.client.api(&Resource::NODES, "").patch(&key.name, Patch::Json, &steps).await)?;
        reply.map_or(Ok(()), |reply| pass.wrote(&self.nodes, &reply).map(drop))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taints_follow_conditions() {
        let [not_ready, unreachable, _, disk, _, _, cordoned] = TAINTS.map(|(key, _)| key);
        let taint = |key, effect| json!({"key": key, "effect": effect});
        let new = json!({"taints": [taint("own", "NoSchedule"), taint(not_ready, "NoSchedule")]});
        let evicting = json!({"taints": [taint(not_ready, "NoExecute")]});
        #[rustfmt::skip]
        let cases = [
            ("a ready node opens",     new.clone(), ("Ready", "True"),        vec![1], vec![]),
            ("an unready one is shut", new.clone(), ("Ready", "False"),       vec![],  vec![]),
            ("a silent one changes",   new,         ("Ready", "Unknown"),     vec![1], vec![unreachable]),
            ("pressure",               json!({}),   ("DiskPressure", "True"), vec![],  vec![disk]),
            ("other effects stay",     evicting,    ("Ready", "True"),        vec![],  vec![]),
            ("cordon", json!({"unschedulable": true}), ("Ready", "True"),     vec![],  vec![cordoned]),
        ];
        for (rule, spec, (kind, status), remove, add) in cases {
            let node = json!({"spec": spec, "status": {"conditions": [{"type": kind, "status": status}]}});
            let node = serde_json::from_str(&node.to_string()).unwrap();
            assert_eq!(plan(&node).unwrap_or_default(), Plan { remove, add }, "{rule}");
        }
    }
}
