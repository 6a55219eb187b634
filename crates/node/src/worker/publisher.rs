//! Writes a pod's status in as few patches as will do, and finally deletes the pod.
//!
//! A change that decides where traffic goes, or that ends the pod, is written at once. Others wait briefly for the
//! next, so a pod that starts quickly costs a single write.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_client::{DeleteOptions, Patch, Resource};
use keelson_reconcile::{Backoff, Meta, MetadataOnly};
use serde_json::json;

use super::operations::Done;
use crate::context::Context;
use crate::lifecycle::plan::after;
use crate::lifecycle::report;
use crate::lifecycle::state::{PodState, Sandbox};
use crate::pod::Pod;
use crate::pod::status::PodStatus;

/// A status is written once it has been quiet this long with no operation under way, or has waited that long in all.
const QUIET: Duration = Duration::from_millis(100);
const LONGEST_HOLD: Duration = Duration::from_millis(500);
const RETRY: Backoff = Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(10) };
const LASTING_FAILURE: u32 = 7;

/// How a write ended.
pub enum Written {
    Status(Box<PodStatus>, Box<Meta>),
    Deleted,
    Failed(keelson_client::Error),
}

pub struct Publisher {
    /// The uid of the object to write to: the pod, or a static pod's mirror while it has one.
    uid: Option<String>,
    /// The status in the API, as of `revision`.
    known: PodStatus,
    revision: u64,
    /// What is waiting to be written, since when, and when it last changed.
    held: Option<(Arc<PodStatus>, Timestamp, Timestamp)>,
    writing: bool,
    deleted: bool,
    failures: u32,
    retry_at: Timestamp,
}

impl Publisher {
    pub fn new(pod: &Pod) -> Self {
        let (known, revision) = (pod.status.clone(), pod.metadata.resource_version);
        let uid = (!pod.is_static()).then(|| pod.metadata.uid.to_string());
        Self { uid, known, revision, held: None, writing: false, deleted: false, failures: 0, retry_at: Timestamp::MIN }
    }

    pub fn known(&self) -> &PodStatus {
        &self.known
    }

    /// Whether a write is under way that is likely to succeed.
    pub fn is_busy(&self) -> bool {
        self.writing && self.failures == 0
    }

    /// Follows a static pod's mirror, which can go and come back as another object.
    pub fn mirror(&mut self, mirror: Option<&Pod>) {
        let uid = mirror.map(|mirror| mirror.metadata.uid.to_string());
        if uid != self.uid {
            (self.uid, self.revision, self.failures, self.retry_at) = (uid, 0, 0, Timestamp::MIN);
        }
        if let Some(mirror) = mirror {
            self.saw(mirror);
        }
    }

    /// Notes a version of the pod, which may show that someone else wrote its status.
    pub fn saw(&mut self, pod: &Pod) {
        if pod.metadata.resource_version > self.revision {
            (self.known, self.revision) = (pod.status.clone(), pod.metadata.resource_version);
        } else if pod.metadata.resource_version == self.revision {
            // The echo of our own write, which may be the first that we see of another's just before it.
            report::take_foreign_conditions(&mut self.known, &pod.status);
        }
    }

    /// Returns the write to begin now, or else when to offer the status again.
    pub fn offer(
        &mut self,
        context: &Context,
        pod: &Pod,
        state: &PodState,
        status: Arc<PodStatus>,
        now: Timestamp,
    ) -> (Option<BoxFuture<'static, Done>>, Option<Timestamp>) {
        let Some(uid) = self.uid.clone() else {
            self.known = PodStatus::clone(&status);
            return (None, None);
        };
        if self.writing || self.deleted {
            return (None, None);
        }
        if self.retry_at > now {
            return (None, Some(self.retry_at));
        }
        let (meta, pods) = (&pod.metadata, || context.client.api(&Resource::PODS, &pod.metadata.namespace));
        // A terminal phase is final, whoever wrote it. What follows one written by others is how the containers ended.
        let mut wanted = PodStatus::clone(&status);
        // A mirror is the exception: its pod runs again after a shutdown.
        let is_final = self.known.phase.is_terminal() && !pod.is_static();
        if is_final {
            (wanted.phase, wanted.reason, wanted.message) =
                (self.known.phase, self.known.reason.clone(), self.known.message.clone());
        }
        let settled = is_final && !self.known.holds("PodReadyToStartContainers");
        let changes = if settled { Default::default() } else { report::changes(&self.known, &wanted) };
        if changes.is_empty() {
            self.held = None;
            if !(pod.is_deleted() && state.sandbox == Sandbox::Released) {
                return (None, None);
            }
            let options = DeleteOptions { grace_period_seconds: Some(0), ..DeleteOptions::with_uid(&meta.uid) };
            let request = pods().delete(&meta.name, &options);
            self.writing = true;
            return (
                Some(Box::pin(async {
                    Done::Published(request.await.map_or_else(Written::Failed, |_| Written::Deleted))
                })),
                None,
            );
        }

        let due = self.due(state, status, now);
        if due > now {
            return (None, Some(due));
        }
        let patch = json!({"metadata": {"uid": uid}, "status": changes});
        let request = pods().subresource("status").patch(&meta.name, Patch::Strategic, &patch);
        (self.writing, self.held) = (true, None);
        let write = async {
            Done::Published(match request.await.and_then(|reply| reply.json::<MetadataOnly>()) {
                Ok(stored) => Written::Status(Box::new(wanted), Box::new(stored.meta)),
                Err(error) => Written::Failed(error),
            })
        };
        (Some(Box::pin(write)), None)
    }

    fn due(&mut self, state: &PodState, status: Arc<PodStatus>, now: Timestamp) -> Timestamp {
        let ready_changed = status.holds("Ready") != self.known.holds("Ready");
        if status.phase.is_terminal() || ready_changed && state.kill_at.is_none() {
            return now;
        }
        let (since, changed) = match self.held.take() {
            Some((held, since, changed)) if held.container_statuses == status.container_statuses => (since, changed),
            Some((_, since, _)) => (since, now),
            None => (now, now),
        };
        self.held = Some((status, since, changed));
        let busy = state.resize.under_way
            || matches!(state.sandbox, Sandbox::Creating | Sandbox::Releasing)
            || state.slots.iter().any(|slot| slot.operation.is_some());
        if busy { after(since, LONGEST_HOLD) } else { after(since, LONGEST_HOLD).min(after(changed, QUIET)) }
    }

    pub fn finish(&mut self, written: Written, pod: &Pod, now: Timestamp) {
        self.writing = false;
        match written {
            Written::Status(status, stored) => {
                self.failures = 0;
                let revision = stored.resource_version;
                if revision >= self.revision && self.uid.as_deref() == Some(&*stored.uid) {
                    let mut status = *status;
                    report::take_foreign_conditions(&mut status, &self.known);
                    (self.known, self.revision) = (status, revision);
                }
            }
            Written::Deleted => self.deleted = true,
            Written::Failed(error) => {
                self.failures += 1;
                self.retry_at = after(now, RETRY.delay(self.failures));
                match self.failures {
                    LASTING_FAILURE => {
                        tracing::warn!("cannot update pod {}, still trying: {error}", pod.metadata.key())
                    }
                    _ => tracing::debug!("cannot update pod {}: {error}", pod.metadata.key()),
                }
            }
        }
    }
}
