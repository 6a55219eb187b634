//! Carries out the planner's actions, and takes their results back into the pod's state.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use keelson_reconcile::Backoff;
use keelson_runtime::{ContainerStatus, Error};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::publisher::Written;
use super::{Message, SHORTEST_GRACE, Worker};
use crate::launch::{Launch, sandbox};
use crate::lifecycle::plan::{Action, after};
use crate::lifecycle::state::{Memo, Operation, Sandbox, Setback, back_off, runtime_id};
use crate::pod::status::{Terminated, Waiting};
use crate::probe::Target;

/// For failures that cost nobody else anything to try again, unlike a pull.
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(15) };

/// How an operation ended.
pub enum Done {
    Sandbox(Result<(String, Vec<IpAddr>), String>),
    Started { index: usize, image: String, result: Result<Option<ContainerStatus>, Waiting> },
    Stopped { index: usize, result: Result<ContainerStatus, Error> },
    Pruned,
    Released,
    Published(Written),
}

impl Worker {
    pub(super) fn begin(&mut self, action: Action) {
        match action {
            Action::CreateSandbox => {
                self.state.sandbox = Sandbox::Creating;
                let (context, pod, old) = (self.context.clone(), self.pod.clone(), self.sandboxes.clone());
                self.operations.spawn(async move { Done::Sandbox(sandbox::create(&context, &pod, &old).await) });
            }
            Action::Start { index, crashes } => self.start(index, crashes),
            Action::Stop { index, kill_at, why } => self.stop(index, kill_at, why),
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
        let (spec, slot) = (self.pod.container(index), &mut self.state.slots[index]);
        slot.operation = Some(Operation::Starting);
        // A resize is not applied, so a container keeps the resources that the pod was admitted with.
        let earlier = slot.current.as_ref().map(|instance| &instance.memo.resources).filter(|it| !it.is_null());
        let launch = Launch {
            context: self.context.clone(),
            pod: self.pod.clone(),
            index,
            sandbox: sandbox.clone(),
            addresses: self.state.addresses.clone(),
            attempt: slot.current.as_ref().map_or(0, |instance| instance.attempt + 1),
            memo: Memo { image: spec.image.clone(), resources: earlier.unwrap_or(&spec.resources).clone(), crashes },
        };
        let (image, ending) = (spec.image.clone(), self.ending.clone());
        self.operations.spawn(async move { Done::Started { index, image, result: launch.run(ending).await } });
    }

    fn stop(&mut self, index: usize, kill_at: Timestamp, why: String) {
        let Some(target) = self.target(index) else { return };
        let first = self.state.slots[index].operation.replace(Operation::Stopping { kill_at }).is_none();
        if let Some(instance) = &mut self.state.slots[index].current {
            instance.superseded = instance.memo.image != self.pod.container(index).image;
        }
        if first {
            self.context.recorder.normal(self.pod.container_reference(index), "Killing", why);
        }
        self.operations.spawn(async move {
            let left = || Duration::try_from(Timestamp::now().duration_until(kill_at)).unwrap_or_default();
            if first && !left().is_zero() {
                // The container is stopped whatever becomes of its hook.
                let _ = timeout(left(), target.hook(&target.pod.container(index).lifecycle.pre_stop, "PreStop")).await;
            }
            let runtime = &target.context.runtime;
            if let Err(error) = runtime.stop_container(&target.id, left().max(SHORTEST_GRACE)).await {
                target.context.recorder.warning(
                    target.pod.reference(),
                    "FailedKillPod",
                    format!("error killing pod: {error}"),
                );
                sleep(SHORTEST_GRACE).await;
            }
            Done::Stopped { index, result: runtime.container(&target.id).await }
        });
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
        self.supervisors.entry(index).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(supervision)));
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
            Done::Stopped { index, result } => {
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
        let wait = if reason == "ErrImagePull" { back_off(count) } else { RETRY.delay(count) };
        slot.setback = Some(Setback { waiting, image, count, at: now, retry_at: after(now, wait) });
    }
}
