//! The routed veth pair that joins one pod to the node.
//!
//! The links are the record of who has which address: a link's name holds the address and its alias the pod's uid.
//! That record outlives Keelson, and ends with the pods at a reboot.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::Path;

use ipnet::Ipv4Net;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::error::{Doing, Error};
use crate::netlink::allow_missing;
use crate::routing::{Address, End, LOOPBACK, Link, Mac, Route, Routing};

/// How the node's end of every pod link is named.
pub const NAME_PREFIX: &str = "keel";
const NAME_IN_POD: &str = "eth0";

/// The address of the pod behind `link`, if it is a pod link.
pub fn address_of(link: &Link) -> Option<Ipv4Addr> {
    let address = Ipv4Addr::from_bits(u32::from_str_radix(link.name.strip_prefix(NAME_PREFIX)?, 16).ok()?);
    (link.name == name(address)).then_some(address)
}

fn name(address: Ipv4Addr) -> String {
    format!("{NAME_PREFIX}{:08x}", address.to_bits())
}

/// The locally administered addresses of the node's end and the pod's.
fn macs(address: Ipv4Addr) -> [Mac; 2] {
    let [a, b, c, d] = address.octets();
    [[0x0a, 0x4b, a, b, c, d], [0x0a, 0x58, a, b, c, d]]
}

/// Deletes a pod's link, and with it the routes and neighbours.
pub fn delete(node: &Routing, address: Ipv4Addr) -> Result<(), Error> {
    allow_missing(node.delete_link(&name(address))).doing("delete a pod's link")
}

/// A pod's network namespace.
pub struct Namespace {
    file: File,
    routing: Routing,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let action = format!("enter the network namespace {}", path.display());
        let file = File::open(path).doing(&action)?;
        // A socket stays in the namespace where it was opened. The thread ends there, so no other work can stray in.
        let open_inside = || {
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))?;
            Routing::open()
        };
        let routing = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, open_inside)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        Ok(Self { routing: routing.doing(&action)?, file })
    }

    /// Whether the link for `address` leads here.
    pub fn is_linked(&self, address: Ipv4Addr) -> bool {
        self.routing.link_named(NAME_IN_POD).is_ok_and(|link| link.mac == Some(macs(address)[1]))
    }

    /// Joins the namespace to the node. After a failure the caller deletes what there is of the link.
    pub fn link(&self, node: &Routing, uid: &str, address: Ipv4Addr, gateway: Ipv4Addr, mtu: u32) -> Result<(), Error> {
        let [node_mac, pod_mac] = macs(address);
        let (node_end, pod_end) =
            (End { name: &name(address), mac: node_mac }, End { name: NAME_IN_POD, mac: pod_mac });
        node.add_veth(&node_end, &pod_end, self.file.as_fd(), mtu).doing("create a pod's link")?;
        let configure = || -> io::Result<()> {
            // Sources are checked for IPv4 alone, so the node must not listen to a pod's IPv6.
            allow_missing(std::fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", node_end.name), "1"))?;
            // Checks sources even while the table is missing, unless the host asks for loose checks on all links.
            std::fs::write(format!("/proc/sys/net/ipv4/conf/{}/rp_filter", node_end.name), "1")?;

            let pod = &self.routing;
            let (outer, inner) = (node.link_named(node_end.name)?.index, pod.link_named(NAME_IN_POD)?.index);
            pod.set_up(LOOPBACK)?;
            pod.set_up(inner)?;
            node.set_up(outer)?;
            pod.add_address(&Address { link: inner, network: address.into(), label: NAME_IN_POD.into() })?;
            pod.add_neighbour(inner, gateway, node_mac)?;
            let everywhere = Ipv4Net::default();
            pod.add_route(&Route { destination: everywhere, link: Some(inner), gateway: Some(gateway), source: None })?;
            node.add_neighbour(outer, address, pod_mac)?;
            node.add_route(&Route {
                destination: address.into(),
                link: Some(outer),
                gateway: None,
                source: Some(gateway),
            })?;
            // The end that came up first starts sending when the kernel gets round to it, or when it is asked about.
            pod.link_numbered(inner)?;
            // Last, so that a link without an alias is known to be unfinished.
            node.set_alias(outer, uid)
        };
        configure().doing("configure a pod's link")
    }
}
