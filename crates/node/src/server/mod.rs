//! The kubelet API, on upstream's routes.

mod access;
mod listener;
pub mod log_file;
mod logs;
mod messages;
mod reports;
mod revoked;
mod rotation;
mod streams;
mod system_logs;

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

pub use self::listener::{ApiSettings, ListenError, listen};
use self::messages::{Body, Failure, Query, segments};
use crate::context::{Connection, Context};
use crate::stats;
use crate::worker::Snapshot;

const SYSTEM_LOGS: &str = "/var/log";

/// Serves a peer that needs no checking: the API server in this process.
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
    let (path, query) = (segments(uri.path()), Query::of(&uri));
    let snapshot =
        async |namespace, name, uid| find(context, namespace, name, uid).await.map(|pod| pod.borrow().clone());
    match (&method, &path[..]) {
        (&Method::GET, ["healthz"] | ["healthz", "ping"]) => Ok(messages::text("ok")),
        (&Method::GET, ["configz"]) => Ok(messages::json(&reports::configuration(context))),
        (&Method::GET, ["pods"]) => Ok(messages::json(&reports::pods(context))),
        (&Method::GET, ["runningpods"]) => Ok(messages::json(&reports::running_pods(context).await?)),
        (&Method::GET, ["metrics"]) => Ok(messages::metrics(reports::metrics(context).await?)),
        (&Method::GET, ["metrics", "resource"]) => {
            stats::resource_metrics(context).await.map(messages::metrics).map_err(Failure::internal)
        }
        (&Method::GET, ["metrics", "cadvisor"]) => {
            stats::cadvisor_metrics(context).await.map(messages::metrics).map_err(Failure::internal)
        }
        (&Method::GET | &Method::POST, ["stats", "summary"]) => {
            let summary = stats::summary(context, query.flag("only_cpu_and_memory")).await;
            Ok(messages::json(&summary.map_err(Failure::internal)?))
        }
        (&Method::GET, ["logs", below @ ..]) => system_logs::serve(Path::new(SYSTEM_LOGS), below, &query).await,
        (&Method::GET, ["containerLogs", namespace, pod, container]) => {
            logs::serve(context, find(context, namespace, pod, None).await?, container, &query).await
        }
        (&Method::GET | &Method::POST, ["exec", namespace, pod, uid @ .., container]) if uid.len() < 2 => {
            streams::exec(context, &snapshot(namespace, pod, uid.first()).await?, container, &query, request)
        }
        (&Method::GET | &Method::POST, ["attach", namespace, pod, uid @ .., container]) if uid.len() < 2 => {
            streams::attach(context, &snapshot(namespace, pod, uid.first()).await?, container, &query, request)
        }
        (&Method::GET | &Method::POST, ["portForward", namespace, pod, uid @ ..]) if uid.len() < 2 => {
            streams::port_forward(context, &snapshot(namespace, pod, uid.first()).await?, &query, request)
        }
        (&Method::POST, ["run", namespace, pod, uid @ .., container]) if uid.len() < 2 => {
            streams::run(context, &snapshot(namespace, pod, uid.first()).await?, container, &query).await
        }
        _ => Err(Failure(StatusCode::NOT_FOUND, format!("this node does not serve {method} {}", uri.path()))),
    }
}

/// A pod that is still ending may share its name with its successor, which is the one that is meant.
async fn find(
    context: &Context,
    namespace: &str,
    name: &str,
    uid: Option<&&str>,
) -> Result<watch::Receiver<Snapshot>, Failure> {
    let is_meant = |snapshot: &Snapshot| {
        let metadata = &snapshot.pod.metadata;
        metadata.name == name && metadata.namespace == namespace && uid.is_none_or(|uid| metadata.uid == *uid)
    };
    let look = || {
        let workers = context.workers.lock();
        let found = workers.values().map(|worker| &worker.snapshot).filter(|snapshot| is_meant(&snapshot.borrow()));
        found.min_by_key(|snapshot| snapshot.borrow().pod.is_deleted()).cloned()
    };
    if look().is_none() {
        // Just after a start, a pod may run that the node has not taken back yet. The API server may also be away.
        _ = tokio::time::timeout(std::time::Duration::from_secs(5), context.pods_known.cancelled()).await;
    }
    look().ok_or_else(|| Failure::not_found(format!("pod {name:?} does not exist")))
}
