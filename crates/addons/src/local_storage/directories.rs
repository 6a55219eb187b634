//! Makes and removes the volumes' directories.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use keelson_node::remove_tree;
use keelson_primitives::names::is_dns_subdomain;

/// The folder of all volumes. A path in it follows from a volume's name, and is never taken from its spec.
pub struct Directories(PathBuf);

impl Directories {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("volumes"))
    }

    /// `None` for a name that could lead anywhere else.
    pub fn path_of(&self, volume: &str) -> Option<PathBuf> {
        is_dns_subdomain(volume).then(|| self.0.join(volume))
    }
}

/// Any user in a pod may write to the directory. The folder around it keeps this machine's users out.
pub async fn make(path: PathBuf) -> io::Result<()> {
    let make = move || {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        if fs::metadata(&path)?.permissions().mode() & 0o777 == 0o700 {
            fs::set_permissions(&path, Permissions::from_mode(0o777))?;
        }
        // The volume that is about to name the directory must not outlast it in a power cut.
        path.ancestors().take(3).try_for_each(|directory| File::open(directory)?.sync_all())
    };
    tokio::task::spawn_blocking(make).await?
}

/// A privileged pod can leave a mount in its volume. Nothing is deleted through that.
pub async fn remove(path: PathBuf) -> io::Result<()> {
    tokio::task::spawn_blocking(move || remove_tree(&path)).await?
}

/// Deletes every volume in the data directory of a stopped node.
pub fn reset(data_dir: &Path) -> io::Result<()> {
    remove_tree(&Directories::new(data_dir).0)
}
