//! The handle through which the node attaches pods.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::sync::Arc;

use ipnet::Ipv4Net;
use keelson_rules::HostPort;
use parking_lot::Mutex;

use crate::Config;
use crate::error::{Doing, Error};
use crate::forwarding::{Backends, Frontend, Owner};
use crate::host::{self, Claim};
use crate::leases::Leases;
use crate::pod_link::{self, Namespace};
use crate::routing::Routing;
use crate::table::{Claims, Table};

/// The addresses of an attached pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PodAddresses {
    /// The address from the node's pod range.
    pub ipv4: Ipv4Addr,
}

/// This node's network. Dropping it leaves pods attached and Services answering.
#[derive(Clone)]
pub struct Network(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub config: Config,
    pub table: Mutex<Table>,
    leases: Mutex<Leases>,
    node_address: Ipv4Addr,
    _claim: Claim,
}

impl Network {
    /// Sets up the calling thread's network namespace, or adopts what an earlier run set up there.
    pub fn start(mut config: Config) -> Result<Self, Error> {
        config.validate()?;
        config.data_dir = host::resolve(&config.data_dir);
        let claim = Claim::acquire()?;
        let node = Routing::open().doing("open a netlink socket")?;
        let leases = Leases::load(&config.data_dir, config.pod_range, host::prepare(&node, &config)?)?;
        let host_ports = |uid: &String| Some(host_port_claims(uid, leases.address(uid)?, leases.host_ports(uid)));
        let table = Table::open(&config, leases.uids().filter_map(host_ports).collect()).needing(
            "install nftables rules",
            "nftables with NAT",
            "nf_tables nft_chain_nat nft_nat nft_masq nft_ct nft_fib_ipv4 nft_numgen nft_reject_ipv4",
        )?;
        let node_address = host::uplink(&node).0.unwrap_or(config.cluster_address());
        let (table, leases) = (Mutex::new(table), Mutex::new(leases));
        Ok(Self(Arc::new(Shared { config, table, leases, node_address, _claim: claim })))
    }

    /// An address on `lo` that the host and its pods can always reach, whatever becomes of the uplink.
    pub fn cluster_address(&self) -> Ipv4Addr {
        self.0.config.cluster_address()
    }

    /// The source address of the default route at start, or the cluster address if there was none.
    pub fn node_address(&self) -> Ipv4Addr {
        self.0.node_address
    }

    /// The range from which this node's pods get their addresses.
    pub fn pod_range(&self) -> Ipv4Net {
        self.0.config.pod_range
    }

    /// The pod's addresses, if it is attached.
    pub fn addresses(&self, pod_uid: &str) -> Option<PodAddresses> {
        self.0.leases.lock().address(pod_uid).map(|ipv4| PodAddresses { ipv4 })
    }

    /// The uids of all attached pods, those of earlier runs included.
    pub fn attached(&self) -> Vec<String> {
        self.0.leases.lock().uids().cloned().collect()
    }

    /// Links the network namespace at `netns` to the node, and forwards the pod's host ports to it.
    ///
    /// A repeat changes nothing. With another namespace, the pod's address moves there.
    /// Calls that concern one pod must not overlap.
    pub async fn attach(&self, pod_uid: &str, netns: &Path, host_ports: &[HostPort]) -> Result<PodAddresses, Error> {
        let (uid, netns, host_ports) = (pod_uid.to_owned(), netns.to_owned(), host_ports.to_vec());
        self.blocking(move |shared| shared.attach(&uid, &netns, &host_ports)).await
    }

    /// Removes the pod's link and host ports and frees its address, if it is attached.
    pub async fn detach(&self, pod_uid: &str) -> Result<(), Error> {
        let uid = pod_uid.to_owned();
        self.blocking(move |shared| shared.detach(&uid)).await
    }

    /// Runs work that may wait for the kernel's locks off the async threads.
    pub(crate) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let shared = self.0.clone();
        tokio::task::spawn_blocking(move || work(&shared)).await.map_err(Into::into).doing("change the network")?
    }
}

impl Shared {
    fn attach(&self, uid: &str, netns: &Path, host_ports: &[HostPort]) -> Result<PodAddresses, Error> {
        let unservable =
            |port: &&HostPort| port.address.is_some_and(|address| address.is_loopback() || address.is_ipv6());
        if let Some(port) = host_ports.iter().find(unservable) {
            return Err(Error::HostPortAddress(*port));
        }
        let namespace = Namespace::open(netns)?;
        let node = Routing::open().doing("open a netlink socket")?;
        let address = self.leases.lock().acquire(uid, host_ports)?;
        if !namespace.is_linked(address) {
            pod_link::delete(&node, address)?;
            let (_, mtu) = host::uplink(&node);
            if let Err(error) = namespace.link(&node, uid, address, self.config.cluster_address(), mtu) {
                return self.detach(uid).and(Err(error));
            }
        }
        if !host_ports.is_empty() {
            self.table.lock().update(vec![host_port_claims(uid, address, host_ports)]).doing("forward host ports")?;
        }
        Ok(PodAddresses { ipv4: address })
    }

    fn detach(&self, uid: &str) -> Result<(), Error> {
        let Some(address) = self.leases.lock().address(uid) else { return Ok(()) };
        self.table.lock().update(vec![host_port_claims(uid, address, &[])]).doing("close host ports")?;
        pod_link::delete(&Routing::open().doing("open a netlink socket")?, address)?;
        self.leases.lock().release(uid);
        Ok(())
    }
}

fn host_port_claims(uid: &str, pod_address: Ipv4Addr, host_ports: &[HostPort]) -> Claims {
    let claim = |port: &HostPort| {
        let address = match port.address {
            None => None,
            Some(IpAddr::V4(address)) => Some(address),
            Some(IpAddr::V6(_)) => return None,
        };
        let endpoints = vec![SocketAddrV4::new(pod_address, port.container_port)];
        Some((
            Frontend { address, protocol: port.protocol, port: port.port },
            Backends { endpoints, masquerade: false },
        ))
    };
    (Owner::Pod(uid.into()), host_ports.iter().filter_map(claim).collect())
}
