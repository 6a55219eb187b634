//! Real TLS connections on loopback, and streams to a node.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelson_apiserver::{Config, NodeDialer, NodeStream};
use keelson_pki::{Authority, client_config, server_config};
use keelson_primitives::JsonExt;
use keelson_store::Store;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use crate::support::{AUTHORITY, Api, PATIENCE, PODS, config, pod};

/// A node that answers with the URL that it was asked for, and echoes an upgraded stream.
struct EchoNode;

async fn echo(mut request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let url = request.uri().to_string();
    let Some(protocol) = request.headers().get("upgrade").cloned() else {
        let code = if url.contains("previous") { 400 } else { 200 };
        return Ok(Response::builder().status(code).body(url.into()).unwrap());
    };
    assert!(!request.headers().contains_key("authorization"));
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        let (mut input, mut output) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
        output.write_all(url.as_bytes()).await.unwrap();
        tokio::io::copy(&mut input, &mut output).await.unwrap();
    });
    let switched = Response::builder().status(101).header("connection", "Upgrade").header("upgrade", protocol);
    Ok(switched.body(Full::default()).unwrap())
}

#[async_trait]
impl NodeDialer for EchoNode {
    async fn dial(&self, _: &str) -> io::Result<Box<dyn NodeStream>> {
        let (near, far) = tokio::io::duplex(4096);
        let connection =
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(far), service_fn(echo));
        tokio::spawn(connection.with_upgrades());
        Ok(Box::new(near))
    }
}

struct Listening {
    api: Api,
    address: SocketAddr,
    stop: CancellationToken,
    serving: JoinHandle<()>,
}

impl Listening {
    async fn start() -> Self {
        let api = Api::start_with(Config { nodes: Arc::new(EchoNode), ..config() }, Store::in_memory()).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, stop) = (listener.local_addr().unwrap(), CancellationToken::new());
        let tls = server_config(&AUTHORITY.issue_server("server", vec!["localhost".into()]).unwrap()).unwrap();
        let (server, stopped) = (api.server.clone(), stop.clone());
        let serving = tokio::spawn(async move { server.serve(listener, tls, stopped).await });
        Self { api, address, stop, serving }
    }

    /// Connects as an administrator in the eyes of `issuer`, or with no certificate.
    async fn connect(&self, issuer: Option<&Authority>) -> TokioIo<TlsStream<TcpStream>> {
        let hour = Duration::from_secs(3600);
        let identity = issuer.map(|issuer| issuer.issue_client("admin", Some("system:masters"), hour).unwrap());
        let connector = TlsConnector::from(client_config(AUTHORITY.certificate(), identity.as_ref()).unwrap());
        let socket = TcpStream::connect(self.address).await.unwrap();
        TokioIo::new(connector.connect("localhost".try_into().unwrap(), socket).await.unwrap())
    }

    async fn get(&self, issuer: Option<&Authority>, path: &str) -> Response<Incoming> {
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), self.connect(issuer).await).await.unwrap();
        tokio::spawn(connection);
        let request = Request::get(format!("https://localhost{path}")).body(Empty::<Bytes>::new());
        sender.send_request(request.unwrap()).await.unwrap()
    }
}

#[tokio::test]
async fn only_our_authority_vouches_for_a_client() {
    let server = Listening::start().await;
    let namesake = Authority::generate("test").unwrap();
    for (issuer, code) in [(Some(&*AUTHORITY), 200), (Some(&namesake), 401), (None, 401)] {
        assert_eq!(server.get(issuer, PODS).await.status(), code);
    }
}

#[tokio::test]
async fn a_refused_body_does_not_cost_the_connection() {
    let server = Listening::start().await;
    let (mut sender, connection) = http1::handshake(server.connect(Some(&AUTHORITY)).await).await.unwrap();
    tokio::spawn(connection);
    for _ in 0..2 {
        sender.ready().await.unwrap();
        let request = Request::post("/api/v1/unknown").body(Full::new(Bytes::from(vec![b' '; 1 << 20])));
        let response = sender.send_request(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 404);
        response.into_body().collect().await.unwrap();
    }
}

#[tokio::test]
async fn a_stop_ends_watches_cleanly() {
    let server = Listening::start().await;
    let watch = server.get(Some(&AUTHORITY), &format!("{PODS}?watch=1")).await;
    server.stop.cancel();
    assert!(timeout(PATIENCE, watch.into_body().collect()).await.unwrap().is_ok());
    timeout(PATIENCE, server.serving).await.unwrap().unwrap();
    assert_eq!(server.api.get("/readyz").await.code, 500);
}

#[tokio::test]
async fn an_exec_reaches_the_node_and_carries_bytes_both_ways() {
    let server = Listening::start().await;
    server.api.create(PODS, pod("a", Some("node"))).await;
    let (mut sender, connection) = http1::handshake(server.connect(Some(&AUTHORITY)).await).await.unwrap();
    tokio::spawn(connection.with_upgrades());
    let mut request = Request::post(format!("{PODS}/a/exec?command=echo&command=a+b&stdin=true&stdout=true&tty=false"));
    for (name, value) in [("connection", "Upgrade"), ("upgrade", "SPDY/3.1"), ("authorization", "private")] {
        request = request.header(name, value);
    }
    let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap()).await.unwrap();
    assert_eq!(response.headers()["upgrade"], "SPDY/3.1");

    let (mut stream, mut heard) = (TokioIo::new(hyper::upgrade::on(response).await.unwrap()), String::new());
    stream.write_all(b" hello").await.unwrap();
    stream.shutdown().await.unwrap();
    timeout(PATIENCE, stream.read_to_string(&mut heard)).await.unwrap().unwrap();
    assert_eq!(heard, "/exec/default/a/app?input=1&output=1&command=echo&command=a+b hello");
}

#[tokio::test]
async fn log_and_exec_options_are_checked() {
    let api = Listening::start().await.api;
    api.create(PODS, pod("a", Some("node"))).await;
    api.create(PODS, pod("pending", None)).await;
    let logs = api.get(&format!("{PODS}/a/log?follow=1&tailLines=0")).await;
    assert_eq!(logs.bytes, "/containerLogs/default/a/app?follow=true&tailLines=0");
    assert_eq!(api.get(&format!("{PODS}/pending/log")).await.code, 204);
    for (suffix, code, phrase) in [
        ("none/log", 404, "not found"),
        ("a/log?container=other", 400, "container other is not valid for pod a"),
        ("a/log?tailLines=-1", 422, "tailLines"),
        ("a/log?previous=true", 400, "/containerLogs/"),
        ("a/exec?command=id", 400, "Upgrade request required"),
        ("pending/exec?command=id", 400, "does not have a host assigned"),
    ] {
        let status = api.get(&format!("{PODS}/{suffix}")).await.expect(code);
        assert!(status.str_at("message").contains(phrase), "{status}");
    }
}

#[tokio::test]
async fn a_panic_or_a_lost_node_fails_one_request() {
    let api = Api::start().await;
    for (node, code) in [("buggy", 500), ("unreachable", 503)] {
        api.create(PODS, pod(node, Some(node))).await;
        api.get(&format!("{PODS}/{node}/log")).await.expect(code);
    }
}
