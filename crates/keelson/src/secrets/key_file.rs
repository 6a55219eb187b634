//! The file that holds a cluster's generated encryption keys.
//!
//! A key is in the file before anything is written with it, and leaves only when nothing on disk needs it. Only
//! `keelson secrets rotate-key` adds a key, and only whoever has the store open drops one.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use keelson_schema::yaml;
use keelson_store::{GeneratedKeys, OpenError, Store};

use crate::data_dir::DataDir;

#[derive(Clone)]
pub struct KeyFile {
    folder: PathBuf,
    path: PathBuf,
}

impl KeyFile {
    pub fn of(data_dir: &DataDir) -> Self {
        Self { folder: data_dir.pki(), path: data_dir.pki().join("encryption.yaml") }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` if there is no such file.
    pub fn read(&self) -> Result<Option<GeneratedKeys>> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.with_context(|| format!("cannot read {}", self.path.display()))?,
        };
        let keys = yaml::decode(&bytes).ok().and_then(|document| GeneratedKeys::parse(&document.value));
        keys.map(Some).with_context(|| {
            format!(
                "{} is damaged or was edited; restore it from a backup, \
                 and give a configuration of your own with --encryption-provider-config",
                self.path.display()
            )
        })
    }

    pub fn write(&self, keys: &GeneratedKeys) -> Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        created.with_context(|| format!("cannot create {}", self.folder.display()))?;
        Ok(keelson_pki::write_private(&self.path, yaml::encode(&keys.document()).as_bytes())?)
    }

    /// Opens the store with these keys, making the first if need be, and finishes any rotation.
    pub async fn open_store(&self, data_dir: &DataDir) -> Result<Store> {
        let keys = self.read()?;
        let opened = Store::open_with(data_dir.path(), keys.clone().unwrap_or_default().encryption());
        let store = opened.map_err(|error| match error {
            OpenError::Key { .. } => anyhow::anyhow!(
                "{error}; restore {} from a backup, or give the --encryption-provider-config that has the key",
                self.path.display()
            ),
            other => other.into(),
        })?;
        // Only now is it certain that a missing file is not a lost one.
        if keys.is_none() {
            self.write(&GeneratedKeys::default().with_new_key())?;
        }
        self.apply_to(&store).await?;
        Ok(store)
    }

    /// Puts all of `store` under the newest key, and drops the others.
    pub async fn apply_to(&self, store: &Store) -> Result<()> {
        let keys =
            self.read()?.with_context(|| format!("{} is gone; restore it before a restart", self.path.display()))?;
        store.reencrypt(keys.encryption()).await?;
        if keys.is_rotating() { self.write(&keys.newest()) } else { Ok(()) }
    }

    /// Sets the file aside once nothing is under its keys. Older backups of the database may still need them.
    pub fn retire(&self) -> Result<()> {
        fs::rename(&self.path, self.path.with_added_extension("retired"))
            .with_context(|| format!("cannot rename {}", self.path.display()))
    }
}
