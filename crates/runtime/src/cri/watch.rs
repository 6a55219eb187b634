//! Notices that containers and sandboxes have ended, and rotates logs.
//!
//! The runtime's lists are the truth. Its event stream, where it has one, only says when to read them, because a
//! stream loses events while the runtime restarts, and some runtimes share one stream among all their clients.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use keelson_plugins::{Code, Status, cri};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use super::{Node, status};
use crate::api::{ContainerId, ContainerState, ContainerStatus, Event, Exit, SandboxId, SandboxStatus};
use crate::error::{Context, Error, Result};
use crate::files::blocking;
use crate::shim::rotation::{LogRotation, set_aside};

const RELIST_PERIOD: Duration = Duration::from_secs(1);
const RELIST_PERIOD_WITH_EVENTS: Duration = Duration::from_secs(10);
/// Keeps a burst of events from costing a list each.
const PAUSE_BETWEEN_LISTS: Duration = Duration::from_millis(20);
/// A runtime without events may be upgraded to one that has them.
const RESUBSCRIBE_PERIOD: Duration = Duration::from_mins(5);
const LOG_CHECK_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watch {
    state: Mutex<State>,
    due: Notify,
    has_events: AtomicBool,
}

#[derive(Default)]
struct State {
    /// What the caller has been told is alive, and so must be told the end of.
    sandboxes: HashMap<SandboxId, SandboxStatus>,
    containers: HashMap<ContainerId, ContainerStatus>,
    /// Some runtimes leave such a container `Created`.
    failed_starts: HashMap<ContainerId, Exit>,
    subscribers: Vec<mpsc::UnboundedSender<Event>>,
}

impl State {
    fn publish(&mut self, event: &Event) {
        self.subscribers.retain(|subscriber| subscriber.send(event.clone()).is_ok());
    }
}

impl Watch {
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<Event> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.state.lock().subscribers.push(sender);
        receiver
    }

    pub fn wake(&self) {
        self.due.notify_one();
    }

    pub fn note_sandbox(&self, sandbox: &SandboxStatus) {
        if sandbox.ready && self.state.lock().sandboxes.insert(sandbox.id.clone(), sandbox.clone()).is_none() {
            self.wake();
        }
    }

    /// Follows a container that is alive, and announces one that was followed and has exited.
    pub fn note_container(&self, container: &ContainerStatus) {
        let mut state = self.state.lock();
        if !matches!(container.state, ContainerState::Exited(_)) {
            if state.containers.insert(container.id.clone(), container.clone()).is_none() {
                self.wake();
            }
        } else if state.containers.remove(&container.id).is_some() {
            state.publish(&Event::ContainerExited(Box::new(container.clone())));
        }
    }

    pub fn forget_sandbox(&self, id: &str) {
        self.state.lock().sandboxes.remove(id);
    }

    pub fn forget_containers(&self, is_meant: impl Fn(&ContainerStatus) -> bool) {
        self.state.lock().containers.retain(|_, container| !is_meant(container));
    }

    pub fn note_failed_start(&self, id: &str, message: String) {
        let exit = Exit { code: 128, reason: "StartError".into(), message, finished_at: Timestamp::now() };
        self.state.lock().failed_starts.insert(id.into(), exit);
        self.wake();
    }

    pub fn failed_start(&self, id: &str) -> Option<Exit> {
        self.state.lock().failed_starts.get(id).cloned()
    }

    pub fn forget_failed_start(&self, id: &str) {
        self.state.lock().failed_starts.remove(id);
    }

    /// The ready sandboxes, and the containers that have not exited.
    pub fn alive(&self) -> (Vec<SandboxStatus>, Vec<ContainerStatus>) {
        let state = self.state.lock();
        (state.sandboxes.values().cloned().collect(), state.containers.values().cloned().collect())
    }
}

impl Node {
    pub async fn keep_watch(&self, rotation: LogRotation) {
        tokio::join!(self.listen(), self.keep_relisting(), self.keep_rotating(rotation));
    }

    async fn listen(&self) {
        loop {
            let ended: Result<(), Status> = async {
                let mut events = self.client.channel.subscribe(cri::GET_CONTAINER_EVENTS, ()).await?;
                while events.message().await?.is_some() {
                    self.watch.has_events.store(true, Ordering::Relaxed);
                    self.watch.wake();
                }
                Ok(())
            }
            .await;
            if self.watch.has_events.swap(false, Ordering::Relaxed) {
                self.watch.wake();
            }
            let is_passing = ended.is_err_and(|status| status.code() != Code::Unimplemented);
            sleep(if is_passing { RELIST_PERIOD } else { RESUBSCRIBE_PERIOD }).await;
        }
    }

