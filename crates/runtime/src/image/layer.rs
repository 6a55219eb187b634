//! Unpacks a layer into a directory that overlayfs can stack.
//!
//! A layer is untrusted. The kernel resolves each entry's directory with the layer as its root, and the last
//! component is never followed, so no path or link leads outside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use tar::EntryType;

use super::bounds::Allowance;
use super::extended::{Attribute, Recorder};
use super::lookup::MAX_LINKS;
use super::merge::LooseEnds;
use crate::error::{Context, Result};
use crate::files::{fd_path, open_dir};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
const OPAQUE_XATTR: &str = "trusted.overlay.opaque";
/// Counts implied directories too. An empty file takes no space, but it takes an inode.
const MAX_ENTRIES: usize = if cfg!(test) { 100 } else { 1_000_000 };
/// Paths are held in memory until the layer ends.
const MAX_NAME_BYTES: usize = 256 << 20;
static ZEROS: [u8; 1 << 17] = [0; 1 << 17];

/// Whether a directory hides the layers below it.
pub fn is_opaque(dir: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(dir, OPAQUE_XATTR, &mut value[..]) == Ok(1) && value == *b"y"
}

/// Unpacks an uncompressed tar stream into the empty directory `root`.
pub fn unpack(tar: &mut dyn Read, root: &Path, allowance: Allowance) -> Result<LooseEnds> {
    let root = open_dir(root)?;
    let mut layer = Layer {
        real_root: fs::read_link(fd_path(&root)).context("cannot find the layer's directory")?,
        root,
        whiteouts: Vec::new(),
        directories: Vec::new(),
        ends: LooseEnds::default(),
        buffer: vec![0; ZEROS.len()],
        allowance,
        file_bytes: 0,
        entries_left: MAX_ENTRIES,
        name_bytes_left: MAX_NAME_BYTES,
    };
    let recorder = Recorder::new(tar);
    let mut source = &recorder;
    let mut archive = tar::Archive::new(&mut source as &mut dyn Read);
    recorder.start();
    for entry in archive.entries().context("cannot read the layer")? {
        let mut entry = entry.context("cannot read the layer")?;
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        let added = recorder.finish().and_then(|attributes| layer.add(&name, &mut entry, &attributes));
        added.and_then(|()| io::copy(&mut entry, &mut io::sink())).context(format_args!("cannot unpack {name:?}"))?;
        recorder.start();
    }
    // A whiteout applies to lower layers only, wherever it stands among this layer's entries.
    for path in std::mem::take(&mut layer.whiteouts) {
        layer.white_out(&path).context(format_args!("cannot hide {path:?}"))?;
    }
    // Filling a directory changes its time. A later entry may have replaced the directory, so errors are expected.
    for (path, time) in &layer.directories {
        let _ = layer.find(path).map(|place| place.set_time(*time));
    }
    Ok(layer.ends)
}

struct Layer {
    root: OwnedFd,
    real_root: PathBuf,
    whiteouts: Vec<PathBuf>,
    directories: Vec<(PathBuf, u64)>,
    ends: LooseEnds,
    buffer: Vec<u8>,
    allowance: Allowance,
    /// Sparse files make this more than the stream's length.
    file_bytes: u64,
    entries_left: usize,
    name_bytes_left: usize,
}

type Entry<'a, 'b> = tar::Entry<'a, &'b mut dyn Read>;

