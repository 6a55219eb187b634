//! Connections that leave HTTP for another protocol.

use std::io;
use std::sync::Arc;

use http::Extensions;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use crate::audit::Record;
use crate::connection::Link;
use crate::metrics::Measurement;

/// A client's connection, which is ours once it has been answered with 101.
pub struct Upgrade {
    pending: OnUpgrade,
    /// The request counts as running for as long as the connection is in use.
    measurement: Option<Arc<Measurement>>,
    record: Option<Arc<Record>>,
    link: Option<Arc<Link>>,
}

impl Upgrade {
    /// `None` unless the request asked for another protocol over HTTP/1.1.
    pub fn take(extensions: &mut Extensions) -> Option<Self> {
        let pending = extensions.remove()?;
        Some(Self {
            pending,
            measurement: extensions.remove(),
            record: extensions.remove(),
            link: extensions.get().cloned(),
        })
    }

    /// Runs `session` on the connection in a task of its own, until it ends, it is closed or the server stops.
    pub fn spawn<F>(self, stopping: &CancellationToken, session: impl FnOnce(TokioIo<Upgraded>) -> F + Send + 'static)
    where
        F: Future<Output = io::Result<()>> + Send,
    {
        let (Self { pending, measurement, record, link }, stopping) = (self, stopping.child_token());
        tokio::spawn(async move {
            let session = async { session(TokioIo::new(pending.await.map_err(io::Error::other)?)).await };
            let closed = link.as_ref().map(|link| link.closed.clone()).unwrap_or_default();
            let session = closed.run_until_cancelled(Box::pin(session));
            if let Some(Some(Err(error))) = stopping.run_until_cancelled(session).await {
                tracing::debug!("an upgraded connection ended: {error}");
            }
            drop((measurement, record, link));
        });
    }
}
