//! Which addresses the server may dial. Every connection that it opens is opened here.
//!
//! A name is resolved once, and the addresses that passed are the ones dialled, so a name that changes its answer
//! gains nothing.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::TcpStream;

/// How long an address may stay silent before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
const MAX_ADDRESSES: usize = 16;
/// Where EC2 and Compute Engine serve their metadata over IPv6, outside the link-local range.
const METADATA: [Ipv6Addr; 2] =
    [Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254), Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)];

/// How far a connection may go. Neither choice reaches a link-local address, where clouds keep their credentials.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// For a request that a client shapes, which must not get at what listens on the server's loopback.
    Routable,
    RoutableOrLoopback,
}

impl Reach {
    pub fn allows(self, ip: IpAddr) -> bool {
        is_routable(ip) || (self == Self::RoutableOrLoopback && ip.to_canonical().is_loopback())
    }

    /// Connects to `host`, which is a name or an address.
    pub async fn dial(self, host: &str, port: u16) -> io::Result<TcpStream> {
        self.dial_any(tokio::net::lookup_host((host, port)).await?).await
    }

    /// Connects to the first allowed address that answers.
    pub async fn dial_any(self, addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
        let (mut untried, mut attempts) = (self.choose(addresses)?.into_iter(), FuturesUnordered::new());
        loop {
            attempts.extend(untried.next().map(TcpStream::connect));
            let has_more = untried.len() > 0;
            tokio::select! {
                Some(outcome) = attempts.next() => match outcome {
                    Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
                    Err(error) if attempts.is_empty() && !has_more => return Err(error),
                    Err(_) => {}
                },
                () = tokio::time::sleep(HEAD_START), if has_more => {}
            }
        }
    }

    /// The allowed ones among `addresses`, of which there is at least one.
    fn choose(self, addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<Vec<SocketAddr>> {
        let allowed: Vec<_> = addresses.into_iter().filter(|it| self.allows(it.ip())).take(MAX_ADDRESSES).collect();
        if allowed.is_empty() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "address not allowed"));
        }
        Ok(allowed)
    }
}

fn is_routable(ip: IpAddr) -> bool {
    let embedded = |bits: u128| is_routable(Ipv4Addr::from_bits(bits as u32).into());
    match ip {
        IpAddr::V4(ip) => {
            !(ip.octets()[0] == 0 || ip.is_loopback() || ip.is_link_local() || ip.is_multicast() || ip.is_broadcast())
        }
        IpAddr::V6(ip) => match ip.segments() {
            // An IPv4 address in disguise: compatible, mapped, translated or behind NAT64. `::` and `::1` fall in
            // 0.0.0.0/8.
            [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] | [0x64, 0xff9b, 0 | 1, _, 0, 0, ..] => {
                embedded(ip.to_bits())
            }
            // 6to4.
            [0x2002, ..] => embedded(ip.to_bits() >> 80),
            _ => !(ip.is_unicast_link_local() || ip.is_multicast() || METADATA.contains(&ip)),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reach_knows_an_address_in_every_spelling() {
        let never = "0.0.0.0 0.1.2.3 169.254.0.0 169.254.255.255 224.0.0.1 255.255.255.255 :: fe80::1 febf::1 ff02::1 \
            ::ffff:169.254.1.2 ::169.254.1.2 ::ffff:0:169.254.1.2 64:ff9b::169.254.1.2 64:ff9b:1::169.254.1.2 \
            2002:a9fe:102::1 ::127.0.0.1 64:ff9b::127.0.0.1 fd00:ec2::254 fd20:ce::254";
        let loopback = "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1";
        let always = "10.244.0.5 169.253.255.255 169.255.0.0 fd00::5 2001:db8::1 ::ffff:10.244.0.5 2002:c000:201::1";
        for (addresses, expected) in [(never, [false, false]), (loopback, [false, true]), (always, [true, true])] {
            for ip in addresses.split(' ') {
                let allowed = [Reach::Routable, Reach::RoutableOrLoopback].map(|it| it.allows(ip.parse().unwrap()));
                assert_eq!(allowed, expected, "{ip}");
            }
        }
    }

    #[test]
    fn of_the_addresses_of_a_name_only_the_allowed_remain() {
        let [link_local, scoped, public]: [SocketAddr; 3] =
            ["169.254.1.2:80", "[fe80::1%2]:80", "192.0.2.1:80"].map(|address| address.parse().unwrap());
        assert_eq!(Reach::RoutableOrLoopback.choose([link_local, public, scoped]).unwrap(), [public]);
        let refusal = Reach::RoutableOrLoopback.choose([link_local, scoped]).unwrap_err();
        assert_eq!(refusal.to_string(), "address not allowed");
    }

    #[tokio::test]
    async fn an_address_that_refuses_gives_way_to_the_next() {
        // Bound but not listening, so the port is ours and refuses.
        let closed = tokio::net::TcpSocket::new_v4().unwrap();
        closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let open = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let addresses = [closed.local_addr().unwrap(), open.local_addr().unwrap()];
        assert_eq!(Reach::RoutableOrLoopback.dial_any(addresses).await.unwrap().peer_addr().unwrap(), addresses[1]);
        let refusal = Reach::RoutableOrLoopback.dial_any([addresses[0]; 2]).await.unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
    }
}
