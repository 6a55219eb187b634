//! Calls to the runtime, with their time limits and errors.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use keelson_plugins::{Channel, Code, Method, Status, cri};
use prost::Message;

use crate::error::{Error, Result};

/// Upstream's limit on a call that has no reason to take long.
pub const CALL_TIMEOUT: Duration = Duration::from_mins(2);
/// Short, so that a runtime that hangs is soon reported.
const STATUS_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Client {
    pub channel: Channel,
}

impl Client {
    pub fn new(socket: &Path) -> Self {
        Self { channel: Channel::unix(socket) }
    }

    pub fn socket(&self) -> &Path {
        self.channel.socket()
    }

    pub async fn call<Q, A>(&self, method: Method<Q, A>, request: Q) -> Result<A>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        self.channel.call(method, request, Some(CALL_TIMEOUT)).await.map_err(failed)
    }

    /// Calls a method that older runtimes lack.
    pub async fn call_if_there<Q, A>(&self, method: Method<Q, A>, request: Q) -> Result<Option<A>>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        match self.channel.call(method, request, Some(CALL_TIMEOUT)).await {
            Err(status) if status.code() == Code::Unimplemented => Ok(None),
            result => result.map(Some).map_err(failed),
        }
    }

    /// Calls a method about one sandbox or container, which `kind` says.
    pub async fn call_on<A>(&self, method: Method<cri::Id, A>, kind: &str, id: &str) -> Result<A>
    where
        A: Message + Default + 'static,
    {
        let result = self.channel.call(method, cri::Id { id: id.into() }, Some(CALL_TIMEOUT)).await;
        result.map_err(|status| about(kind, id, status))
    }

    pub async fn status(&self) -> Result<cri::StatusResponse> {
        let result = self.channel.call(cri::STATUS, (), Some(STATUS_TIMEOUT)).await;
        result.map_err(|status| Error::Failed(format!("container runtime is down: {}", status.message())))
    }

    /// False if that cannot be told.
    pub fn is_in_another_network(&self) -> bool {
        let compare = || {
            let peer = rustix::net::sockopt::socket_peercred(UnixStream::connect(self.socket()).ok()?).ok()?;
            let theirs = fs::read_link(format!("/proc/{}/ns/net", peer.pid.as_raw_pid())).ok()?;
            Some(theirs != fs::read_link("/proc/thread-self/ns/net").ok()?)
        };
        compare().unwrap_or(false)
    }
}

pub fn failed(status: Status) -> Error {
    Error::Failed(status.message().to_owned())
}

/// The error of a call about one object.
pub fn about(kind: &str, id: &str, status: Status) -> Error {
    match status.code() {
        Code::NotFound => Error::NotFound(format!("{kind} {id}")),
        _ => failed(status),
    }
}

/// CRI counts whole seconds, and a limit must not come early.
pub fn whole_seconds(duration: Duration) -> i64 {
    // Runtimes turn this into 64 bits of nanoseconds.
    duration.as_millis().div_ceil(1000).min(i32::MAX as u128) as i64
}
