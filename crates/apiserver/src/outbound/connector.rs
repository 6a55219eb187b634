//! Opens the connections of a client's pool.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::endpoint::host_and_port;
use super::guard::Reach;
use super::{Endpoint, Place, SetupError, trust};
use crate::NodeStream;

#[derive(Clone)]
pub(super) struct Connector {
    tls: TlsConnector,
    server_name: Option<ServerName<'static>>,
    /// Dialled in place of the URL's host.
    place: Option<Place>,
    /// The pool finishes a connection even if its request has gone, so the request's own deadline is not enough.
    timeout: Duration,
}

impl Connector {
    pub fn new(endpoint: &Endpoint) -> Result<Self, SetupError> {
        let server_name = endpoint.server_name.clone().map(ServerName::try_from).transpose();
        Ok(Self {
            tls: Arc::new(trust::client_config(endpoint)?).into(),
            server_name: server_name.map_err(|_| SetupError::Tls("the TLS server name is not a host name".into()))?,
            place: None,
            timeout: endpoint.timeout,
        })
    }

    pub fn bound_to(&self, place: Option<Place>) -> Self {
        Self { place, ..self.clone() }
    }

    /// Offers HTTP/1.1 alone, since HTTP/2 cannot switch protocols.
    pub fn without_http2(mut self) -> Self {
        let mut config = rustls::ClientConfig::clone(self.tls.config());
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        self.tls = Arc::new(config).into();
        self
    }

    async fn connect(self, url: Uri) -> io::Result<Stream> {
        let (host, port) = host_and_port(&url).ok_or_else(|| io::Error::other(SetupError::Url))?;
        let (dialled, port) = self.place.as_ref().map_or((host, port), |place| (&place.host, place.port));
        let socket = Reach::RoutableOrLoopback.dial(dialled, port).await?;
        if url.scheme_str() == Some("http") {
            return Ok(Stream { io: TokioIo::new(Box::new(socket)), is_http2: false });
        }
        let name = self.server_name.map_or_else(|| host.to_owned().try_into(), Ok).map_err(io::Error::other)?;
        let stream = self.tls.connect(name, socket).await?;
        Ok(Stream { is_http2: stream.get_ref().1.alpn_protocol() == Some(b"h2"), io: TokioIo::new(Box::new(stream)) })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = Stream;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Stream>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { tokio::time::timeout(connector.timeout, connector.connect(url)).await? })
    }
}

pub(super) struct Stream {
    io: TokioIo<Box<dyn NodeStream>>,
    is_http2: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        if self.is_http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl Read for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        // Many servers end a body by closing without TLS's goodbye. HTTP itself notices a body cut short of its length.
        Pin::new(&mut self.io).poll_read(cx, buffer).map(|outcome| match outcome {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

impl Write for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
