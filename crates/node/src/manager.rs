//! Gives each of the node's pods a worker, and passes on what the API and the runtime say about it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use keelson_client::Resource;
use keelson_reconcile::Cache;
use keelson_runtime::Event;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::context::Context;
use crate::launch::sandbox;
use crate::pod::Pod;
use crate::pod::status::Waiting;
use crate::registration::NodeRecord;
use crate::worker::{self, Inheritance, Message, SHORTEST_GRACE};
use crate::{admission, layout};

pub async fn run(context: &Arc<Context>, record: &Cache<NodeRecord>) {
    let mut events = context.runtime.events();
    let pods = context.watch::<Pod>(format!("spec.nodeName={}", context.config.name));
    context.services();
    let mut inherited = inherit(context).await;
    pods.synced().await;

    // Pods that ran before keep their place, and the rest are admitted in the order of their creation.
    let mut tasks = JoinSet::new();
    let (sender, mut changes) = mpsc::unbounded_channel();
    pods.subscribe(move |old, new| drop(sender.send((old.cloned(), new.cloned()))));
    let mut first: Vec<_> = std::iter::from_fn(|| changes.try_recv().ok()).collect();
    let existing = first.iter().take_while(|(old, _)| old.is_none()).count();
    first[..existing]
        .sort_by_key(|(_, new)| new.as_ref().map(|pod| (pod.status.start_time.is_none(), pod.metadata.created)));
    for change in first {
        apply(context, record, change, &mut inherited, &mut tasks).await;
    }
    for (uid, remains) in inherited.drain() {
        tasks.spawn(sweep(context.clone(), uid, remains));
    }

    loop {
        tokio::select! {
            Some(change) = changes.recv() => apply(context, record, change, &mut inherited, &mut tasks).await,
            Some(event) = events.recv() => match event {
                Event::ContainerExited(status) => tell(context, &status.pod_uid.clone(), Message::Exited(status)),
                Event::SandboxLost(lost) => tell(context, &lost.metadata.uid, Message::SandboxLost(lost.id)),
            },
            Some(ended) = tasks.join_next() => if let Err(error) = ended {
                tracing::error!("a pod's worker failed: {error}");
            },
            else => return,
        }
    }
}

/// What earlier runs of the node left behind, by pod uid.
async fn inherit(context: &Context) -> HashMap<String, Inheritance> {
    let (sandboxes, containers) = loop {
        match tokio::try_join!(context.runtime.sandboxes(), context.runtime.containers(None)) {
            Ok(listed) => break listed,
            Err(error) => tracing::warn!("cannot list the runtime's containers, still trying: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    };
    let uids = layout::pod_uids(&context.pods_dir).into_iter().chain(context.network.attached());
    let mut inherited: HashMap<_, _> = uids.map(|uid| (uid, Inheritance::default())).collect();
    for sandbox in sandboxes {
        inherited.entry(sandbox.metadata.uid.clone()).or_default().sandboxes.push(sandbox);
    }
    for container in containers {
        inherited.entry(container.pod_uid.clone()).or_default().containers.push(container);
    }
    inherited
}

/// Stops and removes a pod that was deleted while the node was down.
async fn sweep(context: Arc<Context>, uid: String, remains: Inheritance) {
    // Removing the sandbox kills whatever this fails to stop.
    join_all(remains.containers.iter().map(|container| context.runtime.stop_container(&container.id, SHORTEST_GRACE)))
        .await;
    let sandboxes: Vec<_> = remains.sandboxes.into_iter().map(|sandbox| sandbox.id).collect();
    sandbox::discard(&context, &uid, &sandboxes).await;
}

async fn apply(
    context: &Arc<Context>,
    record: &Cache<NodeRecord>,
    (old, new): (Option<Arc<Pod>>, Option<Arc<Pod>>),
    inherited: &mut HashMap<String, Inheritance>,
    tasks: &mut JoinSet<()>,
) {
    if let Some(old) = old.filter(|old| new.as_ref().is_none_or(|new| new.metadata.uid != old.metadata.uid))
        && let Some(worker) = context.workers.lock().remove(&*old.metadata.uid)
    {
        worker.tell(Message::Gone);
    }
    let Some(pod) = new else { return };
    let uid = pod.metadata.uid.to_string();
    if context.workers.lock().contains_key(&uid) {
        return tell(context, &uid, Message::Changed(pod));
    }
    let inheritance = inherited.remove(&uid);
    let is_new = inheritance.is_none() && pod.status.start_time.is_none() && !pod.status.phase.is_terminal();
    let rejection = if is_new && !pod.is_deleted() { admit(context, record, &pod).await } else { None };
    let (handle, work) = worker::start(context.clone(), pod, inheritance.unwrap_or_default(), rejection);
    context.workers.lock().insert(uid, handle);
    tasks.spawn(work);
}

async fn admit(context: &Context, record: &Cache<NodeRecord>, pod: &Pod) -> Option<Waiting> {
    let check = |node: &NodeRecord| {
        let snapshots: Vec<_> =
            context.workers.lock().values().map(|worker| worker.snapshot.borrow().clone()).collect();
        admission::objection(pod, node, snapshots.iter().filter(|it| it.holds_resources).map(|it| &*it.pod))
    };
    let objection = check(&*record.get("", &context.config.name)?)?;
    // A rejection is final, and the scheduler may have seen a change to the Node that our cache has not.
    let fresh = context.client.api(&Resource::NODES, "").get(&context.config.name).await;
    fresh.and_then(|reply| reply.json()).map_or(Some(objection), |node| check(&node))
}

fn tell(context: &Context, uid: &str, message: Message) {
    if let Some(worker) = context.workers.lock().get(uid) {
        worker.tell(message);
    }
}
