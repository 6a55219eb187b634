//! The backend that writes an event on each line of a file, which it rotates, or of standard output.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use super::queue::{Backend, Failure};

const MODE: u32 = 0o600;
/// Takes the place of an event's opening brace.
const LINE_START: &[u8] = br#"{"kind":"Event","apiVersion":"audit.k8s.io/v1","#;
/// The time in the name of a rotated file, as upstream writes it.
const STAMP: &str = "%Y-%m-%dT%H-%M-%S%.3f";

/// Where events are written. A limit of zero is no limit.
#[derive(Clone, Debug, Default)]
pub struct LogSettings {
    /// `-` is standard output.
    pub path: PathBuf,
    /// The file is rotated before it would pass this.
    pub max_bytes: u64,
    pub max_backups: usize,
    pub max_age_days: u32,
    /// Whether rotated files are compressed with gzip.
    pub compress: bool,
}

/// `None` for standard output.
pub struct Log(Option<Arc<Mutex<LogFile>>>);

impl Log {
    pub fn open(settings: LogSettings) -> io::Result<Self> {
        if settings.path == Path::new("-") {
            return Ok(Self(None));
        }
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", settings.path.display()));
        let file = open(&settings.path).map_err(named)?;
        Ok(Self(Some(Arc::new(Mutex::new(LogFile { settings, file, tidying: Arc::default() })))))
    }
}

impl Backend for Log {
    const NAME: &str = "log";

    async fn store(&mut self, events: &[Bytes]) -> Result<(), Failure> {
        let lines: Vec<_> = events.iter().map(|event| [LINE_START, &event[1..], b"\n"].concat()).collect();
        let file = self.0.clone();
        let writing = tokio::task::spawn_blocking(move || match file {
            Some(file) => file.lock().append(&lines),
            None => io::stdout().lock().write_all(&lines.concat()),
        });
        let outcome = writing.await.map_err(io::Error::other).flatten();
        outcome.map_err(|error| Failure { cause: error.to_string(), retry_after: None })
    }
}

fn open(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
    let file = OpenOptions::new().create(true).append(true).mode(MODE).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(MODE))?;
    }
    Ok(file)
}

struct LogFile {
    settings: LogSettings,
    file: File,
    /// Held while rotated files are compressed and removed.
    tidying: Arc<Mutex<()>>,
}

impl LogFile {
    fn append(&mut self, lines: &[Vec<u8>]) -> io::Result<()> {
        let mut state = self.file.metadata()?;
        // Events in a file that someone has deleted would be lost without a word.
        if state.is_file() && state.nlink() == 0 {
            self.file = open(&self.settings.path)?;
            state = self.file.metadata()?;
        }
        let (mut size, limit) = (state.len(), self.settings.max_bytes);
        for line in lines {
            if state.is_file() && limit > 0 && size > 0 && size + line.len() as u64 > limit {
                self.rotate()?;
                size = 0;
            }
            // Half a line, left by a full disk, would spoil the next event too.
            self.file.write_all(line).inspect_err(|_| _ = self.file.set_len(size))?;
            size += line.len() as u64;
        }
        Ok(())
    }

    fn rotate(&mut self) -> io::Result<()> {
        // Names must keep their order, even within a millisecond or when the clock is set back.
        let newest = self.settings.backups()?.first().map(|(time, _)| *time);
        let next = newest.and_then(|time| time.checked_add(SignedDuration::from_millis(1)).ok());
        let now = Timestamp::now().max(next.unwrap_or_default());
        match fs::rename(&self.settings.path, self.settings.backup_path(now)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.file = open(&self.settings.path)?,
        }
        let (settings, tidying) = (self.settings.clone(), self.tidying.clone());
        let tidy = move || {
            let _turn = tidying.lock();
            if let Err(error) = settings.tidy(Timestamp::now()) {
                tracing::warn!("cannot tidy the rotated audit logs: {error}");
            }
        };
        // Compression takes seconds, during which requests would wait.
        if self.settings.compress {
            std::thread::Builder::new().spawn(tidy)?;
        } else {
            tidy();
        }
        Ok(())
    }
}

