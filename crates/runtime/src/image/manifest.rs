//! The parts of image indexes, manifests and configurations that the runtime reads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::digest::Digest;
use crate::error::{Context, Result, fail};

/// The most that a manifest or configuration may weigh, as it is held in memory.
pub const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
/// How deep indexes may nest.
pub const MAX_INDEX_DEPTH: usize = 4;

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

/// This machine's architecture by its Go name, and the variants that it runs, best first.
pub fn architecture() -> (&'static str, &'static [&'static str]) {
    match std::env::consts::ARCH {
        "x86_64" => ("amd64", &["", "v1"]),
        "aarch64" => ("arm64", &["", "v8"]),
        "arm" => ("arm", &["v7", "", "v6", "v5"]),
        "x86" => ("386", &[""]),
        "powerpc64" => ("ppc64le", &[""]),
        "loongarch64" => ("loong64", &[""]),
        same => (same, &[""]),
    }
}

impl Descriptor {
    /// Lower is better; `None` if this machine cannot run it.
    pub fn rank(&self) -> Option<usize> {
        let Some(platform) = &self.platform else { return Some(usize::MAX) };
        let (architecture, variants) = architecture();
        let position = variants.iter().position(|variant| *variant == platform.variant);
        position.filter(|_| platform.os == "linux" && platform.architecture == architecture)
    }
}

pub enum Manifest {
    Index(Vec<Descriptor>),
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match serde_json::from_slice(bytes).context("the manifest is invalid")? {
            Fields { manifests: Some(manifests), config: None, .. } => Ok(Self::Index(manifests)),
            Fields { manifests: None, config: Some(config), layers } => {
                Ok(Self::Image { config, layers: layers.unwrap_or_default() })
            }
            _ => fail!("the manifest is neither an image nor an index (Docker schema 1 is not supported)"),
        }
    }
}

/// The entry of an index that suits this machine best.
pub fn select_platform(entries: &[Descriptor]) -> Result<&Descriptor> {
    match entries.iter().filter_map(|entry| Some((entry.rank()?, entry))).min_by_key(|(rank, _)| *rank) {
        Some((_, entry)) => Ok(entry),
        None => fail!("no match for platform linux/{} in manifest", architecture().0),
    }
}

/// How an image wants to be run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RunConfig {
    pub user: Option<String>,
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub stop_signal: Option<String>,
}

/// An image's configuration, whose digest is the image's id.
pub struct Config {
    pub bytes: Vec<u8>,
    pub run: RunConfig,
    /// The digests of the uncompressed layers, lowest first.
    pub layers: Vec<Digest>,
}

impl Config {
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(default)]
            os: String,
            #[serde(default)]
            architecture: String,
            config: Option<RunConfig>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            diff_ids: Option<Vec<Digest>>,
        }
        let Fields { os, architecture: theirs, config, rootfs } =
            serde_json::from_slice(&bytes).context("the image's configuration is invalid")?;
        let ours = architecture().0;
        if !["", "linux"].contains(&os.as_str()) || !["", ours].contains(&theirs.as_str()) {
            fail!("the image is for {os}/{theirs}, and this machine is linux/{ours}");
        }
        Ok(Self { bytes, run: config.unwrap_or_default(), layers: rootfs.diff_ids.unwrap_or_default() })
    }

    pub fn expect_layers(&self, count: usize) -> Result<()> {
        if count != self.layers.len() {
            fail!("the manifest lists {count} layers and the configuration {}", self.layers.len());
        }
        Ok(())
    }
}
