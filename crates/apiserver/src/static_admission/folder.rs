//! Reads the manifest files of a folder.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aws_lc_rs::digest::{Context, SHA256};

/// Paths and contents, by name.
pub struct Files(pub Vec<(PathBuf, Vec<u8>)>);

impl Files {
    pub fn read(folder: &Path) -> Result<Self, String> {
        if !folder.is_absolute() {
            return Err(format!("{} must be an absolute path", folder.display()));
        }
        let unreadable = |path: &Path, error| format!("cannot read {}: {error}", path.display());
        let paths = manifest_paths(folder).map_err(|error| unreadable(folder, error))?;
        let read = |path: PathBuf| match fs::read(&path) {
            Ok(bytes) => Ok((path, bytes)),
            Err(error) => Err(unreadable(&path, error)),
        };
        paths.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }

    /// The same on every server that has the same contents.
    pub fn hash(&self) -> String {
        let mut digest = Context::new(&SHA256);
        for (_, bytes) in &self.0 {
            digest.update(&(bytes.len() as u64).to_be_bytes());
            digest.update(bytes);
        }
        let mut text = "sha256:".to_owned();
        digest.finish().as_ref().iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
        text
    }
}

/// The YAML and JSON files directly in `folder`. A broken link counts, so that it is reported and not passed over.
pub fn manifest_paths(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        path.extension().is_some_and(|given| ["yaml", "yml", "json"].iter().any(|it| given.eq_ignore_ascii_case(it)))
            && !fs::metadata(path).is_ok_and(|found| !found.is_file())
    });
    paths.sort();
    Ok(paths)
}
