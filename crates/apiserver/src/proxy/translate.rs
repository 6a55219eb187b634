//! Speaks SPDY to another machine's kubelet for a client that speaks one of the newer WebSocket protocols.
//!
//! Upstream's kubelet hands a stream on to its runtime, and SPDY is all that every runtime is sure to know.

use std::io;

use http::HeaderMap;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use keelson_streams::remote::{self, Purpose};
use keelson_streams::{CommandHandshake, TunnelHandshake, Wanted};

use super::exchange;
use crate::call::Call;
use crate::wire::body::Response;
use crate::wire::upgrade::Upgrade;

pub enum Translation {
    Command(CommandHandshake),
    Tunnel(TunnelHandshake),
}

impl Translation {
    /// `None` for a request that the node can answer, or refuse, by itself.
    pub fn of(call: &Call<'_>) -> Option<Self> {
        if call.target.subresource == "portforward" {
            return TunnelHandshake::new(call.headers).map(Self::Tunnel);
        }
        let [stdin, stdout, stderr, tty] = ["stdin", "stdout", "stderr", "tty"].map(|name| call.query.flag(name));
        let handshake = CommandHandshake::new(call.headers, Wanted { stdin, stdout, stderr, tty }).ok();
        handshake.filter(CommandHandshake::is_v5).map(Self::Command)
    }

    /// What to ask of the node.
    pub fn request_headers(&self) -> HeaderMap {
        match self {
            Self::Command(_) => Purpose::Command.headers(),
            Self::Tunnel(_) => Purpose::PortForward.headers(),
        }
    }

    /// Answers 101, and translates between the client and the sender of `answer`.
    pub fn start(self, call: &Call<'_>, client: Upgrade, answer: http::Response<Incoming>) -> Response {
        let reply = match &self {
            Self::Command(handshake) => handshake.reply(),
            Self::Tunnel(handshake) => handshake.reply(),
        };
        let node = hyper::upgrade::on(answer);
        client.spawn(&call.server.stopping, |client| async move {
            let (client, node) = (Box::new(client), Box::new(TokioIo::new(node.await.map_err(io::Error::other)?)));
            match self {
                Self::Command(handshake) => {
                    let command = |streams: keelson_streams::Streams| async move {
                        remote::command_on(node, streams.into()).await.map_err(|error| error.to_string())
                    };
                    handshake.serve(client, command).await;
                }
                Self::Tunnel(handshake) => handshake.serve(client, node).await,
            }
            Ok(())
        });
        exchange::switched(reply)
    }
}
