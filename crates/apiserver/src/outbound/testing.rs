//! A TLS server on loopback that stands in for a webhook or an issuer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use keelson_pki::Identity;
use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, IsCa, KeyPair};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{Endpoint, Trust};

/// It serves until the test's runtime ends.
pub struct Remote {
    pub address: SocketAddr,
    pub url: String,
    pub certificate: String,
    pub requests: Arc<Mutex<Vec<Request<Bytes>>>>,
    pub connections: Arc<AtomicUsize>,
    pub client_certificates: Arc<AtomicUsize>,
}

/// A certificate that is its own authority, as `openssl req -x509` makes them.
pub fn self_signed(name: &str, last_year: i32) -> Identity {
    let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.not_after = rcgen::date_time_ymd(last_year, 12, 31);
    let key = KeyPair::generate().unwrap();
    Identity { certificate: parameters.self_signed(&key).unwrap().pem(), key: key.serialize_pem() }
}

pub fn reply(status: u16, body: impl ToString) -> Response<String> {
    Response::builder().status(status).body(body.to_string()).unwrap()
}

impl Remote {
    pub async fn start(answer: impl Fn(&Request<Bytes>) -> Response<String> + Send + Sync + 'static) -> Self {
        Self::start_as(self_signed("127.0.0.1", 4000), "h2", answer).await
    }

    pub async fn start_as(
        identity: Identity,
        protocol: &str,
        answer: impl Fn(&Request<Bytes>) -> Response<String> + Send + Sync + 'static,
    ) -> Self {
        let mut tls = keelson_pki::server_config(&identity).unwrap();
        Arc::make_mut(&mut tls).alpn_protocols = vec![protocol.into()];
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let remote = Self {
            address,
            url: format!("https://{address}"),
            certificate: identity.certificate,
            requests: Arc::default(),
            connections: Arc::default(),
            client_certificates: Arc::default(),
        };
        let (answer, requests) = (Arc::new(answer), remote.requests.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let (answer, requests) = (answer.clone(), requests.clone());
            async move {
                let (head, body) = request.into_parts();
                let request = Request::from_parts(head, body.collect().await?.to_bytes());
                let response = answer(&request).map(Full::<Bytes>::from);
                requests.lock().push(request);
                Ok::<_, hyper::Error>(response)
            }
        });
        let (connections, certificates) = (remote.connections.clone(), remote.client_certificates.clone());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                connections.fetch_add(1, Ordering::Relaxed);
                let Ok(stream) = TlsAcceptor::from(tls.clone()).accept(socket).await else { continue };
                certificates.fetch_add(stream.get_ref().1.peer_certificates().map_or(0, <[_]>::len), Ordering::Relaxed);
                let service = service.clone();
                tokio::spawn(async move {
                    auto::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service).await
                });
            }
        });
        remote
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { trust: Trust::Bundle(self.certificate.clone()), ..Endpoint::new(&self.url).unwrap() }
    }

    /// How many requests have been made for `path`.
    pub fn count(&self, path: &str) -> usize {
        self.requests.lock().iter().filter(|request| request.uri().path() == path).count()
    }
}
