//! The images on a node: unpacked layers, and an index of names that several processes may share.
//!
//! ```text
//! images/format           the format version
//! images/index.json       every image, with its names; replaced whole
//! images/configs/ID       each image's configuration, as received
//! images/layers/DIFF_ID   root/, size, loose ends and receipts; renamed into place once verified and on disk
//! images/layers/OTHER     a layer fitted to those below it, or all of an image merged for a volume
//! images/leases/ID        the layers that a container uses
//! images/staging, trash   work in progress, and what is being deleted
//! ```

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::addition::Addition;
use super::digest::{Digest, is_hex};
use super::manifest::{Config, RunConfig};
use super::reference::{Reference, Version};
use super::{archive, lookup, own};
use crate::api::{Image, Mount};
use crate::error::{Context, Error, Result, fail};
use crate::files::{self, Durability};
use crate::usage::{DiskUsage, ImageFilesystem};

const FORMAT: u32 = 1;
pub(crate) const DIRECTORY: &str = "images";

/// The image store of a data directory. It is safe to use beside a running node. Every method blocks.
#[derive(Debug, Clone)]
pub struct ImageStore {
    pub(super) dir: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub id: Digest,
    pub tags: Vec<String>,
    pub digests: Vec<String>,
    /// What is stacked, lowest first.
    pub layers: Vec<Digest>,
    /// The layers that fitted ones stand in for, kept so that the next pull need not fetch them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfitted: Vec<Digest>,
    pub size_bytes: u64,
    pub user: String,
}

/// An image that a container holds.
pub(crate) struct Leased {
    pub name: String,
    pub image_ref: String,
    pub run: RunConfig,
    /// From the top down.
    pub layers: Vec<PathBuf>,
}

