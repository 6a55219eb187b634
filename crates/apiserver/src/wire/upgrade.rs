//! Connections that leave HTTP for another protocol.

use std::io;
use std::sync::Arc;

use http::Extensions;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use crate::metrics::Measurement;

/// A client's connection, which is ours once it has been answered with 101.
pub struct Upgrade {
    pending: OnUpgrade,
    /// The request counts as running for as long as the connection is in use.
    measurement: Option<Arc<Measurement>>,
}

impl Upgrade {
    /// `None` unless the request asked for another protocol over HTTP/1.1.
    pub fn take(extensions: &mut Extensions) -> Option<Self> {
        Some(Self { pending: extensions.remove()?, measurement: extensions.remove() })
    }

    /// Runs `session` on the connection in a task of its own, until it ends or the server stops.
    pub fn spawn<F>(self, stopping: &CancellationToken, session: impl FnOnce(TokioIo<Upgraded>) -> F + Send + 'static)
    where
        F: Future<Output = io::Result<()>> + Send,
    {
        let (Self { pending, measurement }, stopping) = (self, stopping.child_token());
        tokio::spawn(async move {
            let session = async { session(TokioIo::new(pending.await.map_err(io::Error::other)?)).await };
            if let Some(Err(error)) = stopping.run_until_cancelled(session).await {
                tracing::debug!("an upgraded connection ended: {error}");
            }
            drop(measurement);
        });
    }
}
