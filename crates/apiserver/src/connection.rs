//! Accepts TLS connections and speaks HTTP/1.1 or HTTP/2 on them.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::{BoxFuture, FutureExt, NeverError};
use hyper::body::Incoming;
use hyper::service::Service;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use keelson_auth::ClientCertificate;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::ApiServer;
use crate::wire::body::{RequestBody, Response};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const HEADER_DEADLINE: Duration = Duration::from_secs(90);
const PING_INTERVAL: Duration = Duration::from_secs(180);
/// How long requests in flight get to finish at a stop. Followed logs are cut off then.
const DRAIN_DEADLINE: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// A client keeps all its watches on one connection, and a node has one for each ConfigMap and Secret in use.
const MAX_STREAMS: u32 = 4096;

/// Answers the requests of one connection.
struct Peer {
    server: ApiServer,
    /// Verified once, after the handshake.
    certificate: Option<ClientCertificate>,
}

impl Service<http::Request<Incoming>> for Peer {
    type Response = Response;
    type Error = Infallible;
    type Future = NeverError<BoxFuture<'static, Response>>;

    fn call(&self, mut request: http::Request<Incoming>) -> Self::Future {
        let certified = self.certificate.as_ref().and_then(|it| it.user_at(SystemTime::now()));
        let user = self.server.0.tokens.authenticate(certified, request.headers_mut());
        self.server.respond(user, request.map(RequestBody::Network)).never_error()
    }
}

impl ApiServer {
    /// Serves `listener` until `stop`. Then it ends every watch, and lets other requests finish.
    ///
    /// `tls` may accept any client certificate: the chain is verified here, so that a stranger gets a 401.
    pub async fn serve(&self, listener: TcpListener, tls: Arc<rustls::ServerConfig>, stop: CancellationToken) {
        let acceptor = TlsAcceptor::from(tls);
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                () = stop.cancelled() => break,
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((socket, _)) => {
                        connections.spawn(self.clone().serve_connection(socket, acceptor.clone(), stop.child_token()));
                    }
                    Err(error) => {
                        // Out of descriptors, most likely. Trying again at once would spin.
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(ACCEPT_RETRY_DELAY).await;
                    }
                },
            }
        }
        drop(listener);
        self.0.stopping.cancel();
        let drained = async { while connections.join_next().await.is_some() {} };
        if timeout(DRAIN_DEADLINE, drained).await.is_err() {
            tracing::debug!("closing {} connections that are still in use", connections.len());
        }
    }

    async fn serve_connection(self, socket: TcpStream, acceptor: TlsAcceptor, stop: CancellationToken) {
        let handshake = async {
            socket.set_nodelay(true)?;
            timeout(HANDSHAKE_DEADLINE, acceptor.accept(socket)).await?
        };
        let stream = match stop.run_until_cancelled(handshake).await {
            Some(Ok(stream)) => stream,
            Some(Err(error)) => return tracing::debug!("TLS handshake failed: {error}"),
            None => return,
        };
        let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| {
            let verified = self.0.client_verifier.verify(chain);
            let subject = verified.inspect_err(|error| tracing::debug!("client certificate refused: {error}")).ok()?;
            ClientCertificate::new(subject, chain.first()?)
        });
        let service = Peer { server: self, certificate };

        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(HEADER_DEADLINE);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(PING_INTERVAL).max_concurrent_streams(MAX_STREAMS);
        // A command line travels in the URL of an exec.
        builder.http2().max_header_list_size(1 << 20);
        let mut connection = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
        let outcome = match stop.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = outcome {
            tracing::debug!("connection ended: {error}");
        }
    }
}
