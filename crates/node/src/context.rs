//! What the node's parts share.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use keelson_client::{Client, ListOptions};
use keelson_network::Network;
use keelson_reconcile::{Cache, Recorder, View};
use keelson_runtime::Runtime;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::Config;
use crate::launch::Service;
use crate::layout::PodDir;
use crate::machine::Machine;
use crate::objects::Objects;
use crate::pod::Pod;
use crate::pod::downward::Downward;
use crate::worker::Handle;

pub struct Context {
    pub config: Config,
    pub machine: Machine,
    pub pods_dir: PathBuf,
    pub client: Client,
    pub runtime: Arc<dyn Runtime>,
    pub network: Network,
    pub recorder: Recorder,
    pub objects: Objects,
    /// The workers of the pods that the API has, by uid.
    pub workers: Mutex<HashMap<String, Handle>>,
    /// Asks for a look at whether the Node's status is still true.
    pub status_due: Arc<Notify>,
    /// Ends every watch.
    pub stop: CancellationToken,
    services: OnceLock<Cache<Service>>,
}

impl Context {
    pub fn new(
        config: Config,
        machine: Machine,
        pods_dir: PathBuf,
        client: Client,
        runtime: Arc<dyn Runtime>,
        network: Network,
    ) -> Self {
        let stop = CancellationToken::new();
        let client = client.with_user_agent("kubelet");
        Self {
            recorder: Recorder::new(client.clone(), "kubelet", &config.name),
            objects: Objects::new(client.clone(), stop.clone()),
            workers: Mutex::default(),
            status_due: Arc::default(),
            services: OnceLock::new(),
            config,
            machine,
            pods_dir,
            client,
            runtime,
            network,
            stop,
        }
    }

    /// Watches the objects that `field_selector` matches, in all namespaces.
    pub fn watch<T: View>(&self, field_selector: String) -> Cache<T> {
        Cache::start(&self.client, "", ListOptions { field_selector, ..ListOptions::default() }, self.stop.clone())
    }

    pub fn services(&self) -> &Cache<Service> {
        self.services.get_or_init(|| self.watch(String::new()))
    }

    pub fn pod_dir(&self, uid: &str) -> PodDir {
        PodDir::new(&self.pods_dir, uid)
    }

    pub fn downward<'a>(&'a self, pod: &'a Pod, pod_addresses: &'a [IpAddr]) -> Downward<'a> {
        Downward { pod, pod_addresses, node_address: self.config.address, allocatable: &self.machine.capacity }
    }
}

/// Any byte stream, so that code which speaks HTTP is compiled once.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Does file system work where it cannot hold up other tasks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
