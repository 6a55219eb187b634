//! Turns an HTTP/1.1 request into a connection that carries streams.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::session::{Command, Outcome, Streams, Wanted};
use crate::transport::{CHUNK_BYTES, Connection, Dial};
use crate::websocket::Encoding;
use crate::websocket::port_forward::{TUNNEL, max_ports, serve_channels, tunnel};
use crate::{spdy, websocket};

pub(crate) const SPDY: &str = "SPDY/3.1";
pub(crate) const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

/// Why a request cannot be upgraded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request does not ask for a transport that we speak.
    #[error("Upgrade request required")]
    NotAnUpgrade,
    /// No stream was asked for.
    #[error("you must specify at least 1 of stdin, stdout, stderr")]
    NoStreams,
    /// The protocol needs its ports in the query, and there is none.
    #[error("query parameter \"port\" is required")]
    NoPorts,
    /// The protocol has channels for no more than this many ports.
    #[error("at most {0} ports can be forwarded over this protocol")]
    TooManyPorts(usize),
    /// Client and server share no version of the channel protocol.
    #[error("unable to upgrade: unable to negotiate protocol: client supports {offered:?}, server accepts {known:?}")]
    NoCommonProtocol {
        /// The client's protocols.
        offered: Vec<String>,
        /// Ours.
        known: &'static [&'static str],
    },
}

