//! Links, addresses, neighbours and routes in one network namespace.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, BorrowedFd};

use ipnet::Ipv4Net;

use crate::netlink::{CREATE, DUMP, EXCLUSIVE, REPLACE, Reply, Request, Socket};

/// The index of `lo`, in every namespace.
pub const LOOPBACK: u32 = 1;
/// The routing protocol number that marks a route as Keelson's. It is not assigned to anything else.
const ROUTE_PROTOCOL: u8 = 75;

const INET: u8 = libc::AF_INET as u8;
const VETH_INFO_PEER: u16 = 1;
const RTNH_F_ONLINK: u32 = 4;

pub type Mac = [u8; 6];

pub struct Link {
    pub index: u32,
    pub name: String,
    pub alias: String,
    pub mac: Option<Mac>,
    pub mtu: u32,
}

pub struct Address {
    pub link: u32,
    pub network: Ipv4Net,
    pub label: String,
}

#[derive(Clone, Copy, Default)]
pub struct Route {
    pub destination: Ipv4Net,
    /// `None` makes the destination unreachable.
    pub link: Option<u32>,
    pub gateway: Option<Ipv4Addr>,
    pub source: Option<Ipv4Addr>,
}

/// One end of a veth pair.
pub struct End<'a> {
    pub name: &'a str,
    pub mac: Mac,
}

/// The routing state of the namespace in which it was opened.
pub struct Routing(Socket);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Socket::route().map(Self)
    }

    pub fn links(&self) -> io::Result<Vec<Link>> {
        self.read(libc::RTM_GETLINK, DUMP, &link_header(0, 0), |_| {}, parse_link)
    }

    pub fn link_named(&self, name: &str) -> io::Result<Link> {
        self.link(0, |m| _ = m.string(libc::IFLA_IFNAME, name))
    }

    pub fn link_numbered(&self, index: u32) -> io::Result<Link> {
        self.link(index, |_| {})
    }

    fn link(&self, index: u32, body: impl FnOnce(&mut Request)) -> io::Result<Link> {
        let mut links = self.read(libc::RTM_GETLINK, 0, &link_header(index, 0), body, parse_link)?;
        links.pop().ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Creates a pair whose `peer` is born in `namespace`, since moving a link there takes tens of milliseconds.
    pub fn add_veth(&self, own: &End, peer: &End, namespace: BorrowedFd, mtu: u32) -> io::Result<()> {
        let describe = |m: &mut Request, end: &End| {
            m.string(libc::IFLA_IFNAME, end.name).bytes(libc::IFLA_ADDRESS, &end.mac).u32(libc::IFLA_MTU, mtu);
            // The default is a queue for each CPU, which a later call trims at the cost of a grace period.
            m.u32(libc::IFLA_NUM_TX_QUEUES, 1).u32(libc::IFLA_NUM_RX_QUEUES, 1);
        };
        self.change(libc::RTM_NEWLINK, CREATE | EXCLUSIVE, &link_header(0, 0), |m| {
            describe(m, own);
            m.nested(libc::IFLA_LINKINFO, |info| {
                info.string(libc::IFLA_INFO_KIND, "veth").nested(libc::IFLA_INFO_DATA, |data| {
                    data.nested(VETH_INFO_PEER, |m| {
                        describe(m.raw(&link_header(0, 0)), peer);
                        m.u32(libc::IFLA_NET_NS_FD, namespace.as_raw_fd() as u32);
                    });
                });
            });
        })
    }

    /// Asks for a veth with an impossible MTU. A kernel that has the driver objects to the MTU instead of the kind.
    pub fn lacks_veth(&self) -> bool {
        let outcome = self.change(libc::RTM_NEWLINK, CREATE | EXCLUSIVE, &link_header(0, 0), |m| {
            m.u32(libc::IFLA_MTU, 1).nested(libc::IFLA_LINKINFO, |info| _ = info.string(libc::IFLA_INFO_KIND, "veth"));
        });
        outcome.is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP))
    }

    pub fn set_up(&self, link: u32) -> io::Result<()> {
        self.change(libc::RTM_SETLINK, 0, &link_header(link, libc::IFF_UP as u32), |_| {})
    }

    pub fn set_alias(&self, link: u32, alias: &str) -> io::Result<()> {
        self.change(libc::RTM_SETLINK, 0, &link_header(link, 0), |m| _ = m.bytes(libc::IFLA_IFALIAS, alias.as_bytes()))
    }

    pub fn delete_link(&self, name: &str) -> io::Result<()> {
        self.change(libc::RTM_DELLINK, 0, &link_header(0, 0), |m| _ = m.string(libc::IFLA_IFNAME, name))
    }

    pub fn addresses(&self) -> io::Result<Vec<Address>> {
        self.read(libc::RTM_GETADDR, DUMP, &[INET, 0, 0, 0, 0, 0, 0, 0], |_| {}, parse_address)
    }

    pub fn add_address(&self, address: &Address) -> io::Result<()> {
        self.change_address(libc::RTM_NEWADDR, CREATE | REPLACE, address)
    }

    pub fn delete_address(&self, address: &Address) -> io::Result<()> {
        self.change_address(libc::RTM_DELADDR, 0, address)
    }

    fn change_address(&self, kind: u16, flags: u16, address: &Address) -> io::Result<()> {
        let header = [[INET, address.network.prefix_len(), 0, libc::RT_SCOPE_UNIVERSE], address.link.to_ne_bytes()];
        self.change(kind, flags, header.as_flattened(), |m| {
            m.bytes(libc::IFA_LOCAL, &address.network.addr().octets()).string(libc::IFA_LABEL, &address.label);
        })
    }

    /// Records a neighbour for good, so that it is never asked for by ARP.
    pub fn add_neighbour(&self, link: u32, address: Ipv4Addr, mac: Mac) -> io::Result<()> {
        let [a, b] = libc::NUD_PERMANENT.to_ne_bytes();
        let header = [[INET, 0, 0, 0], link.to_ne_bytes(), [a, b, 0, 0]];
        self.change(libc::RTM_NEWNEIGH, CREATE | REPLACE, header.as_flattened(), |m| {
            m.bytes(libc::NDA_DST, &address.octets()).bytes(libc::NDA_LLADDR, &mac);
        })
    }

    /// The routes that Keelson added, and all others but those to the host's own addresses.
    pub fn own_and_other_routes(&self) -> io::Result<(Vec<Route>, Vec<Route>)> {
        let header = route_header(0, 0, 0, 0);
        let routes = self.read(libc::RTM_GETROUTE, DUMP, &header, |_| {}, parse_route)?;
        let from = |ours| routes.iter().filter(move |(own, _)| *own == ours).map(|(_, route)| *route).collect();
        Ok((from(true), from(false)))
    }

    /// The route that a packet to `destination` would take. Nothing is sent.
    pub fn route_to(&self, destination: Ipv4Addr) -> Option<Route> {
        let body = |m: &mut Request| _ = m.bytes(libc::RTA_DST, &destination.octets());
        let mut routes = self.read(libc::RTM_GETROUTE, 0, &route_header(32, 0, 0, 0), body, parse_route).ok()?;
        routes.pop().map(|(_, route)| route)
    }

    pub fn add_route(&self, route: &Route) -> io::Result<()> {
        self.change_route(libc::RTM_NEWROUTE, CREATE | REPLACE, route)
    }

    pub fn delete_route(&self, route: &Route) -> io::Result<()> {
        self.change_route(libc::RTM_DELROUTE, 0, route)
    }

    fn change_route(&self, message: u16, flags: u16, route: &Route) -> io::Result<()> {
        let (scope, kind, route_flags) = match (route.link, route.gateway) {
            (None, _) => (libc::RT_SCOPE_UNIVERSE, libc::RTN_UNREACHABLE, 0),
            (Some(_), None) => (libc::RT_SCOPE_LINK, libc::RTN_UNICAST, 0),
            (Some(_), Some(_)) => (libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST, RTNH_F_ONLINK),
        };
        self.change(message, flags, &route_header(route.destination.prefix_len(), scope, kind, route_flags), |m| {
            let destination = Some(route.destination.network());
            let addresses =
                [(libc::RTA_DST, destination), (libc::RTA_GATEWAY, route.gateway), (libc::RTA_PREFSRC, route.source)];
            for (attribute, address) in addresses {
                if let Some(address) = address {
                    m.bytes(attribute, &address.octets());
                }
            }
            if let Some(link) = route.link {
                m.u32(libc::RTA_OIF, link);
            }
        })
    }

    fn change(&self, kind: u16, flags: u16, header: &[u8], body: impl FnOnce(&mut Request)) -> io::Result<()> {
        self.0.execute(Request::default().message(kind, flags, header, body))
    }

    fn read<T>(
        &self,
        kind: u16,
        flags: u16,
        header: &[u8],
        body: impl FnOnce(&mut Request),
        parse: fn(&Reply) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut found = Vec::new();
        self.0
            .query(Request::default().message(kind, flags, header, body), &mut |reply| found.extend(parse(&reply)))?;
        Ok(found)
    }
}

