//! What the node knows about one pod: the input of the planner and of the status.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::pod::status::{Terminated, Waiting};

/// A wait that doubles with each failure. The default is upstream's for crashes and for pulls.
#[derive(Debug, Clone, Copy)]
pub struct BackOff {
    pub first: Duration,
    pub longest: Duration,
}

impl Default for BackOff {
    fn default() -> Self {
        Self { first: Duration::from_secs(10), longest: Duration::from_secs(300) }
    }
}

impl BackOff {
    /// The wait after `failures` in a row, which is none for none.
    pub fn after(self, failures: u32) -> Duration {
        failures.checked_sub(1).map_or(Duration::ZERO, |n| self.first.saturating_mul(1 << n.min(16)).min(self.longest))
    }
}

#[derive(Debug, Default)]
pub struct PodState {
    pub start_time: Timestamp,
    pub volumes_ready: bool,
    pub sandbox: Sandbox,
    pub sandbox_retry_at: Option<Timestamp>,
    /// Kept after the sandbox has gone, as the status of a finished pod still shows them.
    pub addresses: Vec<IpAddr>,
    /// One for each of the pod's containers, in the order of `Pod::containers`.
    pub slots: Vec<Slot>,
    /// Set once the pod is being stopped for good: when whatever still runs is killed.
    pub kill_at: Option<Timestamp>,
    /// Why the node itself failed the pod.
    pub failure: Option<Waiting>,
    /// It failed by not being admitted.
    pub rejected: bool,
    /// The failure is no fault of the pod's, which a Job's failure policy can tell by a condition.
    pub disrupted: bool,
    pub crash_back_off: BackOff,
    pub resize: Resize,
    /// The pod-level resources that are in force.
    pub pod_resources: Value,
}

/// The work of bringing cgroups to a new allocation.
#[derive(Debug, Default)]
pub struct Resize {
    /// The pod's own cgroup is behind.
    pub due: bool,
    pub under_way: bool,
    /// Why the last attempt failed, and when to try again.
    pub failure: Option<(String, Timestamp)>,
    pub failures: u32,
}

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum Sandbox {
    /// There is none yet, or it died.
    #[default]
    Absent,
    Creating,
    Ready(String),
    Releasing,
    /// The pod holds nothing any more but its logs.
    Released,
}

/// One of the pod's containers, across its restarts.
#[derive(Debug, Default)]
pub struct Slot {
    pub current: Option<Instance>,
    pub previous: Option<Terminated>,
    pub operation: Option<Operation>,
    /// Why the last attempt to start it came to nothing.
    pub setback: Option<Setback>,
}

impl Slot {
    pub fn running(&self) -> Option<&Instance> {
        self.current.as_ref().filter(|instance| instance.exit.is_none())
    }

    /// Whether the run with this runtime id is being stopped.
    pub fn is_stopping(&self, id: &str) -> bool {
        matches!(self.operation, Some(Operation::Stopping { .. }))
            && self.current.as_ref().is_some_and(|run| run.runtime_id() == id)
    }

    pub fn exit(&self) -> Option<&Terminated> {
        self.current.as_ref()?.exit.as_ref()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Starting,
    Stopping { kill_at: Timestamp },
}

#[derive(Debug, Clone)]
pub struct Setback {
    pub waiting: Waiting,
    /// The image that it was for; another is tried at once.
    pub image: String,
    pub count: u32,
    pub at: Timestamp,
    pub retry_at: Timestamp,
}

/// One run of a container.
#[derive(Debug, Default, Clone)]
pub struct Instance {
    /// As `RUNTIME://ID`.
    pub id: String,
    pub sandbox: String,
    pub attempt: u32,
    pub started_at: Option<Timestamp>,
    pub exit: Option<Terminated>,
    pub image: String,
    pub image_id: String,
    pub user: Value,
    pub memo: Memo,
    pub health: Health,
    /// It was stopped for a new image or size, which is no crash and needs a restart under any policy.
    pub superseded: bool,
    /// Its pre-stop hook has had its turn.
    pub warned: bool,
}

impl Instance {
    /// The id as the runtime knows it.
    pub fn runtime_id(&self) -> &str {
        runtime_id(&self.id)
    }
}

/// Strips the runtime's name from an id in a status.
pub fn runtime_id(id: &str) -> &str {
    id.split_once("://").map_or(id, |(_, id)| id)
}

/// What the node leaves with the runtime about a container, to read again after its own restart. Fields are only added.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Memo {
    /// The image as the spec named it.
    pub image: String,
    /// The resources that the container was given.
    pub resources: Value,
    /// How many short runs came before this one.
    pub crashes: u32,
    /// How often all the pod's containers had been restarted together.
    pub round: u32,
    /// The mounts that the runtime made read-only all the way down.
    pub recursive_mounts: Vec<PathBuf>,
}

impl Memo {
    pub const ANNOTATION: &str = "keelson.dev/container.v1";
}

/// How far a running container has come, by its hook and its probes.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum Health {
    /// Its post-start hook has not returned.
    #[default]
    Hooked,
    /// Its startup probe has not passed.
    Starting,
    Started,
    Ready,
    /// It has to be stopped.
    Failed {
        why: String,
        grace_seconds: Option<u64>,
    },
}

impl Health {
    pub fn has_started(&self) -> bool {
        matches!(self, Self::Started | Self::Ready)
    }
}
