//! A TLS server inside the test, behind a Service, that stands in for a webhook or an extension server.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use keelson_e2e::Scene;
use keelson_pki::Authority;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsAcceptor;

/// It serves until it is dropped.
pub struct TlsBackend {
    /// In base64, as the API has it.
    pub ca_bundle: String,
    /// The `namespace`, `name` and `port` of its Service.
    pub service: Value,
    _runtime: Runtime,
}

impl TlsBackend {
    /// Creates the Service `name`. An endpoint may not be on loopback, so a test without a network namespace of its
    /// own gets an ExternalName for `localhost` instead.
    pub fn start<F>(scene: &Scene, name: &str, answer: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<String>> + Send + 'static,
    {
        let authority = Authority::generate("backend").unwrap();
        let identity = authority.issue_server(name, vec![format!("{name}.{}.svc", scene.namespace)]).unwrap();
        let tls = TlsAcceptor::from(keelson_pki::server_config(&identity).unwrap());
        let address = scene.own_address();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((address.unwrap_or(Ipv4Addr::LOCALHOST), 0))).unwrap();
        let target_port = listener.local_addr().unwrap().port();
        runtime.spawn(serve(listener, tls, Arc::new(answer)));

        let (port, spec) = match address {
            Some(_) => (443, json!({"ports": [{"name": "https", "port": 443}]})),
            None => (target_port, json!({"type": "ExternalName", "externalName": "localhost"})),
        };
        scene.create(&scene.core("services"), &json!({"metadata": {"name": name}, "spec": spec}));
        if let Some(address) = address {
            let slice = json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
                "addressType": "IPv4",
                "ports": [{"name": "https", "port": target_port}],
                "endpoints": [{"addresses": [address], "conditions": {"ready": true}}],
            });
            scene.create(&scene.path("discovery.k8s.io/v1", "endpointslices"), &slice);
        }
        let service = json!({"namespace": scene.namespace, "name": name, "port": port});
        Self { ca_bundle: BASE64_STANDARD.encode(authority.certificate()), service, _runtime: runtime }
    }

    /// The `clientConfig` of a webhook at `path`.
    pub fn client_config(&self, path: &str) -> Value {
        let mut config = json!({"caBundle": self.ca_bundle, "service": self.service});
        config["service"]["path"] = path.into();
        config
    }
}

async fn serve<F>(
    listener: TcpListener,
    tls: TlsAcceptor,
    answer: Arc<impl Fn(Request<Bytes>) -> F + Send + Sync + 'static>,
) where
    F: Future<Output = Response<String>> + Send + 'static,
{
    let service = service_fn(move |request: Request<Incoming>| {
        let answer = answer.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
            Ok::<_, Infallible>(answer(Request::from_parts(head, body)).await)
        }
    });
    while let Ok((socket, _)) = listener.accept().await {
        let (handshake, service) = (tls.accept(socket), service.clone());
        tokio::spawn(async move {
            let Ok(stream) = handshake.await else { return };
            let server = auto::Builder::new(TokioExecutor::new());
            _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
        });
    }
}
