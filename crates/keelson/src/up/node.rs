//! Starts this machine's node: its runtime, its network and its service proxy.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use ipnet::{IpNet, Ipv4Net};
use keelson_client::{Client, Clients};
use keelson_network::Network;
use keelson_node::Node;
use keelson_pki::Authority;
use keelson_primitives::names::is_dns_subdomain;
use keelson_reconcile::Caches;
use keelson_runtime::{Builtin, Cri, Runtime};

use super::kubelet_api::{self, OwnNode};
use super::plan::Plan;
use super::{Server, Tasks, join};
use crate::cli::{RuntimeChoice, UpOptions};
use crate::data_dir::DataDir;

const PROXY_USER: &str = "system:kube-proxy";

/// A node whose runtime and network are up.
pub struct LocalNode {
    config: keelson_node::Config,
    runtime: Arc<dyn Runtime>,
    network: Network,
    running: OwnNode,
    /// An API server in this process reaches the node without a port, so one that nobody asked for may be taken.
    needs_port: bool,
    /// The service proxy's client, where it has credentials of its own.
    proxy: Option<Client>,
}

impl LocalNode {
    /// The node of the API server in this process.
    pub async fn open(data_dir: &DataDir, plan: &Plan, authority: &Authority) -> Result<Self> {
        let options = &plan.options;
        let name = settle_name(data_dir, options.node_name.as_deref())?;
        let network = keelson_network::Config { service_range: service_range(options)?, ..ranges(data_dir, options) };
        // A cluster that only this machine can reach opens no port to others.
        let is_private = options.listen.ip().is_loopback();
        let address = if is_private { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let api = kubelet_api::settings(options, address.into(), authority.certificate())?;
        let mut node = Self::prepare(data_dir, options, name, network, api).await?;
        if node.config.api.identity.is_none() {
            let hosts = vec![node.name().to_owned(), node.address().to_string(), node.config.api.address.to_string()];
            node.config.api.identity = Some(authority.issue_server(node.name(), hosts)?);
        }
        node.needs_port = options.node.as_ref().is_some_and(|flags| flags.port.is_some() || flags.address.is_some());
        Ok(node)
    }

    /// A node of another process's API server, which has the last word on its ranges.
    pub async fn join(data_dir: &DataDir, plan: &Plan, server: &Server, is_reachable: bool) -> Result<Self> {
        let (options, client) = (&plan.options, (server.clients)("system:node:"));
        let api = kubelet_api::settings(options, Ipv4Addr::UNSPECIFIED.into(), &server.authority)?;
        let proxy = match options.node.as_ref().and_then(|flags| flags.proxy_kubeconfig.as_deref()) {
            Some(file) => Some((Server::remote(file)?.clients)(PROXY_USER)),
            None => None,
        };
        let certified = if is_reachable { join::certified_name(&client).await? } else { None };
        if let (Some(certified), Some(asked)) = (&certified, &options.node_name) {
            ensure!(certified == asked, "--kubeconfig has the credentials of the node {certified}, not of {asked}");
        }
        if certified.is_some() && proxy.is_none() {
            tracing::warn!("a node's credentials cannot read EndpointSlices; give --proxy-kubeconfig for Services");
        }
        data_dir.check_holds_no_cluster()?;
        let name = settle_name(data_dir, certified.as_deref().or(options.node_name.as_deref()))?;

        let mut network =
            keelson_network::Config { service_range: service_range(options)?, ..ranges(data_dir, options) };
        let (pod_range, service_range) = if is_reachable {
            let pod_range = join::pod_range(&client, &name, network.cluster_range).await?;
            (Some(pod_range), join::service_range(proxy.as_ref().unwrap_or(&client)).await?)
        } else {
            join::recorded_ranges(data_dir).unzip()
        };
        network.pod_range = pod_range.unwrap_or(network.pod_range);
        network.service_range =
            service_range.filter(|_| options.service_range.is_empty()).unwrap_or(network.service_range);
        join::record_ranges(data_dir, network.pod_range, network.service_range)?;
        if !network.cluster_range.contains(&network.pod_range) {
            network.cluster_range = network.pod_range;
        }
        Ok(Self { proxy, ..Self::prepare(data_dir, options, name, network, api).await? })
    }

    async fn prepare(
        data_dir: &DataDir,
        options: &UpOptions,
        name: String,
        network: keelson_network::Config,
        api: keelson_node::ApiSettings,
    ) -> Result<Self> {
        let flags = options.node.clone().unwrap_or_default();
        let mut config = keelson_node::Config::new(name, data_dir.path(), Ipv4Addr::UNSPECIFIED);
        (config.gates, config.api) = (options.feature_gates.clone(), api);
        flags.configure(&mut config)?;
        let runtime: Arc<dyn Runtime> = match &options.runtime {
            RuntimeChoice::Builtin => {
                Cri::disown(data_dir.path())?;
                Arc::new(Builtin::open_with(data_dir.path(), flags.builtin_settings()?).await?)
            }
            RuntimeChoice::Cri(socket) => {
                Arc::new(Cri::open(data_dir.path(), flags.cri_settings(socket, network.pod_range)?).await?)
            }
        };
        let network = Network::start(network)?;
        config.address = flags.node_ip.unwrap_or(network.node_address().into());
        Ok(Self { config, runtime, network, running: OwnNode::default(), needs_port: true, proxy: None })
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

    /// Holds the node once it has started.
    pub fn running(&self) -> OwnNode {
        self.running.clone()
    }

    pub async fn start(&self, clients: &Clients, caches: &Caches, tasks: &mut Tasks) -> Result<()> {
        let name = self.name().to_owned();
        let client = clients(&format!("system:node:{name}"));
        let node = Node::start(self.config.clone(), client, self.runtime.clone(), self.network.clone()).await?;
        self.running.get_or_init(|| (name.clone(), node.clone()));
        match (self.config.api.port != 0).then(|| node.listen()).transpose() {
            Ok(None) => {}
            Ok(Some(serving)) => {
                let stop = tasks.stop.clone();
                tasks.spawn("kubelet API", async move { _ = stop.run_until_cancelled(serving).await });
            }
            Err(error) if self.needs_port => return Err(error.into()),
            Err(error) => tracing::warn!("{:#}", anyhow::Error::from(error)),
        }
        let stop = tasks.stop.clone();
        tasks.spawn("node", async move { node.run(stop).await });

        let (network, stop) = (self.network.clone(), tasks.stop.clone());
        let (client, caches) = match &self.proxy {
            Some(client) => (client.clone(), Caches::new(client.clone(), stop.clone())),
            None => (clients(PROXY_USER), caches.clone()),
        };
        tasks.spawn("service proxy", async move { network.run_services(&name, client, &caches, stop).await });
        Ok(())
    }
}

/// The network that the flags describe, but for its Services.
fn ranges(data_dir: &DataDir, options: &UpOptions) -> keelson_network::Config {
    let uses_cni = matches!(options.runtime, RuntimeChoice::Cri(_));
    keelson_network::Config { uses_cni, ..keelson_network::Config::new(data_dir.path()) }
        .with_cluster_range(options.pod_range.trunc())
}

fn service_range(options: &UpOptions) -> Result<Ipv4Net> {
    let [IpNet::V4(range)] = options.service_ranges()[..] else {
        bail!("a node has no IPv6 yet; give one IPv4 --service-range, or leave the node out of --components");
    };
    Ok(range)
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
