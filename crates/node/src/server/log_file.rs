//! Reads a container's log. Each record is a line in CRI's format: `TIME STREAM P|F TEXT`, where P marks a part of
//! a longer line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::rotation;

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
    /// The log's path, if reading goes on into newer files.
    followed: Option<PathBuf>,
    /// The file to go on with, once the rest of this one has been read.
    successor: Option<File>,
}

impl Reader {
    pub fn open(path: &Path, selection: Selection) -> io::Result<Self> {
        let mut file = rotation::open_newest(path)?;
        if let Some(lines) = selection.tail_lines {
            file.seek(SeekFrom::Start(tail_offset(&file, lines)?))?;
        }
        let file = BufReader::with_capacity(CHUNK_BYTES, file);
        Ok(Self { file, selection, record: Vec::new(), mid_line: false, followed: None, successor: None })
    }

    /// Has the reader go on into newer files whenever the log at `path` is rotated.
    pub fn follow(&mut self, path: PathBuf) {
        self.followed = Some(path);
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
            if self.record.ends_with(b"\n") {
                self.show(&mut text);
                self.record.clear();
            } else if !self.turn_to_successor()? {
                break;
            }
        }
        if let Some(left) = &mut self.selection.limit_bytes {
            text.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= text.len() as u64;
        }
        Ok((!text.is_empty()).then_some(text))
    }

    /// At the end of a file, says whether there is more to read. The file may have grown before its successor was
    /// made, so its end counts only when it is met a second time.
    fn turn_to_successor(&mut self) -> io::Result<bool> {
        if let Some(successor) = self.successor.take() {
            self.file = BufReader::with_capacity(CHUNK_BYTES, successor);
            self.record.clear();
            return Ok(true);
        }
        if let Some(path) = &self.followed {
            self.successor = rotation::successor(path, self.file.get_ref())?;
        }
        Ok(self.successor.is_some())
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

    #[test]
    fn a_follower_reads_every_rotated_file_once() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rotated) =
            (folder.path().join("0.log"), |second: u8| folder.path().join(format!("0.log.20260101-00000{second}")));
        let write = |text: &str| {
            let mut file = File::options().append(true).create(true).open(&path).unwrap();
            writeln!(file, "2026-01-01T00:00:00Z stdout F {text}").unwrap();
        };
        let rotate = |second| std::fs::rename(&path, rotated(second)).unwrap();
        write("before");
        rotate(1);
        write("a");
        let mut reader = Reader::open(&path, Selection::default()).unwrap();
        reader.follow(path.clone());
        assert_eq!(drain(&mut reader), "a\n");

        write("b");
        rotate(2);
        write("c");
        rotate(3);
        write("d");
        assert_eq!(drain(&mut reader), "b\nc\nd\n");

        rotate(4);
        assert_eq!(drain(&mut reader), "", "there is no new file yet");
        assert_eq!(drain(&mut Reader::open(&path, Selection::default()).unwrap()), "d\n");
        write("e");
        rotate(5);
        write("f");
        (1..=4).for_each(|second| std::fs::remove_file(rotated(second)).unwrap());
        assert_eq!(drain(&mut reader), "e\nf\n", "the reader's own file has been deleted");
    }
}
