//! Feeds the planner from the caches, and makes its writes, many at a time.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::{Client, Patch, Resource};
use keelson_primitives::time;
use keelson_reconcile::views::{NodeView, PodView};
use keelson_reconcile::{Backoff, Caches, ObjectRef, Recorder};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::SCHEDULER_NAME;
use crate::planner::{Action, Planner};

/// Enough to fill the server's group commits, and few enough that an urgent pod soon gets its turn.
const WRITES_IN_FLIGHT: usize = 128;
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(10) };
/// While nodes keep changing, the explanations of waiting pods are rewritten at most this often.
const EXPLANATION_DELAY: Duration = Duration::from_secs(1);

enum Change {
    Node(Option<Arc<NodeView>>, Option<Arc<NodeView>>),
    Pod(Option<Arc<PodView>>, Option<Arc<PodView>>),
}

enum Deadline {
    Retry(Action),
    RefreshExplanations,
}

/// Places the pods whose `schedulerName` is `default-scheduler`, until `stop`.
pub async fn run(client: Client, caches: &Caches, stop: CancellationToken) {
    let (nodes, pods) = (caches.get::<NodeView>(), caches.get::<PodView>());
    let (node_sender, changes) = mpsc::unbounded_channel();
    let pod_sender = node_sender.clone();
    nodes.subscribe(move |old, new| _ = node_sender.send(Change::Node(old.cloned(), new.cloned())));
    pods.subscribe(move |old, new| _ = pod_sender.send(Change::Pod(old.cloned(), new.cloned())));
    let writer = Writer { recorder: Recorder::new(client.clone(), SCHEDULER_NAME, ""), client };
    stop.run_until_cancelled(async {
        // A node looks emptier than it is until every pod is known.
        nodes.synced().await;
        pods.synced().await;
        schedule(Arc::new(writer), changes).await;
    })
    .await;
}

async fn schedule(writer: Arc<Writer>, mut changes: mpsc::UnboundedReceiver<Change>) {
    let mut planner = Planner::new(fastrand::u64(..));
    let (mut writes, mut deadlines) = (JoinSet::new(), JoinSet::new());
    let mut refresh_due = false;
    loop {
        while let Ok(change) = changes.try_recv() {
            apply(&mut planner, change);
        }
        while writes.len() < WRITES_IN_FLIGHT
            && let Some(action) = planner.next_action()
        {
            writes.spawn(writer.clone().perform(action));
        }
        if planner.has_outdated_explanations() && !refresh_due {
            refresh_due = true;
            deadlines.spawn(after(EXPLANATION_DELAY, Deadline::RefreshExplanations));
        }
        tokio::select! {
            Some(change) = changes.recv() => apply(&mut planner, change),
            Some(outcome) = writes.join_next() => {
                if let Ok(Err(failed)) = outcome
                    && let Some(failures) = planner.count_failure(&failed.pod().meta.uid)
                {
                    deadlines.spawn(after(RETRY.delay(failures), Deadline::Retry(failed)));
                }
            }
            Some(Ok(deadline)) = deadlines.join_next() => match deadline {
                Deadline::Retry(failed) => planner.retry(&failed),
                Deadline::RefreshExplanations => {
                    refresh_due = false;
                    planner.refresh_explanations();
                }
            },
            else => return,
        }
    }
}

fn apply(planner: &mut Planner, change: Change) {
    match change {
        Change::Node(old, new) => planner.node_changed(old.as_ref(), new.as_ref()),
        Change::Pod(old, new) => planner.pod_changed(old.as_ref(), new.as_ref()),
    }
}

async fn after(delay: Duration, deadline: Deadline) -> Deadline {
    tokio::time::sleep(delay).await;
    deadline
}

struct Writer {
    client: Client,
    recorder: Recorder,
}

impl Writer {
    /// Gives the action back if it failed.
    async fn perform(self: Arc<Self>, action: Action) -> Result<(), Action> {
        let outcome = match &action {
            Action::Bind { pod, node } => self.bind(pod, node).await,
            Action::Explain { pod, message } => self.explain(pod, message).await,
        };
        let Err(error) = outcome else { return Ok(()) };
        let pod = action.pod();
        tracing::debug!(pod = %pod.meta.key(), %error, "a scheduling write failed");
        if matches!(action, Action::Bind { .. }) && !error.is_not_found() && !error.is_conflict() {
            self.recorder.warning(ObjectRef::of(pod), "FailedScheduling", format!("Binding rejected: {error}"));
        }
        Err(action)
    }

    async fn bind(&self, pod: &PodView, node: &str) -> keelson_client::Result<()> {
        let meta = &pod.meta;
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": meta.name, "namespace": meta.namespace, "uid": meta.uid},
            "target": {"kind": "Node", "name": node},
        });
        self.client.api(&Resource::PODS, &meta.namespace).subresource("binding").post(&meta.name, &binding).await?;
        self.recorder.normal(
            ObjectRef::of(pod),
            "Scheduled",
            format!("Successfully assigned {} to {node}", meta.key()),
        );
        Ok(())
    }

    async fn explain(&self, pod: &PodView, message: &str) -> keelson_client::Result<()> {
        let meta = &pod.meta;
        let mut condition =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
        condition["observedGeneration"] = meta.generation.into();
        if pod.unscheduled.is_none() {
            condition["lastTransitionTime"] = time::now().into();
        }
        // The version keeps a late explanation from landing on a pod that has since been bound.
        let metadata = json!({"resourceVersion": meta.resource_version.to_string()});
        let patch = json!({"metadata": metadata, "status": {"conditions": [condition]}});
        let status = self.client.api(&Resource::PODS, &meta.namespace).subresource("status");
        status.patch(&meta.name, Patch::Strategic, &patch).await?;
        self.recorder.warning(ObjectRef::of(pod), "FailedScheduling", message);
        Ok(())
    }
}
