//! Pulls images from registries, unpacking layers as they arrive.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::{FutureExt, StreamExt, stream};
use oci_client::client::{Certificate, CertificateEncoding, Client, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as RegistryError, OciErrorCode};
use oci_client::{RegistryOperation, manifest as media, secrets};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::Handle;
use tokio_util::io::StreamReader;

use super::addition::Addition;
use super::digest::Digest;
use super::manifest::{Config, Descriptor, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Manifest, select_platform};
use super::own::BUILTIN_IMAGE;
use super::reference::{Reference, Version, is_loopback};
use super::registries::{Registries, Source, Trust};
use super::store::ImageStore;
use crate::api::{Image, RegistryAuth};
use crate::error::{Context, Error, Result, fail};
use crate::files::blocking;

const PARALLEL_LAYERS: usize = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a registry may send nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(120);
const MANIFEST_TYPES: &[&str] = &[
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];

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

/// A session with one repository.
struct Registry {
    client: Client,
    auth: secrets::RegistryAuth,
    name: Reference,
    source: Source,
}

impl Registry {
    async fn connect(
        registries: &Arc<Registries>,
        source: Source,
        name: &Reference,
        auth: Option<RegistryAuth>,
    ) -> Result<Self> {
        let auth = match auth {
            None => secrets::RegistryAuth::Anonymous,
            Some(RegistryAuth::Basic { username, password }) => secrets::RegistryAuth::Basic(username, password),
            Some(RegistryAuth::Token(token)) => secrets::RegistryAuth::Bearer(token),
        };
        let protocol = if source.trust == Trust::Plain { ClientProtocol::Http } else { ClientProtocol::Https };
        let client = http_client(registries, &source, protocol).await?;
        let mut registry = Self { client, auth, name: name.clone(), source };
        match registry.sign_in().await {
            Err(RegistryError::RequestError(error)) if registry.may_be_plain() && !rejects_certificate(&error) => {
                registry.client = http_client(registries, &registry.source, ClientProtocol::Http).await?;
                registry.sign_in().await
            }
            result => result,
        }
        .map_err(explain)?;
        Ok(registry)
    }

    fn may_be_plain(&self) -> bool {
        matches!(self.source.trust, Trust::Loopback | Trust::Insecure)
    }

    /// Also shows whether the registry speaks this protocol; a token alone would take no request.
    async fn sign_in(&self) -> Result<(), RegistryError> {
        let target = self.target(&self.name.version);
        match self.auth {
            secrets::RegistryAuth::Bearer(_) if self.may_be_plain() => {
                self.client.fetch_manifest_digest(&target, &self.auth).await.map(drop)
            }
            _ => self.client.auth(&target, &self.auth, RegistryOperation::Pull).await.map(drop),
        }
    }

    fn target(&self, version: &Version) -> oci_client::Reference {
        let (registry, repository) = (self.name.registry().to_owned(), self.source.repository.clone());
        let mut target = match version {
            Version::Tag(tag) => oci_client::Reference::with_tag(registry, repository, tag.clone()),
            Version::Digest(digest) => oci_client::Reference::with_digest(registry, repository, digest.to_string()),
        };
        if self.source.is_mirror {
            target.set_mirror_registry(self.source.host.clone());
        }
        target
    }

    async fn manifest(&self, version: &Version) -> Result<(Digest, Manifest)> {
        let fetched = self.client.pull_manifest_raw(&self.target(version), &self.auth, MANIFEST_TYPES).await;
        let (bytes, _) = fetched.map_err(explain)?;
        let digest = Digest::of(&bytes);
        if let Version::Digest(wanted) = version {
            wanted.verify(&digest)?;
        }
        Ok((digest, Manifest::parse(&bytes)?))
    }

    /// A blocking reader, which stops at the size that the manifest gave.
    async fn blob(&self, blob: &Descriptor) -> Result<impl Read + Send + use<>> {
        let response = self.client.pull_blob_stream(&self.target(&self.name.version), blob.digest.as_str()).await;
        let response = response.map_err(explain).context(format_args!("cannot fetch {}", blob.digest))?;
        Ok(Download { body: StreamReader::new(response).take(blob.size), runtime: Handle::current() })
    }

    async fn config(&self, blob: Descriptor) -> Result<Config> {
        if blob.size > MAX_DOCUMENT_BYTES {
            fail!("the configuration is larger than {} MiB", MAX_DOCUMENT_BYTES >> 20);
        }
        let mut source = self.blob(&blob).await?;
        blocking(move || {
            let mut bytes = Vec::new();
            source.read_to_end(&mut bytes).context("cannot fetch the configuration")?;
            blob.digest.verify(&Digest::of(&bytes))?;
            Config::parse(bytes)
        })
        .await
    }

    /// A stored layer may be private, and anyone can name it. So it is fetched again, unless this server has sent
    /// this blob for it before, and says that this repository has the blob too.
    async fn layer(&self, addition: Arc<Addition>, blob: Descriptor, layer: Digest) -> Result<()> {
        let receipt = addition.receipt(&layer, &format!("{} {}", self.source.host, self.name.registry()), &blob.digest);
        let target = self.target(&self.name.version);
        if receipt.exists() && self.client.blob_exists(&target, blob.digest.as_str()).await.unwrap_or(false) {
            return Ok(());
        }
        let mut source = self.blob(&blob).await?;
        blocking(move || {
            addition.unpack_layer(&mut source, Some(&blob.digest), &layer)?;
            std::fs::write(receipt, "").context("cannot record where the layer came from")
        })
        .await
    }
}

async fn http_client(registries: &Arc<Registries>, source: &Source, protocol: ClientProtocol) -> Result<Client> {
    let (registries, is_local, trust) = (registries.clone(), is_loopback(&source.host), source.trust);
    let build = move || {
        let pem = |text: String| Certificate { encoding: CertificateEncoding::Pem, data: text.into() };
        let mut config = ClientConfig {
            protocol,
            accept_invalid_certificates: trust == Trust::Insecure,
            extra_root_certificates: registries.authorities()?.into_iter().map(pem).collect(),
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(READ_TIMEOUT),
            user_agent: concat!("keelson/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        if is_local {
            // Naming a proxy that no host uses is the only way to turn off those in the environment.
            config.http_proxy = Some("http://localhost".into());
            config.no_proxy = Some("*,127.0.0.0/8,::1".into());
        }
        Client::try_from(config).context("cannot set up an HTTP client")
    };
    // Building a client reads the machine's root certificates.
    blocking(build).await
}

/// The client wraps a cause in several errors that add nothing.
fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

/// A registry that has a certificate, though a bad one, does not speak plain HTTP.
fn rejects_certificate(error: &dyn std::error::Error) -> bool {
    root_cause(error).contains("certificate")
}

fn explain(error: RegistryError) -> Error {
    Error::Failed(match error {
        RegistryError::RequestError(error) => format!("cannot reach the registry: {}", root_cause(&error)),
        RegistryError::UnauthorizedError { .. } | RegistryError::AuthenticationFailure(_) => {
            "pull access denied; the repository may not exist, or may need other credentials".into()
        }
        RegistryError::RegistryError { envelope, .. } => {
            let missing = [OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown, OciErrorCode::BlobUnknown];
            let is_missing = envelope.errors.iter().any(|error| missing.contains(&error.code));
            let messages: Vec<_> = envelope.errors.into_iter().map(|error| error.message).collect();
            format!("{}: {}", if is_missing { "not found" } else { "the registry refused" }, messages.join("; "))
        }
        other => other.to_string(),
    })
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
