//! Connects to a port on a pod's loopback addresses.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::thread::LinkNameSpaceType;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::oneshot;

use super::sandbox::Sandbox;
use crate::error::{Context, Result, fail};

/// Tries IPv4 and then IPv6, as a program may listen on either alone.
pub async fn connect(sandbox: &Sandbox, port: u16) -> Result<TcpStream> {
    let status = sandbox.status();
    if !status.ready {
        fail!("sandbox {} is not running", sandbox.id);
    }
    let [v4, v6] = match &status.netns {
        Some(netns) => sockets_in(netns).await.context("cannot enter the pod's network namespace")?,
        None => sockets(),
    };
    let connect = async |socket: io::Result<TcpSocket>, address: IpAddr| socket?.connect((address, port).into()).await;
    let connected = match connect(v4, Ipv4Addr::LOCALHOST.into()).await {
        Err(first) => connect(v6, Ipv6Addr::LOCALHOST.into()).await.map_err(|_| first),
        connected => connected,
    };
    match connected {
        Ok(stream) => {
            let _ = stream.set_nodelay(true);
            Ok(stream)
        }
        // Tools match "connection refused" in lower case.
        Err(error) => fail!("cannot connect to localhost:{port} in the pod: {}", error.to_string().to_lowercase()),
    }
}

fn sockets() -> [io::Result<TcpSocket>; 2] {
    [TcpSocket::new_v4(), TcpSocket::new_v6()]
}

/// A socket stays in the namespace where it was made. The thread that enters it does nothing else, and then ends.
async fn sockets_in(netns: &Path) -> io::Result<[io::Result<TcpSocket>; 2]> {
    let (netns, (sender, made)) = (File::open(netns)?, oneshot::channel());
    std::thread::Builder::new().spawn(move || {
        let entered = rustix::thread::move_into_link_name_space(netns.as_fd(), Some(LinkNameSpaceType::Network));
        let _ = sender.send(entered.map(|()| sockets()));
    })?;
    Ok(made.await.map_err(io::Error::other)??)
}
