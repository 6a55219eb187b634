//! Turns a container's output into a log file in the CRI format: `TIME STREAM F|P TEXT`.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use jiff::Timestamp;
use rustix::io::Errno;

use super::attach::Attachment;
use super::rotation::LogFile;

/// Longer lines are split into partial records.
const MAX_RECORD_BYTES: usize = 16 << 10;
const READ_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Where a container's output goes.
pub struct Sinks {
    pub log: LogFile,
    pub attachments: Vec<Attachment>,
}

/// One of a container's outputs.
pub struct Output {
    source: OwnedFd,
    lines: Lines,
}

#[derive(PartialEq)]
pub enum Flow {
    Copied,
    Idle,
    Ended,
}

impl Output {
    pub fn new(source: OwnedFd, stream: Stream) -> Self {
        let _ = rustix::io::ioctl_fionbio(&source, true);
        Self { source, lines: Lines { stream, unfinished: Vec::new() } }
    }

    /// Copies one read's worth, so that a chatty container cannot starve the shim's other work.
    pub fn copy(&mut self, sinks: &mut Sinks) -> Flow {
        let mut buffer = [std::mem::MaybeUninit::uninit(); READ_BYTES];
        match rustix::io::read(&self.source, &mut buffer) {
            Err(Errno::AGAIN | Errno::INTR) => Flow::Idle,
            // A terminal ends with an error.
            Ok(([], _)) | Err(_) => Flow::Ended,
            Ok((bytes, _)) => {
                sinks.log.append(&self.lines.push(bytes, Timestamp::now()));
                sinks.attachments.retain(|attachment| attachment.send(self.lines.stream, bytes));
                Flow::Copied
            }
        }
    }

    /// Copies what is buffered, and the last line even if it has no end.
    pub fn finish(mut self, sinks: &mut Sinks) {
        // Enough for the largest pipe; a process that escaped the container could write for ever.
        for _ in 0..1024 {
            if self.copy(sinks) != Flow::Copied {
                break;
            }
        }
        sinks.log.append(&self.lines.finish(Timestamp::now()));
    }
}

impl AsFd for Output {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

struct Lines {
    stream: Stream,
    unfinished: Vec<u8>,
}

impl Lines {
    fn push(&mut self, bytes: &[u8], now: Timestamp) -> Vec<u8> {
        let (prefix, mut records) = (self.prefix(now), Vec::new());
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            let ended = self.unfinished.pop_if(|byte| *byte == b'\n').is_some();
            if ended {
                self.unfinished.pop_if(|byte| *byte == b'\r');
            }
            while self.unfinished.len() > MAX_RECORD_BYTES {
                self.emit(&prefix, b"P ", MAX_RECORD_BYTES, &mut records);
            }
            if ended {
                self.emit(&prefix, b"F ", self.unfinished.len(), &mut records);
            }
        }
        records
    }

    fn finish(&mut self, now: Timestamp) -> Vec<u8> {
        let mut records = Vec::new();
        if !self.unfinished.is_empty() {
            self.emit(&self.prefix(now), b"P ", self.unfinished.len(), &mut records);
        }
        records
    }

    fn prefix(&self, now: Timestamp) -> String {
        match self.stream {
            Stream::Stdout => format!("{now:.9} stdout "),
            Stream::Stderr => format!("{now:.9} stderr "),
        }
    }

    fn emit(&mut self, prefix: &str, tag: &[u8], length: usize, records: &mut Vec<u8>) {
        for part in [prefix.as_bytes(), tag, &self.unfinished[..length], b"\n"] {
            records.extend_from_slice(part);
        }
        self.unfinished.drain(..length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_becomes_records() {
        let (now, long) = (Timestamp::UNIX_EPOCH, "x".repeat(MAX_RECORD_BYTES));
        let mut lines = Lines { stream: Stream::Stdout, unfinished: Vec::new() };
        let mut log: Vec<u8> =
            ["on", "e\r\n\ntwo\n", &long, "y\nlast"].map(|text| lines.push(text.as_bytes(), now)).concat();
        log.extend(lines.finish(now));
        let expected = ["F one", "F ", "F two", &format!("P {long}"), "F y", "P last"];
        let expected = expected.map(|record| format!("1970-01-01T00:00:00.000000000Z stdout {record}\n"));
        assert_eq!(String::from_utf8(log).unwrap(), expected.concat());
    }
}
