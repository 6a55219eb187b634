//! The mounts that the node makes, and their removal.

use std::ffi::{CString, OsString};
use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

/// Mounts a file system that has no device on `path`, unless something is mounted there. Returns whether it did.
pub fn ensure_mounted(path: &Path, kind: &str, options: &str) -> io::Result<bool> {
    fs::create_dir_all(path)?;
    if is_mount_point(path)? {
        return Ok(false);
    }
    rustix::mount::mount(kind, path, kind, MountFlags::NOSUID | MountFlags::NODEV, &*CString::new(options)?)
        .map_err(|error| io::Error::other(format!("cannot mount {kind} with options {options:?}: {error}")))?;
    Ok(true)
}

/// Lets mounts below a directory pass between the host and containers, whatever the mount that holds it does.
pub fn share(path: &Path) -> io::Result<()> {
    if !is_mount_point(path)? {
        rustix::mount::mount_bind(path, path)?;
    }
    Ok(rustix::mount::mount_change(path, MountPropagationFlags::SHARED)?)
}

/// Binds `sub_path` of `volume` to `target`, making it as a directory if it is missing.
///
/// Containers write to the volume while we look. So the kernel resolves the path, never outside the volume, and we
/// mount the very file that it opened.
pub fn bind_sub_path(volume: &Path, sub_path: &str, target: &Path) -> io::Result<()> {
    let opened = open_sub_path(volume, sub_path.as_ref())?;
    remove_tree(target)?;
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    match FileType::from_raw_mode(rustix::fs::fstat(&opened)?.st_mode) {
        FileType::Directory => fs::create_dir(target)?,
        _ => fs::write(target, "")?,
    }
    Ok(rustix::mount::mount_bind(format!("/proc/self/fd/{}", opened.as_raw_fd()), target)?)
}

fn open_sub_path(volume: &Path, sub_path: &Path) -> io::Result<OwnedFd> {
    const MAX_TRIES: usize = 1000;
    let root = rustix::fs::open(volume, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&root)?.st_mode);
    let open = |path: &Path, flags| -> rustix::io::Result<OwnedFd> {
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        // A rename or mount anywhere on the machine makes the kernel distrust a `..` in a link.
        let mut tries =
            (0..MAX_TRIES).map(|_| rustix::fs::openat2(&root, path, flags | OFlags::CLOEXEC, Mode::empty(), confined));
        tries.find(|result| !matches!(result, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    };
    let mut walked = PathBuf::from(".");
    let mut opened = open(&walked, OFlags::PATH)?;
    for part in sub_path.components().filter(|part| *part != Component::CurDir) {
        let Component::Normal(name) = part else {
            return Err(io::Error::other("it must be relative and must not contain '..'"));
        };
        walked.push(name);
        opened = match open(&walked, OFlags::PATH) {
            Err(Errno::NOENT) => {
                rustix::fs::mkdirat(&opened, name, mode)
                    .or_else(|e| if e == Errno::EXIST { Ok(()) } else { Err(e) })?;
                let made = open(&walked, OFlags::DIRECTORY)?;
                rustix::fs::fchmod(&made, mode)?;
                made
            }
            // The kernel refuses every absolute link, but one in a hostPath may well lead back into the volume. This
            // look is only a hint: what it finds is opened as confined as the rest.
            Err(Errno::XDEV) => {
                let outside = || io::Error::other("it leads outside the volume");
                let real = volume.join(&walked).canonicalize().map_err(|_| outside())?;
                walked = Path::new(".").join(real.strip_prefix(volume.canonicalize()?).map_err(|_| outside())?);
                open(&walked, OFlags::PATH).map_err(|_| outside())?
            }
            result => result?,
        };
    }
    Ok(opened)
}

fn is_mount_point(path: &Path) -> io::Result<bool> {
    let found = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    if found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    }
    Ok(mounts_under(path)?.iter().any(|mount| mount == path))
}