impl Layer {
    fn add(&mut self, name: &Path, entry: &mut Entry, attributes: &[Attribute]) -> io::Result<()> {
        self.count(name)?;
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let path = confine(name)?;
        let base = path.file_name().unwrap_or_default().as_bytes();
        if base == OPAQUE_MARKER {
            return make_opaque(&fd_path(&self.place(&path)?.dir).join("."));
        }
        if let Some(hidden) = base.strip_prefix(WHITEOUT_PREFIX) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(io::Error::other("the whiteout names no file"));
            }
            self.whiteouts.push(path.with_file_name(OsStr::from_bytes(hidden)));
            return Ok(());
        }
        if matches!(kind, EntryType::Char | EntryType::Block) {
            // Older base images carry a populated /dev, which the container's own /dev covers.
            return if path.starts_with("dev") {
                Ok(())
            } else {
                Err(io::Error::other("a layer may not hold a device"))
            };
        }
        let is_dir = kind.is_dir() || (kind.is_file() && name.as_os_str().as_bytes().ends_with(b"/"));
        if base.is_empty() && !is_dir {
            return Err(io::Error::other("the root must be a directory"));
        }

        let place = self.place(&path)?;
        let (dir, name) = (&place.dir, place.name);
        let existing = place.kind()?;
        match existing {
            Some(FileType::Directory) if is_dir => {}
            Some(FileType::Directory) => fs::remove_dir_all(place.path())?,
            Some(_) => rustix::fs::unlinkat(dir, name, AtFlags::empty())?,
            None => {}
        }
        let target = PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));
        match kind {
            _ if is_dir && existing == Some(FileType::Directory) => {}
            _ if is_dir => rustix::fs::mkdirat(dir, name, Mode::RWXU)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                self.copy(entry, File::from(rustix::fs::openat(dir, name, flags, Mode::RUSR)?))?;
            }
            EntryType::Symlink => rustix::fs::symlinkat(&target, dir, name)?,
            EntryType::Fifo => rustix::fs::mknodat(dir, name, FileType::Fifo, Mode::RUSR, 0)?,
            EntryType::Link => {
                let target = confine(&target)?;
                if let Some(original) = self.find(&target) {
                    return Ok(rustix::fs::linkat(&original.dir, original.name, dir, name, AtFlags::empty())?);
                }
                self.count(&target)?;
                self.ends.links.push((self.real_path(dir)?.join(name).into(), target.into()));
                return Ok(());
            }
            other => return Err(io::Error::other(format!("entries of type {other:?} are not supported"))),
        }
        place.set_attributes(entry.header(), attributes)?;
        let time = entry.header().mtime().unwrap_or(0);
        if is_dir {
            if !self.ends.implied.is_empty() {
                self.ends.implied.remove(self.real_path(dir)?.join(name).as_os_str());
            }
            self.directories.push((path.clone(), time));
            return Ok(());
        }
        place.set_time(time)
    }

    fn count(&mut self, name: &Path) -> io::Result<()> {
        let left = self.entries_left.checked_sub(1).zip(self.name_bytes_left.checked_sub(name.as_os_str().len()));
        (self.entries_left, self.name_bytes_left) = left.ok_or_else(|| {
            let limits = format!("{MAX_ENTRIES} entries or {} MiB of names", MAX_NAME_BYTES >> 20);
            io::Error::other(format!("the layer has more than {limits}, as a decompression bomb does"))
        })?;
        Ok(())
    }

    /// Long runs of zeros become holes, so a sparse file stays sparse.
    fn copy(&mut self, entry: &mut Entry, file: File) -> io::Result<()> {
        const SHORTEST_HOLE: usize = 4096;
        let (mut length, mut ends_in_hole) = (0, false);
        loop {
            let count = entry.read(&mut self.buffer)?;
            if count == 0 {
                return if ends_in_hole { file.set_len(length) } else { Ok(()) };
            }
            self.file_bytes += count as u64;
            self.allowance.check(self.file_bytes)?;
            ends_in_hole = count >= SHORTEST_HOLE && self.buffer[..count] == ZEROS[..count];
            if !ends_in_hole {
                file.write_all_at(&self.buffer[..count], length)?;
            }
            length += count as u64;
        }
    }

    fn white_out(&mut self, path: &Path) -> io::Result<()> {
        let place = self.place(path)?;
        match place.kind()? {
            Some(FileType::Directory) => {
                // It replaces what is below, and so takes nothing from it.
                self.ends.implied.remove(self.real_path(&place.dir)?.join(place.name).as_os_str());
                make_opaque(&place.path())
            }
            Some(_) => Ok(()),
            None => Ok(rustix::fs::mknodat(&place.dir, place.name, FileType::CharacterDevice, Mode::empty(), 0)?),
        }
    }

    /// Finds where a confined path lies, making the directories that the layer only implies.
    fn place<'a>(&mut self, path: &'a Path) -> io::Result<Place<'a>> {
        let parent = path.parent().unwrap_or(path);
        let dir = match self.resolve(parent) {
            Err(Errno::NOENT) => self.make_directories(parent, &mut 0)?,
            dir => dir?,
        };
        Ok(Place { dir, name: path.file_name().unwrap_or(".".as_ref()) })
    }

    /// Where a confined path lies, if the layer has something there.
    fn find<'a>(&self, path: &'a Path) -> Option<Place<'a>> {
        let dir = self.resolve(path.parent().unwrap_or(path)).ok()?;
        Some(Place { dir, name: path.file_name().unwrap_or(".".as_ref()) })
            .filter(|place| matches!(place.kind(), Ok(Some(_))))
    }

    fn make_directories(&mut self, path: &Path, links: &mut usize) -> io::Result<OwnedFd> {
        let (mut dir, mut walked) = (self.root.try_clone()?, PathBuf::new());
        for name in path {
            walked.push(name);
            dir = match self.resolve(&walked) {
                Err(Errno::NOENT) => self.imply(&dir, name, links)?,
                found => found?,
            };
        }
        Ok(dir)
    }

    /// Makes the directory `name`, or what it points to if it is a link to a directory of a lower layer.
    fn imply(&mut self, parent: &OwnedFd, name: &OsStr, links: &mut usize) -> io::Result<OwnedFd> {
        let parent_path = self.real_path(parent)?;
        if let Ok(target) = fs::read_link(fd_path(parent).join(name)) {
            *links += 1;
            return if *links > MAX_LINKS {
                Err(Errno::LOOP.into())
            } else {
                self.make_directories(&parent_path.join(target), links)
            };
        }
        let path = parent_path.join(name);
        self.count(&path)?;
        rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        rustix::fs::chmodat(parent, name, Mode::from_raw_mode(0o755), AtFlags::empty())?;
        let made = self.resolve(&path)?;
        self.ends.implied.insert(path.into());
        Ok(made)
    }

    /// An open directory's path from the root, with no link on the way.
    fn real_path(&self, dir: &OwnedFd) -> io::Result<PathBuf> {
        Ok(fs::read_link(fd_path(dir))?.strip_prefix(&self.real_root).map_err(io::Error::other)?.to_owned())
    }

    fn resolve(&self, dir: &Path) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        loop {
            match rustix::fs::openat2(&self.root, Path::new(".").join(dir), flags, Mode::empty(), within) {
                // A rename or mount anywhere on the machine makes the kernel distrust a `..` in a link.
                Err(Errno::AGAIN) => {}
                result => return result,
            }
        }
    }
}

