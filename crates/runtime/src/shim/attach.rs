//! A client that is attached to a container.
//!
//! The shim appends output to files in memory, which the client reads and frees at its own pace. So a write never
//! waits for a client, and what a container wrote last is still there once its shim has gone.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use super::log::Stream;
use super::refuse;

/// How far a client may fall behind on one stream before it is detached.
const MAX_UNREAD_BYTES: u64 = 32 << 20;

pub struct Attachment {
    pub client: OwnedFd,
    wakeups: OwnedFd,
    stdout: Option<File>,
    stderr: Option<File>,
}

impl Attachment {
    /// Takes the descriptors of an `Attach` request, and which outputs it asks for.
    pub fn new(client: OwnedFd, [wakeups, output, errors]: [OwnedFd; 3], stdout: bool, stderr: bool) -> Self {
        Self { client, wakeups, stdout: stdout.then(|| output.into()), stderr: stderr.then(|| errors.into()) }
    }

    /// Returns whether the client is still attached.
    pub fn send(&self, stream: Stream, bytes: &[u8]) -> bool {
        let spool = match stream {
            Stream::Stdout => &self.stdout,
            Stream::Stderr => &self.stderr,
        };
        let Some(mut spool) = spool.as_ref() else { return true };
        if spool.metadata().is_ok_and(|file| file.blocks() * 512 > MAX_UNREAD_BYTES) {
            let limit = MAX_UNREAD_BYTES >> 20;
            refuse(&self.client, &format_args!("detached after falling {limit} MiB behind the container's output"));
            return false;
        }
        if let Err(error) = spool.write_all(bytes) {
            refuse(&self.client, &format_args!("cannot keep the container's output: {error}"));
            return false;
        }
        let _ = rustix::io::write(&self.wakeups, &1u64.to_ne_bytes());
        true
    }
}
