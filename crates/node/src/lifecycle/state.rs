//! What the node knows about one pod: the input of the planner and of the status.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::pod::status::{Terminated, Waiting};

const FIRST_BACK_OFF: Duration = Duration::from_secs(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(300);

/// The wait after `failures` in a row: none, then 10 s doubling up to 5 min.
pub fn back_off(failures: u32) -> Duration {
    failures.checked_sub(1).map_or(Duration::ZERO, |n| (FIRST_BACK_OFF * (1 << n.min(8))).min(LONGEST_BACK_OFF))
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
    /// It was stopped because its image changed, which is no crash and needs a restart under any policy.
    pub superseded: bool,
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
