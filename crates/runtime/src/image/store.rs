//! The images on a node: unpacked layers, and an index of names that several processes may share.
//!
//! ```text
//! images/format           the format version
//! images/index.json       every image, with its names; replaced whole
//! images/configs/ID       each image's configuration, as received
//! images/layers/DIFF_ID   root/ and size; renamed into place once verified and on disk
//! images/leases/ID        the layers that a container uses
//! images/staging, trash   work in progress, and what is being deleted
//! ```

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::digest::{Digest, Hashing, is_hex};
use super::manifest::{Config, RunConfig};
use super::reference::{Reference, Version};
use super::{archive, layer, lookup, own};
use crate::api::Image;
use crate::error::{Context, Error, Result, fail};
use crate::files::{self, Durability};

const FORMAT: u32 = 1;
pub(crate) const DIRECTORY: &str = "images";

/// The image store of a data directory. It is safe to use beside a running node. Every method blocks.
#[derive(Debug, Clone)]
pub struct ImageStore {
    dir: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    id: Digest,
    tags: Vec<String>,
    digests: Vec<String>,
    layers: Vec<Digest>,
    size_bytes: u64,
    user: String,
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
        let held: Vec<_> = entry.layers.iter().map(Digest::hex).collect();
        fs::write(self.dir.join("leases").join(holder), held.join("\n")).context("cannot record the image's use")?;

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
            layers: lookup::visible(entry.layers.iter().rev().map(|layer| self.layer_dir(layer).join("root"))),
        })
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
            used.extend(entry.layers.iter().chain([&entry.id]).map(|digest| digest.hex().to_owned()));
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

    fn layer_dir(&self, layer: &Digest) -> PathBuf {
        self.dir.join("layers").join(layer.hex())
    }

    fn index(&self) -> Result<Vec<Entry>> {
        match files::read_json(&self.dir.join("index.json")) {
            Ok(index) => Ok(index.unwrap_or_default()),
            Err(error) => fail!("{error}; restore the file, or delete it and load the images again"),
        }
    }

    fn edit_index(&self, edit: &mut dyn FnMut(&mut Vec<Entry>) -> Result<()>) -> Result<()> {
        let lock = self.lock_file("configs")?;
        lock.lock().context("cannot lock the image store")?;
        let mut index = self.index()?;
        edit(&mut index)?;
        files::write_json(&self.dir.join("index.json"), &index, Durability::Synced)
    }
}

impl Entry {
    fn image(&self) -> Image {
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

/// Adds layers, and then the images that they make up.
pub(super) struct Addition {
    store: ImageStore,
    lock: File,
}

impl Addition {
    pub fn has_layer(&self, layer: &Digest) -> bool {
        self.store.layer_dir(layer).exists()
    }

    /// A new path for temporary work, which the next sweep deletes.
    pub fn scratch(&self) -> PathBuf {
        self.store.dir.join("staging").join(files::random_id())
    }

    /// Unpacks a layer, checking the digest of the blob, if one is known, and of its contents.
    pub fn unpack_layer(&self, source: &mut dyn Read, blob: Option<&Digest>, layer: &Digest) -> Result<()> {
        let contents = |source: &mut dyn Read, root: &Path| -> Result<u64> {
            let mut tar = layer::decompress(source).context("cannot read the layer")?;
            let mut tar = Hashing::new(&mut tar);
            layer::unpack(&mut tar, root)?;
            let (digest, size) = tar.finish().context("cannot read the layer")?;
            layer.verify(&digest)?;
            Ok(size)
        };
        let added = self.add_layer(layer, &mut |root| match blob.filter(|blob| *blob != layer) {
            None => contents(source, root),
            Some(blob) => {
                let mut source = Hashing::new(source);
                let size = contents(&mut source, root)?;
                blob.verify(&source.finish().context("cannot read the layer")?.0)?;
                Ok(size)
            }
        });
        added.context(format_args!("layer {}", blob.unwrap_or(layer)))
    }

    /// Stores the directory that `fill` fills and returns the size of.
    pub fn add_layer(&self, layer: &Digest, fill: &mut dyn FnMut(&Path) -> Result<u64>) -> Result<()> {
        let staged = self.scratch();
        let root = staged.join("root");
        files::make_private_dir(&root)?;
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).context("cannot prepare the layer")?;
        let size = fill(&root)?;
        fs::write(staged.join("size"), size.to_string())
            .and_then(|()| sync_tree(&staged))
            .context("cannot store the layer")?;
        match fs::rename(&staged, self.store.layer_dir(layer)) {
            // Someone else has stored the same layer meanwhile.
            Err(_) if self.has_layer(layer) => Ok(()),
            renamed => renamed.context("cannot store the layer"),
        }
    }

    /// Enters an image whose layers are stored, taking the names from whichever images had them.
    pub fn commit(&self, config: &Config, names: &[Reference]) -> Result<Image> {
        let id = Digest::of(&config.bytes);
        let store = || -> io::Result<u64> {
            let (staged, configs) = (self.scratch(), self.store.dir.join("configs"));
            fs::write(&staged, &config.bytes)?;
            files::sync(&staged)?;
            fs::rename(&staged, configs.join(id.hex()))?;
            files::sync(&configs)?;
            self.lock.sync_all()?;
            let size = |layer| fs::read_to_string(self.store.layer_dir(layer).join("size"));
            config.layers.iter().map(|layer| size(layer)?.parse::<u64>().map_err(io::Error::other)).sum()
        };
        let size_bytes = store().context("cannot store the image")?;
        let user = config.run.user.clone().unwrap_or_default();
        let mut entry = Entry { id, tags: vec![], digests: vec![], layers: config.layers.clone(), size_bytes, user };
        self.store.edit_index(&mut |index| {
            if let Some(known) = index.iter().position(|known| known.id == entry.id) {
                entry = index.remove(known);
            }
            for name in names {
                let full = name.to_string();
                // An image that loses its last name goes, or each new build would leave the old one behind.
                index.retain_mut(|other| {
                    let took_a_tag = other.tags.extract_if(.., |tag| *tag == full).count() > 0;
                    !(took_a_tag && other.tags.is_empty() && other.digests.is_empty())
                });
                let list = if matches!(name.version, Version::Tag(_)) { &mut entry.tags } else { &mut entry.digests };
                if !list.contains(&full) {
                    list.push(full);
                }
            }
            index.push(entry.clone());
            Ok(())
        })?;
        Ok(entry.image())
    }
}

/// Puts a tree on disk. Syncing the file system waits for every other writer too, so a small tree goes file by file.
fn sync_tree(root: &Path) -> io::Result<()> {
    const MAX_SINGLE_SYNCS: usize = 256;
    let mut paths = vec![(root.to_owned(), true)];
    let mut next = 0;
    while let Some((path, is_dir)) = paths.get(next).cloned() {
        next += 1;
        for entry in is_dir.then(|| fs::read_dir(path)).transpose()?.into_iter().flatten() {
            let entry = entry?;
            let kind = entry.file_type()?;
            if kind.is_dir() || kind.is_file() {
                paths.push((entry.path(), kind.is_dir()));
            }
        }
        if paths.len() > MAX_SINGLE_SYNCS {
            return Ok(rustix::fs::syncfs(File::open(root)?)?);
        }
    }
    paths.iter().rev().try_for_each(|(path, _)| files::sync(path))
}
