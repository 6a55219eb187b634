//! What a data directory remembers of its CRI runtime, for commands that are not told of it.
//!
//! ```text
//! cri/format
//! cri/runtime.json   the socket, the cgroup driver, and the label value that marks this node's pods
//! cri/pods/UID       an empty file for each pod that may have a sandbox
//! ```

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cgroup::{CgroupDriver, PodCgroups};
use crate::error::{Context, Result, fail};
use crate::files::{self, Durability};

const DIRECTORY: &str = "cri";
const FILE: &str = "runtime.json";
const FORMAT: u32 = 1;
const OWNER_LABEL: &str = "keelson.node";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub socket: PathBuf,
    owner: String,
    systemd: bool,
    #[serde(skip)]
    pub dir: PathBuf,
}

impl Record {
    pub fn read(data_dir: &Path) -> Result<Option<Self>> {
        let dir = data_dir.join(DIRECTORY);
        if !dir.join(FILE).exists() {
            return Ok(None);
        }
        let dir = files::open_versioned_dir(&dir, FORMAT)?;
        Ok(files::read_json(&dir.join(FILE))?.map(|record| Self { dir, ..record }))
    }

    /// Records the runtime, which may differ from the last one only if no pod is left there.
    pub fn establish(data_dir: &Path, socket: &Path, driver: CgroupDriver) -> Result<Self> {
        let systemd = driver == CgroupDriver::Systemd;
        if let Some(earlier) = Self::read(data_dir)? {
            let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
            if real(&earlier.socket) == real(socket) && earlier.systemd == systemd {
                return Ok(earlier);
            }
            earlier.check_vacant()?;
            earlier.remove()?;
        }
        let dir = files::open_versioned_dir(&data_dir.join(DIRECTORY), FORMAT)?;
        let record = Self { socket: socket.into(), owner: files::random_id()[..32].into(), systemd, dir };
        files::write_json(&record.dir.join(FILE), &record, Durability::Synced)?;
        Ok(record)
    }

    pub fn driver(&self) -> CgroupDriver {
        if self.systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs }
    }

    /// The label that all of this node's sandboxes and containers have.
    pub fn labels(&self) -> BTreeMap<String, String> {
        [(OWNER_LABEL.into(), self.owner.clone())].into()
    }

    pub fn pods_dir(&self) -> PathBuf {
        self.dir.join("pods")
    }

    pub fn pods(&self) -> Vec<String> {
        let entries = fs::read_dir(self.pods_dir()).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub fn add_pod(&self, uid: &str) -> Result<()> {
        files::make_private_dir(&self.pods_dir())?;
        let path = self.pods_dir().join(uid);
        fs::write(&path, "").context(format_args!("cannot write {}", path.display()))
    }

    pub fn remove_pod(&self, uid: &str) {
        // A note that stays is dropped when the node next starts.
        let _ = fs::remove_file(self.pods_dir().join(uid));
    }

    pub fn check_vacant(&self) -> Result<()> {
        if !self.pods().is_empty() {
            fail!(
                "this node has pods on another runtime or cgroup driver; start it with `--runtime unix://{}{}` and \
                 delete them, or run `keelson reset`",
                self.socket.display(),
                if self.systemd { " --cgroup-driver systemd" } else { "" }
            );
        }
        Ok(())
    }

    /// Removes the node's cgroups, and then the record.
    pub fn remove(&self) -> Result<()> {
        PodCgroups::remove_external(&self.dir)?;
        files::remove_tree(&self.dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_with_pods_keeps_its_runtime() {
        let data = tempfile::tempdir().unwrap();
        let establish = |socket: &str| Record::establish(data.path(), socket.as_ref(), CgroupDriver::Cgroupfs);
        let first = establish("/a.sock").unwrap();
        first.add_pod("uid").unwrap();
        assert_eq!(establish("/a.sock").unwrap().labels(), first.labels());
        assert!(establish("/b.sock").is_err_and(|error| error.to_string().contains("--runtime unix:///a.sock`")));
        first.remove_pod("uid");
        assert_ne!(establish("/b.sock").unwrap().labels(), first.labels());
    }
}
