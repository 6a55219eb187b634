//! Adds layers and images to the store, so that a crash leaves each of them whole or absent.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::bounds::Allowance;
use super::digest::{Digest, Hashing};
use super::layer;
use super::manifest::Config;
use super::merge::{self, LooseEnds};
use super::reference::{Reference, Version};
use super::store::{Entry, ImageStore};
use crate::api::Image;
use crate::error::{Context, Result};
use crate::files::{self, Durability};

const LOOSE_ENDS: &str = "loose-ends.json";

/// Adds layers, and then the images that they make up.
pub(super) struct Addition {
    pub store: ImageStore,
    pub lock: File,
}

impl Addition {
    pub fn has_layer(&self, layer: &Digest) -> bool {
        self.store.layer_dir(layer).exists()
    }

    /// The file whose presence says that a server has sent a blob that unpacked to this layer.
    pub fn receipt(&self, layer: &Digest, server: &str, blob: &Digest) -> PathBuf {
        let delivery = Digest::of(format!("{server} {blob}").as_bytes());
        self.store.layer_dir(layer).join(format!("from-{}", delivery.hex()))
    }

    /// A new path for temporary work, which the next sweep deletes.
    pub fn scratch(&self) -> PathBuf {
        self.store.dir.join("staging").join(files::random_id())
    }

    /// Unpacks a layer, checking the digest of the blob, if one is known, and of its contents.
    pub fn unpack_layer(&self, source: &mut dyn Read, blob: Option<&Digest>, layer: &Digest) -> Result<()> {
        let contents = |source: &mut dyn Read, root: &Path| -> Result<u64> {
            let allowance = Allowance::default();
            let mut tar = allowance.decompress(source).context("cannot read the layer")?;
            let mut tar = Hashing::new(&mut tar);
            let ends = layer::unpack(&mut tar, root, allowance.clone())?;
            let (digest, size) = tar.finish().context("cannot read the layer")?;
            layer.verify(&digest)?;
            if !ends.is_empty() {
                files::write_json(&root.with_file_name(LOOSE_ENDS), &ends, Durability::Cached)?;
            }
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

    /// The layers to stack for an image whose own are stored, lowest first. It fits those that depend on lower ones.
    pub fn stack(&self, config: &Config) -> Result<Vec<Digest>> {
        let mut stack = Vec::new();
        for layer in &config.layers {
            let dir = self.store.layer_dir(layer);
            let ends: Option<LooseEnds> = files::read_json(&dir.join(LOOSE_ENDS))?;
            let Some((ends, lower)) =
                ends.map(|ends| (ends, self.store.roots(&stack))).filter(|(ends, lower)| ends.matter_on(lower))
            else {
                stack.push(layer.clone());
                continue;
            };
            let fitted = derived("fitted", stack.iter().chain([layer]));
            if !self.has_layer(&fitted) {
                let mut fit = |root: &Path| {
                    merge::fit(&dir.join("root"), &ends, &lower, root)
                        .map(|()| 0)
                        .context(format_args!("layer {layer}"))
                };
                self.add_layer(&fitted, &mut fit)?;
            }
            stack.push(fitted);
        }
        Ok(stack)
    }

    /// Stores all of a stack as one layer, if that has not been done.
    pub fn flatten(&self, stack: &[Digest]) -> Result<Digest> {
        let flat = derived("flat", stack);
        if !self.has_layer(&flat) {
            let layers = self.store.roots(stack);
            self.add_layer(&flat, &mut |root| {
                merge::flatten(&layers, root).map(|()| 0).context("cannot merge the image's layers")
            })?;
        }
        Ok(flat)
    }

    /// Enters an image whose layers are stored, taking the names from whichever images had them.
    pub fn commit(&self, config: &Config, names: &[Reference]) -> Result<Image> {
        let (id, layers) = (Digest::of(&config.bytes), self.stack(config)?);
        let unfitted = config.layers.iter().filter(|layer| !layers.contains(layer)).cloned().collect();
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
        let mut entry = Entry { id, tags: vec![], digests: vec![], layers, unfitted, size_bytes, user };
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

/// Names a layer that is made of others. No tar stream has this digest, so an image cannot supply one in its place.
fn derived<'a>(kind: &str, parts: impl IntoIterator<Item = &'a Digest>) -> Digest {
    Digest::of(parts.into_iter().fold(kind.to_owned(), |text, part| format!("{text} {part}")).as_bytes())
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
