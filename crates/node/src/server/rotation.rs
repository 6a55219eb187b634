//! Finds a log's files. Rotation renames `N.log` to `N.log.TIME`, finishes it, and only then makes a new `N.log`.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The newest file of the log at `path`, which has none of that name in the middle of a rotation.
pub fn open_newest(path: &Path) -> io::Result<File> {
    File::open(path).or_else(|error| match rotated(path).unwrap_or_default().last() {
        Some(newest) if error.kind() == io::ErrorKind::NotFound => File::open(newest),
        _ => Err(error),
    })
}

/// The file that comes after `current`, which is then complete. `None` while `current` is the newest.
pub fn successor(path: &Path, current: &File) -> io::Result<Option<File>> {
    let current = current.metadata()?;
    let is_current = |other: Metadata| (other.dev(), other.ino()) == (current.dev(), current.ino());
    // This is opened before the listing, so that a rotation in between cannot hide a file.
    let newest = match File::open(path) {
        Ok(newest) if !is_current(newest.metadata()?) => newest,
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => return Ok(None),
    };
    let rotated = rotated(path)?;
    // The oldest are deleted first, so if `current` is gone, all that are left are newer.
    let start = rotated.iter().position(|path| path.metadata().is_ok_and(is_current)).map_or(0, |at| at + 1);
    Ok(Some(rotated[start..].iter().find_map(|path| File::open(path).ok()).unwrap_or(newest)))
}

/// Oldest first.
fn rotated(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Vec::new()) };
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.file_stem() == Some(name));
    files.sort();
    Ok(files)
}
