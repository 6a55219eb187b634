//! Asks nodes for their counters, and keeps the answers briefly so that readers share them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout};

use super::rates::{Rates, Summary};
use crate::proxy;
use crate::server::Shared;

/// How long an answer, or the lack of one, is reused.
const FRESH: Duration = Duration::from_secs(5);
/// An older reading would average over too long to say what is used now.
const LONGEST_WINDOW: Duration = Duration::from_secs(60);
/// The wait between two readings when there is no earlier one. Summaries give times in whole seconds upstream.
const SHORTEST_WINDOW: Duration = Duration::from_secs(1);
const NODE_DEADLINE: Duration = Duration::from_secs(5);
const NODES_AT_ONCE: usize = 256;

#[derive(Default)]
pub struct Readings(parking_lot::Mutex<HashMap<String, Slot>>);

type Slot = Arc<tokio::sync::Mutex<Option<Reading>>>;

struct Reading {
    at: Instant,
    /// `None` if the node did not answer.
    summary: Option<Summary>,
    rates: Arc<Rates>,
}

impl Readings {
    /// The rates on each of `nodes`.
    pub async fn of(&self, server: &Shared, nodes: Vec<String>) -> HashMap<String, Arc<Rates>> {
        let is_recent = |reading: &Reading| reading.at.elapsed() < LONGEST_WINDOW;
        self.0.lock().retain(|_, slot| {
            Arc::strong_count(slot) > 1 || slot.try_lock().is_ok_and(|reading| reading.as_ref().is_some_and(is_recent))
        });
        let read = |node: String| async move {
            let slot = self.0.lock().entry(node.clone()).or_default().clone();
            let rates = refresh(server, &node, &mut *slot.lock().await).await;
            (node, rates)
        };
        stream::iter(nodes).map(read).buffer_unordered(NODES_AT_ONCE).collect().await
    }
}

async fn refresh(server: &Shared, node: &str, last: &mut Option<Reading>) -> Arc<Rates> {
    if let Some(fresh) = last.as_ref().filter(|last| last.at.elapsed() < FRESH) {
        return fresh.rates.clone();
    }
    let mut earlier = last.take().and_then(|last| last.summary);
    if earlier.is_none() {
        earlier = ask(server, node).await;
        sleep(SHORTEST_WINDOW).await;
    }
    let summary = if earlier.is_some() { ask(server, node).await } else { None };
    let rates = earlier.zip(summary.as_ref()).map(|(earlier, later)| Rates::between(&earlier, later));
    last.insert(Reading { at: Instant::now(), summary, rates: Arc::new(rates.unwrap_or_default()) }).rates.clone()
}

async fn ask(server: &Shared, node: &str) -> Option<Summary> {
    let answer = async {
        let body = timeout(NODE_DEADLINE, proxy::read_kubelet(server, node, "/stats/summary?only_cpu_and_memory=true"));
        Ok::<_, Box<dyn std::error::Error + Send + Sync>>(serde_json::from_slice(&body.await??)?)
    };
    answer.await.inspect_err(|error| tracing::info!("node {node} gives no metrics: {error}")).ok()
}
