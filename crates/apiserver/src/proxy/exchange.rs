//! One HTTP/1.1 request to a backend, and joining two connections that have switched protocols.

use std::error::Error;
use std::io;

use bytes::Bytes;
use http::header::SEC_WEBSOCKET_PROTOCOL;
use http::{HeaderMap, HeaderValue, StatusCode};
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use crate::NodeStream;
use crate::wire::body::{self, Body, Response};
use crate::wire::upgrade::Upgrade;
use crate::wire::websocket;

const COPY_BYTES: usize = 32 << 10;

pub type Fault = Box<dyn Error + Send + Sync>;

/// Sends `request` and returns whatever comes back. A redirect is an answer like any other.
pub async fn send(
    stream: Box<dyn NodeStream>,
    mut request: http::Request<Body>,
) -> Result<http::Response<Incoming>, Fault> {
    remove_token_protocol(request.headers_mut());
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // It ends by itself when the response is dropped, and its errors surface there.
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

fn remove_token_protocol(headers: &mut HeaderMap) {
    let offers = websocket::offered_protocols(headers).collect::<Vec<_>>().join(", ");
    match HeaderValue::try_from(offers) {
        Ok(offers) if !offers.is_empty() => drop(headers.insert(SEC_WEBSOCKET_PROTOCOL, offers)),
        _ => drop(headers.remove(SEC_WEBSOCKET_PROTOCOL)),
    }
}

/// Answers 101 with `headers`. From then on bytes pass untouched between the client and the sender of `answer`.
pub fn splice(
    stopping: &CancellationToken,
    client: Upgrade,
    answer: http::Response<Incoming>,
    headers: HeaderMap,
) -> Response {
    let backend = hyper::upgrade::on(answer);
    client.spawn(stopping, |mut client| async move {
        let mut backend = TokioIo::new(backend.await.map_err(io::Error::other)?);
        tokio::io::copy_bidirectional_with_sizes(&mut client, &mut backend, COPY_BYTES, COPY_BYTES).await.map(drop)
    });
    switched(headers)
}

pub fn switched(headers: HeaderMap) -> Response {
    let mut response = body::whole(StatusCode::SWITCHING_PROTOCOLS, "text/plain", Bytes::new());
    *response.headers_mut() = headers;
    response
}
