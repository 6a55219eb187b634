//! Makes new trees out of stored layers. Files are hard links, so a tree costs only its directories.
//!
//! Layers are unpacked alone, in parallel, and shared between images, but a few mean something only on top of others.
//! Such a layer is [`fit`]ted to each stack that it appears in.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags};
use serde::{Deserialize, Serialize};

use super::layer::{is_opaque, make_opaque};
use super::lookup::{self, Found};

/// The kernel's limit on a list of attributes, and on one's value.
const MAX_ATTRIBUTE_BYTES: usize = 1 << 16;

/// What a layer leaves to those below it. Paths are relative to its root.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LooseEnds {
    /// Directories that hold entries but have none of their own. Each is whatever the lower layers have there.
    pub implied: BTreeSet<OsString>,
    /// Hard links to files that the layer lacks, and their targets.
    pub links: Vec<(OsString, OsString)>,
}

impl LooseEnds {
    pub fn is_empty(&self) -> bool {
        self.implied.is_empty() && self.links.is_empty()
    }

    /// Whether the layer would be wrong if it were stacked as it is on `lower`, which is from the top down.
    pub fn matter_on(&self, lower: &[PathBuf]) -> bool {
        let differs = |path: &OsString| {
            lookup::resolve(lower, path.as_ref(), true).is_some_and(|Found { path: real, kind, .. }| {
                kind.is_dir() && (real != *path || (kind.mode() & 0o7777, kind.uid(), kind.gid()) != (0o755, 0, 0))
            })
        };
        !self.links.is_empty() || self.implied.iter().any(differs)
    }
}

/// Fills `root` with `layer` as it is meant on top of `lower`.
pub fn fit(layer: &Path, ends: &LooseEnds, lower: &[PathBuf], root: &Path) -> io::Result<()> {
    if is_opaque(layer) {
        make_opaque(root)?;
    }
    let stack = lookup::visible([root.to_owned()].into_iter().chain(lower.iter().cloned()));
    let mut tree = Tree { root, stack, originals: Vec::new() };
    // Each directory of the layer, and where it goes.
    let mut pending = vec![(PathBuf::new(), PathBuf::new())];
    while let Some((from, to)) = pending.pop() {
        for entry in fs::read_dir(layer.join(&from))? {
            let entry = entry?;
            let (source, from, to) = (entry.path(), from.join(entry.file_name()), to.join(entry.file_name()));
            if !entry.file_type()?.is_dir() {
                tree.link(&source, &to)?;
                continue;
            }
            let inherited = if ends.implied.contains(from.as_os_str()) { tree.inherit(&to)? } else { None };
            if inherited.is_none() {
                tree.directory(&source, &to)?;
            }
            let to = inherited.unwrap_or(to);
            if is_opaque(&source) {
                make_opaque(&root.join(&to))?;
            }
            pending.push((from, to));
        }
    }
    for (path, target) in &ends.links {
        tree.late_link(layer, path.as_ref(), target.as_ref(), lower)?;
    }
    tree.restore_times()
}

/// Fills `root` with what a container would see of `layers`, which are from the top down.
pub fn flatten(layers: &[PathBuf], root: &Path) -> io::Result<()> {
    let mut tree = Tree { root, stack: Vec::new(), originals: Vec::new() };
    // Each directory, and its copies in the layers that show through.
    let mut pending = vec![(PathBuf::new(), layers.to_vec())];
    while let Some((directory, copies)) = pending.pop() {
        let mut seen = BTreeSet::new();
        for (depth, copy) in copies.iter().enumerate() {
            for entry in fs::read_dir(copy)? {
                let entry = entry?;
                let (name, kind) = (entry.file_name(), entry.file_type()?);
                // A device in a layer is a whiteout.
                if !seen.insert(name.clone()) || kind.is_char_device() {
                    continue;
                }
                let path = directory.join(&name);
                if kind.is_dir() {
                    tree.directory(&entry.path(), &path)?;
                    pending.push((path, lookup::copies_of_directory(&copies[depth..], &name)));
                } else {
                    tree.link(&entry.path(), &path)?;
                }
            }
        }
    }
    tree.restore_times()
}

