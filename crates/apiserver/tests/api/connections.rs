//! Real TLS connections on loopback, and streams to a node.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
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
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_util::sync::CancellationToken;

use crate::support::{AUTHORITY, Api, CONFIG_MAPS, JSON, PATIENCE, PODS, PROTOBUF, config, config_map, pod};

/// A node that answers with the URL that it was asked for, and echoes an upgraded stream.
struct EchoNode;

async fn echo(mut request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    let url = request.uri().to_string();
    assert!(!request.headers().contains_key("authorization"));
    let Some(protocol) = request.headers().get("upgrade").cloned() else {
        if url.starts_with("/page") {
            let method = request.method().clone();
            let sent = String::from_utf8(request.into_body().collect().await.unwrap().to_bytes().into()).unwrap();
            let moved = Response::builder().status(302).header("location", "/next").header("content-type", "text/html");
            return Ok(moved.body(format!("{method} {url} {sent} <a href='/next'>").into()).unwrap());
        }
        let code = if url.contains("previous") { 400 } else { 200 };
        return Ok(Response::builder().status(code).body(url.into()).unwrap());
    };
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

    /// The first messages of a WebSocket.
    async fn messages(&self, path: &str, header: (&'static str, &str), count: usize) -> Vec<Bytes> {
        let mut request = format!("ws://localhost{path}").into_client_request().unwrap();
        request.headers_mut().insert(header.0, header.1.parse().unwrap());
        let stream = self.connect(Some(&AUTHORITY)).await.into_inner();
        let (socket, _) = tokio_tungstenite::client_async(request, stream).await.unwrap();
        timeout(PATIENCE, socket.take(count).map(|message| message.unwrap().into_data()).collect()).await.unwrap()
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

#[tokio::test]
async fn one_connection_carries_more_than_a_thousand_watches() {
    let server = Listening::start().await;
    let stream = server.connect(Some(&AUTHORITY)).await;
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let request = || Request::get(format!("https://localhost{PODS}?watch=1")).body(Empty::<Bytes>::new()).unwrap();
    let watches = timeout(PATIENCE, join_all((0..1_100).map(|_| sender.send_request(request())))).await.unwrap();
    assert!(watches.iter().all(|watch| watch.as_ref().unwrap().status() == 200));
}

#[tokio::test]
async fn a_websocket_carries_one_event_in_each_message() {
    let server = Listening::start().await;
    for name in ["a", "b"] {
        server.api.create(CONFIG_MAPS, config_map(name)).await;
    }
    let path = format!("{CONFIG_MAPS}?watch=1");
    let events = server.messages(&path, ("accept", JSON), 2).await;
    let events: Vec<Value> = events.iter().map(|event| serde_json::from_slice(event).unwrap()).collect();
    assert_eq!(events.iter().map(|event| event.at("object").name()).collect::<Vec<_>>(), ["a", "b"]);
    for event in server.messages(&path, ("accept", PROTOBUF), 2).await {
        assert!(event.starts_with(b"\x0a\x05ADDED"), "no length comes before the event");
    }
}

#[tokio::test]
async fn a_websocket_carries_a_log() {
    let server = Listening::start().await;
    server.api.create(PODS, pod("a", Some("node"))).await;
    for (protocol, expected) in
        [("binary.k8s.io", "/containerLogs/default/a/app?"), ("base64.binary.k8s.io", "L2NvbnRhaW5lckxvZ3Mv")]
    {
        let messages = server.messages(&format!("{PODS}/a/log"), ("sec-websocket-protocol", protocol), 2).await;
        assert!(messages[0].is_empty() && messages[1].starts_with(expected.as_bytes()), "{messages:?}");
    }
}

#[tokio::test]
async fn a_proxy_passes_requests_on_and_follows_no_redirect() {
    let api = Listening::start().await.api;
    api.create("/api/v1/nodes", json!({"metadata": {"name": "node"}})).await;
    let proxy = "/api/v1/nodes/node:10250/proxy";
    let reply = api.raw("PUT", &format!("{proxy}/page/a%2Fb?c=d"), &[("authorization", "private")], "sent").await;
    assert_eq!((reply.code, reply.headers["location"].to_str().unwrap()), (302, format!("{proxy}/next").as_str()));
    assert_eq!(reply.bytes, format!("PUT /page/a%2Fb?c=d sent <a href='{proxy}/next'>"));
    assert_eq!(api.get(&format!("{proxy}?c=d")).await.headers["location"], format!("{proxy}/?c=d"));
    assert_eq!(api.raw("OPTIONS", &format!("{proxy}/"), &[], "").await.bytes, "/");
    assert_eq!(api.as_user("stranger").get(&format!("{proxy}/")).await.code, 403);
}

#[tokio::test]
async fn a_proxy_needs_somewhere_to_go() {
    let api = Api::start().await;
    api.create(PODS, pod("pending", None)).await;
    for (target, code, phrase) in [
        ("pods/none", 404, "not found"),
        ("pods/pending", 400, "address not allowed"),
        ("pods/ftp:pending:21", 400, "invalid pod request"),
        ("services/kubernetes:1", 503, "no service port 1"),
        ("services/https:kubernetes:https", 503, "no endpoints available"),
    ] {
        let status = api.get(&format!("/api/v1/namespaces/default/{target}/proxy/")).await.expect(code);
        assert!(status.str_at("message").contains(phrase), "{status}");
    }
}
