//! Deletes hostPath volumes, which upstream does only below /tmp and on the controller's own machine.

use std::path::{Component, Path};
use std::{fs, io};

const ROOT: &str = "/tmp";

/// Whether `path` is spelled as something inside the root.
pub fn contains(path: &str) -> bool {
    Path::new(path).strip_prefix(ROOT).is_ok_and(|rest| {
        rest.file_name().is_some() && rest.components().all(|part| matches!(part, Component::Normal(_)))
    })
}

/// Removes `path`, unless a link on the way leads out of the root.
pub fn remove(path: &Path) -> io::Result<()> {
    remove_within(Path::new(ROOT), path)
}

fn remove_within(root: &Path, path: &Path) -> io::Result<()> {
    let remove = || {
        let real = path.parent().unwrap_or(path).canonicalize()?;
        let Some(name) = path.file_name().filter(|_| root.canonicalize().is_ok_and(|root| real.starts_with(root)))
        else {
            return Err(io::Error::other(format!("it leads outside {}", root.display())));
        };
        let real = real.join(name);
        if real.symlink_metadata()?.is_dir() { fs::remove_dir_all(real) } else { fs::remove_file(real) }
    };
    remove().or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_inside_the_root_count() {
        assert!(contains("/tmp/a") && contains("/tmp/a/b/"));
        for path in ["/tmp", "/tmp/", "/tmp/.", "/tmp//", "/tmp/../a", "/tmp/a/..", "/tmpa/b", "/var/tmp/a", "tmp/a"] {
            assert!(!contains(path), "{path}");
        }
    }

    #[test]
    fn removal_follows_no_link_out_of_the_root() {
        let top = tempfile::tempdir().unwrap();
        let [root, kept] = ["root", "kept"].map(|name| top.path().join(name));
        fs::create_dir_all(root.join("volume/data")).unwrap();
        fs::create_dir_all(kept.join("data")).unwrap();
        std::os::unix::fs::symlink(&kept, root.join("link")).unwrap();
        assert!(remove_within(&root, &root.join("link/data")).is_err());
        for name in ["link/", "volume", "never/made"] {
            remove_within(&root, &root.join(name)).unwrap();
        }
        assert!(kept.join("data").exists() && fs::read_dir(root).unwrap().next().is_none());
    }
}
