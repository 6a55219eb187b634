//! The client against scripted transports, and against an HTTP/2 server on loopback.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelson_pki::{Authority, Credentials, client_config, server_config};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::{Body, Client, DeleteOptions, EventType, ListOptions, Patch, Resource};

fn frames(parts: Vec<Bytes>) -> Body {
    StreamBody::new(stream::iter(parts).map(|part| Ok(Frame::data(part)))).boxed_unsync()
}

/// A client whose every request gets this answer, and the requests that it has made.
fn answering(code: u16, parts: Vec<Bytes>) -> (Client, Arc<Mutex<Vec<String>>>) {
    let requests = Arc::new(Mutex::new(Vec::new()));
    let log = requests.clone();
    let client = Client::new(move |request: Request<Bytes>| {
        log.lock().unwrap().push(format!("{} {}", request.method(), request.uri()));
        std::future::ready(
            Response::builder().status(code).header("retry-after", 1).body(frames(parts.clone())).unwrap(),
        )
    });
    (client, requests)
}

#[tokio::test]
async fn builds_paths_and_queries() {
    let (client, requests) = answering(200, Vec::new());
    let selection = ListOptions { label_selector: "a=b".to_owned(), limit: 5, ..ListOptions::default() };
    let apply = Patch::Apply { manager: "m", force: true };
    client.api(&Resource::PODS, "").list(&selection).await.unwrap();
    client.api(&Resource::NODES, "ignored").get("a b?").await.unwrap();
    client.api(&Resource::DEPLOYMENTS, "ns").subresource("status").patch("web", apply, &json!({})).await.unwrap();
    let expected = [
        "GET /api/v1/pods?labelSelector=a%3Db&limit=5",
        "GET /api/v1/nodes/a%20b%3F",
        "PATCH /apis/apps/v1/namespaces/ns/deployments/web/status?fieldManager=m&force=true",
    ];
    assert_eq!(*requests.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_bad_name_never_addresses_the_collection() {
    let (client, requests) = answering(200, Vec::new());
    for name in ["", "..", "a/b"] {
        assert!(client.api(&Resource::PODS, "ns").delete(name, &DeleteOptions::default()).await.is_err());
    }
    assert!(requests.lock().unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn failures_carry_a_status_and_only_throttling_is_retried() {
    let cases = [
        (409, r#"{"code":409,"reason":"AlreadyExists","message":"taken"}"#, "taken", 1),
        (502, "Bad Gateway\n", "the server answered 502: Bad Gateway", 1),
        (429, "slow down", "the server answered 429: slow down", 6),
    ];
    for (code, body, message, attempts) in cases {
        let (client, requests) = answering(code, vec![body.into()]);
        let error = client.get("/x").await.unwrap_err();
        assert_eq!((error.code(), error.to_string().as_str()), (Some(code), message));
        assert_eq!((error.is_conflict(), requests.lock().unwrap().len()), (false, attempts));
    }
}

#[tokio::test]
async fn watch_events_survive_any_framing() {
    let text = Bytes::from(concat!(
        "{\"type\":\"ADDED\",\"object\":{\"a\":1}}\n\n",
        "{\"object\": {\"b\":2}, \"type\": \"DELETED\"}\n",
        "{\"type\":\"ERROR\",\"object\":{\"code\":410,\"reason\":\"Expired\"}}\n",
        "{\"type\":\"ADDED\",\"obj",
    ));
    for size in 1..=text.len() {
        let (client, _) = answering(200, text.chunks(size).map(|part| text.slice_ref(part)).collect());
        let mut watch = client.api(&Resource::PODS, "").watch(&ListOptions::default()).await.unwrap();
        for (kind, object) in [(EventType::Added, r#"{"a":1}"#), (EventType::Deleted, r#"{"b":2}"#)] {
            let event = watch.next().await.unwrap().unwrap();
            assert_eq!((event.kind, event.object), (kind, object.into()));
        }
        assert!(watch.next().await.unwrap_err().is_expired());
        assert!(watch.next().await.unwrap().is_none());
    }
}

/// Echoes the Authorization header, and keeps watches open. Aborting it drops its connections.
async fn serve(listener: Arc<TcpListener>, tls: tokio_rustls::TlsAcceptor, accepted: Arc<AtomicUsize>) {
    let answer = |request: Request<Incoming>| async move {
        Ok::<_, Infallible>(Response::new(match request.uri().query() {
            Some(_) => StreamBody::new(stream::pending()).boxed_unsync(),
            None => frames(vec![Bytes::copy_from_slice(request.headers()["authorization"].as_bytes())]),
        }))
    };
    let mut connections = JoinSet::new();
    loop {
        let stream = tls.accept(listener.accept().await.unwrap().0).await.unwrap();
        accepted.fetch_add(1, Ordering::SeqCst);
        let mut server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
        connections.spawn(
            server
                .max_concurrent_streams(100)
                .serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer)),
        );
    }
}

#[tokio::test]
async fn http2_makes_room_for_watches_and_reconnects() {
    let authority = Authority::generate("test").unwrap();
    let identity = authority.issue_server("test", vec!["localhost".to_owned()]).unwrap();
    let tls = tokio_rustls::TlsAcceptor::from(server_config(&identity).unwrap());
    let listener = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
    let accepted = Arc::new(AtomicUsize::new(0));
    let credentials = Credentials {
        server: format!("https://{}/", listener.local_addr().unwrap()),
        tls: client_config(authority.certificate(), None).unwrap(),
        server_name: Some("localhost".to_owned()),
        token: Some("secret".to_owned()),
    };
    assert!(Client::connect(Credentials { server: "localhost:1".to_owned(), ..credentials.clone() }).is_err());
    let client = Client::connect(credentials).unwrap();

    let server = tokio::spawn(serve(listener.clone(), tls.clone(), accepted.clone()));
    let mut watches = Vec::new();
    for _ in 0..120 {
        watches.push(client.api(&Resource::PODS, "").watch(&ListOptions::default()).await.unwrap());
    }
    assert_eq!(client.get("/").await.unwrap().bytes(), "Bearer secret");
    assert_eq!(accepted.load(Ordering::SeqCst), 2);

    server.abort();
    for mut watch in watches {
        assert!(watch.next().await.is_err());
    }
    tokio::spawn(serve(listener, tls, accepted.clone()));
    assert_eq!(client.get("/").await.unwrap().bytes(), "Bearer secret");
    assert_eq!(accepted.load(Ordering::SeqCst), 3);
}

#[tokio::test]
async fn aggregated_discovery_gives_each_resource_once_and_names_stale_groups() {
    let widgets = json!({"resource": "widgets", "responseKind": {"kind": "Widget"}, "scope": "Namespaced"});
    let document = json!({"items": [{"metadata": {"name": "a"}, "versions": [
        {"version": "v3", "freshness": "Stale", "resources": [widgets]},
        {"version": "v2", "resources": [widgets, {"resource": "only-subresources", "responseKind": null}]},
        {"version": "v1", "resources": [widgets]},
    ]}]});
    let (client, requests) = answering(200, vec![document.to_string().into()]);
    let discovery = client.discover().await.unwrap();
    let resources: Vec<_> = discovery.resources.into_iter().map(|served| served.resource).collect();
    assert_eq!(resources, [Resource::namespaced("a/v2", "widgets", "Widget")]);
    assert_eq!(discovery.failures[0].0, "a/v3");
    assert_eq!(*requests.lock().unwrap(), ["GET /api", "GET /apis"]);
}

#[test]
fn a_path_that_is_not_served_says_nothing_of_the_object() {
    let absent = json!({"kind": "Status", "code": 404, "reason": "NotFound", "details": {"name": "a"}});
    assert!(crate::Error::from_body(404, absent.to_string().as_bytes()).is_absence_of("a"));
    assert!(!crate::Error::from_body(404, b"404 page not found").is_absence_of("a"));
}
