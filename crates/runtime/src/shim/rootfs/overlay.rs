//! Stacks an image's layers into a container's root.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::mount::{self, MountFlags, MountPropagationFlags};

use super::tree::{Depth, Tree};
use crate::api::IdRange;
use crate::error::{Context, Result};
use crate::files::{self, open_dir};

const ROOT: &str = "root";
const UPPER: &str = "upper";
const WORK: &str = "work";

/// Whose an overlay's files appear to be.
#[derive(Clone, Copy, Default)]
pub struct Ownership<'a> {
    pub users: Option<(IdRange, &'a OwnedFd)>,
    pub label: Option<&'a str>,
}

/// Makes the directories that [`mount_overlay`] needs.
pub fn prepare_overlay(dir: &Path) -> Result<()> {
    [ROOT, UPPER, WORK].into_iter().try_for_each(|name| files::make_private_dir(&dir.join(name)))?;
    // The upper directory's mode is that of the container's root.
    fs::set_permissions(dir.join(UPPER), Permissions::from_mode(0o755)).context("cannot prepare the writable layer")
}

/// Mounts layers under a writable one, and returns the mount point. It changes the working directory, so the caller
/// must have a mount namespace of its own.
pub fn mount_overlay(dir: &Path, layers: &[PathBuf]) -> Result<PathBuf> {
    mount_root(dir, layers, Ownership::default())
}

pub fn mount_root(dir: &Path, layers: &[PathBuf], ownership: Ownership) -> Result<PathBuf> {
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context("cannot detach from the host's mounts")?;
    let root = dir.join(ROOT);
    if let Some((IdRange { first, .. }, _)) = ownership.users {
        std::os::unix::fs::chown(dir.join(UPPER), Some(first), Some(first))
            .context("cannot give the writable layer to the pod's root")?;
    }
    let (upper, work) = (open_dir(&dir.join(UPPER))?, open_dir(&dir.join(WORK))?);
    // Without `volatile`, each exit would sync the whole file system, for a layer that no restart reuses.
    let writable = format!(",upperdir={},workdir={},index=off,volatile", upper.as_raw_fd(), work.as_raw_fd());
    // Overlayfs needs a lower layer, and for an image without any the empty mount point serves.
    stack(if layers.is_empty() { std::slice::from_ref(&root) } else { layers }, &writable, &root, ownership)?;
    Ok(root)
}

fn stack(layers: &[PathBuf], more_options: &str, target: &Path, ownership: Ownership) -> Result<()> {
    let lower = layers.iter().map(|layer| open_layer(layer, ownership)).collect::<Result<Vec<_>>>()?;
    // Options must fit in a page and cannot hold every character, so directories go by their descriptors' numbers.
    std::env::set_current_dir("/proc/thread-self/fd").context("cannot enter /proc")?;
    let numbers: Vec<_> = lower.iter().map(|layer| layer.as_raw_fd().to_string()).collect();
    let label = ownership.label.map(|label| format!(",context=\"{label}\"")).unwrap_or_default();
    let options = CString::new(format!("lowerdir={}{more_options}{label}", numbers.join(":")));
    let options = options.context("cannot mount the overlay")?;
    mount::mount("overlay", target, "overlay", MountFlags::empty(), &*options).context("cannot mount the overlay")
}

fn open_layer(layer: &Path, ownership: Ownership) -> Result<OwnedFd> {
    if let Some((_, namespace)) = ownership.users {
        // Overlayfs takes only attached mounts before Linux 6.15.
        Tree::copy(layer, Depth::Top)
            .and_then(|tree| tree.map_ids(namespace).and_then(|()| tree.attach(layer)))
            .context("cannot map an image's owners into the pod's user namespace")?;
    }
    open_dir(layer)
}
