//! Imports docker-archives and OCI archives.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::addition::Addition;
use super::bounds::Allowance;
use super::digest::Digest;
use super::layer::confine;
use super::manifest::{Config, Descriptor, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Manifest, select_platform};
use super::reference::Reference;
use crate::api::Image;
use crate::error::{Context, Result, fail};

const NOT_AN_ARCHIVE: &str = "it is not a docker-archive or an OCI archive (make one with `docker save`)";

/// An image in an archive.
struct Contents {
    config: Config,
    /// Each layer's member, and its digest where the archive gives one.
    layers: Vec<(String, Option<Digest>)>,
    names: Vec<Reference>,
}

pub fn import(addition: &Addition, path: &Path) -> Result<Vec<Image>> {
    let archive = Archive::open(addition, path)?;
    let images = if archive.has("manifest.json") {
        docker_images(&archive)?
    } else if archive.has("index.json") {
        oci_images(&archive)?
    } else {
        fail!("{NOT_AN_ARCHIVE}");
    };
    if images.is_empty() {
        fail!("it holds no image for this machine");
    }
    // Every layer is checked before any name changes.
    for image in &images {
        image.config.expect_layers(image.layers.len())?;
        for ((member, blob), layer) in image.layers.iter().zip(&image.config.layers) {
            if !addition.has_layer(layer) {
                addition.unpack_layer(&mut archive.member(member)?, blob.as_ref(), layer)?;
            }
        }
        addition.stack(&image.config)?;
    }
    images.iter().map(|image| addition.commit(&image.config, &image.names)).collect()
}

fn docker_images(archive: &Archive) -> Result<Vec<Contents>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Option<Vec<String>>,
    }
    let listed: Vec<Listed> =
        serde_json::from_slice(&archive.read("manifest.json")?).context("manifest.json is invalid")?;
    let contents = |image: Listed| {
        let config = archive.read(&image.config)?;
        // Most tools name the configuration after its digest.
        let digits = image.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
        if let Ok(digest) = Digest::try_from(format!("sha256:{digits}")) {
            digest.verify(&Digest::of(&config))?;
        }
        Ok(Contents {
            config: Config::parse(config)?,
            layers: image.layers.into_iter().flatten().map(|member| (member, None)).collect(),
            names: image.repo_tags.iter().flatten().map(|tag| Reference::parse(tag)).collect::<Result<_>>()?,
        })
    };
    listed.into_iter().map(contents).collect()
}

fn oci_images(archive: &Archive) -> Result<Vec<Contents>> {
    let Manifest::Index(entries) = Manifest::parse(&archive.read("index.json")?)? else {
        fail!("index.json is not an index");
    };
    entries.iter().filter(|entry| entry.rank().is_some()).map(|entry| oci_image(archive, entry)).collect()
}

fn oci_image(archive: &Archive, entry: &Descriptor) -> Result<Contents> {
    let member = |digest: &Digest| format!("blobs/sha256/{}", digest.hex());
    let blob = |digest: &Digest| {
        let bytes = archive.read(&member(digest))?;
        digest.verify(&Digest::of(&bytes)).map(|()| bytes)
    };
    // The standard annotation may hold a bare tag, which names no repository.
    let standard = entry.annotations.get("org.opencontainers.image.ref.name").filter(|name| name.contains(['/', ':']));
    let name = entry.annotations.get("io.containerd.image.name").or(standard);
    let name = name.map(|name| Reference::parse(name)).transpose()?;
    let names = name.into_iter().flat_map(|name| [name.with_digest(entry.digest.clone()), name]).collect();

    let mut digest = entry.digest.clone();
    for _ in 0..MAX_INDEX_DEPTH {
        match Manifest::parse(&blob(&digest)?)? {
            Manifest::Index(entries) => digest = select_platform(&entries)?.digest.clone(),
            Manifest::Image { config, layers } => {
                let layers = layers.into_iter().map(|layer| (member(&layer.digest), Some(layer.digest))).collect();
                return Ok(Contents { config: Config::parse(blob(&config.digest)?)?, layers, names });
            }
        }
    }
    fail!("its indexes nest too deeply");
}

/// A tar file whose members are read in any order.
struct Archive {
    file: File,
    members: HashMap<PathBuf, Member>,
}

enum Member {
    File { offset: u64, size: u64 },
    Link(PathBuf),
}

impl Archive {
    fn open(addition: &Addition, path: &Path) -> Result<Self> {
        let mut file = File::open(path).context("cannot open it")?;
        if !is_plain_tar(&file) {
            let mut spool = || {
                let mut copy = File::options().read(true).write(true).create_new(true).open(addition.scratch())?;
                io::copy(&mut Allowance::default().decompress(&mut file)?, &mut copy)?;
                copy.rewind().map(|()| copy)
            };
            file = spool().context("cannot read it")?;
        }
        // The parser's complaint would quote arbitrary bytes of a file that is not a tar file at all.
        match members(&file) {
            Ok(members) => Ok(Self { file, members }),
            Err(_) if !is_plain_tar(&file) => fail!("{NOT_AN_ARCHIVE}"),
            Err(error) => Err(error).context("it is damaged"),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.members.contains_key(Path::new(name))
    }

    fn member(&self, name: &str) -> Result<Take<&File>> {
        let mut path = &confine(name.as_ref()).context(name)?;
        for _ in 0..8 {
            match self.members.get(path) {
                Some(Member::Link(target)) => path = target,
                Some(Member::File { offset, size }) => {
                    (&self.file).seek(SeekFrom::Start(*offset)).context(name)?;
                    return Ok((&self.file).take(*size));
                }
                None => break,
            }
        }
        fail!("it lacks {name}; the file may be cut short");
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (mut member, mut bytes) = (self.member(name)?, Vec::new());
        if member.limit() > MAX_DOCUMENT_BYTES {
            fail!("{name} is larger than {MAX_DOCUMENT_BYTES} bytes");
        }
        member.read_to_end(&mut bytes).context(name)?;
        Ok(bytes)
    }
}

/// False also for a pipe, which cannot be read at an offset.
fn is_plain_tar(file: &File) -> bool {
    let mut magic = [0; 5];
    std::os::unix::fs::FileExt::read_exact_at(file, &mut magic, 257).is_ok() && magic == *b"ustar"
}

fn members(file: &File) -> io::Result<HashMap<PathBuf, Member>> {
    let mut members = HashMap::new();
    for entry in tar::Archive::new(file).entries_with_seek()? {
        let entry = entry?;
        let path = confine(&entry.path()?)?;
        let member = match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                Member::Link(confine(&path.with_file_name(&*target))?)
            }
            Some(target) => Member::Link(confine(&target)?),
            None => Member::File { offset: entry.raw_file_position(), size: entry.size() },
        };
        members.insert(path, member);
    }
    Ok(members)
}
