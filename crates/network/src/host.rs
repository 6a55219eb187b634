//! Keelson's footing in the host's network namespace: the claim on it, the cluster address, and two routes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::{POD_RANGE_FLAG, overlap};
use crate::error::{Doing, Error};
use crate::netlink::{Socket, allow_missing};
use crate::nft::{self, Transaction};
use crate::routing::{Address, LOOPBACK, Route, Routing};
use crate::ruleset::TABLE;
use crate::{Config, firewall, leases, pod_link};

/// The cluster address is labelled with this and a hash of the data directory. It is added first and removed
/// last, and says whose the pod links, the routes and the table are.
const LABEL_PREFIX: &str = "lo:keel";
/// Holds the path from which the label was made, so that a directory that was moved still knows its own.
const LABEL_SOURCE: &str = "label-source";
const IP_FORWARD: &str = "/proc/sys/net/ipv4/ip_forward";
const BRIDGE_FILTERING: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";
const DEFAULT_MTU: u32 = 1500;

/// Held by the one running Keelson that may change this network namespace.
pub struct Claim {
    _listener: Option<UnixListener>,
}

impl Claim {
    /// Abstract socket names belong to a network namespace and are freed when their holder dies.
    pub fn acquire() -> Result<Self, Error> {
        let action = "claim the network namespace";
        let name = SocketAddr::from_abstract_name("keelson-network").doing(action)?;
        match UnixListener::bind_addr(&name) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let holder =
                    UnixStream::connect_addr(&name).and_then(|s| Ok(rustix::net::sockopt::socket_peercred(s)?));
                match holder {
                    Ok(holder) if holder.uid.is_root() => Err(Error::AlreadyRunning { pid: holder.pid.as_raw_pid() }),
                    // Any user can take the name, and must not keep the node from starting that way.
                    _ => Ok(Self { _listener: None }),
                }
            }
            bound => Ok(Self { _listener: Some(bound.doing(action)?) }),
        }
    }
}

/// The same path for a directory however it is spelled, even once it has been deleted.
pub fn resolve(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| {
        let dir = std::path::absolute(dir).unwrap_or_else(|_| dir.into());
        dir.parent().zip(dir.file_name()).map_or_else(|| dir.clone(), |(parent, name)| resolve(parent).join(name))
    })
}

/// Uses FNV-1a, since later versions must arrive at the same label.
fn label(data_dir: &Path) -> String {
    let bytes = data_dir.as_os_str().as_bytes().iter();
    let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
    format!("{LABEL_PREFIX}{hash:08x}")
}

/// The path that this directory's label is made from: where it was moved from while that label lasts, or its own.
fn label_source(data_dir: &Path, addresses: &[Address]) -> PathBuf {
    let recorded = fs::read(leases::directory(data_dir).join(LABEL_SOURCE)).unwrap_or_default();
    let former = Path::new(OsStr::from_bytes(&recorded));
    // A cluster that is at the former path now, such as the original of a copy, owns that label.
    let moved = !leases::directory(former).exists() && addresses.iter().any(|address| address.label == label(former));
    if moved { former } else { data_dir }.to_owned()
}

fn record_label_source(data_dir: &Path, source: &Path) -> Result<(), Error> {
    let directory = leases::directory(data_dir);
    let (file, draft) = (directory.join(LABEL_SOURCE), directory.join(LABEL_SOURCE).with_extension("new"));
    fs::create_dir_all(&directory)
        .and_then(|()| fs::write(&draft, source.as_os_str().as_bytes()))
        .and_then(|()| fs::rename(&draft, &file))
        .doing(&format!("write {}", file.display()))
}

/// The data directory that the installed table names.
fn table_owner() -> Option<String> {
    nft::table_comment(&Socket::netfilter(0).ok()?, TABLE).ok()?.filter(|dir| !dir.is_empty())
}

/// The address and MTU with which this host reaches the world.
pub fn uplink(node: &Routing) -> (Option<Ipv4Addr>, u32) {
    // No network contains the "IPv4 dummy address" (RFC 7600), so the way there is the default route.
    let route = node.route_to(Ipv4Addr::new(192, 0, 0, 8)).unwrap_or_default();
    let link = route.link.filter(|link| *link != LOOPBACK).and_then(|link| node.link_numbered(link).ok());
    let address = route.source.filter(|address| !address.is_loopback() && !address.is_link_local());
    (address, link.map_or(DEFAULT_MTU, |link| link.mtu))
}

