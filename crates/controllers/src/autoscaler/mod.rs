//! The horizontal pod autoscaler: sizes anything that has a `scale` subresource to its metrics.

mod pace;
mod pods;
mod proposal;
mod replicas;
mod review;
mod sources;
mod view;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use futures_util::future::BoxFuture;
use keelson_client::{Client, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, Recorder, View, WorkQueue, drive};
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::pace::History;
use self::view::Autoscaler;
use crate::Context;
use crate::writes::unless_gone;

/// Metrics cannot be watched, so each autoscaler reads them this often.
const PERIOD: Duration = Duration::from_secs(15);

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (client, recorder) = context.identity("horizontal-pod-autoscaler", "horizontal-pod-autoscaler");
    let (autoscalers, queue) = (context.caches.get::<Autoscaler>(), WorkQueue::default());
    let memories = Memories::default();
    let (changed, known) = (queue.clone(), memories.clone());
    autoscalers.subscribe(move |old, new| {
        let successor = new.filter(|new| old.is_some_and(|old| old.metadata.uid == new.metadata.uid));
        if let Some(gone) = old.filter(|_| successor.is_none()) {
            known.lock().remove(&gone.metadata.uid);
        }
        if let Some(new) = new.filter(|_| old.zip(successor).is_none_or(|(old, new)| old.spec != new.spec)) {
            changed.add(new.metadata.key());
        }
    });
    Box::pin(drive(Autoscalers { client, recorder, autoscalers, memories }, queue, context.stop.clone()))
}

/// By the autoscaler's uid.
type Memories = Arc<Mutex<HashMap<CompactString, Memory>>>;

/// What is kept of an autoscaler between passes.
struct Memory {
    history: History,
    /// The labels of its target's pods, to find autoscalers that share them.
    selector: Option<keelson_primitives::Selector>,
}

struct Autoscalers {
    client: Client,
    recorder: Recorder,
    autoscalers: Cache<Autoscaler>,
    memories: Memories,
}

impl Controller for Autoscalers {
    type Key = Key;
    const NAME: &'static str = "the horizontal pod autoscaler";
    const QUEUE: &'static str = "horizontalpodautoscaler";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.autoscalers]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(autoscaler) = self.autoscalers.get(&key.namespace, &key.name) else { return Ok(()) };
        pass.again_after(PERIOD);
        let status = review::run(self, &autoscaler).await;
        if status == autoscaler.status {
            return Ok(());
        }
        // The role allows no patch, and a replacement must carry the metadata that the view leaves out.
        let api = self.client.api(&Autoscaler::RESOURCE, &key.namespace);
        let Some(reply) = unless_gone(api.get(&key.name).await)? else { return Ok(()) };
        let mut object: Value = reply.json()?;
        object.set_at("status", json!(status));
        pass.wrote(&self.autoscalers, &api.subresource("status").replace(&key.name, &object).await?)?;
        Ok(())
    }
}
