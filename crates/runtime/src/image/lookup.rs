//! Finds a file as a container would, without mounting the image.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::layer::is_opaque;

pub const MAX_LINKS: usize = 40;
const MAX_BYTES: u64 = 16 << 20;

/// What an image has at some path.
pub struct Found {
    /// Relative to the image's root, with no link on the way.
    pub path: PathBuf,
    /// Its topmost copy.
    pub on_disk: PathBuf,
    pub kind: Metadata,
}

/// The contents of a regular file, given the layers from the top down.
pub fn read(layers: &[PathBuf], path: &Path) -> Option<Vec<u8>> {
    let (found, mut contents) = (resolve(layers, path, true).filter(|found| found.kind.is_file())?, Vec::new());
    File::open(found.on_disk).ok()?.take(MAX_BYTES).read_to_end(&mut contents).ok()?;
    Some(contents)
}

/// Walks a path through layers that are from the top down. Links lead no higher than the image's root.
pub fn resolve(layers: &[PathBuf], path: &Path, follow_last: bool) -> Option<Found> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut remaining = reversed(path);
    // Each directory on the way, and its copies in the layers that show through.
    let mut walked = vec![(PathBuf::new(), layers.to_vec())];
    let mut links = 0;
    while let Some(name) = remaining.pop() {
        match name.to_str() {
            Some("/") => walked.truncate(1),
            Some("..") => walked.truncate((walked.len() - 1).max(1)),
            Some(".") => {}
            _ => {
                let (parent, copies) = walked.last()?;
                let (kind, on_disk) = entries(copies, &name).next()?;
                let path = parent.join(&name);
                if kind.is_symlink() && links < MAX_LINKS && (follow_last || !remaining.is_empty()) {
                    links += 1;
                    remaining.extend(reversed(&fs::read_link(on_disk).ok()?));
                } else if kind.is_dir() {
                    walked.push((path, copies_of_directory(copies, &name)));
                } else {
                    let is_whiteout = kind.file_type().is_char_device();
                    let is_loop = kind.is_symlink() && follow_last;
                    return (remaining.is_empty() && !is_whiteout && !is_loop).then_some(Found { path, on_disk, kind });
                }
            }
        }
    }
    let (path, copies) = walked.pop()?;
    let on_disk = copies.into_iter().next()?;
    Some(Found { path, kind: on_disk.symlink_metadata().ok()?, on_disk })
}

/// The copies of the directory `name` that show through, given those of its parent.
pub fn copies_of_directory(parents: &[PathBuf], name: &OsStr) -> Vec<PathBuf> {
    visible(entries(parents, name).take_while(|(kind, _)| kind.is_dir()).map(|(_, path)| path))
}

fn entries(parents: &[PathBuf], name: &OsStr) -> impl Iterator<Item = (Metadata, PathBuf)> {
    parents.iter().map(move |dir| dir.join(name)).filter_map(|path| Some((path.symlink_metadata().ok()?, path)))
}

/// Directories from the top down, as far as the first opaque one.
pub fn visible(dirs: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut visible = Vec::new();
    for dir in dirs {
        // A layer that an image repeats is wholly covered by its upper copy, and overlayfs refuses both.
        if visible.contains(&dir) {
            continue;
        }
        let opaque = is_opaque(&dir);
        visible.push(dir);
        if opaque {
            break;
        }
    }
    visible
}
