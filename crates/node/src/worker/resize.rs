//! Brings a running pod's cgroups to the resources that it has been allocated.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::Worker;
use super::operations::{Done, RETRY};
use crate::lifecycle::plan::{after, members};
use crate::lifecycle::state::{Resize, Sandbox};
use crate::pod::Pod;
use crate::resources::resize::{self, Change};

/// How an attempt ended.
pub struct Resized {
    target: Arc<Pod>,
    changes: Vec<Change>,
    result: Result<(), String>,
}

impl Worker {
    /// Compares the next version of the pod with the present one.
    pub(super) fn notice_resize(&mut self, next: &Pod) {
        let recorder = &self.context.recorder;
        if let Some(why) = next.resize_pending.as_ref().filter(|why| Some(*why) != self.pod.resize_pending.as_ref()) {
            let message = format!("Pod resize {}: {}", why.reason, why.message);
            recorder.warning(next.reference(), &format!("Resize{}", why.reason), message);
        }
        if next.allocation() != self.pod.allocation() {
            recorder.normal(next.reference(), "ResizeStarted", format!("Pod resize started: {}", summary(next)));
            self.state.resize = Resize { due: true, under_way: self.state.resize.under_way, ..Resize::default() };
        }
    }

    pub(super) fn resize(&mut self) {
        let Sandbox::Ready(sandbox) = self.state.sandbox.clone() else { return };
        let (context, target, before) = (self.context.clone(), self.pod.clone(), self.sized_for.clone());
        // Containers inherit pod-level limits. With no difference at all, a restart of the node has hidden what is set.
        let all = before.spec.resources != target.spec.resources || before.allocation() == target.allocation();
        let changes = members(&target, &self.state).filter(|member| member.is_sized() && (all || member.is_resized()));
        let changes = changes.filter_map(|member| {
            let run = member.slot.running()?;
            Some(Change { index: member.index, id: run.runtime_id().to_owned(), from: run.memo.resources.clone() })
        });
        let changes: Vec<_> = changes.collect();
        self.state.resize.under_way = true;
        self.operations.spawn(async move {
            let result = resize::apply(&context, &target, &before, &sandbox, &changes).await;
            Done::Resized(Resized { target, changes, result })
        });
    }

    pub(super) fn finish_resize(&mut self, Resized { target, changes, result }: Resized, now: Timestamp) {
        let (recorder, resize) = (&self.context.recorder, &mut self.state.resize);
        resize.under_way = false;
        if let Err(cause) = result {
            recorder.warning(target.reference(), "ResizeError", format!("Pod resize error: {cause}"));
            resize.failures += 1;
            resize.failure = Some((cause, after(now, RETRY.delay(resize.failures))));
            return;
        }
        for Change { index, id, .. } in changes {
            if let Some(run) = self.state.slots[index].current.as_mut().filter(|run| run.runtime_id() == id) {
                run.memo.resources = target.container(index).resources.clone();
            }
        }
        if target.allocation() != self.sized_for.allocation() {
            let message = format!("Pod resize completed: {}", summary(&target));
            recorder.normal(target.reference(), "ResizeCompleted", message);
        }
        *resize = Resize { due: target.allocation() != self.pod.allocation(), ..Resize::default() };
        self.state.pod_resources = target.spec.resources.clone();
        self.sized_for = target;
    }
}

fn summary(pod: &Pod) -> String {
    let containers = pod.allocation().containers.into_iter();
    let containers: Vec<_> =
        containers.map(|(name, resources)| json!({"name": name, "resources": resources})).collect();
    json!({"containers": containers, "generation": pod.metadata.generation}).to_string()
}
