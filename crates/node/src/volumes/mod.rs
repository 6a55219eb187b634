//! Sets a pod's volumes up, and keeps the projected ones current.

mod atomic;
mod claims;
mod empty;
mod group;
mod mounts;
mod projection;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use keelson_reconcile::Backoff;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::atomic::Payload;
pub use self::mounts::{bind_sub_path, remove_tree};
use self::projection::Projector;
use crate::context::{Context, blocking};
use crate::layout::PodDir;
use crate::pod::Pod;
use crate::pod::volume::{HostPath, Source, Volume};

const RETRY: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(120) };

/// Where a volume is on the host.
pub fn host_path(dir: &PodDir, volume: &Volume) -> PathBuf {
    match &volume.source {
        Source::HostPath(host) => PathBuf::from(&host.path),
        Source::Claim(_) => {
            let link = dir.claims().join(&volume.name);
            fs::read_link(&link).unwrap_or(link)
        }
        Source::Projected(_) => dir.projections().join(&volume.name),
        Source::EmptyDir(_) | Source::Image(_) | Source::Unsupported => dir.empty_dir(&volume.name),
    }
}

/// An `emptyDir` on the node's disk. Only eviction holds it to its limit.
pub struct DiskVolume {
    pub name: String,
    pub path: PathBuf,
    pub limit_bytes: Option<i64>,
}

/// The volumes that count towards a pod's ephemeral storage.
pub fn on_disk(dir: &PodDir, pod: &Pod) -> Vec<DiskVolume> {
    let on_disk = |volume: &Volume| match &volume.source {
        Source::EmptyDir(empty) if empty.medium.is_empty() => Some(DiskVolume {
            name: volume.name.clone(),
            path: host_path(dir, volume),
            limit_bytes: empty.limit_bytes(),
        }),
        _ => None,
    };
    pod.spec.volumes.iter().filter_map(on_disk).collect()
}

/// Runs until `stop`, calling `ready` once every volume has been set up. No write is under way when it returns.
pub async fn keep(
    context: Arc<Context>,
    mut pods: watch::Receiver<Arc<Pod>>,
    ready: impl FnOnce(),
    stop: CancellationToken,
) {
    let first = pods.borrow_and_update().clone();
    let dir = context.pod_dir(&first.metadata.uid);
    let mut projector = Projector::new(&context, &first);
    let mut settled = vec![false; first.spec.volumes.len()];
    let (mut ready, mut failures) = (Some(ready), 0);
    drop(first);
    loop {
        let pod = pods.borrow_and_update().clone();
        let mut failed = false;
        projector.begin_round();
        for (index, volume) in pod.spec.volumes.iter().enumerate() {
            if settled[index] && !matches!(volume.source, Source::Projected(_)) {
                continue;
            }
            let fetch = async {
                match &volume.source {
                    Source::Projected(projected) => projector.payload(&pod, projected).await.map(Fetched::Files),
                    // A pod keeps the volume that an earlier run of the node gave it.
                    Source::Claim(claim) if !dir.claims().join(&volume.name).is_symlink() => {
                        claims::resolve(&context, &pod, &volume.name, claim).await.map(Fetched::Backing)
                    }
                    Source::EmptyDir(empty) => {
                        empty::medium(empty, &pod, &context.machine.allocatable).map(Fetched::Medium)
                    }
                    _ => Ok(Fetched::Nothing),
                }
            };
            let Some(fetched) = stop.run_until_cancelled(fetch).await else { return };
            let (pods_dir, owner) = (context.pods_dir.clone(), pod.clone());
            let set_up =
                move || set_up(&pods_dir, &owner, &owner.spec.volumes[index], fetched.map_err(io::Error::other)?);
            match blocking(set_up).await {
                Ok(()) => settled[index] = true,
                Err(error) => {
                    failed = true;
                    let message = format!("MountVolume.SetUp failed for volume {:?} : {error}", volume.name);
                    context.recorder.warning(pod.reference(), "FailedMount", message);
                }
            }
        }
        if let Some(ready) = ready.take_if(|_| !settled.contains(&false)) {
            ready();
        }
        failures = if failed { failures + 1 } else { 0 };
        tokio::select! {
            () = stop.cancelled() => return,
            () = projector.changed(!failed) => {}
            () = tokio::time::sleep(RETRY.delay(failures)), if failed => {}
            worker_gone = async { pods.wait_for(|new| shows_differently(&pod, new)).await.is_err() } => if worker_gone { return },
        }
    }
}

