//! The message that a container leaves when it exits.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use crate::layout::PodDir;
use crate::pod::Pod;
use crate::pod::spec::Container;
use crate::pod::status::Terminated;
use crate::server::log_file::{self, Selection};

const MAX_MESSAGE_BYTES: usize = 4 << 10;
const MAX_POD_MESSAGE_BYTES: usize = 12 << 10;
const MAX_LOG_BYTES: usize = 2 << 10;
const MAX_LOG_LINES: u64 = 80;

/// Adds what the container wrote to its termination file or, if it asked and failed, the end of its log.
pub fn add_message(exit: &mut Terminated, dir: &PodDir, pod: &Pod, spec: &Container, attempt: u32) {
    let mut message = end_of(&dir.termination_message(&spec.name, attempt), MAX_MESSAGE_BYTES).unwrap_or_default();
    if message.is_empty() && exit.exit_code != 0 && spec.termination_message_policy == "FallbackToLogsOnError" {
        message = end_of_log(&dir.log(&spec.name, attempt)).unwrap_or_default();
    }
    message.truncate(MAX_POD_MESSAGE_BYTES / pod.containers().count());
    if !message.is_empty() && !exit.message.is_empty() {
        exit.message.push_str(": ");
    }
    exit.message.push_str(&String::from_utf8_lossy(&message));
}

fn end_of(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let (mut file, mut end) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(limit as u64)))?;
    file.take(limit as u64).read_to_end(&mut end)?;
    Ok(end)
}

fn end_of_log(path: &Path) -> io::Result<Vec<u8>> {
    let mut reader =
        log_file::Reader::open(path, Selection { tail_lines: Some(MAX_LOG_LINES), ..Selection::default() })?;
    let mut end = Vec::new();
    while let Some(chunk) = reader.read()? {
        end.extend(chunk);
        end.drain(..end.len().saturating_sub(MAX_LOG_BYTES));
    }
    Ok(end)
}
