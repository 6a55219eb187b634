//! Reads a container's log. Each record is a line in CRI's format: `TIME STREAM P|F TEXT`, where P marks a part of
//! a longer line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use jiff::Timestamp;

const CHUNK_BYTES: usize = 32 << 10;

/// Which of a log to read, and how to show it.
#[derive(Debug, Default, Clone)]
pub struct Selection {
    pub tail_lines: Option<u64>,
    pub since: Option<Timestamp>,
    pub limit_bytes: Option<u64>,
    pub timestamps: bool,
    /// `stdout` or `stderr`, to leave the other out.
    pub stream: Option<&'static str>,
}

pub struct Reader {
    file: BufReader<File>,
    selection: Selection,
    /// A record whose end has not been written yet.
    record: Vec<u8>,
    mid_line: bool,
}

impl Reader {
    pub fn open(path: &Path, selection: Selection) -> io::Result<Self> {
        let mut file = File::open(path)?;
        if let Some(lines) = selection.tail_lines {
            file.seek(SeekFrom::Start(tail_offset(&file, lines)?))?;
        }
        Ok(Self { file: BufReader::with_capacity(CHUNK_BYTES, file), selection, record: Vec::new(), mid_line: false })
    }

    /// Whether the byte limit has been reached.
    pub fn is_exhausted(&self) -> bool {
        self.selection.limit_bytes == Some(0)
    }

    /// The next piece of text, or `None` when there is no more for now.
    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut text = Vec::new();
        while text.len() < CHUNK_BYTES && !self.is_exhausted() {
            self.file.read_until(b'\n', &mut self.record)?;
            if !self.record.ends_with(b"\n") {
                break;
            }
            self.show(&mut text);
            self.record.clear();
        }
        if let Some(left) = &mut self.selection.limit_bytes {
            text.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= text.len() as u64;
        }
        Ok((!text.is_empty()).then_some(text))
    }

    /// Adds the record to `text`, unless it is damaged or not selected.
    fn show(&mut self, text: &mut Vec<u8>) -> Option<()> {
        let Selection { since, timestamps, stream: wanted, .. } = self.selection;
        let mut fields = self.record[..self.record.len() - 1].splitn(4, |byte| *byte == b' ');
        let (time, stream, tag) = (fields.next()?, fields.next()?, fields.next()?);
        if wanted.is_some_and(|wanted| wanted.as_bytes() != stream) {
            return None;
        }
        if since.is_some() || timestamps {
            let time: Timestamp = str::from_utf8(time).ok()?.parse().ok().filter(|time| Some(*time) >= since)?;
            if timestamps && !self.mid_line {
                text.extend(format!("{time:.9} ").as_bytes());
            }
        }
        text.extend(fields.next().unwrap_or_default());
        self.mid_line = tag.starts_with(b"P");
        text.extend((!self.mid_line).then_some(b'\n'));
        Some(())
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.get_ref().as_fd()
    }
}

/// Where the last `records` whole records begin, found from the end so that the log's size does not matter.
fn tail_offset(file: &File, mut records: u64) -> io::Result<u64> {
    let (mut end, mut block) = (file.metadata()?.len(), vec![0; CHUNK_BYTES]);
    while end > 0 {
        let start = end.saturating_sub(CHUNK_BYTES as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for (at, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            if records == 0 {
                return Ok(start + at as u64 + 1);
            }
            records -= 1;
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const LOG: &str = "2026-01-01T00:00:01Z stdout F one\n\
        damaged\n\
        2026-01-01T00:00:02.5Z stderr P t \n\
        2026-01-01T00:00:03Z stderr F wo\n\
        2026-01-01T00:00:04Z stdout F \n\
        2026-01-01T00:00:05Z stdout F unfin";

    fn drain(reader: &mut Reader) -> String {
        String::from_utf8(std::iter::from_fn(|| reader.read().unwrap()).flatten().collect()).unwrap()
    }

    #[test]
    fn each_option_selects_as_upstream_does() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, LOG).unwrap();
        let all = Selection::default;
        let cases = [
            (all(), "one\nt wo\n\n"),
            (Selection { tail_lines: Some(2), ..all() }, "wo\n\n"),
            (Selection { tail_lines: Some(0), ..all() }, ""),
            (Selection { tail_lines: Some(99), ..all() }, "one\nt wo\n\n"),
            (Selection { limit_bytes: Some(5), ..all() }, "one\nt"),
            (Selection { since: "2026-01-01T00:00:03Z".parse().ok(), ..all() }, "wo\n\n"),
            (Selection { stream: Some("stderr"), timestamps: true, ..all() }, "2026-01-01T00:00:02.500000000Z t wo\n"),
        ];
        for (selection, expected) in cases {
            assert_eq!(drain(&mut Reader::open(file.path(), selection.clone()).unwrap()), expected, "{selection:?}");
        }
    }

    #[test]
    fn a_record_is_shown_once_it_is_whole() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "{}{LOG}", "2026-01-01T00:00:00Z stdout F filler\n".repeat(2000)).unwrap();
        let mut reader =
            Reader::open(file.path(), Selection { tail_lines: Some(1500), ..Selection::default() }).unwrap();
        assert_eq!(drain(&mut reader).matches("filler").count(), 1495);
        writeln!(file, "ished").unwrap();
        assert_eq!(drain(&mut reader), "unfinished\n");
    }
}