impl LogSettings {
    /// What stands before and after the time in the name of a rotated file.
    fn affixes(&self) -> (String, String) {
        let stem = self.path.file_stem().unwrap_or_default().display();
        (format!("{stem}-"), self.path.extension().map(|it| format!(".{}", it.display())).unwrap_or_default())
    }

    fn backup_path(&self, at: Timestamp) -> PathBuf {
        let (prefix, suffix) = self.affixes();
        self.path.with_file_name(format!("{prefix}{}{suffix}", at.strftime(STAMP)))
    }

    /// The rotated files, newest first.
    fn backups(&self) -> io::Result<Vec<(Timestamp, PathBuf)>> {
        let (prefix, suffix) = self.affixes();
        let time_in = |name: &str| {
            let stamp = name.strip_suffix(".gz").unwrap_or(name).strip_prefix(&prefix)?.strip_suffix(&suffix)?;
            Offset::UTC.to_timestamp(DateTime::strptime("%Y-%m-%dT%H-%M-%S%.f", stamp).ok()?).ok()
        };
        let entries = fs::read_dir(self.path.with_file_name("."))?.flatten();
        let mut found: Vec<_> =
            entries.filter_map(|it| Some((time_in(it.file_name().to_str()?)?, it.path()))).collect();
        found.sort_by(|a, b| b.cmp(a));
        Ok(found)
    }

    fn tidy(&self, now: Timestamp) -> io::Result<()> {
        let max_age = SignedDuration::from_hours(24 * i64::from(self.max_age_days));
        for (newer, (time, path)) in self.backups()?.into_iter().enumerate() {
            let is_surplus = self.max_backups > 0 && newer >= self.max_backups;
            if is_surplus || (!max_age.is_zero() && now.duration_since(time) > max_age) {
                fs::remove_file(path)?;
            } else if self.compress && path.extension().is_none_or(|extension| extension != "gz") {
                compress(&path)?;
            }
        }
        Ok(())
    }
}

/// The original goes last, so that a crash loses nothing.
fn compress(path: &Path) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    let file = OpenOptions::new().create(true).write(true).truncate(true).mode(MODE).open(&partial)?;
    let mut encoder = GzEncoder::new(file, Compression::fast());
    io::copy(&mut File::open(path)?, &mut encoder)?;
    encoder.finish()?.sync_all()?;
    fs::rename(partial, path.with_added_extension("gz"))?;
    fs::remove_file(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_the_newest_lines_private_and_leaves_other_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit.log");
        let bystander = folder.path().join("audit-notes.log");
        [&path, &bystander].into_iter().for_each(|path| fs::write(path, "").unwrap());
        let settings =
            LogSettings { path: path.clone(), max_bytes: 4, max_backups: 2, max_age_days: 1, compress: false };
        let log = Log::open(settings.clone()).unwrap().0.unwrap();
        log.lock().append(&(1..=7).map(|n| format!("{n}\n").into_bytes()).collect::<Vec<_>>()).unwrap();
        let backups = |settings: &LogSettings| settings.backups().unwrap().into_iter().map(|(_, path)| path);
        let files: Vec<_> = [path.clone()].into_iter().chain(backups(&settings)).collect();
        let contents: Vec<_> = files.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
        assert_eq!(contents, ["7\n", "5\n6\n", "3\n4\n"]);
        assert!(files.iter().all(|path| path.metadata().unwrap().mode() & 0o777 == MODE));

        let settings = LogSettings { compress: true, ..settings };
        settings.tidy(Timestamp::now()).unwrap();
        assert_eq!(backups(&settings).filter(|path| path.extension().unwrap() == "gz").count(), 2);
        settings.tidy(Timestamp::now() + SignedDuration::from_hours(25)).unwrap();
        assert_eq!((backups(&settings).count(), bystander.exists()), (0, true));

        fs::remove_file(&path).unwrap();
        log.lock().append(&[b"8\n".to_vec()]).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), "8\n");
    }
}
