//! Gives the files of a persistent volume to a pod's `fsGroup`.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

const FILE_BITS: u32 = 0o660;
/// With the set-group-ID bit, what is made later belongs to the group too.
const DIRECTORY_BITS: u32 = 0o2770;

/// Lets `group` read and write everything below `root`. With `trust_root`, does nothing if the root already allows it.
///
/// Containers chose the names in there, so no link is followed, and each change is to the very file that was opened.
pub fn give(root: &Path, group: u32, trust_root: bool) -> io::Result<()> {
    let found = fs::metadata(root)?;
    if trust_root && found.gid() == group && found.mode() & DIRECTORY_BITS == DIRECTORY_BITS {
        return Ok(());
    }
    let listing = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let mut open = vec![Dir::new(rustix::fs::open(root, listing, Mode::empty())?)?];
    while let Some(directory) = open.last_mut() {
        let Some(entry) = directory.read().transpose()? else {
            // A directory follows its content, so a root that has the group means that the walk finished.
            change(directory.fd()?, group, DIRECTORY_BITS)?;
            open.pop();
            continue;
        };
        if [c".", c".."].contains(&entry.file_name()) {
            continue;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(directory.fd()?, entry.file_name(), flags, Mode::empty()) {
            Err(Errno::NOENT) => continue,
            file => file?,
        };
        match FileType::from_raw_mode(rustix::fs::fstat(&file)?.st_mode) {
            FileType::Directory => open.push(Dir::new(rustix::fs::openat(&file, ".", listing, Mode::empty())?)?),
            FileType::Symlink => {}
            _ => change(file.as_fd(), group, FILE_BITS)?,
        }
    }
    Ok(())
}

fn change(file: impl AsRawFd, group: u32, bits: u32) -> io::Result<()> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let found = fs::metadata(&path)?;
    if found.gid() != group || found.mode() & bits != bits {
        chown(&path, None, Some(group))?;
        fs::set_permissions(&path, Permissions::from_mode(found.mode() | bits))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_walk_stays_inside_and_can_trust_the_root() {
        let root = tempfile::tempdir().unwrap();
        let [volume, inside, outside] = ["volume", "volume/deep/file", "outside"].map(|name| root.path().join(name));
        let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o7777;
        let make_private = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap();
        fs::create_dir_all(volume.join("deep")).unwrap();
        for file in [&inside, &outside] {
            fs::write(file, "").unwrap();
            make_private(file);
        }
        std::os::unix::fs::symlink(&outside, volume.join("link")).unwrap();
        let group = fs::metadata(&volume).unwrap().gid();

        give(&volume, group, true).unwrap();
        assert_eq!((mode(&inside), mode(&outside), mode(&volume.join("deep")) & 0o2770), (0o660, 0o400, 0o2770));
        make_private(&inside);
        give(&volume, group, true).unwrap();
        assert_eq!(mode(&inside), 0o400);
        give(&volume, group, false).unwrap();
        assert_eq!(mode(&inside), 0o660);
    }
}
