//! The node IPAM controller: gives each Node a part of the pod range, as `spec.podCIDR`.

mod blocks;

use std::sync::Arc;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_reconcile::{Cache, Controller, MetaCache, ObjectRef, Pass, Recorder, WorkQueue, drive};
use parking_lot::Mutex;
use serde_json::json;

use self::blocks::{Blocks, Offer};
use crate::Context;
use crate::node_lifecycle::NodeState;
use crate::writes::unless_gone;

struct PodRanges {
    client: Client,
    recorder: Recorder,
    nodes: Cache<NodeState>,
    blocks: Arc<Mutex<Blocks>>,
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let Some(range) = context.config.pod_range else { return Box::pin(async {}) };
    let (client, recorder) = context.identity("node-controller", "cidrAllocator");
    let (nodes, queue) = (context.caches.get::<NodeState>(), WorkQueue::default());
    let blocks = Arc::new(Mutex::new(Blocks::new(range)));
    let (observed, changed, own_node) = (blocks.clone(), queue.clone(), context.config.own_node.clone());
    nodes.subscribe(move |old, new| {
        let [before, after] = [old, new].map(|node| node.map(|node| &node.spec.pod_ranges[..]));
        let Some(name) = old.or(new).filter(|_| before != after).map(|node| &node.meta.name) else { return };
        let mut blocks = observed.lock();
        blocks.observe(name, after);
        blocks.hopeful().for_each(|name| changed.add(name.clone()));
        if after.is_some_and(<[_]>::is_empty) && own_node.as_deref() != Some(name) {
            changed.add(name.clone());
        }
    });
    Box::pin(drive(PodRanges { client, recorder, nodes, blocks }, queue, context.stop.clone()))
}

impl Controller for PodRanges {
    type Key = CompactString;
    const NAME: &'static str = "the pod range allocator";
    const QUEUE: &'static str = "cidrallocator_node";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.nodes]
    }

    async fn reconcile(&self, name: &CompactString, pass: &mut Pass) -> Result<()> {
        let Some(node) = self.nodes.get("", name) else { return Ok(()) };
        let report = |reason: &str| {
            self.recorder.normal(ObjectRef::of(&*node), reason, format!("Node {name} status is now: {reason}"));
        };
        let offer = self.blocks.lock().offer(name);
        let range = match offer {
            Offer::Range(range) => range.to_string(),
            Offer::Exhausted => {
                report("CIDRNotAvailable");
                return Ok(());
            }
            Offer::Nothing => return Ok(()),
        };
        let patch = json!({"metadata": {"uid": node.meta.uid}, "spec": {"podCIDR": range, "podCIDRs": [range]}});
        let patched = unless_gone(self.client.api(&Resource::NODES, "").patch(name, Patch::Merge, &patch).await);
        let reply = patched.inspect_err(|_| report("CIDRAssignmentFailed"))?;
        reply.map_or(Ok(()), |reply| pass.wrote(&self.nodes, &reply).map(drop))
    }
}
