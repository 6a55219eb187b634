//! Learns from the kernel when files may have changed.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

/// Editors and `git checkout` save in several steps.
const SETTLE: Duration = Duration::from_millis(100);

/// Changes to some files or folders.
pub struct FileChanges {
    /// Not a pipe, but it is waited for and read like one.
    inotify: pipe::Receiver,
    paths: Vec<PathBuf>,
}

impl FileChanges {
    /// Call this before reading the paths, so that no change falls in between.
    pub fn watch(paths: &[PathBuf]) -> io::Result<Self> {
        let inotify =
            pipe::Receiver::from_owned_fd_unchecked(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
        let changes = Self { inotify, paths: paths.iter().map(std::path::absolute).collect::<io::Result<_>>()? };
        changes.add_watches()?;
        Ok(changes)
    }

    /// Waits for a change in or beside the paths. It may not concern them: compare what they hold.
    pub async fn next(&mut self) -> io::Result<()> {
        let mut events = vec![0; 4096];
        let _ = self.inotify.read(&mut events).await?;
        tokio::time::sleep(SETTLE).await;
        while self.inotify.try_read(&mut events).is_ok() {}
        // A folder or a link may have been replaced.
        self.add_watches()
    }

    /// Saving often puts a new file or link in the old one's place, which only its folder tells. A file that is mounted
    /// by itself changes without its folder telling.
    fn add_watches(&self) -> io::Result<()> {
        let events = WatchFlags::CLOSE_WRITE | WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        for path in &self.paths {
            let target = fs::canonicalize(path).unwrap_or_else(|_| path.clone());
            for place in [Some(path.as_path()), path.parent(), target.parent()].into_iter().flatten() {
                match inotify::add_watch(&self.inotify, place, events) {
                    Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn a_file_is_followed_when_it_appears_and_through_another_name() {
        let (folder, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (file, alias) = (folder.path().join("a"), elsewhere.path().join("b"));
        let mut changes = FileChanges::watch(std::slice::from_ref(&file)).unwrap();
        fs::write(&alias, "first").unwrap();
        fs::hard_link(&alias, &file).unwrap();
        timeout(Duration::from_secs(60), changes.next()).await.unwrap().unwrap();
        fs::write(&alias, "second").unwrap();
        timeout(Duration::from_secs(60), changes.next()).await.unwrap().unwrap();
    }
}
