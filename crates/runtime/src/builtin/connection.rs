//! Keelson's end of a connection to a shim.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use serde::Serialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Context, Result, fail};
use crate::shim::protocol::{self, Reply, Request};

pub struct Connection(AsyncFd<OwnedFd>);

impl Connection {
    pub fn new(socket: OwnedFd) -> Result<Self> {
        nonblocking(socket).map(Self)
    }

    /// Connects to a sandbox's shim and makes a request.
    pub async fn request(sandbox_dir: &Path, request: &Request, descriptors: &[BorrowedFd<'_>]) -> Result<Self> {
        let connection = Self::new(protocol::connect(sandbox_dir).context("cannot reach the pod's shim")?)?;
        connection.send(request, descriptors).await?;
        Ok(connection)
    }

    pub async fn send(&self, message: &(impl Serialize + Sync), descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let sent = self.0.async_io(Interest::WRITABLE, |socket| protocol::send(socket.as_fd(), message, descriptors));
        sent.await.context("cannot reach the pod's shim")
    }

    /// The next reply, with its descriptor if it has one. A refusal and the shim's end are errors.
    pub async fn reply(&self) -> Result<(Reply, Option<OwnedFd>)> {
        let received = self.0.async_io(Interest::READABLE, |socket| protocol::receive(socket.as_fd())).await;
        match received.context("cannot hear the pod's shim")? {
            Some((Reply::Failed { message }, _)) => fail!("{message}"),
            Some((reply, mut descriptors)) => Ok((reply, descriptors.pop())),
            None => fail!("the pod's shim has exited"),
        }
    }
}

/// Registers a socket, pipe or terminal with the reactor.
pub fn nonblocking(descriptor: OwnedFd) -> Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&descriptor, true).context("cannot make a descriptor non-blocking")?;
    // SAFETY: an `OwnedFd` keeps the same descriptor open until it is dropped.
    unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from).context("cannot watch a descriptor")
}
