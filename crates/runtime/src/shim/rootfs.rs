//! Builds a container's root in its own mount namespace, so that the host never holds a mount of it.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use libcontainer::oci_spec::runtime as oci;
use libcontainer::rootfs::RootFS;
use libcontainer::syscall::syscall::create_syscall;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use crate::error::{Context, Result, fail};
use crate::files::{self, open_dir};
use crate::spec::Filesystem;

const ROOT: &str = "root";
const UPPER: &str = "upper";
const WORK: &str = "work";

/// Makes the directories that [`mount_overlay`] needs.
pub fn prepare_overlay(dir: &Path) -> Result<()> {
    [ROOT, UPPER, WORK].into_iter().try_for_each(|name| files::make_private_dir(&dir.join(name)))?;
    // The upper directory's mode is that of the container's root.
    fs::set_permissions(dir.join(UPPER), Permissions::from_mode(0o755)).context("cannot prepare the writable layer")
}

/// Mounts layers under a writable one, and returns the mount point. It changes the working directory, so the caller
/// must have a mount namespace of its own.
pub fn mount_overlay(dir: &Path, layers: &[PathBuf]) -> Result<PathBuf> {
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .context("cannot detach from the host's mounts")?;
    let root = dir.join(ROOT);
    // Overlayfs needs a lower layer, and for an image without any the empty mount point serves.
    let layers = if layers.is_empty() { std::slice::from_ref(&root) } else { layers };
    let lower = layers.iter().map(|layer| open_dir(layer)).collect::<Result<Vec<_>>>()?;
    let (upper, work) = (open_dir(&dir.join(UPPER))?, open_dir(&dir.join(WORK))?);
    // Options must fit in a page and cannot hold every character, so directories go by their descriptors' numbers.
    std::env::set_current_dir("/proc/thread-self/fd").context("cannot enter /proc")?;
    let numbers: Vec<_> = lower.iter().map(|layer| layer.as_raw_fd().to_string()).collect();
    // Without `volatile`, each exit would sync the whole file system, for a layer that no restart reuses.
    let (upper, work) = (upper.as_raw_fd(), work.as_raw_fd());
    let options = format!("lowerdir={},upperdir={upper},workdir={work},index=off,volatile", numbers.join(":"));
    let options = CString::new(options).context("cannot mount the overlay")?;
    mount::mount("overlay", &root, "overlay", MountFlags::empty(), &*options).context("cannot mount the overlay")?;
    Ok(root)
}

/// Leaves the calling process, which has a new mount namespace, inside the container's root.
pub fn enter(container_dir: &Path, filesystem: &Filesystem, working_dir: &Path) -> Result<()> {
    let root = mount_overlay(container_dir, &filesystem.layers)?;
    // libcontainer fills /dev by plain paths, which a link in the image would lead out of the root.
    for name in ["dev", "proc", "sys"] {
        if root.join(name).symlink_metadata().is_ok_and(|file| !file.is_dir()) {
            fail!("/{name} in the image is not a directory");
        }
    }
    let (spec, linux) = oci_spec(filesystem);
    match filesystem.devices {
        Some(_) => RootFS::new().prepare_rootfs(&spec, &root, false, false),
        None => RootFS::new().mount_to_rootfs(&linux, &spec, &root, false),
    }
    .context("cannot mount the container's volumes and devices")?;
    create_syscall().pivot_rootfs(&root).context("cannot enter the container's root")?;

    // Every bind starts out following the host's mounts, as libcontainer ignores propagation options.
    let follows_host = |path: &Path| filesystem.mounts.iter().any(|m| m.follows_host && m.target.starts_with(path));
    for private in filesystem.mounts.iter().filter(|m| m.options.starts_with("rbind") && !m.follows_host) {
        let depth =
            if follows_host(&private.target) { MountPropagationFlags::empty() } else { MountPropagationFlags::REC };
        mount::mount_change(&private.target, MountPropagationFlags::PRIVATE | depth)
            .context(format_args!("cannot make {} private", private.target.display()))?;
    }
    fs::create_dir_all(working_dir).context(format_args!("cannot create the working directory {working_dir:?}"))?;
    restrict(filesystem)
}

fn restrict(filesystem: &Filesystem) -> Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let seal = |path: &Path| {
        let kept = if path == Path::new("/") { MountFlags::empty() } else { inert };
        mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | kept, "")
    };
    for path in &filesystem.sealed {
        seal(path).context(format_args!("cannot make {} read-only", path.display()))?;
    }
    for path in &filesystem.read_only_paths {
        match mount::mount_bind_recursive(path, path) {
            Err(Errno::NOENT) => {}
            bound => {
                bound.and_then(|()| seal(path)).context(format_args!("cannot make {} read-only", path.display()))?
            }
        }
    }
    for path in &filesystem.masked_paths {
        match path.metadata() {
            Ok(file) if file.is_dir() => mount::mount("tmpfs", path, "tmpfs", MountFlags::RDONLY | inert, None),
            Ok(_) => mount::mount_bind("/dev/null", path),
            Err(_) => Ok(()),
        }
        .context(format_args!("cannot mask {}", path.display()))?;
    }
    Ok(())
}

fn oci_spec(filesystem: &Filesystem) -> (oci::Spec, oci::Linux) {
    let mounts = filesystem.mounts.iter().map(|point| {
        let mut mount = oci::Mount::default();
        mount.set_typ(Some(point.kind.clone())).set_source(Some(point.source.clone()));
        mount.set_destination(point.target.clone());
        mount.set_options(Some(point.options.split(',').map(str::to_owned).collect()));
        mount
    });
    let devices = filesystem.devices.iter().flatten().map(|host| {
        let mut device = oci::LinuxDevice::default();
        device.set_path(host.path.clone()).set_file_mode(Some(host.mode)).set_gid(Some(host.gid));
        device.set_typ(if host.block { oci::LinuxDeviceType::B } else { oci::LinuxDeviceType::C });
        device.set_major(rustix::fs::major(host.number).into()).set_minor(rustix::fs::minor(host.number).into());
        device
    });
    let mut linux = oci::Linux::default();
    linux.set_devices(Some(devices.collect()));
    let mut spec = oci::Spec::default();
    spec.set_mounts(Some(mounts.collect())).set_linux(Some(linux.clone()));
    (spec, linux)
}
