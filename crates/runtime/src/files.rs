//! File operations that several parts of the runtime share.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result, fail};

/// Whether a write must survive a power cut. What describes running processes need not.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    Cached,
}

/// Replaces a file so that readers see all of the old contents or all of the new.
fn replace(path: &Path, contents: &[u8], durability: Durability) -> Result<()> {
    let temporary = path.with_extension("new");
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
        file.write_all(contents)?;
        if durability == Durability::Synced {
            file.sync_all()?;
        }
        fs::rename(&temporary, path)?;
        match path.parent() {
            Some(parent) if durability == Durability::Synced => sync(parent),
            _ => Ok(()),
        }
    };
    write().context(format_args!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize, durability: Durability) -> Result<()> {
    replace(path, &serde_json::to_vec(value).context(format_args!("cannot encode {}", path.display()))?, durability)
}

/// `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        contents => {
            let contents = contents.context(format_args!("cannot read {}", path.display()))?;
            serde_json::from_slice(&contents).map(Some).context(format_args!("{} is damaged", path.display()))
        }
    }
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Makes a directory and its parents, for their owner alone.
pub fn make_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context(format_args!("cannot create {}", path.display()))
}

/// Makes a directory if needed, refuses one in a later format, and returns its absolute path.
pub fn open_versioned_dir(path: &Path, version: u32) -> Result<PathBuf> {
    make_private_dir(path)?;
    let path = path.canonicalize().context(format_args!("cannot resolve {}", path.display()))?;
    if path.to_str().is_none() {
        fail!("{} is not valid UTF-8; choose another data directory", path.display());
    }
    // A symbolic link appears whole or not at all, also after a power cut, and needs no sync.
    let marker = path.join("format");
    match std::os::unix::fs::symlink(version.to_string(), &marker) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => made.context(format_args!("cannot write {}", marker.display()))?,
    }
    let found = fs::read_link(&marker).context(format_args!("cannot read {}", marker.display()))?;
    if found != Path::new(&version.to_string()) {
        fail!(
            "{} has format {}, and this Keelson reads format {version}; upgrade Keelson",
            path.display(),
            found.display()
        );
    }
    Ok(path)
}

/// Deletes a tree, which may be gone already.
pub fn remove_tree(path: &Path) -> Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.context(format_args!("cannot remove {}", path.display())),
    }
}

/// The directories in a directory, which may be missing.
pub fn subdirectories(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Writes to a file of the kernel's, which exists already.
pub fn set(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

/// [`set`], with an error that names the file and the value.
pub fn configure(path: &Path, value: &str) -> Result<()> {
    set(path, value).context(format_args!("cannot write {value:?} to {}", path.display()))
}

/// A handle that only names a directory.
pub fn open_dir(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        .context(format_args!("cannot open {}", path.display()))
}

/// A short path to an open file, however long its real one.
pub fn fd_path(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// 64 random hexadecimal digits.
pub fn random_id() -> String {
    let mut bytes = [0u8; 32];
    // SAFETY: the pointer and length describe `bytes`. The call can only fail by being interrupted.
    while unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } != bytes.len() as isize {}
    hex(&bytes)
}

/// Runs file system work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("the runtime's task ended early")?
}
