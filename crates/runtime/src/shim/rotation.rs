//! Log files of bounded size and number, named as the kubelet names them: `0.log`, and before it `0.log.TIME`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::files;

const SUFFIX_FORMAT: &str = "%Y%m%d-%H%M%S";

/// How much of a container's log is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogRotation {
    /// The size of one file.
    pub max_bytes: u64,
    /// The number of files, the current one included.
    pub max_files: u32,
}

impl Default for LogRotation {
    fn default() -> Self {
        Self { max_bytes: 10 << 20, max_files: 5 }
    }
}

/// A log that rotates itself as it is written.
pub struct LogFile {
    path: PathBuf,
    file: File,
    size_bytes: u64,
    rotation: LogRotation,
}

impl LogFile {
    pub fn open(path: &Path, rotation: LogRotation) -> Result<Self> {
        let open = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let file = open_for_append(path)?;
            io::Result::Ok(Self { path: path.to_owned(), size_bytes: file.metadata()?.len(), file, rotation })
        };
        open().context(format_args!("cannot open the log {}", path.display()))
    }

    /// Appends whole records. A full disk loses them rather than stopping the container.
    pub fn append(&mut self, mut records: &[u8]) {
        while !records.is_empty() {
            let room = usize::try_from(self.rotation.max_bytes.saturating_sub(self.size_bytes)).unwrap_or(usize::MAX);
            let is_end = |byte: &u8| *byte == b'\n';
            let fitting = match records[..records.len().min(room)].iter().rposition(is_end) {
                Some(end) => end + 1,
                // A record that no file could hold gets one to itself.
                None if self.size_bytes == 0 => records.iter().position(is_end).map_or(records.len(), |end| end + 1),
                None => {
                    self.rotate();
                    continue;
                }
            };
            let _ = self.file.write_all(&records[..fitting]);
            self.size_bytes += fitting as u64;
            records = &records[fitting..];
        }
    }

    /// If this fails the open file goes on growing, and the next try comes a file's worth later.
    fn rotate(&mut self) {
        self.size_bytes = 0;
        let old = set_aside(&self.path, self.rotation.max_files);
        match (open_for_append(&self.path), old) {
            (Ok(file), _) => self.file = file,
            (Err(_), Ok(old)) => _ = fs::rename(old, &self.path),
            (Err(_), Err(_)) => {}
        }
    }
}

fn open_for_append(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).open(path)
}

/// Renames a log so that a new one can begin, deletes the files that would then be too many, and returns the new name.
pub fn set_aside(path: &Path, max_files: u32) -> io::Result<PathBuf> {
    let prefix = format!("{}.", files::file_name(path));
    let time_of = |path: &Path| {
        let suffix = files::file_name(path).strip_prefix(&prefix)?;
        DateTime::strptime(SUFFIX_FORMAT, suffix.trim_end_matches(".gz")).ok()
    };
    let siblings = fs::read_dir(path.parent().unwrap_or(path))?.flatten().map(|entry| entry.path());
    let mut earlier: Vec<_> = siblings.filter_map(|path| Some((time_of(&path)?, path))).collect();
    earlier.sort();

    // Names must sort by age, even if several files fill in a second or the clock steps back.
    let now = Offset::UTC.to_datetime(Timestamp::now());
    let time = earlier.last().map_or(now, |(latest, _)| now.max(latest.saturating_add(SignedDuration::from_secs(1))));
    let kept = (max_files as usize).saturating_sub(2);
    earlier.iter().rev().skip(kept).for_each(|(_, path)| _ = fs::remove_file(path));
    let renamed = path.with_file_name(format!("{prefix}{}", time.strftime(SUFFIX_FORMAT)));
    fs::rename(path, &renamed).map(|()| renamed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_records_are_kept_whole_and_in_order() {
        let dir = tempfile::tempdir().unwrap();
        let (path, neighbour) = (dir.path().join("1.log"), dir.path().join("11.log.20200101-000000"));
        fs::write(&neighbour, "another restart's\n").unwrap();
        let mut log = LogFile::open(&path, LogRotation { max_bytes: 10, max_files: 4 }).unwrap();
        log.append(b"one\ntwo\nthree\nfour\nfive\n");
        log.append(b"longer than a file\nsix\n");
        log.append(b"seven\n");

        let mut paths: Vec<_> = fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        let contents: Vec<_> = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
        assert_eq!(
            contents,
            ["six\nseven\n", "three\n", "four\nfive\n", "longer than a file\n", "another restart's\n"]
        );
    }
}
