//! Learns from the kernel when manifests may have changed.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

/// Editors and `git checkout` save in several steps.
const SETTLE: Duration = Duration::from_millis(100);

pub struct Changes {
    /// Not a pipe, but it is waited for and read like one.
    inotify: pipe::Receiver,
    paths: Vec<PathBuf>,
}

impl Changes {
    pub fn watch(paths: &[PathBuf]) -> io::Result<Self> {
        let inotify =
            pipe::Receiver::from_owned_fd_unchecked(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
        let changes = Self { inotify, paths: paths.iter().map(std::path::absolute).collect::<io::Result<_>>()? };
        changes.add_watches()?;
        Ok(changes)
    }

    /// Waits for a change in or beside the paths. It may not concern them: compare what they hold.
    pub async fn next(&mut self) -> io::Result<()> {
        let mut events = [0; 4096];
        let _ = self.inotify.read(&mut events).await?;
        tokio::time::sleep(SETTLE).await;
        while self.inotify.try_read(&mut events).is_ok() {}
        // A folder or a link may have been replaced.
        self.add_watches()
    }

    /// Watches folders rather than files, since saving often puts a new file in the old one's place.
    fn add_watches(&self) -> io::Result<()> {
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        for path in &self.paths {
            let target = fs::canonicalize(path).unwrap_or_else(|_| path.clone());
            let folders = [Some(path.as_path()), path.parent(), target.parent()];
            for folder in folders.into_iter().flatten().filter(|folder| Path::is_dir(folder)) {
                inotify::add_watch(&self.inotify, folder, events)?;
            }
        }
        Ok(())
    }
}
