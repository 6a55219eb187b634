//! Joins a client to a container's own streams. Input goes straight to the container; output comes through its shim.

use std::fs::File;
use std::future::pending;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use rustix::event::EventfdFlags;
use rustix::fs::{FallocateFlags, MemfdFlags};
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};

use super::connection::{Connection, nonblocking};
use super::exec::{BUFFER_BYTES, LINGER, copy_input, resize};
use crate::api::Attach;
use crate::error::{Context, Result, fail};
use crate::shim::protocol::{Reply, Request};

pub async fn run(sandbox_dir: &Path, container: &str, client: Attach) -> Result<()> {
    let request = Request::Attach {
        container: container.to_owned(),
        stdin: client.stdin.is_some(),
        stdout: client.stdout.is_some(),
        stderr: client.stderr.is_some(),
    };
    let wakeups = nonblocking(rustix::event::eventfd(0, EventfdFlags::CLOEXEC).context("cannot create an eventfd")?)?;
    let (mut stdout, mut stderr) = (Spool::new(client.stdout)?, Spool::new(client.stderr)?);
    let descriptors = [wakeups.as_fd(), stdout.file.as_fd(), stderr.file.as_fd()];
    let shim = Connection::request(sandbox_dir, &request, &descriptors).await?;
    let (Reply::Attached { stdin, only_writer, tty }, input) = shim.reply().await? else {
        fail!("the pod's shim gave an unexpected answer");
    };
    let input = input.map(nonblocking).transpose()?.map(Arc::new);

    let master = input.clone().filter(|_| tty);
    let sizes = async {
        if let Some(master) = &master {
            resize(master, client.terminal).await;
        }
        pending().await
    };
    let keys = async {
        let Some(input) = input.filter(|_| stdin) else { return pending().await };
        copy_input(input, client.stdin, false).await;
        // The end of input detaches a client, unless the container sees that end and can be expected to finish.
        if only_writer { pending().await } else { tokio::time::sleep(LINGER).await }
    };
    let output = async {
        loop {
            let end = tokio::select! {
                reply = shim.reply() => Some(reply.map(drop)),
                _ = wakeups.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 8])?)) => None,
            };
            if stdout.deliver().await.is_err() || stderr.deliver().await.is_err() {
                return Ok(());
            }
            if let Some(end) = end {
                return end;
            }
        }
    };
    tokio::select! {
        biased;
        never = sizes => never,
        () = keys => Ok(()),
        ended = output => ended,
    }
}

/// A file in memory that the shim appends one output to.
struct Spool {
    file: File,
    delivered_bytes: u64,
    sink: Option<Box<dyn AsyncWrite + Send + Unpin>>,
}

impl Spool {
    fn new(sink: Option<Box<dyn AsyncWrite + Send + Unpin>>) -> Result<Self> {
        let file = rustix::fs::memfd_create("attach", MemfdFlags::CLOEXEC).context("cannot create a file in memory")?;
        Ok(Self { file: file.into(), delivered_bytes: 0, sink })
    }

    /// Sends and frees what is there now, and no more, so that the other output gets its turn.
    async fn deliver(&mut self) -> std::io::Result<()> {
        let Some(sink) = &mut self.sink else { return Ok(()) };
        let end = self.file.metadata()?.len();
        while self.delivered_bytes < end {
            let mut buffer = vec![0; (end - self.delivered_bytes).min(BUFFER_BYTES as u64) as usize];
            self.file.read_exact_at(&mut buffer, self.delivered_bytes)?;
            self.delivered_bytes += buffer.len() as u64;
            let free = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&self.file, free, 0, self.delivered_bytes)?;
            sink.write_all(&buffer).await?;
        }
        sink.flush().await
    }
}