/// Whether the downward API has anything new to say.
fn shows_differently(old: &Pod, new: &Pod) -> bool {
    let mut containers = old.containers().zip(new.containers());
    old.metadata.labels != new.metadata.labels
        || old.annotations != new.annotations
        || old.needs.limits != new.needs.limits
        || containers.any(|((_, old), (_, new))| old.resources != new.resources)
}

/// What a volume needs from the API and the node.
enum Fetched {
    Nothing,
    Medium(empty::Medium),
    Files(Payload),
    Backing(claims::Backing),
}

fn set_up(pods_dir: &Path, pod: &Pod, volume: &Volume, fetched: Fetched) -> io::Result<()> {
    let dir = PodDir::new(pods_dir, &pod.metadata.uid);
    let (path, group) = (host_path(&dir, volume), pod.spec.security_context.fs_group);
    match (&volume.source, fetched) {
        (_, Fetched::Medium(medium)) => empty::set_up(&path, medium, pod, &volume.name),
        (Source::HostPath(host), _) => check_host_path(&path, host),
        (_, Fetched::Backing(backing)) => claims::set_up(pods_dir, pod, volume, &backing),
        (Source::Claim(_) | Source::Image(_), _) => Ok(()),
        (_, Fetched::Files(payload)) => {
            mounts::ensure_mounted(&dir.projections(), "tmpfs", "")?;
            if !path.exists() {
                fs::create_dir(&path)?;
                open_to_all(&path, group)?;
            }
            atomic::write(&path, &payload, group)
        }
        _ => Err(io::Error::other("this node does not support its type")),
    }
}

/// With a group, what is made in the directory belongs to it too.
fn open_to_all(directory: &Path, group: Option<u32>) -> io::Result<()> {
    chown(directory, None, group)?;
    fs::set_permissions(directory, Permissions::from_mode(if group.is_some() { 0o2777 } else { 0o777 }))
}

fn check_host_path(path: &Path, host: &HostPath) -> io::Result<()> {
    let uncreated = |error| io::Error::other(format!("cannot create {}: {error}", host.path));
    match &*host.kind {
        "" | "DirectoryOrCreate" if !path.exists() => {
            DirBuilder::new().recursive(true).mode(0o755).create(path).map_err(uncreated)?;
        }
        "FileOrCreate" if !path.exists() => {
            File::options().append(true).create(true).mode(0o644).open(path).map_err(uncreated)?;
        }
        _ => {}
    }
    let (expected, fits): (_, fn(&fs::FileType) -> bool) = match &*host.kind {
        "Directory" | "DirectoryOrCreate" => ("directory", fs::FileType::is_dir),
        "File" | "FileOrCreate" => ("file", fs::FileType::is_file),
        "Socket" => ("socket file", fs::FileType::is_socket),
        "CharDevice" => ("character device", fs::FileType::is_char_device),
        "BlockDevice" => ("block device", fs::FileType::is_block_device),
        _ => return Ok(()),
    };
    match fs::metadata(path) {
        Ok(found) if fits(&found.file_type()) => Ok(()),
        _ => Err(io::Error::other(format!("hostPath type check failed: {} is not a {expected}", host.path))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_path_must_be_of_its_type() {
        let root = tempfile::tempdir().unwrap();
        let _socket = std::os::unix::net::UnixListener::bind(root.path().join("socket")).unwrap();
        #[rustfmt::skip]
        let cases = [
            ("Directory",         "new/dir",     "is not a directory"),
            ("DirectoryOrCreate", "new/dir",     "Ok"),
            ("Directory",         "new/dir",     "Ok"),
            ("FileOrCreate",      "new/dir",     "is not a file"),
            ("FileOrCreate",      "absent/file", "cannot create"),
            ("File",              "new/file",    "is not a file"),
            ("FileOrCreate",      "new/file",    "Ok"),
            ("",                  "new/file",    "Ok"),
            ("Socket",            "new/file",    "is not a socket file"),
            ("Socket",            "socket",      "Ok"),
            ("CharDevice",        "/dev/null",   "Ok"),
            ("BlockDevice",       "/dev/null",   "is not a block device"),
        ];
        for (kind, path, expected) in cases {
            let path = root.path().join(path);
            let host = HostPath { path: path.display().to_string(), kind: kind.into() };
            let outcome = format!("{:?}", check_host_path(&path, &host));
            assert!(outcome.contains(expected), "{kind} {path:?}: {outcome}");
        }
    }
}