/// Readies the namespace for pods, and returns the addresses of those already attached, by uid.
pub fn prepare(node: &Routing, config: &Config) -> Result<BTreeMap<String, Ipv4Addr>, Error> {
    let addresses = node.addresses().doing("list addresses")?;
    let source = label_source(&config.data_dir, &addresses);
    let own = Address { link: LOOPBACK, network: config.cluster_address().into(), label: label(&source) };
    let (earlier, others): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|a| a.label.starts_with(LABEL_PREFIX));
    let links = node.links().doing("list links")?;
    let pods: Vec<_> = links.iter().filter_map(|link| Some((&link.alias, pod_link::address_of(link)?))).collect();

    if !pods.is_empty() && earlier.iter().any(|address| address.label != own.label) {
        return Err(Error::OtherCluster { data_dir: table_owner().unwrap_or_else(|| "ITS-DIRECTORY".into()) });
    }
    if config.uses_cni && !pods.is_empty() {
        return Err(Error::LinkedPods);
    }
    let moved = earlier.iter().any(|address| address.network != own.network);
    if let Some((_, address)) = pods.iter().find(|(_, address)| moved || !config.pod_range.contains(address)) {
        let problem =
            format!("is not the range of the running pod at {address}; restore the range, or run `keelson reset`");
        return Err(Error::InvalidRange { flag: POD_RANGE_FLAG, range: config.cluster_range, problem });
    }
    let (own_routes, other_routes) = node.own_and_other_routes().doing("list routes")?;
    check_overlap(config, &others, &other_routes)?;
    if config.uses_cni {
        check_bridge_filtering();
    } else if node.lacks_veth() {
        return Err(Error::KernelFeature { feature: "veth links", modules: "veth" });
    }

    // What a stopped cluster with no pods has left behind serves nobody.
    if earlier.iter().any(|address| (&address.label, address.network) != (&own.label, own.network)) {
        remove(node, &earlier)?;
    }
    record_label_source(&config.data_dir, &source)?;
    node.set_up(LOOPBACK).and_then(|()| node.add_address(&own)).doing("add the cluster address to lo")?;
    add_routes(node, config, &own_routes, &other_routes).doing("add routes")?;
    if !fs::read(IP_FORWARD).is_ok_and(|value| value.starts_with(b"1")) {
        fs::write(IP_FORWARD, "1").doing("turn on net.ipv4.ip_forward")?;
    }

    let mut attached = BTreeMap::new();
    for (uid, address) in pods {
        if uid.is_empty() {
            pod_link::delete(node, address)?;
        } else {
            attached.insert(uid.clone(), address);
        }
    }
    Ok(attached)
}

/// A route wider than a range, such as a VPN's to all of 10.0.0.0/8, does not show that the range is in use.
fn check_overlap(config: &Config, addresses: &[Address], routes: &[Route]) -> Result<(), Error> {
    for (flag, range) in config.ranges().into_iter().filter(|(flag, _)| !config.uses_cni || *flag != POD_RANGE_FLAG) {
        let connected =
            addresses.iter().map(|address| address.network.trunc()).filter(|network| overlap(range, *network));
        let routed = routes.iter().map(|route| route.destination).filter(|network| range.contains(network));
        // Those who set up CNI often route the whole Service range, for the reason that `add_routes` does.
        let routed = routed.filter(|network| !config.uses_cni || *network != range);
        if let Some(network) = connected.chain(routed).next() {
            return Err(Error::Overlap { flag, range, network });
        }
    }
    Ok(())
}

/// A reply from one pod to another on the same bridge is translated back only if the bridge shows it to nftables.
fn check_bridge_filtering() {
    if !fs::read(BRIDGE_FILTERING).is_ok_and(|value| value.starts_with(b"1")) {
        tracing::warn!(
            "pods that share a CNI bridge will not reach each other through Services; load the br_netfilter module \
             and set net.bridge.bridge-nf-call-iptables=1"
        );
    }
}

/// Keeps both ranges off the default route, and lets the host reach Services without one.
fn add_routes(node: &Routing, config: &Config, existing: &[Route], others: &[Route]) -> io::Result<()> {
    let source = Some(config.cluster_address());
    // A CNI plugin's route to the same range would rank below this one.
    let pods = (!config.uses_cni).then(|| Route { destination: config.cluster_range, ..Route::default() });
    let services = Route { destination: config.service_range, link: Some(LOOPBACK), gateway: None, source };
    let is_routed = others.iter().any(|route| route.destination == services.destination);
    let wanted: Vec<_> = pods.into_iter().chain((!is_routed).then_some(services)).collect();
    for route in existing.iter().filter(|route| route.link.is_none_or(|link| link == LOOPBACK)) {
        if wanted.iter().all(|wanted| wanted.destination != route.destination) {
            allow_missing(node.delete_route(route))?;
        }
    }
    wanted.iter().try_for_each(|route| node.add_route(route))
}

/// Removes the links, routes, addresses and rules of the cluster in `data_dir`, and nothing of any other cluster.
///
/// `net.ipv4.ip_forward` stays on, since other software may have come to rely on it.
pub fn reset(data_dir: &Path) -> Result<(), Error> {
    let resolved = resolve(data_dir);
    let node = Routing::open().doing("open a netlink socket")?;
    let mut addresses = node.addresses().doing("list addresses")?;
    let own = label(&label_source(&resolved, &addresses));
    addresses.retain(|address| address.label == own);
    // Either mark is enough, since another program may have flushed the addresses or the rules.
    if !addresses.is_empty() || table_owner().is_some_and(|dir| Path::new(&dir) == resolved) {
        let _claim = Claim::acquire()?;
        remove(&node, &addresses)?;
    }
    let files = leases::directory(data_dir);
    allow_missing(fs::remove_dir_all(&files)).doing(&format!("remove {}", files.display()))
}

fn remove(node: &Routing, cluster_addresses: &[Address]) -> Result<(), Error> {
    for address in node.links().doing("list links")?.iter().filter_map(pod_link::address_of) {
        pod_link::delete(node, address)?;
    }
    match remove_rules().needing("remove nftables rules", "nftables", "nf_tables") {
        // The start failed for the same reason, so there are no rules.
        Ok(()) | Err(Error::KernelFeature { .. }) => {}
        Err(error) => return Err(error),
    }
    let (routes, _) = node.own_and_other_routes().doing("list routes")?;
    routes.iter().try_for_each(|route| allow_missing(node.delete_route(route))).doing("remove routes")?;
    let mut addresses = cluster_addresses.iter();
    addresses.try_for_each(|address| allow_missing(node.delete_address(address))).doing("remove the cluster address")
}

fn remove_rules() -> io::Result<()> {
    let socket = Socket::netfilter(0)?;
    let mut transaction = Transaction::new(TABLE);
    transaction.delete_table();
    transaction.commit(&socket)?;
    firewall::restore(&socket)
}