/// Unmounts whatever is at or below `path`, and only then deletes it, so that no other file system loses a file.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name), Ok(found)) = (path.parent(), path.file_name(), fs::symlink_metadata(path)) else {
        return Ok(());
    };
    let path = parent.canonicalize()?.join(name);
    let mut mounts = mounts_under(&path)?;
    while !mounts.is_empty() {
        // A mount that another hides cannot be reached until the next round.
        let detach = |mount| rustix::mount::unmount(mount, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        let failures: Vec<_> = mounts.iter().rev().map(detach).filter_map(Result::err).collect();
        let left = mounts_under(&path)?;
        if left.len() >= mounts.len() {
            let cause = failures.last().unwrap_or(&Errno::BUSY);
            return Err(io::Error::other(format!("cannot unmount {}: {cause}", left[0].display())));
        }
        mounts = left;
    }
    if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn mounts_under(path: &Path) -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/thread-self/mountinfo")?;
    let points = table.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    Ok(points.map(unescape).filter(|point| point.starts_with(path)).collect())
}

/// The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                path.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}

#[cfg(test)]
mod tests {
    use rustix::thread::UnshareFlags;

    use super::*;

    /// Gives this thread mounts of its own, which needs root.
    fn isolated() -> bool {
        // SAFETY: only the mount namespace and file system attributes are unshared, not the file descriptor table.
        if unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.is_err() {
            eprintln!("skipped: mounting needs root");
            return false;
        }
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        true
    }

    #[test]
    fn removal_does_not_reach_through_a_mount() {
        if !isolated() {
            return;
        }
        let root = tempfile::tempdir().unwrap();
        let (volume, pod) = (root.path().join("volume"), root.path().join("a pod"));
        fs::create_dir(&volume).unwrap();
        assert!(ensure_mounted(&pod.join("memory"), "tmpfs", "").unwrap());
        assert!(!ensure_mounted(&pod.join("memory"), "tmpfs", "").unwrap());
        bind_sub_path(&volume, "made/here", &pod.join("bound")).unwrap();
        fs::write(pod.join("bound/file"), "kept").unwrap();

        remove_tree(&pod).unwrap();
        assert!(!pod.exists());
        assert_eq!(fs::read_to_string(volume.join("made/here/file")).unwrap(), "kept");
    }

    #[test]
    fn a_sub_path_cannot_leave_its_volume() {
        let root = tempfile::tempdir().unwrap();
        let volume = root.path().join("volume");
        fs::create_dir(&volume).unwrap();
        std::os::unix::fs::symlink("..", volume.join("up")).unwrap();
        std::os::unix::fs::symlink(root.path(), volume.join("absolute")).unwrap();
        for sub_path in ["up", "up/new", "absolute/new", "../new"] {
            assert!(bind_sub_path(&volume, sub_path, &root.path().join("target")).is_err(), "{sub_path}");
        }
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
    }

    #[test]
    fn links_within_the_volume_are_followed() {
        let volume = tempfile::tempdir().unwrap();
        fs::create_dir_all(volume.path().join("real/deep")).unwrap();
        std::os::unix::fs::symlink("deep/..", volume.path().join("real/relative")).unwrap();
        std::os::unix::fs::symlink(volume.path().join("real"), volume.path().join("absolute")).unwrap();
        for (link, made) in [("real/relative", "first"), ("absolute", "second")] {
            open_sub_path(volume.path(), &Path::new(link).join(made)).unwrap();
            assert!(volume.path().join("real").join(made).is_dir(), "{link}");
        }
    }

    #[test]
    fn a_directory_that_is_swapped_for_a_link_never_leads_outside() {
        let root = tempfile::tempdir().unwrap();
        let [volume, outside, name, other] =
            ["volume", "outside", "volume/name", "volume/other"].map(|name| root.path().join(name));
        [&name, &outside].into_iter().try_for_each(fs::create_dir_all).unwrap();
        std::os::unix::fs::symlink(&outside, &other).unwrap();
        let swap = || rustix::fs::renameat_with(CWD, &name, CWD, &other, rustix::fs::RenameFlags::EXCHANGE).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| (0..5000).for_each(|_| swap()));
            for opened in (0..2000).filter_map(|_| open_sub_path(&volume, "name/made".as_ref()).ok()) {
                let real = fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd())).unwrap();
                assert!(real.starts_with(volume.canonicalize().unwrap()), "{real:?}");
            }
        });
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    }
}
