//! Starts this machine's node: its runtime, its network, and the pipe by which the API server reaches it.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use keelson_apiserver::{NodeDialer, NodeStream};
use keelson_client::Clients;
use keelson_network::Network;
use keelson_node::Node;
use keelson_primitives::names::is_dns_subdomain;
use keelson_reconcile::Caches;
use keelson_runtime::{Builtin, Runtime};

use super::Tasks;
use super::plan::Plan;
use crate::cli::RuntimeChoice;
use crate::data_dir::DataDir;

const PIPE_BYTES: usize = 64 << 10;

/// A node whose runtime and network are up.
pub struct LocalNode {
    config: keelson_node::Config,
    runtime: Arc<dyn Runtime>,
    network: Network,
    dialer: Dialer,
}

impl LocalNode {
    pub async fn open(data_dir: &DataDir, plan: &Plan) -> Result<Self> {
        let options = &plan.options;
        let name = settle_name(data_dir, options.node_name.as_deref())?;
        let [ipnet::IpNet::V4(service_range)] = options.service_range[..] else {
            bail!("a node has no IPv6 yet; give one IPv4 --service-range, or leave the node out of --components");
        };
        let service_range = service_range.trunc();
        let runtime = match options.runtime {
            RuntimeChoice::Builtin => Arc::new(Builtin::open(data_dir.path()).await?),
        };
        let defaults = keelson_network::Config::new(data_dir.path().to_owned());
        let network = Network::start(
            keelson_network::Config { service_range, ..defaults }.with_cluster_range(options.pod_range.trunc()),
        )?;
        let config = keelson_node::Config::new(name, data_dir.path(), network.node_address());
        Ok(Self { config, runtime, network, dialer: Dialer::default() })
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn address(&self) -> IpAddr {
        self.config.address
    }

    /// An address of this machine that pods can always reach.
    pub fn cluster_address(&self) -> IpAddr {
        self.network.cluster_address().into()
    }

    pub fn dialer(&self) -> Dialer {
        self.dialer.clone()
    }

    pub async fn start(&self, clients: &Clients, caches: &Caches, tasks: &mut Tasks) -> Result<()> {
        let name = self.name().to_owned();
        let client = clients(&format!("system:node:{name}"));
        let node = Node::start(self.config.clone(), client, self.runtime.clone(), self.network.clone()).await?;
        self.dialer.0.get_or_init(|| (name.clone(), node.clone()));
        let stop = tasks.stop.clone();
        tasks.spawn("node", async move { node.run(stop).await });
        let (network, client, caches) = (self.network.clone(), clients("system:kube-proxy"), caches.clone());
        let stop = tasks.stop.clone();
        tasks.spawn("service proxy", async move { network.run_services(&name, client, &caches, stop).await });
        Ok(())
    }
}

/// The node keeps its first name, since its pods are bound to that. Laptops change their host name as they travel.
fn settle_name(data_dir: &DataDir, asked: Option<&str>) -> Result<String> {
    let file = data_dir.node_name();
    let recorded = match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        other => Some(other.with_context(|| format!("cannot read {}", file.display()))?),
    };
    if let Some(recorded) = recorded {
        let name = String::from_utf8_lossy(&recorded).trim().to_owned();
        ensure!(is_dns_subdomain(&name), "{} is damaged; write this node's name into it", file.display());
        ensure!(
            asked.is_none_or(|asked| asked == name),
            "the node in {data_dir} is named {name}; leave out --node-name, or start anew after `keelson reset --yes`"
        );
        return Ok(name);
    }
    let host_name = || rustix::system::uname().nodename().to_string_lossy().trim().to_lowercase();
    let name = asked.map_or_else(host_name, str::to_owned);
    ensure!(
        is_dns_subdomain(&name),
        "{name:?} cannot name a node; give a --node-name of lower-case letters, digits, '-' and '.'"
    );
    keelson_pki::write_private(&file, format!("{name}\n").as_bytes())?;
    Ok(name)
}

/// Reaches the kubelet API of the node in this process, which therefore needs no port.
#[derive(Clone, Default)]
pub struct Dialer(Arc<OnceLock<(String, Node)>>);

#[async_trait]
impl NodeDialer for Dialer {
    async fn dial(&self, name: &str) -> io::Result<Box<dyn NodeStream>> {
        let Some((_, node)) = self.0.get().filter(|(own, _)| own == name).cloned() else {
            return Err(io::Error::other(format!(
                "{name} is not this server's own node, the only one that it can reach"
            )));
        };
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        tokio::spawn(async move { node.serve_connection(far).await });
        Ok(Box::new(near))
    }
}
