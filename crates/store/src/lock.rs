//! Keeps two processes from using one data directory.
//!
//! This is a POSIX record lock: the kernel drops it when its process ends, children do not inherit it, and it can name
//! its holder. But a process never conflicts with itself, and loses the lock by closing any descriptor of the file. So
//! the locks of this process are listed, and a listed file is not opened again.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::LockError;

const LOCK_FILE: &str = "lock";

/// Device and inode.
type FileId = (u64, u64);

static HELD: Mutex<Vec<(FileId, File)>> = Mutex::new(Vec::new());

fn id_of(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

fn id_at(path: &Path) -> Option<FileId> {
    fs::metadata(path).ok().as_ref().map(id_of)
}

fn is_among(held: &[(FileId, File)], path: &Path) -> bool {
    id_at(path).is_some_and(|id| held.iter().any(|(other, _)| *other == id))
}

fn holder_of(file: &File) -> io::Result<Option<u32>> {
    let conflict = fcntl_getlk(file, &Flock::from(FlockType::WriteLock))?;
    Ok(conflict.map(|lock| lock.pid.map_or(0, |pid| pid.as_raw_nonzero().get().cast_unsigned())))
}

/// Sole use of a data directory, until this is dropped or the process ends.
#[derive(Debug)]
pub struct DirLock(FileId);

impl DirLock {
    /// Locks `dir`, creating it with mode 0700 if need be. It does not wait.
    pub fn acquire(dir: impl AsRef<Path>) -> Result<Self, LockError> {
        let dir = dir.as_ref();
        match Self::try_acquire(dir) {
            Ok(Ok(lock)) => Ok(lock),
            Ok(Err(pid)) => Err(LockError::Held { dir: dir.to_owned(), pid }),
            Err(source) => Err(LockError::Io { dir: dir.to_owned(), source }),
        }
    }

    fn try_acquire(dir: &Path) -> io::Result<Result<Self, u32>> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let path = dir.join(LOCK_FILE);
        let mut held = HELD.lock();
        if is_among(&held, &path) {
            return Ok(Err(std::process::id()));
        }
        // Goes round again only if another holder let go, or removed the file, between two of these calls.
        loop {
            let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path)?;
            let id = id_of(&file.metadata()?);
            match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) if id_at(&path) == Some(id) => {
                    held.push((id, file));
                    return Ok(Ok(Self(id)));
                }
                Ok(()) => {}
                Err(Errno::AGAIN | Errno::ACCESS) => {
                    if let Some(pid) = holder_of(&file)? {
                        return Ok(Err(pid));
                    }
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The process that holds the lock on `dir`, if any; 0 if its PID namespace is out of sight. Creates nothing.
    pub fn holder(dir: impl AsRef<Path>) -> io::Result<Option<u32>> {
        let path = dir.as_ref().join(LOCK_FILE);
        let held = HELD.lock();
        if is_among(&held, &path) {
            return Ok(Some(std::process::id()));
        }
        match File::open(&path) {
            Ok(file) => holder_of(&file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        HELD.lock().retain(|(id, _)| *id != self.0);
    }
}
