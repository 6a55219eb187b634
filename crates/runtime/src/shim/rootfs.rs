//! Builds a container's root in its own mount namespace, so that the host never holds a mount of it.
//!
//! Mounts are made while the host's files are in reach, and attached from inside the root before it has a `/proc`.
//! So no link in an image or a volume, magic or not, can lead a mount or a new file out of it.

mod overlay;
mod tree;

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, MemfdFlags, Mode, OFlags, makedev};
use rustix::mount::{MountPropagationFlags, UnmountFlags};

use overlay::Ownership;
pub use overlay::{mount_overlay, prepare_overlay};
use tree::{Depth, Tree};

use super::{process, users};
use crate::api::IdRange;
use crate::error::{Context, Result, fail};
use crate::files::open_dir;
use crate::spec::{Device, Filesystem, MountPoint};

const NULL: (u32, u32) = (1, 3);
const STANDARD_DEVICES: [(&str, (u32, u32)); 6] =
    [("null", NULL), ("zero", (1, 5)), ("full", (1, 7)), ("random", (1, 8)), ("urandom", (1, 9)), ("tty", (5, 0))];
const STANDARD_LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Assembles all of the root but `/proc`, and leaves it as the working directory. The caller has a new mount
/// namespace, and is the host's root.
pub fn build(dir: &Path, filesystem: &Filesystem, working_dir: &Path, range: Option<IdRange>) -> Result<()> {
    let namespace = range.map(|_| users::namespace()).transpose()?;
    let ownership = Ownership { users: range.zip(namespace.as_ref()), label: filesystem.label.as_deref() };
    let points = || filesystem.mounts.iter().filter(|point| point.kind != "proc");
    let make = |point: &MountPoint| {
        let step = format_args!("cannot mount {} at {}", point.source.display(), point.target.display());
        make_tree(point, ownership).context(step)
    };
    // Mounting the root stops propagation to the host and covers the layers, so the host's files are bound first.
    let binds = points().map(|point| (point.kind == "bind").then(|| make(point)).transpose());
    let binds = binds.collect::<Result<Vec<_>>>()?;
    let root = overlay::mount_root(dir, &filesystem.layers, ownership)?;
    range.map(users::create_files_as_root).transpose()?;
    let trees = points().zip(binds).map(|(point, made)| Ok((point, made.map_or_else(|| make(point), Ok)?)));
    let trees = trees.collect::<Result<Vec<_>>>()?;

    within(&root, || {
        for path in ["/dev", "/proc", "/sys"].map(Path::new) {
            if path.symlink_metadata().is_ok_and(|file| !file.is_dir()) {
                fail!("{} in the image is not a directory", path.display());
            }
        }
        tree::make_dir("/proc".as_ref()).context("cannot create /proc")?;
        for (point, tree) in &trees {
            attach(tree, &point.target).context(format_args!("cannot mount at {}", point.target.display()))?;
        }
        filesystem.devices.as_deref().map(fill_dev).transpose().context("cannot create the container's devices")?;
        tree::make_dir(working_dir).context(format_args!("cannot create the working directory {working_dir:?}"))?;
        let seal = |path: &Path| tree::seal(path).context(format_args!("cannot make {} read-only", path.display()));
        filesystem.sealed.iter().try_for_each(|path| seal(path))
    })
}

/// Makes what [`build`] left the root, and gives it the `/proc` of the caller's PID namespace.
/// `inherited` says that the caller has since entered a user namespace, which locks the mounts as they are.
pub fn enter(filesystem: &Filesystem, inherited: bool) -> Result<()> {
    let here = Path::new(".");
    if inherited {
        // A locked mount cannot become the root, but a copy of it can.
        Tree::copy(here, Depth::All)
            .and_then(|copy| copy.attach(here).and_then(|()| copy.enter()))
            .context("cannot take over the container's root")?;
    }
    // In a user namespace the kernel allows this only while the host's /proc is there.
    let proc = Tree::create("proc", "nosuid,noexec,nodev", None).context("cannot mount /proc")?;
    rustix::process::pivot_root(here, here)
        .and_then(|()| rustix::mount::unmount(here, UnmountFlags::DETACH))
        .and_then(|()| rustix::process::chdir("/"))
        .context("cannot enter the container's root")?;
    proc.attach("/proc".as_ref()).context("cannot mount /proc")?;

    let unless_missing = |done: io::Result<()>| match done {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        done => done,
    };
    for path in &filesystem.read_only_paths {
        let copy = Tree::copy(path, Depth::All);
        unless_missing(copy.and_then(|copy| copy.restrict("ro", Depth::All).and_then(|()| copy.attach(path))))
            .context(format_args!("cannot make {} read-only", path.display()))?;
    }
    for path in &filesystem.masked_paths {
        let Ok(file) = path.metadata() else { continue };
        let mask = match file.is_dir() {
            true => Tree::create("tmpfs", "ro,nosuid,noexec,nodev", filesystem.label.as_deref()),
            false => open_null().and_then(|null| Tree::copy_open(&null)),
        };
        mask.and_then(|mask| mask.attach(path)).context(format_args!("cannot mask {}", path.display()))?;
    }
    Ok(())
}