impl Refusal {
    /// The status to answer with.
    pub fn code(&self) -> StatusCode {
        match self {
            Self::NoCommonProtocol { .. } => StatusCode::FORBIDDEN,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}

/// Answers an upgrade request and, once the client has that answer, runs `command` on the `wanted` streams.
/// The command must drop its streams when it ends, and is itself dropped if the client goes away.
pub fn upgrade<B, F>(
    request: &mut Request<B>,
    wanted: Wanted,
    command: impl FnOnce(Streams) -> F + Send + 'static,
) -> Result<Response<()>, Refusal>
where
    F: Future<Output = Outcome> + Send + 'static,
{
    let handshake = CommandHandshake::new(request.headers(), wanted)?;
    Ok(switch(hyper::upgrade::on(request), handshake.reply(), |io| handshake.serve(io, command)))
}

/// Answers an upgrade request for port-forward, and calls `dial` for each connection that the client then makes.
/// Only the WebSocket channel protocols use `ports`; the others name a port with each connection.
pub fn upgrade_port_forward<B, F>(
    request: &mut Request<B>,
    ports: Vec<u16>,
    dial: impl Fn(u16) -> F + Send + Sync + 'static,
) -> Result<Response<()>, Refusal>
where
    F: Future<Output = Result<Box<dyn Connection>, String>> + Send + 'static,
{
    let dial: Dial = Arc::new(move |port| Box::pin(dial(port)));
    let Agreement { is_websocket, protocol, reply } =
        Agreement::reach(request.headers(), websocket::port_forward::PROTOCOLS, &[spdy::port_forward::PROTOCOL])?;
    let (upgraded, encoding) = (hyper::upgrade::on(request), Encoding::of(protocol));
    match ports.len() {
        _ if !is_websocket => Ok(switch(upgraded, reply, |io| spdy::port_forward::serve(io, dial))),
        _ if protocol == TUNNEL => Ok(switch(upgraded, reply, |io| async {
            let (near, far) = tokio::io::duplex(CHUNK_BYTES);
            tokio::join!(tunnel(io, Box::new(near)), spdy::port_forward::serve(Box::new(far), dial));
        })),
        0 => Err(Refusal::NoPorts),
        count if count > max_ports(encoding) => Err(Refusal::TooManyPorts(max_ports(encoding))),
        _ => Ok(switch(upgraded, reply, move |io| serve_channels(io, encoding, ports, dial))),
    }
}

fn switch<F: Future<Output = ()> + Send>(
    upgraded: OnUpgrade,
    reply: HeaderMap,
    serve: impl FnOnce(Box<dyn Connection>) -> F + Send + 'static,
) -> Response<()> {
    tokio::spawn(async move {
        match upgraded.await {
            Ok(io) => serve(Box::new(TokioIo::new(io))).await,
            Err(error) => tracing::debug!("a client left before its connection was upgraded: {error}"),
        }
    });
    let mut response = Response::new(());
    (*response.status_mut(), *response.headers_mut()) = (StatusCode::SWITCHING_PROTOCOLS, reply);
    response
}

/// An accepted request for exec or attach, for a server that takes over connections by itself.
pub struct CommandHandshake {
    agreement: Agreement,
    wanted: Wanted,
}

impl CommandHandshake {
    /// Agrees on a transport and a protocol with the sender of `headers`.
    pub fn new(headers: &HeaderMap, wanted: Wanted) -> Result<Self, Refusal> {
        let wanted = Wanted { stderr: wanted.stderr && !wanted.tty, ..wanted };
        if !(wanted.stdin || wanted.stdout || wanted.stderr) {
            return Err(Refusal::NoStreams);
        }
        let agreement = Agreement::reach(headers, websocket::command::PROTOCOLS, spdy::command::PROTOCOLS)?;
        Ok(Self { agreement, wanted })
    }

    /// Whether it is version 5 over WebSocket, which many runtimes do not speak.
    pub fn is_v5(&self) -> bool {
        self.agreement.protocol == websocket::command::V5
    }

    /// The headers of the 101 answer.
    pub fn reply(&self) -> HeaderMap {
        self.agreement.reply.clone()
    }

    /// Runs `command` for the client at the other end of `io`, as [`upgrade`] does.
    pub async fn serve<F>(self, io: Box<dyn Connection>, command: impl FnOnce(Streams) -> F + Send + 'static)
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let command: Command = Box::new(|streams| Box::pin(command(streams)));
        if self.agreement.is_websocket {
            websocket::command::serve(io, self.agreement.protocol, self.wanted, command).await;
        } else {
            spdy::command::serve(io, self.agreement.protocol, self.wanted, command).await;
        }
    }
}

/// An accepted request for port-forward whose SPDY is wrapped in a WebSocket.
pub struct TunnelHandshake(HeaderMap);

impl TunnelHandshake {
    /// `None` if `headers` ask for something else.
    pub fn new(headers: &HeaderMap) -> Option<Self> {
        let agreement = Agreement::reach(headers, &[TUNNEL], &[]).ok()?;
        (agreement.protocol == TUNNEL).then_some(Self(agreement.reply))
    }

    /// The headers of the 101 answer.
    pub fn reply(&self) -> HeaderMap {
        self.0.clone()
    }

    /// Unwraps what `client` sends for `backend`, which speaks plain SPDY, and wraps the answers.
    pub async fn serve(self, client: Box<dyn Connection>, backend: Box<dyn Connection>) {
        tunnel(client, backend).await;
    }
}

struct Agreement {
    is_websocket: bool,
    /// Empty if the client offered none, which means the oldest.
    protocol: &'static str,
    reply: HeaderMap,
}

impl Agreement {
    /// Picks the client's first protocol that we know on its transport.
    fn reach(
        headers: &HeaderMap,
        over_websocket: &'static [&'static str],
        over_spdy: &'static [&'static str],
    ) -> Result<Self, Refusal> {
        let asks_for = |name| tokens(headers, &header::UPGRADE).any(|token| token.eq_ignore_ascii_case(name));
        let mut reply = HeaderMap::new();
        reply.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        let websocket_key = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| asks_for("websocket"));
        let (transport, name, known) = if let Some(key) = websocket_key {
            let proof = HeaderValue::try_from(derive_accept_key(key.as_bytes())).map_err(|_| Refusal::NotAnUpgrade)?;
            reply.insert(header::SEC_WEBSOCKET_ACCEPT, proof);
            ("websocket", header::SEC_WEBSOCKET_PROTOCOL, over_websocket)
        } else if asks_for(SPDY) {
            (SPDY, SPDY_PROTOCOL, over_spdy)
        } else {
            return Err(Refusal::NotAnUpgrade);
        };
        reply.insert(header::UPGRADE, HeaderValue::from_static(transport));

        let offered: Vec<_> = tokens(headers, &name).map(str::to_owned).collect();
        let mut protocol = "";
        if !offered.is_empty() {
            let chosen = offered.iter().find_map(|offer| known.iter().copied().find(|protocol| protocol == offer));
            protocol = chosen.ok_or(Refusal::NoCommonProtocol { offered, known })?;
            reply.insert(name, HeaderValue::from_static(protocol));
        }
        Ok(Self { is_websocket: websocket_key.is_some(), protocol, reply })
    }
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}