impl ImageStore {
    /// Opens the store under a data directory, creating both if needed.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let dir = files::open_versioned_dir(&data_dir.join(DIRECTORY), FORMAT)?;
        for name in ["configs", "layers", "leases", "staging", "trash"] {
            files::make_private_dir(&dir.join(name))?;
        }
        Ok(Self { dir })
    }

    /// Loads the images of a docker-archive or an OCI archive, plain or compressed with gzip or zstd.
    pub fn import(&self, file: &Path) -> Result<Vec<Image>> {
        let imported = self.begin().and_then(|addition| archive::import(&addition, file));
        self.sweep();
        imported.context(format_args!("cannot import {}", file.display()))
    }

    /// Every image, ordered by name.
    pub fn list(&self) -> Result<Vec<Image>> {
        let mut images: Vec<_> = self.index()?.iter().map(Entry::image).collect();
        images.sort_by(|a, b| (&a.tags, &a.id).cmp(&(&b.tags, &b.id)));
        Ok(images)
    }

    /// Removes a tag, and the image with its last one. An id or a digest removes the image under all its names.
    /// Layers stay on disk while a container uses them.
    pub fn remove(&self, name: &str) -> Result<()> {
        self.edit_index(&mut |index| {
            let (position, reference) = find(index, name)?.ok_or_else(|| not_found(name))?;
            let tags = &mut index[position].tags;
            match reference {
                Some(tag @ Reference { version: Version::Tag(_), .. }) if tags.len() > 1 => {
                    tags.retain(|other| *other != tag.to_string());
                }
                _ => drop(index.remove(position)),
            }
            Ok(())
        })?;
        self.sweep();
        Ok(())
    }

    pub(crate) fn get(&self, name: &str) -> Result<Option<Image>> {
        Ok(self.entry(name)?.map(|(entry, _)| entry.image()))
    }

    fn entry(&self, name: &str) -> Result<Option<(Entry, Option<Reference>)>> {
        if name == own::BUILTIN_IMAGE && own::assemble(self)? {
            self.sweep();
        }
        let mut index = self.index()?;
        Ok(find(&index, name)?.map(|(position, reference)| (index.swap_remove(position), reference)))
    }

    /// Keeps an image's layers on disk until `holder` is released.
    pub(crate) fn lease(&self, name: &str, holder: &str) -> Result<Leased> {
        let _no_sweep = self.begin()?;
        let (entry, reference) = self.entry(name)?.ok_or_else(|| not_found(name))?;
        let path = self.dir.join("configs").join(entry.id.hex());
        let config = Config::parse(fs::read(&path).context(format_args!("cannot read {}", path.display()))?)?;
        self.hold(&entry.layers, holder)?;

        let repository = reference.as_ref().map(|name| format!("{}/{}@", name.registry(), name.repository()));
        let name = reference.map(|name| name.to_string()).or_else(|| entry.tags.first().cloned());
        let digests = entry.digests.iter();
        let best = digests.min_by_key(|digest| {
            (Some(*digest) != name.as_ref(), !repository.as_ref().is_some_and(|prefix| digest.starts_with(prefix)))
        });
        Ok(Leased {
            image_ref: best.cloned().unwrap_or_else(|| entry.id.to_string()),
            name: name.unwrap_or_else(|| entry.id.to_string()),
            run: config.run,
            layers: self.roots(&entry.layers),
        })
    }

    /// Turns each mount of an image into one of a directory, which stays on disk until `holder` is released.
    pub(crate) fn resolve_mounts(&self, mounts: &mut [Mount], holder: &str) -> Result<()> {
        for mount in mounts {
            let Some(source) = mount.image.take() else { continue };
            let addition = self.begin()?;
            let (entry, _) = self.entry(&source.id)?.ok_or_else(|| not_found(&source.id))?;
            let flat = [addition.flatten(&entry.layers)?];
            self.hold(&flat, holder)?;
            let Some(found) = lookup::resolve(&self.roots(&flat), source.sub_path.as_ref(), true) else {
                fail!(
                    "subPath {:?} does not exist in the image volume at {}",
                    source.sub_path,
                    mount.container_path.display()
                );
            };
            (mount.host_path, mount.read_only, mount.relabel) = (found.on_disk, true, false);
        }
        Ok(())
    }

    fn hold(&self, layers: &[Digest], holder: &str) -> Result<()> {
        let lines: String = layers.iter().map(|layer| format!("{}\n", layer.hex())).collect();
        let lease = File::options().append(true).create(true).open(self.dir.join("leases").join(holder));
        lease.and_then(|mut lease| lease.write_all(lines.as_bytes())).context("cannot record the image's use")
    }

    /// Goes by the layers' recorded sizes, since walking them would take seconds. Inodes are not counted.
    pub(crate) fn filesystem(&self) -> Result<ImageFilesystem> {
        let size = |layer: PathBuf| fs::read_to_string(layer.join("size")).ok()?.parse::<u64>().ok();
        let bytes = self.children("layers").filter_map(size).sum();
        Ok(ImageFilesystem { path: self.dir.clone(), used: DiskUsage { bytes, ..DiskUsage::default() } })
    }

    /// Ends a lease, and deletes the layers that only it kept.
    pub(crate) fn release(&self, holder: &str) {
        let path = self.dir.join("leases").join(holder);
        let held = fs::read_to_string(&path).unwrap_or_default();
        let _ = fs::remove_file(path);
        let index = self.index().unwrap_or_default();
        if !held.lines().all(|held| index.iter().flat_map(|entry| &entry.layers).any(|layer| layer.hex() == held)) {
            self.sweep();
        }
    }

    /// Ends the leases of containers that are gone, and clears away what a crash left.
    pub(crate) fn retain_leases(&self, exists: &dyn Fn(&str) -> bool) {
        for lease in self.children("leases").filter(|lease| !exists(files::file_name(lease))) {
            let _ = fs::remove_file(lease);
        }
        self.sweep();
    }

    /// Starts to add images. No layer is swept until the result is dropped.
    pub(super) fn begin(&self) -> Result<Addition> {
        let lock = self.lock_file("layers")?;
        lock.lock_shared().context("cannot lock the image store")?;
        Ok(Addition { store: self.clone(), lock })
    }

    /// Deletes what nothing refers to. While images are being added it does nothing; they sweep when done.
    pub(super) fn sweep(&self) {
        if let Err(error) = self.move_garbage() {
            tracing::warn!("cannot delete unused layers: {error}");
        }
        for path in self.children("trash") {
            // Another process may be emptying the trash too.
            let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        }
    }

    fn move_garbage(&self) -> Result<()> {
        let lock = self.lock_file("layers")?;
        if lock.try_lock().is_err() {
            return Ok(());
        }
        let mut used = HashSet::new();
        for entry in self.index()? {
            used.extend(
                entry.layers.iter().chain(&entry.unfitted).chain([&entry.id]).map(|digest| digest.hex().to_owned()),
            );
        }
        for lease in self.children("leases") {
            used.extend(fs::read_to_string(lease).unwrap_or_default().lines().map(str::to_owned));
        }
        let stored = ["layers", "configs", "staging"].into_iter().flat_map(|name| self.children(name));
        for path in stored.filter(|path| !used.contains(files::file_name(path))) {
            fs::rename(&path, self.dir.join("trash").join(files::random_id())).context(path.display())?;
        }
        Ok(())
    }

    fn children(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.dir.join(name)).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    /// Directories serve as locks: `layers` between adding and sweeping, `configs` between editors of the index.
    fn lock_file(&self, name: &str) -> Result<File> {
        File::open(self.dir.join(name)).context(format_args!("cannot open the image store {}", self.dir.display()))
    }

    /// The directories of a stack that show, from the top down.
    pub(super) fn roots(&self, stack: &[Digest]) -> Vec<PathBuf> {
        lookup::visible(stack.iter().rev().map(|layer| self.layer_dir(layer).join("root")))
    }

    pub(super) fn layer_dir(&self, layer: &Digest) -> PathBuf {
        self.dir.join("layers").join(layer.hex())
    }

    fn index(&self) -> Result<Vec<Entry>> {
        match files::read_json(&self.dir.join("index.json")) {
            Ok(index) => Ok(index.unwrap_or_default()),
            Err(error) => fail!("{error}; restore the file, or delete it and load the images again"),
        }
    }

    pub(super) fn edit_index(&self, edit: &mut dyn FnMut(&mut Vec<Entry>) -> Result<()>) -> Result<()> {
        let lock = self.lock_file("configs")?;
        lock.lock().context("cannot lock the image store")?;
        let mut index = self.index()?;
        edit(&mut index)?;
        files::write_json(&self.dir.join("index.json"), &index, Durability::Synced)
    }
}

impl Entry {
    pub fn image(&self) -> Image {
        let Self { id, tags, digests, size_bytes, user, .. } = self.clone();
        Image { id: id.to_string(), tags, digests, size_bytes, user }
    }
}

fn not_found(name: &str) -> Error {
    Error::NotFound(format!("image {name}"))
}

/// Finds an image by name, or else by its id or twelve or more digits of it.
fn find(index: &[Entry], name: &str) -> Result<Option<(usize, Option<Reference>)>> {
    let reference = Reference::parse(name)?;
    let full = reference.to_string();
    if let Some(position) = index.iter().position(|entry| entry.tags.contains(&full) || entry.digests.contains(&full)) {
        return Ok(Some((position, Some(reference))));
    }
    let digits = Some(name.strip_prefix("sha256:").unwrap_or(name)).filter(|id| id.len() >= 12 && is_hex(id));
    Ok(digits.and_then(|id| index.iter().position(|entry| entry.id.hex().starts_with(id))).map(|found| (found, None)))
}
