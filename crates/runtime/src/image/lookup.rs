//! Reads a file as a container would see it, without mounting the image.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::layer::is_opaque;

const MAX_LINKS: usize = 40;
const MAX_BYTES: u64 = 16 << 20;

/// The contents of a regular file, given the layers from the top down.
pub fn read(layers: &[PathBuf], path: &Path) -> Option<Vec<u8>> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut remaining = reversed(path);
    // For each directory on the way, its copies in the layers that show through.
    let mut walked = vec![layers.to_vec()];
    let mut links = 0;
    while let Some(name) = remaining.pop() {
        match name.to_str() {
            Some("/") => walked.truncate(1),
            Some("..") => walked.truncate((walked.len() - 1).max(1)),
            Some(".") => {}
            _ => {
                let copies = walked.last()?.iter().map(|dir| dir.join(&name));
                let found: Vec<_> = copies.filter_map(|path| Some((path.symlink_metadata().ok()?, path))).collect();
                let (top, path) = found.first()?;
                if top.is_symlink() && links < MAX_LINKS {
                    links += 1;
                    remaining.extend(reversed(&fs::read_link(path).ok()?));
                } else if top.is_dir() {
                    walked.push(visible(found.into_iter().take_while(|(kind, _)| kind.is_dir()).map(|(_, path)| path)));
                } else if top.is_file() && remaining.is_empty() {
                    let mut contents = Vec::new();
                    File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut contents).ok()?;
                    return Some(contents);
                } else {
                    return None;
                }
            }
        }
    }
    None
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
