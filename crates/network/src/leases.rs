//! Which pod has which address, and the little about that which the links themselves cannot tell.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;
use keelson_rules::HostPort;
use serde::{Deserialize, Serialize};

use crate::error::{Doing, Error};

const FORMAT_VERSION: u32 = 1;

/// Where the network keeps its files.
pub fn directory(data_dir: &Path) -> PathBuf {
    data_dir.join("network")
}

fn file(data_dir: &Path) -> PathBuf {
    directory(data_dir).join("leases.json")
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Saved {
    version: u32,
    /// Addresses are given out in rotation, so that traffic meant for a deleted pod does not reach a new one.
    last_address: Option<Ipv4Addr>,
    /// By pod uid.
    host_ports: BTreeMap<String, Vec<HostPort>>,
}

pub struct Leases {
    file: PathBuf,
    range: Ipv4Net,
    addresses: BTreeMap<String, Ipv4Addr>,
    saved: Saved,
}

impl Leases {
    /// `addresses` are those of the links that exist, by pod uid.
    pub fn load(data_dir: &Path, range: Ipv4Net, addresses: BTreeMap<String, Ipv4Addr>) -> Result<Self, Error> {
        let (directory, file) = (directory(data_dir), file(data_dir));
        fs::create_dir_all(&directory).doing(&format!("create {}", directory.display()))?;
        // The file is not synced. Only a power cut can damage it, and that also ends every pod that it describes.
        let mut saved: Saved =
            fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        if saved.version > FORMAT_VERSION {
            return Err(Error::NewerFormat { file: file.display().to_string(), version: saved.version });
        }
        saved.version = FORMAT_VERSION;
        saved.host_ports.retain(|uid, _| addresses.contains_key(uid));
        Ok(Self { file, range, addresses, saved })
    }

    pub fn address(&self, uid: &str) -> Option<Ipv4Addr> {
        self.addresses.get(uid).copied()
    }

    pub fn uids(&self) -> impl Iterator<Item = &String> {
        self.addresses.keys()
    }

    pub fn host_ports(&self, uid: &str) -> &[HostPort] {
        self.saved.host_ports.get(uid).map_or(&[], Vec::as_slice)
    }

    /// Gives the pod an address unless it has one, and records its host ports.
    pub fn acquire(&mut self, uid: &str, host_ports: &[HostPort]) -> Result<Ipv4Addr, Error> {
        let address = match self.address(uid) {
            Some(address) if self.host_ports(uid) == host_ports => return Ok(address),
            Some(address) => address,
            None => {
                let address = self.next_free().ok_or(Error::Exhausted(self.range))?;
                *self.saved.last_address.insert(address)
            }
        };
        self.saved.host_ports.insert(uid.into(), host_ports.into());
        self.saved.host_ports.retain(|_, ports| !ports.is_empty());
        self.save().doing(&format!("write {}", self.file.display()))?;
        self.addresses.insert(uid.into(), address);
        Ok(address)
    }

    /// Frees the pod's address. The file catches up at its next write; until then `load` ignores the pod.
    pub fn release(&mut self, uid: &str) {
        self.addresses.remove(uid);
        self.saved.host_ports.remove(uid);
    }

    fn next_free(&self) -> Option<Ipv4Addr> {
        let used: HashSet<_> = self.addresses.values().collect();
        // The first address is the node's.
        let free = || self.range.hosts().skip(1).filter(|address| !used.contains(address));
        free().find(|address| Some(*address) > self.saved.last_address).or_else(|| free().next())
    }

    fn save(&self) -> std::io::Result<()> {
        let staged = self.file.with_extension("new");
        fs::write(&staged, serde_json::to_vec(&self.saved)?)?;
        fs::rename(staged, &self.file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(dir: &Path) -> Result<Leases, Error> {
        Leases::load(dir, "10.244.0.0/29".parse().unwrap(), BTreeMap::new())
    }

    fn host(leases: &mut Leases, uid: &str) -> u8 {
        leases.acquire(uid, &[]).unwrap().octets()[3]
    }

    #[test]
    fn addresses_rotate_until_the_range_is_full() {
        let dir = tempfile::tempdir().unwrap();
        let mut leases = load(dir.path()).unwrap();
        assert_eq!(["a", "b", "a"].map(|uid| host(&mut leases, uid)), [2, 3, 2]);
        leases.release("a");
        assert_eq!(["c", "d", "e", "f"].map(|uid| host(&mut leases, uid)), [4, 5, 6, 2]);
        assert!(matches!(leases.acquire("g", &[]), Err(Error::Exhausted(_))));
    }

    #[test]
    fn rotation_continues_after_a_reboot() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(host(&mut load(dir.path()).unwrap(), "a"), 2);
        assert_eq!(host(&mut load(dir.path()).unwrap(), "a"), 3);
    }

    #[test]
    fn a_damaged_file_is_dropped_and_a_newer_one_refused() {
        let dir = tempfile::tempdir().unwrap();
        load(dir.path()).unwrap();
        fs::write(file(dir.path()), "{\"vers").unwrap();
        assert_eq!(host(&mut load(dir.path()).unwrap(), "a"), 2);
        fs::write(file(dir.path()), r#"{"version": 2}"#).unwrap();
        assert!(matches!(load(dir.path()), Err(Error::NewerFormat { version: 2, .. })));
    }
}
