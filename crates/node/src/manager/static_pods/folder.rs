//! Reads the manifests, and again whenever the kernel says that they may have changed.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{StaticPods, manifest};
use crate::context::{Context, blocking};
use crate::pod::Pod;

const MAX_MANIFEST_BYTES: u64 = 10 << 20;
/// An editor saves a file in several steps.
const SETTLING: Duration = Duration::from_millis(50);
/// How often to look if the kernel has no watch to spare.
const UNWATCHED_PERIOD: Duration = Duration::from_secs(20);

type Manifests = BTreeMap<PathBuf, Arc<Pod>>;

/// Sends the pods at once, even if there are none, and then after each change.
pub async fn watch_manifests(context: &Arc<Context>, pods: &watch::Sender<StaticPods>) {
    let Some(path) = &context.config.pods.static_pod_path else { return pods.send_modify(Vec::clear) };
    let path = std::path::absolute(path).unwrap_or_else(|_| path.clone());
    let mut known = Manifests::new();
    loop {
        let (context, root, before) = (context.clone(), path.clone(), known.clone());
        // Watch first, then read, so that no change falls in between.
        let scan = blocking(move || {
            let watcher = watch_around(&root).and_then(|watcher| watch_files(watcher, &root));
            Ok((watcher, read_all(&context, &root, &before)))
        });
        let Ok((watcher, found)) = scan.await else { return };
        match found {
            Ok(found) => known = found,
            Err(error) => tracing::warn!("cannot list the static pods in {}: {error}", path.display()),
        }
        pods.send_replace(known.values().cloned().collect());
        match async { fired(watcher?).await }.await {
            Ok(()) => sleep(SETTLING).await,
            Err(error) => {
                tracing::warn!("cannot watch {}, so changes will be late: {error}", path.display());
                sleep(UNWATCHED_PERIOD).await;
            }
        }
    }
}

async fn fired(watcher: OwnedFd) -> io::Result<()> {
    // SAFETY: the `AsyncFd` owns the descriptor, which so stays open and the same for as long as it lives.
    unsafe { AsyncFd::register(watcher) }?.readable().await.map(drop)
}

/// Watches for `root` to be made or replaced, however much of its path is missing.
fn watch_around(root: &Path) -> io::Result<OwnedFd> {
    let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    if let Some(parent) = root.ancestors().skip(1).find(|ancestor| ancestor.is_dir()) {
        inotify::add_watch(&watcher, parent, WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DELETE)?;
    }
    Ok(watcher)
}

/// Each file has a watch of its own, since it may be a link to elsewhere.
fn watch_files(watcher: OwnedFd, root: &Path) -> io::Result<OwnedFd> {
    let entries = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
    let changes = entries | WatchFlags::CLOSE_WRITE | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
    let add = |path: &Path| match inotify::add_watch(&watcher, path, changes) {
        Err(rustix::io::Errno::NOENT) => Ok(()),
        result => result.map(drop),
    };
    add(root)?;
    files(root)?.iter().try_for_each(|file| add(file))?;
    Ok(watcher)
}

/// The manifests at `root` by name, without hidden files and directories.
fn files(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = match fs::read_dir(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => vec![root.to_owned()],
        entries => entries?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?,
    };
    let hidden = |name: &OsStr| name.as_encoded_bytes().starts_with(b".");
    paths.retain(|path| path.is_file() && !path.file_name().is_some_and(hidden));
    paths.sort();
    Ok(paths)
}

/// A manifest that has become faulty keeps its pod from `before`, so that a slip of the editor stops nothing.
fn read_all(context: &Context, root: &Path, before: &Manifests) -> io::Result<Manifests> {
    let mut found = Manifests::new();
    for path in files(root)? {
        let read = read(context, &path)
            .inspect_err(|fault| tracing::warn!("cannot use the static pod manifest {}: {fault}", path.display()));
        let Some(pod) = read.ok().map(Arc::new).or_else(|| before.get(&path).cloned()) else { continue };
        match found.iter().find(|(_, other)| other.metadata.key() == pod.metadata.key()) {
            Some((first, _)) => tracing::warn!("ignoring {}: {} names the same pod", path.display(), first.display()),
            None => drop(found.insert(path, pod)),
        }
    }
    Ok(found)
}

fn read(context: &Context, path: &Path) -> Result<Pod, String> {
    if fs::metadata(path).is_ok_and(|file| file.len() > MAX_MANIFEST_BYTES) {
        return Err(format!("it is larger than {MAX_MANIFEST_BYTES} bytes"));
    }
    let text = fs::read(path).map_err(|error| error.to_string())?;
    manifest::decode(&text, &context.config.name, &context.config.gates)
}
