//! Writes a volume's files so that a reader sees all of an update or none of it.
//!
//! The files live in a hidden directory that the link `..data` points to, and each visible name is a link through
//! `..data`. Programs watch for that link being replaced, so the layout is upstream's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Component, Path};

use jiff::Timestamp;

const DATA: &str = "..data";
const NEXT_DATA: &str = "..data_tmp";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

/// Files by their path in the volume.
pub type Payload = BTreeMap<String, File>;

/// Makes `directory` show exactly `payload`, and touches nothing if it does already.
pub fn write(directory: &Path, payload: &Payload, group: Option<u32>) -> io::Result<()> {
    let visible = payload.keys().map(|path| first_component(path)).collect::<io::Result<BTreeSet<_>>>()?;
    let data = directory.join(DATA);
    if !holds(&data, payload) {
        let version = Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%N").to_string();
        write_files(&directory.join(&version), payload, group)?;
        let next = directory.join(NEXT_DATA);
        // Left over if the node was killed just here.
        let _ = fs::remove_file(&next);
        symlink(&version, &next)?;
        fs::rename(&next, &data)?;
    }
    for name in &visible {
        // A mount point may have the name already, and then it hides the file.
        if directory.join(name).symlink_metadata().is_err() {
            symlink(Path::new(DATA).join(name), directory.join(name))?;
        }
    }
    let version = fs::read_link(&data)?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // Anything else is a mount point for a volume nested in this one.
        if name.starts_with("..2") && version != Path::new(&name) {
            fs::remove_dir_all(entry.path())?;
        } else if name != DATA && entry.file_type()?.is_symlink() && !visible.contains(&*name) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn first_component(path: &str) -> io::Result<&str> {
    let mut parts = Path::new(path).components().filter(|part| *part != Component::CurDir);
    match parts.next() {
        Some(Component::Normal(first)) if parts.all(|part| matches!(part, Component::Normal(_))) => first.to_str(),
        _ => None,
    }
    .filter(|first| !first.starts_with(".."))
    .ok_or_else(|| io::Error::other(format!("invalid path {path:?}: must be relative and must not contain '..'")))
}

fn write_files(root: &Path, payload: &Payload, group: Option<u32>) -> io::Result<()> {
    make_directory(root, group)?;
    for (path, file) in payload {
        let path = root.join(path);
        path.parent().map_or(Ok(()), |parent| make_directory(parent, group))?;
        fs::write(&path, &file.content)?;
        chown(&path, file.owner, group)?;
        fs::set_permissions(&path, Permissions::from_mode(file.mode))?;
    }
    Ok(())
}

fn make_directory(path: &Path, group: Option<u32>) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), |parent| make_directory(parent, group))?;
    fs::create_dir(path)?;
    chown(path, None, group)?;
    fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o2755 } else { 0o755 }))
}

fn holds(root: &Path, payload: &Payload) -> bool {
    let same = |(path, file): (&String, &File)| {
        let path = root.join(path);
        fs::metadata(&path).is_ok_and(|found| found.mode() & 0o7777 == file.mode)
            && fs::read(&path).is_ok_and(|content| content == file.content)
    };
    count_files(root).is_ok_and(|count| count == payload.len()) && payload.iter().all(same)
}

fn count_files(directory: &Path) -> io::Result<usize> {
    let count = |entry: fs::DirEntry| if entry.file_type()?.is_dir() { count_files(&entry.path()) } else { Ok(1) };
    fs::read_dir(directory)?.map(|entry| count(entry?)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(files: &[(&str, &str)]) -> Payload {
        let file = |content: &str| File { content: content.into(), mode: 0o440, owner: None };
        files.iter().map(|(path, content)| (path.to_string(), file(content))).collect()
    }

    #[test]
    fn an_update_swaps_one_link_and_leaves_nothing_behind() {
        let volume = tempfile::tempdir().unwrap();
        let at = |path| volume.path().join(path);
        write(volume.path(), &payload(&[("gone", "1"), ("dir/kept", "2")]), None).unwrap();
        let first = fs::read_link(at(DATA)).unwrap();
        assert_eq!(fs::read_link(at("dir")).unwrap(), Path::new("..data/dir"));
        assert_eq!(fs::metadata(at("gone")).unwrap().mode() & 0o777, 0o440);

        write(volume.path(), &payload(&[("gone", "1"), ("dir/kept", "2")]), None).unwrap();
        assert_eq!(fs::read_link(at(DATA)).unwrap(), first, "an unchanged payload is not written again");

        write(volume.path(), &payload(&[("dir/kept", "3")]), None).unwrap();
        assert_eq!(fs::read_to_string(at("dir/kept")).unwrap(), "3");
        assert_eq!(fs::read_dir(volume.path()).unwrap().count(), 3, "one version, ..data and dir");
    }

    #[test]
    fn a_mount_point_outlasts_updates_even_to_a_file_of_its_name() {
        let volume = tempfile::tempdir().unwrap();
        fs::create_dir(volume.path().join("nested")).unwrap();
        write(volume.path(), &payload(&[("nested", "1"), ("other", "2")]), None).unwrap();
        assert!(volume.path().join("nested").is_dir() && volume.path().join("other").is_file());
    }

    #[test]
    fn a_path_that_leaves_the_volume_is_refused() {
        let volume = tempfile::tempdir().unwrap();
        for path in ["/a", "a/../b", "..data", ""] {
            assert!(write(volume.path(), &payload(&[(path, "")]), None).is_err(), "{path}");
        }
        assert_eq!(fs::read_dir(volume.path()).unwrap().count(), 0);
    }
}
