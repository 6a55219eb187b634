//! Carries out the planner's actions, and takes their results back into the pod's state.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelson_reconcile::Backoff;
use keelson_runtime::{ContainerStatus, Error};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::publisher::Written;
use super::resize::Resized;
use super::{Message, SHORTEST_GRACE, Supervisor, Worker};
use crate::launch::{Launch, sandbox};
use crate::lifecycle::plan::{self, Action, after};
use crate::lifecycle::state::{BackOff, Memo, Operation, Resize, Sandbox, Setback, runtime_id};
use crate::pod::status::{Terminated, Waiting};
use crate::probe::Target;

/// For failures that cost nobody else anything to try again, unlike a pull.
pub const RETRY: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(15) };

/// How an operation ended.
pub enum Done {
    Sandbox(Result<(String, Vec<IpAddr>), String>),
    Started { index: usize, image: String, result: Result<Option<ContainerStatus>, Waiting> },
    Resized(Resized),
    Warned { index: usize, kill_at: Timestamp },
    Stopped { index: usize, id: String, result: Result<ContainerStatus, Error> },
    Pruned,
    Released,
    Published(Written),
}

impl Worker {
    pub(super) fn begin(&mut self, action: Action) {
        match action {
            Action::CreateSandbox => {
                self.state.sandbox = Sandbox::Creating;
                self.state.resize = Resize::default();
                (self.sized_for, self.state.pod_resources) = (self.pod.clone(), self.pod.spec.resources.clone());
                let (context, pod, old) = (self.context.clone(), self.pod.clone(), self.sandboxes.clone());
                self.operations.spawn(async move { Done::Sandbox(sandbox::create(&context, &pod, &old).await) });
            }
            Action::Start { index, crashes } => self.start(index, crashes),
            Action::Stop { index, kill_at, why } => self.stop(index, kill_at, why),
            Action::Warn { index, kill_at } => {
                self.state.slots[index].operation = Some(Operation::Stopping { kill_at });
                let hook = self.pre_stop(index, kill_at);
                self.operations.spawn(async move {
                    hook.await;
                    Done::Warned { index, kill_at }
                });
            }
            Action::Resize => self.resize(),
            Action::End { kill_at, failure } => {
                self.state.kill_at = Some(kill_at);
                self.ending.cancel();
                if let Some(why) = failure {
                    self.context.recorder.normal(self.pod.reference(), &why.reason, &*why.message);
                    self.state.failure = Some(why);
                }
            }
            Action::Release => self.release(),
        }
    }

    fn start(&mut self, index: usize, crashes: u32) {
        let Sandbox::Ready(sandbox) = &self.state.sandbox else { return };
        let (spec, round) = (self.pod.container(index), plan::round(&self.pod, &self.state));
        let target = self.pod.find(&spec.target_container_name).and_then(|(at, _)| self.state.slots[at].running());
        let pid_target = target.map(|run| run.runtime_id().to_owned());
        let slot = &mut self.state.slots[index];
        slot.operation = Some(Operation::Starting);
        let launch = Launch {
            context: self.context.clone(),
            pod: self.pod.clone(),
            index,
            sandbox: sandbox.clone(),
            addresses: self.state.addresses.clone(),
            attempt: slot.current.as_ref().map_or(0, |instance| instance.attempt + 1),
            memo: Memo {
                image: spec.image.clone(),
                resources: spec.resources.clone(),
                crashes,
                round,
                ..Memo::default()
            },
            pid_target,
        };
        let (image, ending) = (spec.image.clone(), self.ending.clone());
        self.operations.spawn(async move { Done::Started { index, image, result: launch.run(ending).await } });
    }

    fn stop(&mut self, index: usize, kill_at: Timestamp, why: String) {
        let Some(target) = self.target(index) else { return };
        let outdated = plan::members(&self.pod, &self.state).nth(index).and_then(|member| member.outdated());
        if self.state.slots[index].operation.replace(Operation::Stopping { kill_at }).is_none() {
            self.context.recorder.normal(self.pod.container_reference(index), "Killing", why);
        }
        if let Some(instance) = &mut self.state.slots[index].current {
            instance.superseded = outdated.is_some();
        }
        let hook = self.pre_stop(index, kill_at);
        self.operations.spawn(async move {
            hook.await;
            let runtime = &target.context.runtime;
            if let Err(error) = runtime.stop_container(&target.id, time_until(kill_at).max(SHORTEST_GRACE)).await {
                target.context.recorder.warning(
                    target.pod.reference(),
                    "FailedKillPod",
                    format!("error killing pod: {error}"),
                );
                sleep(SHORTEST_GRACE).await;
            }
            let result = runtime.container(&target.id).await;
            Done::Stopped { index, id: target.id, result }
        });
    }

    /// Runs a container's pre-stop hook if that has not had its turn, until `kill_at` or the container's exit.
    fn pre_stop(&mut self, index: usize, kill_at: Timestamp) -> impl Future<Output = ()> + use<> {
        let run = self.state.slots[index].current.as_mut();
        let first = run.is_some_and(|run| !std::mem::replace(&mut run.warned, true));
        let exited = self.supervisors.get(&index).map(|supervisor| supervisor.exited.token().clone());
        let due = self.target(index).zip(exited).filter(|_| first);
        async move {
            let Some((target, exited)) = due.filter(|_| !time_until(kill_at).is_zero()) else { return };
            let hook = target.hook(&target.pod.container(index).lifecycle.pre_stop, "PreStop");
            // The container is stopped whatever becomes of its hook.
            exited.run_until_cancelled(timeout(time_until(kill_at), hook)).await;
        }
    }