/// Shows a terminal as `/dev/console`, where init systems write.
pub fn mount_console(terminal: &OwnedFd) -> io::Result<()> {
    // There is a /proc by now, through which a link could lead out of the root.
    let console = Path::new("/dev/console");
    match std::fs::File::create_new(console) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => Tree::copy_open(terminal)?.cover(console),
    }
}

/// Gives the container's null device to each standard stream that has the host's, whose owner and mode root could
/// change through it. A container that has lost its own gets an empty file.
pub fn replace_host_null() -> io::Result<()> {
    use rustix::stdio::{stderr, stdin, stdout};
    let affected = [stdin(), stdout(), stderr()].map(is_null);
    if !affected.contains(&true) {
        return Ok(());
    }
    let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let own = open_null().and_then(|_| Ok(rustix::fs::open("/dev/null", flags, Mode::empty())?));
    let null = match own.ok().filter(|null| is_null(null.as_fd())) {
        Some(null) => null,
        None => rustix::fs::memfd_create("null", MemfdFlags::CLOEXEC)?,
    };
    rustix::fs::fcntl_setfl(&null, OFlags::empty())?;
    Ok(process::connect_streams(affected.map(|affected| affected.then(|| null.as_fd())))?)
}

fn is_null(file: BorrowedFd) -> bool {
    rustix::fs::fstat(file).is_ok_and(|found| {
        FileType::from_raw_mode(found.st_mode).is_char_device() && found.st_rdev == makedev(NULL.0, NULL.1)
    })
}

fn make_tree(point: &MountPoint, ownership: Ownership) -> io::Result<Tree> {
    let has = |option| point.options.split(',').any(|given| given == option);
    if point.kind != "bind" {
        let takes_label = ["tmpfs", "devpts"].contains(&&*point.kind);
        return Tree::create(&point.kind, &point.options, ownership.label.filter(|_| takes_label));
    }
    let tree = Tree::copy(&point.source, if has("rbind") { Depth::All } else { Depth::Top })?;
    tree.restrict(&point.options, if has("rro") { Depth::All } else { Depth::Top })?;
    if !point.shared {
        tree.propagate(if point.follows_host {
            MountPropagationFlags::DOWNSTREAM
        } else {
            MountPropagationFlags::PRIVATE
        })?;
    }
    if let Some((_, namespace)) = ownership.users.filter(|_| point.id_mapped) {
        tree.map_ids(namespace)?;
    }
    Ok(tree)
}

/// Does work with `root` as the root directory, which is the working directory afterwards.
fn within(root: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (outside, inside) = (open_dir("/".as_ref())?, open_dir(root)?);
    let change_root = |dir: &OwnedFd| rustix::process::fchdir(dir).and_then(|()| rustix::process::chroot("."));
    change_root(&inside).context("cannot enter the container's root")?;
    work()?;
    change_root(&outside).and_then(|()| rustix::process::fchdir(&inside)).context("cannot leave the container's root")
}

fn attach(tree: &Tree, target: &Path) -> io::Result<()> {
    tree.make_mount_point(target)?;
    let target = target.canonicalize()?;
    if target == Path::new("/") || target.starts_with("/proc") {
        return Err(io::Error::other(format!("a link leads it to {}", target.display())));
    }
    tree.attach(&target)
}

/// What a volume has put there stays.
fn fill_dev(host_devices: &[Device]) -> io::Result<()> {
    let unless_present = |made: rustix::io::Result<()>| match made {
        Err(rustix::io::Errno::EXIST) => Ok(false),
        made => made.map(|()| true),
    };
    let dev = Path::new("/dev");
    let umask = rustix::process::umask(Mode::empty());
    for (name, (major, minor)) in STANDARD_DEVICES {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        unless_present(rustix::fs::mknodat(CWD, dev.join(name), kind, mode, makedev(major, minor)))?;
    }
    rustix::process::umask(umask);
    for (name, target) in STANDARD_LINKS {
        unless_present(rustix::fs::symlink(target, dev.join(name)))?;
    }
    for Device { path, block, number, mode, gid } in host_devices {
        tree::make_dir(path.parent().unwrap_or(dev))?;
        let (kind, mode) = (if *block { FileType::BlockDevice } else { FileType::CharacterDevice }, (*mode).into());
        if unless_present(rustix::fs::mknodat(CWD, path, kind, mode, *number))? {
            rustix::fs::chmod(path, mode)?;
            std::os::unix::fs::lchown(path, None, Some(*gid))?;
        }
    }
    Ok(())
}

/// A volume can put anything at this path, and a mask made of it would be a way into what it names.
fn open_null() -> io::Result<OwnedFd> {
    let null = rustix::fs::open("/dev/null", OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if !is_null(null.as_fd()) {
        return Err(io::Error::other("/dev/null is not the null device"));
    }
    Ok(null)
}