/// A name in a directory of the layer.
struct Place<'a> {
    dir: OwnedFd,
    name: &'a OsStr,
}

impl Place<'_> {
    fn path(&self) -> PathBuf {
        fd_path(&self.dir).join(self.name)
    }

    fn kind(&self) -> io::Result<Option<FileType>> {
        match rustix::fs::statat(&self.dir, self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            status => Ok(Some(FileType::from_raw_mode(status?.st_mode))),
        }
    }

    /// The owner goes first, since changing it clears set-id bits and file capabilities.
    fn set_attributes(&self, header: &tar::Header, attributes: &[Attribute]) -> io::Result<()> {
        // Some archivers leave these fields blank for root.
        let id = |field: io::Result<u64>| {
            let id = u32::try_from(field.unwrap_or(0)).ok().filter(|id| *id != u32::MAX);
            id.ok_or_else(|| io::Error::other("the owner's id is out of range"))
        };
        let (uid, gid) = (Uid::from_raw(id(header.uid())?), Gid::from_raw(id(header.gid())?));
        rustix::fs::chownat(&self.dir, self.name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW).map_err(
            |error| {
                io::Error::other(format!(
                    "cannot give it to user {} (images are unpacked as root): {error}",
                    uid.as_raw()
                ))
            },
        )?;
        if header.entry_type() != EntryType::Symlink {
            rustix::fs::chmodat(&self.dir, self.name, Mode::from_raw_mode(header.mode()? & 0o7777), AtFlags::empty())?;
        }
        for (name, value) in attributes {
            // These describe the machine that built the image; here they would steer overlayfs and SELinux.
            if name.starts_with(b"trusted.") || name == b"security.selinux" {
                continue;
            }
            match rustix::fs::lsetxattr(self.path(), &name[..], value, XattrFlags::empty()) {
                // Foreign kinds (macOS's) are unsupported, and links cannot have user attributes.
                Err(Errno::NOTSUP | Errno::PERM) if !name.starts_with(b"security.") => {}
                result => result?,
            }
        }
        Ok(())
    }

    fn set_time(&self, seconds: u64) -> io::Result<()> {
        let time = Timespec { tv_sec: seconds.try_into().unwrap_or(0), tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        Ok(rustix::fs::utimensat(&self.dir, self.name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

pub fn make_opaque(dir: &Path) -> io::Result<()> {
    Ok(rustix::fs::lsetxattr(dir, OPAQUE_XATTR, b"y", XattrFlags::empty())?)
}

/// A path relative to an archive's root, without `.` or `..`.
pub fn confine(path: &Path) -> io::Result<PathBuf> {
    let mut confined = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => confined.push(name),
            Component::ParentDir if !confined.pop() => return Err(io::Error::other("the path leaves the root")),
            _ => {}
        }
    }
    Ok(confined)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::lookup;

    /// Unpacks entries of the current user's, each a type, a path, and contents or a link's target.
    fn unpacked(entries: &[(EntryType, &str, &str)]) -> Result<tempfile::TempDir> {
        let mut builder = tar::Builder::new(Vec::new());
        for &(kind, path, text) in entries {
            let (mut header, contents) = (tar::Header::new_ustar(), if kind.is_file() { text } else { "" });
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.set_link_name_literal(&text[contents.len()..]).unwrap();
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_uid(rustix::process::geteuid().as_raw().into());
            header.set_gid(rustix::process::getegid().as_raw().into());
            header.set_size(contents.len() as u64);
            header.set_cksum();
            builder.append(&header, contents.as_bytes()).unwrap();
        }
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir(dir.path().join("root")).unwrap();
        unpack(&mut &builder.into_inner().unwrap()[..], &dir.path().join("root"), Allowance::default()).map(|_| dir)
    }

    #[test]
    fn links_never_lead_outside_the_root() {
        use EntryType::{Regular, Symlink};
        let dir = unpacked(&[
            (Symlink, "up", ".."),
            (Regular, "up/through", "1"),
            (Symlink, "replaced", "../beside"),
            (Regular, "replaced", "2"),
            (Regular, "/absolute/./a/../file", "3"),
            (Symlink, "loop", "loop"),
        ])
        .unwrap();
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
        let read = |path: &str| lookup::read(&[dir.path().join("root")], path.as_ref());
        let contents = ["/through", "/replaced", "/up/up/absolute/file", "/loop"].map(read);
        assert_eq!(contents, [Some("1".into()), Some("2".into()), Some("3".into()), None]);
    }

    #[test]
    fn entries_and_implied_directories_are_counted() {
        let deep = ["a", "b", "c"].map(|top| format!("{top}/{}file", "d/".repeat(40)));
        let deep = deep.each_ref().map(|path| (EntryType::Regular, &**path, ""));
        for entries in [&deep[..], &[(EntryType::Regular, "same", ""); MAX_ENTRIES + 1]] {
            assert!(unpacked(&entries[..2]).is_ok());
            assert!(unpacked(entries).unwrap_err().to_string().contains("more than 100 entries"));
        }
    }

    #[test]
    fn impossible_entries_are_refused() {
        for (entry, phrase) in [
            ((EntryType::Regular, "a/../../b", ""), "leaves the root"),
            ((EntryType::Symlink, "./", "elsewhere"), "must be a directory"),
            ((EntryType::Link, "a", "../outside"), "leaves the root"),
            ((EntryType::Char, "etc/null", ""), "device"),
        ] {
            let message = unpacked(&[entry]).unwrap_err().to_string();
            assert!(message.contains(phrase), "{message}");
        }
    }
}
