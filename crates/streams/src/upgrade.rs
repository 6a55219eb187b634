//! Turns an HTTP/1.1 request into a connection that carries a command's streams.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Request, Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::session::{Command, Outcome, Streams, Wanted};
use crate::{spdy, websocket};

/// Why a request cannot be upgraded.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request does not ask for a transport that we speak.
    #[error("Upgrade request required")]
    NotAnUpgrade,
    /// No stream was asked for.
    #[error("you must specify at least 1 of stdin, stdout, stderr")]
    NoStreams,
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
            Self::NotAnUpgrade | Self::NoStreams => StatusCode::BAD_REQUEST,
            Self::NoCommonProtocol { .. } => StatusCode::FORBIDDEN,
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
    let upgraded = hyper::upgrade::on(&mut *request);
    accept(request.headers(), upgraded, wanted, Box::new(|streams| Box::pin(command(streams))))
}

fn accept(headers: &HeaderMap, upgraded: OnUpgrade, wanted: Wanted, command: Command) -> Result<Response<()>, Refusal> {
    let wanted = Wanted { stderr: wanted.stderr && !wanted.tty, ..wanted };
    if !(wanted.stdin || wanted.stdout || wanted.stderr) {
        return Err(Refusal::NoStreams);
    }
    let asks_for = |name| tokens(headers, &header::UPGRADE).any(|token| token.eq_ignore_ascii_case(name));
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let reply = response.headers_mut();
    reply.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));

    let websocket_key = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| asks_for("websocket"));
    let protocol = if let Some(key) = websocket_key {
        let proof = HeaderValue::try_from(derive_accept_key(key.as_bytes())).map_err(|_| Refusal::NotAnUpgrade)?;
        reply.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        reply.insert(header::SEC_WEBSOCKET_ACCEPT, proof);
        negotiate(headers, header::SEC_WEBSOCKET_PROTOCOL, websocket::PROTOCOLS, reply)?
    } else if asks_for("SPDY/3.1") {
        reply.insert(header::UPGRADE, HeaderValue::from_static("SPDY/3.1"));
        negotiate(headers, HeaderName::from_static("x-stream-protocol-version"), spdy::PROTOCOLS, reply)?
    } else {
        return Err(Refusal::NotAnUpgrade);
    };
    let over_websocket = websocket_key.is_some();
    tokio::spawn(async move {
        let served = match upgraded.await.map(TokioIo::new) {
            Ok(io) if over_websocket => return websocket::serve(io, protocol, wanted, command).await,
            Ok(io) => spdy::serve(io, protocol, wanted, command).await,
            Err(error) => Err(std::io::Error::other(error)),
        };
        if let Err(error) = served {
            tracing::debug!("a client's streams could not be set up: {error}");
        }
    });
    Ok(response)
}

/// Picks the client's first protocol that we know, and names it in `reply`. No offer means the oldest one.
fn negotiate(
    headers: &HeaderMap,
    name: HeaderName,
    known: &'static [&'static str],
    reply: &mut HeaderMap,
) -> Result<&'static str, Refusal> {
    let offered: Vec<_> = tokens(headers, &name).map(str::to_owned).collect();
    if offered.is_empty() {
        return Ok("");
    }
    let chosen = offered.iter().find_map(|offer| known.iter().find(|protocol| *protocol == offer));
    let chosen = *chosen.ok_or(Refusal::NoCommonProtocol { offered, known })?;
    reply.insert(name, HeaderValue::from_static(chosen));
    Ok(chosen)
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty())
}