/// A tree being built. It never loses a directory, so a path that was free of links stays so and cannot lead outside.
struct Tree<'a> {
    root: &'a Path,
    /// The tree itself and the layers below it.
    stack: Vec<PathBuf>,
    /// Each directory made, and what it is a copy of.
    originals: Vec<(PathBuf, fs::Metadata)>,
}

impl Tree<'_> {
    fn link(&self, source: &Path, path: &Path) -> io::Result<()> {
        let target = self.root.join(path);
        match target.symlink_metadata() {
            Ok(found) if found.is_dir() => {
                return Err(io::Error::other(format!("{path:?} is both a directory and a file")));
            }
            Ok(_) => fs::remove_file(&target)?,
            Err(_) => {}
        }
        fs::hard_link(source, target)
    }

    /// Makes a directory, if there is none, and gives it the owner, mode and attributes of `source`.
    fn directory(&mut self, source: &Path, path: &Path) -> io::Result<()> {
        let (target, original) = (self.root.join(path), source.symlink_metadata()?);
        match target.symlink_metadata() {
            Ok(found) if found.is_dir() => {}
            Ok(_) => fs::remove_file(&target).and_then(|()| fs::create_dir(&target))?,
            Err(_) => fs::create_dir(&target)?,
        }
        lchown(&target, Some(original.uid()), Some(original.gid()))?;
        fs::set_permissions(&target, Permissions::from_mode(original.mode()))?;
        copy_attributes(source, &target)?;
        self.originals.push((target, original));
        Ok(())
    }

    /// Copies up the directory that the stack has at `path`, if it has one, and returns its path without links.
    fn inherit(&mut self, path: &Path) -> io::Result<Option<PathBuf>> {
        let Some(found) = lookup::resolve(&self.stack, path, true).filter(|found| found.kind.is_dir()) else {
            return Ok(None);
        };
        let mut walked = PathBuf::new();
        for name in &found.path {
            walked.push(name);
            let step = lookup::resolve(&self.stack, &walked, false).ok_or(io::ErrorKind::NotFound)?;
            if !step.on_disk.starts_with(self.root) {
                self.directory(&step.on_disk, &walked)?;
            }
        }
        Ok(Some(found.path))
    }

    fn late_link(&mut self, layer: &Path, path: &Path, target: &Path, lower: &[PathBuf]) -> io::Result<()> {
        // A later entry of the layer has taken its place.
        if lookup::resolve(&[layer.to_owned()], path, false).is_some() {
            return Ok(());
        }
        // The layer may hide the file that it links to, as a rename does.
        let source = [&self.stack[..], lower].into_iter().find_map(|layers| lookup::resolve(layers, target, false));
        let source = source.filter(|source| !source.kind.is_dir()).ok_or_else(|| {
            io::Error::other(format!("{path:?} is a hard link to {target:?}, which is not a file in the image"))
        })?;
        match (self.inherit(path.parent().unwrap_or(path))?, path.file_name()) {
            (Some(parent), Some(name)) => self.link(&source.on_disk, &parent.join(name)),
            _ => Ok(()),
        }
    }

    /// Filling a directory changes its time.
    fn restore_times(self) -> io::Result<()> {
        self.originals.iter().try_for_each(|(path, original)| {
            let time = Timespec { tv_sec: original.mtime(), tv_nsec: 0 };
            let times = Timestamps { last_access: time, last_modification: time };
            Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
        })
    }
}

/// Leaves out overlayfs's own, which hold for one place in one stack, and the label that this machine gave.
fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    let (mut names, mut value) = (vec![0; MAX_ATTRIBUTE_BYTES], vec![0; MAX_ATTRIBUTE_BYTES]);
    let length = rustix::fs::llistxattr(from, &mut names[..]).unwrap_or(0);
    let is_copied = |name: &&[u8]| !name.is_empty() && !name.starts_with(b"trusted.") && *name != b"security.selinux";
    for name in names[..length].split(|byte| *byte == 0).filter(is_copied) {
        let length = rustix::fs::lgetxattr(from, name, &mut value[..])?;
        rustix::fs::lsetxattr(to, name, &value[..length], XattrFlags::empty())?;
    }
    Ok(())
}
