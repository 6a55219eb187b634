//! Pulls images from registries, unpacking layers as they arrive.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use reqwest::Method;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::Handle;
use tokio_util::io::StreamReader;

use super::addition::Addition;
use super::digest::Digest;
use super::manifest::{Config, Descriptor, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Manifest, select_platform};
use super::own::BUILTIN_IMAGE;
use super::reference::{Reference, Version};
use super::registries::{Registries, Source};
use super::session::{self, Session};
use super::store::ImageStore;
use crate::api::{Image, RegistryAuth};
use crate::error::{Context, Error, Result, fail};
use crate::files::blocking;

const PARALLEL_LAYERS: usize = 3;

type Pull = Shared<BoxFuture<'static, Result<Image>>>;

/// The pulls under way. Askers share one only if their credentials are the same.
#[derive(Default)]
pub struct Pulls {
    registries: Arc<Registries>,
    under_way: Mutex<HashMap<(Reference, Option<RegistryAuth>), Pull>>,
}

impl Pulls {
    pub fn new(registries: Registries) -> Self {
        Self { registries: Arc::new(registries), under_way: Mutex::default() }
    }

    pub async fn pull(self: &Arc<Self>, store: &ImageStore, name: &str, auth: Option<RegistryAuth>) -> Result<Image> {
        let store = store.clone();
        if name == BUILTIN_IMAGE {
            return blocking(move || store.get(BUILTIN_IMAGE)?.ok_or(Error::NotFound(BUILTIN_IMAGE.into()))).await;
        }
        let key = (Reference::parse(name)?, auth);
        let (pulls, (reference, auth)) = (self.clone(), key.clone());
        let pull = async move {
            let pulled = pull(&store, &pulls.registries, &reference, auth.clone()).await;
            let pulled = pulled.context(format_args!("cannot pull {reference}"));
            let _ = tokio::task::spawn_blocking(move || store.sweep()).await;
            pulls.under_way.lock().remove(&(reference, auth));
            pulled
        };
        // A task of its own finishes the pull even if every asker leaves.
        let start = || tokio::spawn(pull).map(|joined| joined.context("the pull ended early")?).boxed().shared();
        let shared = self.under_way.lock().entry(key).or_insert_with(start).clone();
        shared.await
    }
}

/// Credentials are for the registry that they name, so mirrors are asked without them.
async fn pull(
    store: &ImageStore,
    registries: &Arc<Registries>,
    name: &Reference,
    auth: Option<RegistryAuth>,
) -> Result<Image> {
    let (mirrors, origin) = registries.sources(name);
    let mut failures = String::new();
    for mirror in mirrors {
        let host = mirror.host.clone();
        match async { fetch(store, Registry::connect(registries, mirror, name, None).await?).await }.await {
            Ok(image) => return Ok(image),
            Err(error) => failures += &format!(" (mirror {host}: {error})"),
        }
    }
    let pulled = async { fetch(store, Registry::connect(registries, origin, name, auth).await?).await }.await;
    pulled.map_err(|error| Error::Failed(format!("{error}{failures}")))
}

async fn fetch(store: &ImageStore, registry: Registry) -> Result<Image> {
    let reference = &registry.name;
    let (top, mut manifest) = registry.manifest(&reference.version).await?;
    for _ in 0..MAX_INDEX_DEPTH {
        let Manifest::Index(entries) = &manifest else { break };
        manifest = registry.manifest(&Version::Digest(select_platform(entries)?.digest.clone())).await?.1;
    }
    let Manifest::Image { config, layers } = manifest else { fail!("its indexes nest too deeply") };
    let config = registry.config(config).await?;
    config.expect_layers(layers.len())?;

    let store = store.clone();
    let addition = Arc::new(blocking(move || store.begin()).await?);
    let mut seen = HashSet::new();
    let layers: Vec<_> =
        layers.into_iter().zip(config.layers.clone()).filter(|(_, layer)| seen.insert(layer.clone())).collect();
    // Layers in flight finish even after one fails, so that a retry needs fewer and nothing writes after the sweep.
    let fetches = stream::iter(layers).map(|(blob, layer)| registry.layer(addition.clone(), blob, layer));
    fetches.buffer_unordered(PARALLEL_LAYERS).collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;

    let names = [reference.clone(), reference.with_digest(top)];
    blocking(move || addition.commit(&config, &names)).await
}

/// One place that is asked for one image.
struct Registry {
    session: Session,
    name: Reference,
}

impl Registry {
    async fn connect(
        registries: &Arc<Registries>,
        source: Source,
        name: &Reference,
        auth: Option<RegistryAuth>,
    ) -> Result<Self> {
        Ok(Self { session: Session::open(registries, source, name, auth).await?, name: name.clone() })
    }

    async fn manifest(&self, version: &Version) -> Result<(Digest, Manifest)> {
        let path = match version {
            Version::Tag(tag) => format!("manifests/{tag}"),
            Version::Digest(digest) => format!("manifests/{digest}"),
        };
        let response = self.session.request(Method::GET, &path).await?;
        let bytes = session::read(response, "the manifest", MAX_DOCUMENT_BYTES).await?;
        let digest = Digest::of(&bytes);
        if let Version::Digest(wanted) = version {
            wanted.verify(&digest)?;
        }
        Ok((digest, Manifest::parse(&bytes)?))
    }

    async fn blob(&self, method: Method, blob: &Descriptor) -> Result<reqwest::Response> {
        let response = self.session.request(method, &format!("blobs/{}", blob.digest)).await;
        response.context(format_args!("cannot fetch {}", blob.digest))
    }

    async fn config(&self, blob: Descriptor) -> Result<Config> {
        let response = self.blob(Method::GET, &blob).await?;
        let bytes = session::read(response, "the configuration", MAX_DOCUMENT_BYTES).await?;
        blob.digest.verify(&Digest::of(&bytes))?;
        Config::parse(bytes)
    }

    /// A stored layer may be private, and anyone can name it. So it is fetched again, unless this server has sent
    /// this blob for it before, and says that this repository has the blob too.
    async fn layer(&self, addition: Arc<Addition>, blob: Descriptor, layer: Digest) -> Result<()> {
        let receipt = addition.receipt(&layer, &self.session.server(), &blob.digest);
        if receipt.exists() && self.blob(Method::HEAD, &blob).await.is_ok() {
            return Ok(());
        }
        let body = self.blob(Method::GET, &blob).await?.bytes_stream().map_err(std::io::Error::other);
        let mut source = Download { body: StreamReader::new(body.boxed()).take(blob.size), runtime: Handle::current() };
        blocking(move || {
            addition.unpack_layer(&mut source, Some(&blob.digest), &layer)?;
            std::fs::write(receipt, "").context("cannot record where the layer came from")
        })
        .await
    }
}

/// Lets a blocking thread read a response.
struct Download<R> {
    body: R,
    runtime: Handle,
}

impl<R: AsyncRead + Unpin> Read for Download<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.runtime.block_on(self.body.read(buffer))
    }
}
