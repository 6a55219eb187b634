//! The kubelet API, on upstream's routes.

mod exec;
pub mod log_file;
mod logs;

use std::convert::Infallible;
use std::io;
use std::str::FromStr;
use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

use crate::context::{Connection, Context};
use crate::worker::Snapshot;

type Body = UnsyncBoxBody<Bytes, io::Error>;

pub async fn serve(context: Arc<Context>, io: Box<dyn Connection>) {
    let service = hyper::service::service_fn(move |request| {
        let context = context.clone();
        async move { Ok::<_, Infallible>(route(&context, request).await.unwrap_or_else(Failure::into_response)) }
    });
    let connection = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service);
    if let Err(error) = connection.with_upgrades().await {
        tracing::debug!("a connection to the kubelet API failed: {error}");
    }
}

async fn route(context: &Context, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
    let (uri, method) = (request.uri().clone(), request.method().clone());
    let query = Query(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect());
    match (method, &uri.path().split('/').skip(1).collect::<Vec<_>>()[..]) {
        (Method::GET, ["healthz"]) => Ok(Response::new(text("ok".to_owned()))),
        (Method::GET, ["containerLogs", namespace, pod, container]) => {
            logs::serve(context, find(context, namespace, pod)?, container, &query).await
        }
        (Method::GET | Method::POST, ["exec", namespace, pod, container]) => {
            let snapshot = find(context, namespace, pod)?.borrow().clone();
            exec::serve(context, &snapshot, container, &query, request)
        }
        (method, _) => Err(Failure::not_found(format!("this node does not serve {method} {}", uri.path()))),
    }
}

fn find(context: &Context, namespace: &str, name: &str) -> Result<watch::Receiver<Snapshot>, Failure> {
    let named =
        |snapshot: &Snapshot| snapshot.pod.metadata.name == name && snapshot.pod.metadata.namespace == namespace;
    let workers = context.workers.lock();
    let found = workers.values().map(|worker| &worker.snapshot).find(|snapshot| named(&snapshot.borrow()));
    found.cloned().ok_or_else(|| Failure::not_found(format!("pod {name:?} does not exist")))
}

fn text(text: String) -> Body {
    Full::from(text).map_err(|never| match never {}).boxed_unsync()
}

struct Failure(StatusCode, String);

impl Failure {
    fn bad_request(message: String) -> Self {
        Self(StatusCode::BAD_REQUEST, message)
    }

    fn not_found(message: String) -> Self {
        Self(StatusCode::NOT_FOUND, message)
    }

    fn into_response(self) -> Response<Body> {
        let mut response = Response::new(text(self.1));
        *response.status_mut() = self.0;
        response
    }
}

struct Query(Vec<(String, String)>);

impl Query {
    fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| &**value)
    }

    fn flag(&self, name: &str) -> bool {
        self.all(name).any(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    fn parse<T: FromStr>(&self, name: &str) -> Result<Option<T>, Failure> {
        let parse = |value: &str| value.parse().map_err(|_| Failure::bad_request(format!("invalid {name}: {value:?}")));
        self.all(name).next().map(parse).transpose()
    }
}