    fn release(&mut self) {
        self.state.sandbox = Sandbox::Releasing;
        let (context, pod, sandboxes) = (self.context.clone(), self.pod.clone(), self.sandboxes.clone());
        let keeper = self.volume_keeper.take();
        self.operations.spawn(async move {
            if let Some((stop, keeper)) = keeper {
                stop.cancel();
                let _ = keeper.await;
            }
            let mut failures = 0;
            while let Err(cause) = sandbox::release(&context, &pod.metadata.uid, &sandboxes).await {
                context.recorder.warning(pod.reference(), "FailedKillPod", format!("error killing pod: {cause}"));
                failures += 1;
                sleep(RETRY.delay(failures)).await;
            }
            Done::Released
        });
    }

    /// Removes a run that is older than the last two, with its files.
    pub(super) fn prune(&mut self, index: usize, run: Terminated, attempt: u32) {
        let (runtime, name) = (self.context.runtime.clone(), &self.pod.container(index).name);
        let dir = self.context.pod_dir(&self.pod.metadata.uid);
        let files = [dir.log(name, attempt), dir.termination_message(name, attempt)];
        self.operations.spawn(async move {
            // Whatever is left goes with the pod.
            let _ = runtime.remove_container(runtime_id(&run.container_id)).await;
            for file in files {
                let _ = tokio::fs::remove_file(file).await;
            }
            Done::Pruned
        });
    }

    /// Makes sure that a container's hook and probes run exactly while it does.
    pub(super) fn supervise(&mut self, index: usize) {
        let (Some(target), Some(instance)) = (self.target(index), self.state.slots[index].running()) else {
            self.supervisors.remove(&index);
            return;
        };
        let (inbox, id) = (self.inbox.clone(), instance.id.clone());
        let report = move |health| drop(inbox.send(Message::Health { index, id: id.clone(), health }));
        let supervision =
            target.supervise(instance.health.clone(), instance.started_at.unwrap_or_else(Timestamp::now), report);
        self.supervisors.entry(index).or_insert_with(|| Supervisor {
            _probes: AbortOnDropHandle::new(tokio::spawn(supervision)),
            exited: CancellationToken::new().drop_guard(),
        });
    }

    fn target(&self, index: usize) -> Option<Target> {
        let id = self.state.slots[index].running()?.runtime_id().to_owned();
        let address = self.state.addresses.first().copied().unwrap_or(self.context.config.address);
        Some(Target { context: self.context.clone(), pod: self.pod.clone(), index, id, address })
    }

    pub(super) fn finish(&mut self, done: Done) {
        let now = Timestamp::now();
        match done {
            Done::Sandbox(Ok((id, addresses))) => {
                self.sandboxes = vec![id.clone()];
                (self.state.sandbox, self.state.addresses, self.sandbox_failures) = (Sandbox::Ready(id), addresses, 0);
            }
            Done::Sandbox(Err(cause)) => {
                let message = format!("Failed to create pod sandbox: {cause}");
                self.context.recorder.warning(self.pod.reference(), "FailedCreatePodSandBox", message);
                self.sandbox_failures += 1;
                self.state.sandbox = Sandbox::Absent;
                self.state.sandbox_retry_at = Some(after(now, RETRY.delay(self.sandbox_failures)));
            }
            Done::Started { index, image, result } => {
                self.state.slots[index].operation = None;
                match result {
                    Ok(started) => started.into_iter().for_each(|status| self.observe(status)),
                    Err(waiting) => self.set_back(index, image, waiting, now),
                }
            }
            Done::Resized(resized) => self.finish_resize(resized, now),
            Done::Warned { index, kill_at } => {
                self.state.slots[index].operation.take_if(|operation| *operation == Operation::Stopping { kill_at });
            }
            // Two stops can overlap, and the second must not touch a run that began after the first.
            Done::Stopped { index, id, .. } if !self.state.slots[index].is_stopping(&id) => {}
            Done::Stopped { index, result, .. } => {
                self.state.slots[index].operation = None;
                match result {
                    Ok(status) => self.observe(status),
                    Err(Error::NotFound(_)) => self.lose(index),
                    Err(error) => tracing::debug!("cannot read a stopped container: {error}"),
                }
            }
            Done::Pruned => {}
            Done::Released => self.state.sandbox = Sandbox::Released,
            Done::Published(written) => self.publisher.finish(written, &self.pod, now),
        }
    }

    fn set_back(&mut self, index: usize, image: String, waiting: Waiting, now: Timestamp) {
        let Waiting { reason, message } = &waiting;
        let warn =
            |reason, text: String| self.context.recorder.warning(self.pod.container_reference(index), reason, text);
        match &**reason {
            "ErrImagePull" => warn("Failed", format!("Failed to pull image {image:?}: {message}")),
            "ErrImageNeverPull" => warn("ErrImageNeverPull", message.clone()),
            "InvalidImageName" | "ImageInspectError" => warn("InspectFailed", message.clone()),
            _ => {}
        }
        warn("Failed", format!("Error: {}", if reason.contains("Image") { reason } else { message }));
        let slot = &mut self.state.slots[index];
        let repeated = slot.setback.as_ref().filter(|last| last.image == image && last.waiting.reason == *reason);
        let count = repeated.map_or(0, |last| last.count) + 1;
        let wait = if reason == "ErrImagePull" { BackOff::default().after(count) } else { RETRY.delay(count) };
        slot.setback = Some(Setback { waiting, image, count, at: now, retry_at: after(now, wait) });
    }
}

fn time_until(time: Timestamp) -> Duration {
    Duration::try_from(Timestamp::now().duration_until(time)).unwrap_or_default()
}
