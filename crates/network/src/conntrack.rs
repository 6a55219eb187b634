//! Ends UDP flows whose endpoint has gone. UDP has no close, so a busy flow would follow its first choice for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};

use keelson_rules::Protocol;

use crate::forwarding::{Frontend, protocol_number};
use crate::netlink::{Attributes, DUMP, Request, Socket, allow_missing};
use crate::routing::Routing;

// From `linux/netfilter/nfnetlink_conntrack.h`.
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ZONE: u16 = 18;
const HEADER: [u8; 4] = [libc::AF_INET as u8, 0, 0, 0];

/// Forgets each flow to one of these UDP frontends that does not lead to one of its listed endpoints.
pub fn forget_stale_flows(socket: &Socket, frontends: &BTreeMap<Frontend, &[SocketAddrV4]>) -> io::Result<()> {
    let addresses = Routing::open()?.addresses()?.into_iter().map(|address| address.network.addr());
    let node_addresses: BTreeSet<_> = addresses.filter(|address| !address.is_loopback()).collect();
    let is_stale = |flow: Attributes| {
        let (_, asked) = udp_ends(flow.nested(ORIGINAL)?)?;
        let (answering, _) = udp_ends(flow.nested(REPLY)?)?;
        let find = |address| frontends.get(&Frontend { address, protocol: Protocol::Udp, port: asked.port() });
        let endpoints =
            find(Some(*asked.ip())).or_else(|| find(None).filter(|_| node_addresses.contains(asked.ip())))?;
        Some(endpoints.binary_search(&answering).is_err())
    };
    let mut deletions = Vec::new();
    socket.query(Request::default().message(GET, DUMP, &HEADER, |_| {}), &mut |reply| {
        if let Some((_, flow)) = reply.parts::<4>()
            && is_stale(flow) == Some(true)
            && let Some(tuple) = flow.bytes(ORIGINAL)
        {
            let mut deletion = Request::default();
            deletion.message(DELETE, 0, &HEADER, |m| {
                m.nested(ORIGINAL, |m| _ = m.raw(tuple));
                if let Some(zone) = flow.bytes(ZONE) {
                    m.bytes(ZONE, zone);
                }
            });
            deletions.push(deletion);
        }
    })?;
    deletions.iter().try_for_each(|deletion| allow_missing(socket.execute(deletion)))
}

/// The source and destination of one direction of a flow, if it is UDP.
fn udp_ends(tuple: Attributes) -> Option<(SocketAddrV4, SocketAddrV4)> {
    let (addresses, ports) = (tuple.nested(1)?, tuple.nested(2)?);
    let end = |address, port| {
        Some(SocketAddrV4::new(Ipv4Addr::from(addresses.array::<4>(address)?), u16::from_be_bytes(ports.array(port)?)))
    };
    end(1, 2).zip(end(2, 3)).filter(|_| ports.array(1) == Some([protocol_number(Protocol::Udp)]))
}
