//! Mounts that are made and configured in no place, and then attached. Nothing sees one half-made.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags,
};

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;

/// Whether something applies to one mount, or also to those below it.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Top,
    All,
}

/// The kernel's `struct mount_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    set: u64,
    clear: u64,
    propagation: u64,
    user_namespace: u64,
}

pub struct Tree(OwnedFd);

impl Tree {
    /// A bind mount.
    pub fn copy(source: &Path, depth: Depth) -> io::Result<Self> {
        Self::copy_at(CWD, source, depth)
    }

    pub fn copy_open(source: &OwnedFd) -> io::Result<Self> {
        Self::copy_at(source.as_fd(), "".as_ref(), Depth::Top)
    }

    fn copy_at(dir: BorrowedFd, source: &Path, depth: Depth) -> io::Result<Self> {
        let mut flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        flags.set(OpenTreeFlags::AT_RECURSIVE, depth == Depth::All);
        Ok(Self(mount::open_tree(dir, source, flags)?))
    }

    /// A new file system, with `options` as `mount` takes them and an SELinux label for all its files.
    pub fn create(kind: &str, options: &str, label: Option<&str>) -> io::Result<Self> {
        let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        let settings = options.split(',').filter_map(|option| option.split_once('='));
        for (key, value) in settings.chain([("source", kind)]).chain(label.map(|label| ("context", label))) {
            mount::fsconfig_set_string(&context, key, value)?;
        }
        mount::fsconfig_create(&context)?;
        Ok(Self(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags(options))?))
    }

    /// Adds restrictions such as `ro,nosuid` to those that the mount has.
    pub fn restrict(&self, options: &str, depth: Depth) -> io::Result<()> {
        set(self.0.as_fd(), depth, Attributes { set: flags(options).bits().into(), ..Default::default() })
    }

    pub fn propagate(&self, propagation: MountPropagationFlags) -> io::Result<()> {
        set(self.0.as_fd(), Depth::All, Attributes { propagation: propagation.bits().into(), ..Default::default() })
    }

    /// Shows each file's owner as the user with that number in a user namespace.
    pub fn map_ids(&self, user_namespace: &OwnedFd) -> io::Result<()> {
        let (map, user_namespace) = (MountAttrFlags::MOUNT_ATTR_IDMAP.bits().into(), user_namespace.as_raw_fd() as u64);
        set(self.0.as_fd(), Depth::Top, Attributes { set: map, user_namespace, ..Default::default() }).map_err(
            |error| {
                io::Error::other(format!("its file system must support ID-mapped mounts (tmpfs: Linux 6.3): {error}"))
            },
        )
    }

    /// Makes a file or a directory, as this needs, for it to be attached to.
    pub fn make_mount_point(&self, target: &Path) -> io::Result<()> {
        make(target, FileType::from_raw_mode(rustix::fs::fstat(&self.0)?.st_mode).is_dir(), MAX_LINKS)
    }

    pub fn attach(&self, target: &Path) -> io::Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(mount::move_mount(&self.0, "", CWD, target, flags)?)
    }

    /// Attaches it over `target` itself, even if that is a link.
    pub fn cover(&self, target: &Path) -> io::Result<()> {
        Ok(mount::move_mount(&self.0, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }

    /// Makes it the working directory.
    pub fn enter(&self) -> io::Result<()> {
        Ok(rustix::process::fchdir(&self.0)?)
    }
}

/// Makes an attached mount read-only, but not those below it.
pub fn seal(path: &Path) -> io::Result<()> {
    Tree(mount::open_tree(CWD, path, OpenTreeFlags::OPEN_TREE_CLOEXEC)?).restrict("ro", Depth::Top)
}

/// Makes a directory and its parents. Where a link leads nowhere, it makes what the link names.
pub fn make_dir(path: &Path) -> io::Result<()> {
    make(path, true, MAX_LINKS)
}

fn make(path: &Path, is_dir: bool, links: u32) -> io::Result<()> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound && links > 0 => {}
        found => return found.map(drop),
    }
    let parent = path.parent().unwrap_or("/".as_ref());
    if let Ok(target) = path.read_link() {
        return make(&parent.join(target), is_dir, links - 1);
    }
    make(parent, true, links)?;
    match if is_dir { fs::create_dir(path) } else { File::create_new(path).map(drop) } {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

fn flags(options: &str) -> MountAttrFlags {
    let flag = |option| match option {
        "ro" | "rro" => MountAttrFlags::MOUNT_ATTR_RDONLY,
        "nosuid" => MountAttrFlags::MOUNT_ATTR_NOSUID,
        "nodev" => MountAttrFlags::MOUNT_ATTR_NODEV,
        "noexec" => MountAttrFlags::MOUNT_ATTR_NOEXEC,
        "strictatime" => MountAttrFlags::MOUNT_ATTR_STRICTATIME,
        _ => MountAttrFlags::empty(),
    };
    options.split(',').map(flag).collect()
}

fn set(mount: BorrowedFd, depth: Depth, attributes: Attributes) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if depth == Depth::All { libc::AT_RECURSIVE } else { 0 };
    let (mount, size) = (mount.as_raw_fd(), size_of::<Attributes>());
    // SAFETY: the path ends in NUL, and the kernel reads `size` bytes of `attributes`.
    match unsafe { libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &raw const attributes, size) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
