//! Clients that are slow, silent or too many, on loopback. The clock is stopped and skips to each deadline.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelson_apiserver::{ApiServer, LimitSettings, Options, UserInfo};
use keelson_pki::{client_config, server_config};
use keelson_store::Store;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{pause, resume, sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use crate::support::{AUTHORITY, CONFIG_MAPS, PATIENCE, config};

async fn listen(limits: LimitSettings) -> (ApiServer, SocketAddr) {
    let options = Options { limits, ..Options::default() };
    let server = ApiServer::start_with(config(), options, Store::in_memory()).await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, serving) = (listener.local_addr().unwrap(), server.clone());
    let tls = server_config(&AUTHORITY.issue_server("server", vec!["localhost".into()]).unwrap()).unwrap();
    tokio::spawn(async move { serving.serve(listener, tls, CancellationToken::new()).await });
    (server, address)
}

async fn connect(address: SocketAddr) -> TlsStream<TcpStream> {
    let identity = AUTHORITY.issue_client("admin", Some("system:masters"), Duration::from_secs(3600)).unwrap();
    let connector = TlsConnector::from(client_config(AUTHORITY.certificate(), Some(&identity)).unwrap());
    connector.connect("localhost".try_into().unwrap(), TcpStream::connect(address).await.unwrap()).await.unwrap()
}

/// In steps, so that the server sees what has been sent.
async fn skip(seconds: u32) {
    pause();
    for _ in 0..seconds {
        sleep(Duration::from_secs(1)).await;
    }
    resume();
}

/// What arrives before the server hangs up, which it must do well before any deadline of its own.
async fn rest(mut stream: impl AsyncRead + Unpin) -> String {
    let mut heard = Vec::new();
    timeout(Duration::from_secs(8), stream.read_to_end(&mut heard)).await.unwrap().ok();
    String::from_utf8_lossy(&heard).into_owned()
}

fn get(path: &str) -> Request<Empty<Bytes>> {
    Request::get(format!("https://localhost{path}")).body(Empty::new()).unwrap()
}

#[tokio::test]
async fn slow_handshakes_headers_and_bodies_are_cut_off() {
    let (_server, address) = listen(LimitSettings::default()).await;
    let no_handshake = TcpStream::connect(address).await.unwrap();
    let post = format!("POST {CONFIG_MAPS} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{");
    let mut streams = Vec::new();
    for sent in ["", "GET / HTTP/1.1\r\nHost: a", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &post] {
        let mut stream = connect(address).await;
        stream.write_all(sent.as_bytes()).await.unwrap();
        stream.flush().await.unwrap();
        streams.push(stream);
    }
    skip(45).await;
    assert!(rest(streams.pop().unwrap()).await.starts_with("HTTP/1.1 504"));
    rest(no_handshake).await;
    for stream in streams {
        rest(stream).await;
    }
}

#[tokio::test]
async fn strangers_displace_each_other_and_no_user() {
    let (_server, address) = listen(LimitSettings { max_unauthenticated_connections: 2, ..Default::default() }).await;
    let (mut user, connection) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(connect(address).await)).await.unwrap();
    tokio::spawn(connection);
    assert_eq!(user.send_request(get("/version")).await.unwrap().status(), 200);
    let mut strangers = Vec::new();
    for _ in 0..5 {
        strangers.push(TcpStream::connect(address).await.unwrap());
    }
    for displaced in strangers.drain(..3) {
        rest(displaced).await;
    }
    assert_eq!(user.send_request(get("/version")).await.unwrap().status(), 200);
    connect(address).await;
}

#[tokio::test]
async fn a_stream_that_is_not_read_is_reset_and_its_neighbours_go_on() {
    let (server, address) = listen(LimitSettings::default()).await;
    let big = json!({"metadata": {"name": "big"}, "data": {"a": "x".repeat(1_000_000)}});
    let create = Request::post(CONFIG_MAPS).body(big.to_string().into()).unwrap();
    assert_eq!(server.call(UserInfo::new("admin", &["system:masters"]), create).await.status(), 201);

    let mut client = http2::Builder::new(TokioExecutor::new());
    client.initial_stream_window_size(64 << 10);
    let (mut sender, connection) = client.handshake(TokioIo::new(connect(address).await)).await.unwrap();
    tokio::spawn(connection);
    let unread = sender.send_request(get(&format!("{CONFIG_MAPS}?watch=1"))).await.unwrap();
    skip(100).await;
    assert!(timeout(PATIENCE, unread.into_body().collect()).await.unwrap().is_err());
    let whole = sender.send_request(get(&format!("{CONFIG_MAPS}/big"))).await.unwrap();
    assert!(whole.into_body().collect().await.unwrap().to_bytes().len() > 1_000_000);
}
