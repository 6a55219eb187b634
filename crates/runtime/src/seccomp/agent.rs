//! Hands a filter's notifications to the agent that its profile names, in the OCI runtime specification's protocol.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::json;

use super::Filter;
use crate::error::{Context, Result};
use crate::files;

/// A connection made from the host's side, for a process that is about to install its filter.
pub struct Agent(UnixStream);

impl Agent {
    /// `None` if the filter notifies nobody.
    pub fn connect(filter: &Filter) -> Result<Option<Self>> {
        let path = &filter.profile.listener_path;
        let connection = filter.profile.notifies().then(|| UnixStream::connect(path).map(Self));
        connection.transpose().context(format_args!("cannot reach the seccomp agent at {path}"))
    }

    /// Installs the filter on the calling process, which the host knows as `pid`, and passes on its listener.
    pub fn install(&self, filter: &Filter, pid: i32) -> Result<()> {
        let container_dir = &filter.container_dir;
        let id = files::file_name(container_dir);
        let state = json!({"ociVersion": "1.1.0", "id": id, "status": "creating", "pid": pid, "bundle": container_dir});
        let metadata = &filter.profile.listener_metadata;
        let message =
            json!({"ociVersion": "1.1.0", "fds": ["seccompFd"], "pid": pid, "metadata": metadata, "state": state});
        let message = message.to_string();
        let listener = filter.install()?;
        self.send(message.as_bytes(), listener.as_ref()).context("cannot write to the seccomp agent")
    }

    fn send(&self, message: &[u8], listener: Option<&OwnedFd>) -> io::Result<()> {
        let listener = listener.map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(listener.as_slice()));
        rustix::net::sendmsg(&self.0, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }
}
