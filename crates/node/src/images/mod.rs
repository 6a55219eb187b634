//! The node's images: who may use one, and when one is deleted.

mod collect;
pub mod keyring;
mod plan;
mod records;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use keelson_runtime::{Image, Runtime};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, Notify};

pub use self::collect::{keep, reclaim};
use self::keyring::Login;
use self::records::Records;
pub use self::records::repository;
use crate::context::blocking;
use crate::layout::PULLS_FILE;

/// How a node guards and collects images. The defaults are upstream's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// Images are deleted once their disk is this full; 100 turns that off.
    pub gc_high_threshold_percent: u8,
    /// They are deleted until it is only this full.
    pub gc_low_threshold_percent: u8,
    /// An image stays for this long after its last use.
    pub minimum_gc_age: Duration,
    /// An image that is unused for this long goes, however much room there is; zero turns that off.
    pub maximum_gc_age: Duration,
    /// Whether a pod needs credentials for a private image that is on the node already.
    pub verify_credentials: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            gc_high_threshold_percent: 85,
            gc_low_threshold_percent: 80,
            minimum_gc_age: Duration::from_secs(120),
            maximum_gc_age: Duration::ZERO,
            verify_credentials: true,
        }
    }
}

impl Settings {
    /// Says what is wrong with them, if anything is.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.gc_high_threshold_percent > 100 {
            Err("--image-gc-high-threshold must be between 0 and 100")
        } else if self.gc_low_threshold_percent >= self.gc_high_threshold_percent {
            Err("--image-gc-low-threshold must be less than --image-gc-high-threshold")
        } else if !self.maximum_gc_age.is_zero() && self.maximum_gc_age <= self.minimum_gc_age {
            Err("--image-maximum-gc-age must be greater than --minimum-image-ttl-duration")
        } else {
            Ok(())
        }
    }
}

/// What the node knows of images beyond what the runtime does. Clones share it.
#[derive(Clone)]
pub struct Images(Arc<Shared>);

struct Shared {
    runtime: Arc<dyn Runtime>,
    file: PathBuf,
    /// Read on first use.
    records: Mutex<Option<Records>>,
    /// By image id. As upstream, ages count from the node's start at the earliest.
    last_used: parking_lot::Mutex<HashMap<String, Instant>>,
    started: Instant,
    pulled: Notify,
}

impl Images {
    pub fn new(runtime: Arc<dyn Runtime>, pods_dir: &Path) -> Self {
        Self(Arc::new(Shared {
            runtime,
            file: pods_dir.join(PULLS_FILE),
            records: Mutex::default(),
            last_used: parking_lot::Mutex::default(),
            started: Instant::now(),
            pulled: Notify::new(),
        }))
    }

    /// Whether a pod with `logins` may use `image`, which it calls `name`, without asking the registry.
    pub async fn admits(&self, image: &Image, name: &str, logins: &[Login]) -> io::Result<bool> {
        Ok(self.records().await?.admits(image, name, logins))
    }

    /// Notes that an image is in use.
    pub fn touch(&self, id: &str) {
        self.0.last_used.lock().insert(id.to_owned(), Instant::now());
    }

    fn idle(&self, id: &str) -> Duration {
        self.0.last_used.lock().get(id).unwrap_or(&self.0.started).elapsed()
    }

    /// Pulls with each login in turn, or anonymously if there is none, and records which one succeeded.
    pub async fn pull(&self, name: &str, logins: Vec<Login>) -> io::Result<Image> {
        // The runtime may finish a pull that nobody waits for, so a task of its own sees to the record.
        tokio::spawn(self.clone().pull_and_record(name.to_owned(), logins)).await?
    }

    async fn pull_and_record(self, name: String, logins: Vec<Login>) -> io::Result<Image> {
        let is_private = !logins.is_empty();
        if is_private {
            self.edit(|records| records.intents.push(name.clone())).await?;
        }
        let mut logins = logins.into_iter();
        let (pulled, login) = loop {
            let login = logins.next();
            let pulled = self.0.runtime.pull_image(&name, login.as_ref().map(|login| login.auth.clone())).await;
            if pulled.is_ok() || logins.len() == 0 {
                break (pulled, login);
            }
        };
        let record = |records: &mut Records| {
            if let Ok(image) = &pulled {
                self.touch(&image.id);
                records.grant(&image.id, &name, login.as_ref());
            }
            if let Some(own) = records.intents.iter().position(|intent| is_private && *intent == name) {
                records.intents.remove(own);
            }
        };
        self.edit(record).await?;
        pulled.inspect(|_| self.0.pulled.notify_one()).map_err(io::Error::other)
    }

    /// Drops the records of images that are gone. The lock is held throughout, so no new record is taken for one.
    async fn forget_missing(&self) -> io::Result<()> {
        let mut records = self.records().await?;
        let present = self.0.runtime.images().await.map_err(io::Error::other)?;
        let is_present = |id: &str| present.iter().any(|image| image.id == id);
        self.0.last_used.lock().retain(|id, _| is_present(id));
        self.replace(&mut records, |records| records.retain(is_present)).await
    }

    async fn records(&self) -> io::Result<MappedMutexGuard<'_, Records>> {
        let mut records = self.0.records.lock().await;
        if records.is_none() {
            *records = Some(self.load().await?);
        }
        Ok(MutexGuard::map(records, Option::get_or_insert_default))
    }

    async fn load(&self) -> io::Result<Records> {
        let file = self.0.file.clone();
        let read = move || match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Records::default()),
            read => serde_json::from_slice(&read?).map_err(|error| {
                let remedy = "restore it, or delete it to let every pod use the images that are here";
                io::Error::other(format!("{} is damaged ({error}); {remedy}", file.display()))
            }),
        };
        let mut records: Records = blocking(read).await?;
        // A crash cut these pulls short, perhaps after their image had landed.
        for name in std::mem::take(&mut records.intents) {
            if let Some(image) = self.0.runtime.image(&name).await.map_err(io::Error::other)? {
                records.restrict(&image.id, &name);
            }
        }
        Ok(records)
    }

    async fn edit(&self, change: impl FnOnce(&mut Records)) -> io::Result<()> {
        self.replace(&mut *self.records().await?, change).await
    }

    /// A change takes effect only once it is on disk.
    async fn replace(&self, records: &mut Records, change: impl FnOnce(&mut Records)) -> io::Result<()> {
        let mut changed = records.clone();
        change(&mut changed);
        if changed != *records {
            let (file, text) = (self.0.file.clone(), serde_json::to_vec(&changed)?);
            let unwritten = |error| io::Error::other(format!("cannot write {}: {error}", self.0.file.display()));
            blocking(move || write_durably(&file, &text)).await.map_err(unwritten)?;
            *records = changed;
        }
        Ok(())
    }
}

fn write_durably(path: &Path, text: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(text)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