/// An `ifinfomsg` that turns `flags` on.
fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

/// An `rtmsg` for the main table.
fn route_header(prefix_length: u8, scope: u8, kind: u8, flags: u32) -> Vec<u8> {
    [[INET, prefix_length, 0, 0], [libc::RT_TABLE_MAIN, ROUTE_PROTOCOL, scope, kind], flags.to_ne_bytes()].concat()
}

fn parse_link(reply: &Reply) -> Option<Link> {
    let ([_, _, _, _, a, b, c, d, ..], attributes) = reply.parts::<16>()?;
    Some(Link {
        index: u32::from_ne_bytes([a, b, c, d]),
        name: attributes.string(libc::IFLA_IFNAME)?.to_owned(),
        alias: attributes.string(libc::IFLA_IFALIAS).unwrap_or_default().to_owned(),
        mac: attributes.array(libc::IFLA_ADDRESS),
        mtu: attributes.u32(libc::IFLA_MTU)?,
    })
}

fn parse_address(reply: &Reply) -> Option<Address> {
    let ([_, prefix_length, _, _, link @ ..], attributes) = reply.parts::<8>()?;
    Some(Address {
        link: u32::from_ne_bytes(link),
        network: Ipv4Net::new(attributes.array(libc::IFA_LOCAL)?.into(), prefix_length).ok()?,
        label: attributes.string(libc::IFA_LABEL).unwrap_or_default().to_owned(),
    })
}

/// A route, and whether Keelson added it.
fn parse_route(reply: &Reply) -> Option<(bool, Route)> {
    let ([_, prefix_length, _, _, table, protocol, _, kind, ..], attributes) = reply.parts::<12>()?;
    let address = |attribute| attributes.array(attribute).map(Ipv4Addr::from);
    let route = Route {
        destination: Ipv4Net::new(address(libc::RTA_DST).unwrap_or(Ipv4Addr::UNSPECIFIED), prefix_length).ok()?,
        link: attributes.u32(libc::RTA_OIF).filter(|_| kind != libc::RTN_UNREACHABLE),
        gateway: address(libc::RTA_GATEWAY),
        source: address(libc::RTA_PREFSRC),
    };
    (table != libc::RT_TABLE_LOCAL).then_some((protocol == ROUTE_PROTOCOL, route))
}