    async fn keep_relisting(&self) {
        loop {
            let outcome = self.relist().await.inspect_err(|error| tracing::debug!("cannot list containers: {error}"));
            sleep(PAUSE_BETWEEN_LISTS).await;
            let is_empty = {
                let state = self.watch.state.lock();
                state.sandboxes.is_empty() && state.containers.is_empty()
            };
            let can_rest = outcome.is_ok() && self.watch.has_events.load(Ordering::Relaxed);
            let period = if can_rest { RELIST_PERIOD_WITH_EVENTS } else { RELIST_PERIOD };
            match is_empty {
                true => self.watch.due.notified().await,
                false => drop(timeout(period, self.watch.due.notified()).await),
            }
        }
    }

    async fn relist(&self) -> Result<()> {
        // Taken before the lists, so that what is missing from them has really gone.
        let (sandboxes, containers): (Vec<_>, Vec<_>) = {
            let state = self.watch.state.lock();
            (state.sandboxes.keys().cloned().collect(), state.containers.keys().cloned().collect())
        };
        let listed = self.list_sandboxes(None).await?;
        let ready: HashMap<_, _> =
            listed.iter().map(|it| (&it.id, it.state() == cri::PodSandboxState::Ready)).collect();
        // One pod's trouble must not hide news of the others.
        let (mut outcome, mut lost) = (Ok(()), Vec::new());
        for id in sandboxes.iter().filter(|id| ready.get(id) != Some(&true)) {
            if self.watch.state.lock().sandboxes.contains_key(id) {
                // Containers with PID namespaces of their own outlive their sandbox's process.
                outcome = outcome.and(self.halt_sandbox(id).await.map(|()| lost.push(id)));
            }
        }
        let listed = self.list_containers(None).await?;
        let states: HashMap<_, _> = listed.iter().map(|it| (&it.id, it.state())).collect();
        for id in &containers {
            match states.get(id) {
                Some(cri::ContainerState::Running) => {}
                Some(cri::ContainerState::Created) if self.watch.failed_start(id).is_none() => {}
                None => self.report_removed(id),
                Some(_) => match self.container(id).await {
                    Err(Error::NotFound(_)) => self.report_removed(id),
                    result => outcome = outcome.and(result.map(drop)),
                },
            }
        }
        let mut state = self.watch.state.lock();
        for id in lost {
            if let Some(sandbox) = state.sandboxes.remove(id) {
                state.publish(&Event::SandboxLost(Box::new(SandboxStatus { ready: false, ..sandbox })));
            }
        }
        outcome
    }

    fn report_removed(&self, id: &str) {
        let last_seen = self.watch.state.lock().containers.get(id).cloned();
        if let Some(container) = last_seen {
            let state = status::lost("the container was removed from the runtime");
            self.watch.note_container(&ContainerStatus { state, ..container });
        }
    }

    async fn keep_rotating(&self, rotation: LogRotation) {
        loop {
            sleep(LOG_CHECK_PERIOD).await;
            for container in self.watch.alive().1.iter().filter(|it| it.state == ContainerState::Running) {
                if let Err(error) = self.rotate(container, &rotation).await {
                    tracing::debug!("cannot rotate {}: {error}", container.log_path.display());
                }
            }
        }
    }

    async fn rotate(&self, container: &ContainerStatus, rotation: &LogRotation) -> Result<()> {
        let (path, max_bytes, max_files) = (container.log_path.clone(), rotation.max_bytes, rotation.max_files);
        let reopen = || self.client.call_on(cri::REOPEN_CONTAINER_LOG, "container", &container.id);
        match fs::metadata(&path) {
            Ok(file) if file.len() < max_bytes => return Ok(()),
            Ok(_) => {}
            // It was deleted, or the node stopped halfway through a rotation.
            Err(_) => return reopen().await,
        }
        let aside = blocking(move || set_aside(&path, max_files).context("cannot rename it")).await?;
        // The runtime still writes to the old file if it has not opened a new one.
        reopen().await.inspect_err(|_| {
            if !container.log_path.exists() {
                let _ = fs::rename(aside, &container.log_path);
            }
        })
    }
}
