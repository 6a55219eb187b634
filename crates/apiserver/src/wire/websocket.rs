//! Sends a watch or a log as WebSocket messages, for clients that cannot read an endless response.

use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use keelson_primitives::Status;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::body::{self, Body, Response};
use super::media;
use super::upgrade::Upgrade;
use crate::call::Call;
use crate::connection::STALL_SECONDS;

/// A browser cannot set headers, so it offers its token as a protocol with this prefix.
const TOKEN_PROTOCOL: &str = "base64url.bearer.authorization.k8s.io.";
const LOG_PROTOCOLS: [&str; 2] = ["binary.k8s.io", "base64.binary.k8s.io"];
/// A client has nothing to say but ping and close.
const MAX_INCOMING_BYTES: usize = 4 << 10;

/// What a body holds, which decides how it is cut into messages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    JsonEvents,
    ProtobufEvents,
    Log,
    LogAsBase64,
}

/// The protocols that a client offers, without its token.
pub fn offered_protocols(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let values = headers.get_all(SEC_WEBSOCKET_PROTOCOL).into_iter().filter_map(|value| value.to_str().ok());
    let offers = values.flat_map(|value| value.split(',')).map(str::trim);
    offers.filter(|offer| !offer.is_empty() && !offer.starts_with(TOKEN_PROTOCOL))
}

/// Moves the body of a watch or log to a WebSocket, if the client asked for one.
pub fn if_asked(call: &Call<'_>, upgrade: Option<Upgrade>, response: Response) -> Result<Response, Status> {
    let is_asked = media::header(call.headers, UPGRADE).eq_ignore_ascii_case("websocket");
    let Some(upgrade) = upgrade.filter(|_| is_asked && response.status() == StatusCode::OK) else {
        return Ok(response);
    };
    let key = call.headers.get(SEC_WEBSOCKET_KEY).ok_or_else(|| Status::bad_request("Sec-WebSocket-Key is missing"))?;
    let is_log = call.target.subresource == "log";
    let protocol = offered_protocols(call.headers).find(|offer| !is_log || LOG_PROTOCOLS.contains(offer));
    let content = match protocol {
        None if offered_protocols(call.headers).next().is_some() => {
            return Err(Status::from_code(
                403,
                format!("unable to negotiate protocol: server accepts {LOG_PROTOCOLS:?}"),
            ));
        }
        Some(protocol) if is_log && protocol.starts_with("base64") => Content::LogAsBase64,
        _ if is_log => Content::Log,
        _ if call.accepted.encoding == media::Encoding::Protobuf => Content::ProtobufEvents,
        _ => Content::JsonEvents,
    };

    let mut switched = body::whole(StatusCode::SWITCHING_PROTOCOLS, "text/plain", Bytes::new());
    let proof = derive_accept_key(key.as_bytes());
    let fixed = [(CONNECTION, "Upgrade"), (UPGRADE, "websocket"), (SEC_WEBSOCKET_ACCEPT, &proof)];
    let headers = fixed.into_iter().chain(protocol.map(|protocol| (SEC_WEBSOCKET_PROTOCOL, protocol)));
    *switched.headers_mut() =
        headers.filter_map(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))).collect();
    let body = response.into_body();
    upgrade.spawn(&call.server.stopping, move |client| async move {
        send(client, body, content).await.map_err(io::Error::other)
    });
    Ok(switched)
}

async fn send(client: TokioIo<Upgraded>, body: Body, content: Content) -> Result<(), Error> {
    let limit = Some(MAX_INCOMING_BYTES);
    let config =
        WebSocketConfig::default().read_buffer_size(MAX_INCOMING_BYTES).max_message_size(limit).max_frame_size(limit);
    let mut socket = WebSocketStream::from_raw_socket(client, Role::Server, Some(config)).await;
    let mut chunks = body.into_data_stream();
    if matches!(content, Content::Log | Content::LogAsBase64) {
        // An empty message tells the client that the log is open.
        socket.send(next_message(content, &mut Bytes::new())?).await?;
    }
    loop {
        tokio::select! {
            // Reading answers pings and closes.
            heard = socket.next() => if heard.transpose()?.is_none() {
                return Ok(());
            },
            chunk = chunks.next() => {
                let Some(mut chunk) = chunk.transpose()? else { return socket.close(None).await };
                let sending = async {
                    while !chunk.is_empty() {
                        socket.feed(next_message(content, &mut chunk)?).await?;
                    }
                    socket.flush().await
                };
                timeout(Duration::from_secs(STALL_SECONDS), sending).await.map_err(io::Error::from)??;
            }
        }
    }
}

/// Takes one message off `chunk`. A watch's chunks are whole events.
fn next_message(content: Content, chunk: &mut Bytes) -> io::Result<Message> {
    Ok(match content {
        Content::JsonEvents => {
            let end = chunk.iter().position(|byte| *byte == b'\n').map_or(chunk.len(), |at| at + 1);
            Message::Text(chunk.split_to(end).try_into().map_err(io::Error::other)?)
        }
        Content::ProtobufEvents => {
            let length = chunk.first_chunk().map(|length| 4 + u32::from_be_bytes(*length) as usize);
            let end = length.filter(|end| *end <= chunk.len()).ok_or(io::ErrorKind::UnexpectedEof)?;
            Message::Binary(chunk.split_to(end).slice(4..))
        }
        Content::Log => Message::Binary(std::mem::take(chunk)),
        Content::LogAsBase64 => Message::text(STANDARD.encode(std::mem::take(chunk))),
    })
}
