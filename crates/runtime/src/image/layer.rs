//! Unpacks a layer into a directory that overlayfs can stack.
//!
//! A layer is untrusted. The kernel resolves each entry's directory with the layer as its root, and the last
//! component is never followed, so no path or link leads outside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use tar::EntryType;

use super::extended::{Attribute, Recorder};
use crate::error::{Context, Result};
use crate::files::{fd_path, open_dir};

const WHITEOUT_PREFIX: &[u8] = b".wh.";
const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";
const OPAQUE_XATTR: &str = "trusted.overlay.opaque";

/// Whether a directory hides the layers below it.
pub fn is_opaque(dir: &Path) -> bool {
    let mut value = [0];
    rustix::fs::lgetxattr(dir, OPAQUE_XATTR, &mut value[..]) == Ok(1) && value == *b"y"
}

/// Undoes gzip or zstd compression. Media types are often wrong, so the content decides.
pub fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    let whole: Box<dyn BufRead> =
        Box::new(BufReader::with_capacity(1 << 17, io::Cursor::new(magic.clone()).chain(source)));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => Box::new(whole),
    })
}

/// Unpacks an uncompressed tar stream into the empty directory `root`.
pub fn unpack(tar: &mut dyn Read, root: &Path) -> Result<()> {
    let mut layer =
        Layer { root: open_dir(root)?, whiteouts: Vec::new(), directories: Vec::new(), buffer: vec![0; 1 << 17] };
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
    for path in &layer.whiteouts {
        layer.white_out(path).context(format_args!("cannot hide {path:?}"))?;
    }
    // Filling a directory changes its time. A later entry may have replaced the directory, so errors are expected.
    for (path, time) in &layer.directories {
        let _ = layer.place(path).and_then(|place| place.set_time(*time));
    }
    Ok(())
}

struct Layer {
    root: OwnedFd,
    whiteouts: Vec<PathBuf>,
    directories: Vec<(PathBuf, u64)>,
    buffer: Vec<u8>,
}

type Entry<'a, 'b> = tar::Entry<'a, &'b mut dyn Read>;

impl Layer {
    fn add(&mut self, name: &Path, entry: &mut Entry, attributes: &[Attribute]) -> io::Result<()> {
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
                let original = self.place(&target)?;
                if original.kind()?.is_none() {
                    return Err(io::Error::other(format!(
                        "it is a hard link to {target:?}, which is not in this layer"
                    )));
                }
                return Ok(rustix::fs::linkat(&original.dir, original.name, dir, name, AtFlags::empty())?);
            }
            other => return Err(io::Error::other(format!("entries of type {other:?} are not supported"))),
        }
        place.set_attributes(entry.header(), attributes)?;
        let time = entry.header().mtime().unwrap_or(0);
        if is_dir {
            self.directories.push((path.clone(), time));
            return Ok(());
        }
        place.set_time(time)
    }

    fn copy(&mut self, entry: &mut Entry, mut file: File) -> io::Result<()> {
        loop {
            match entry.read(&mut self.buffer)? {
                0 => return Ok(()),
                count => io::Write::write_all(&mut file, &self.buffer[..count])?,
            }
        }
    }

    fn white_out(&self, path: &Path) -> io::Result<()> {
        let place = self.place(path)?;
        match place.kind()? {
            Some(FileType::Directory) => make_opaque(&place.path()),
            Some(_) => Ok(()),
            None => Ok(rustix::fs::mknodat(&place.dir, place.name, FileType::CharacterDevice, Mode::empty(), 0)?),
        }
    }

    /// Finds where a confined path lies, making the directories that the layer only implies.
    fn place<'a>(&self, path: &'a Path) -> io::Result<Place<'a>> {
        let parent = path.parent().unwrap_or(path);
        let dir = match self.resolve(parent) {
            Err(Errno::NOENT) => self.make_directories(parent)?,
            dir => dir?,
        };
        Ok(Place { dir, name: path.file_name().unwrap_or(".".as_ref()) })
    }

    fn make_directories(&self, path: &Path) -> io::Result<OwnedFd> {
        let (mut dir, mut walked) = (self.root.try_clone()?, PathBuf::new());
        for name in path {
            walked.push(name);
            if rustix::fs::mkdirat(&dir, name, Mode::RWXU).is_ok() {
                rustix::fs::chmodat(&dir, name, Mode::from_raw_mode(0o755), AtFlags::empty())?;
            }
            dir = self.resolve(&walked)?;
        }
        Ok(dir)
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

fn make_opaque(dir: &Path) -> io::Result<()> {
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
        unpack(&mut &builder.into_inner().unwrap()[..], &dir.path().join("root")).map(|()| dir)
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
    fn impossible_entries_are_refused() {
        for (entry, phrase) in [
            ((EntryType::Regular, "a/../../b", ""), "leaves the root"),
            ((EntryType::Symlink, "./", "elsewhere"), "must be a directory"),
            ((EntryType::Link, "a", "absent"), "not in this layer"),
            ((EntryType::Char, "etc/null", ""), "device"),
        ] {
            let message = unpacked(&[entry]).unwrap_err().to_string();
            assert!(message.contains(phrase), "{message}");
        }
    }
}
