//! Revocation: refusing a certificate, and cutting the connections that already use it.
//!
//! A connection is cut beneath HTTP, so that watches and upgraded streams end with it and a request pays nothing.

mod list;

use std::collections::HashMap;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use self::list::{Issued, REVOCATIONS_NAME, REVOCATIONS_NAMESPACE, RevocationList};

/// More than a verifier would follow, so that what lies beyond is of no use to a client.
const MAX_CHAIN: usize = 16;

/// The current list, and the connections that a change of it may concern. Clones share them.
#[derive(Clone, Default)]
pub struct Revocations(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    list: RevocationList,
    connections: HashMap<u64, Arc<Connection>>,
    last_id: u64,
}

#[derive(Default)]
struct Connection {
    chain: Vec<Issued>,
    is_cut: AtomicBool,
    reader: AtomicWaker,
    writer: AtomicWaker,
}

impl Revocations {
    /// Puts `list` in force. When this returns, the connections that it covers can neither read nor write.
    pub fn replace(&self, list: RevocationList) {
        let mut state = self.0.lock();
        for connection in state.connections.values().filter(|it| it.chain.iter().any(|link| list.covers(link))) {
            connection.is_cut.store(true, Ordering::SeqCst);
            connection.reader.wake();
            connection.writer.wake();
        }
        state.list = list;
    }

    /// Judges a new connection by the chain that its client showed, if any.
    pub fn admit(&self, chain: Option<&[CertificateDer<'_>]>) -> Standing {
        let Some(shown) = chain else { return Standing::default() };
        let chain: Vec<_> = shown.iter().take(MAX_CHAIN).map_while(|der| Issued::from_der(der)).collect();
        let mut state = self.0.lock();
        // What cannot be read cannot be shown to be unrevoked.
        if chain.len() < shown.len() || chain.iter().any(|link| state.list.covers(link)) {
            return Standing::revoked();
        }
        state.last_id += 1;
        let (id, connection) = (state.last_id, Arc::new(Connection { chain, ..Connection::default() }));
        state.connections.insert(id, connection.clone());
        Standing { is_revoked: false, entry: Some(Entry { revocations: self.clone(), id, connection }) }
    }
}

struct Entry {
    revocations: Revocations,
    id: u64,
    connection: Arc<Connection>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.revocations.0.lock().connections.remove(&self.id);
    }
}

/// How a new connection stands. The default is that of one without a certificate.
#[derive(Default)]
pub struct Standing {
    is_revoked: bool,
    entry: Option<Entry>,
}

impl Standing {
    /// That of a connection whose certificate must not count.
    pub fn revoked() -> Self {
        Self { is_revoked: true, entry: None }
    }

    /// Whether the certificate was revoked already. Such a connection stays open, so that its client can be told.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked
    }

    /// Makes `stream` fail as soon as the certificate is revoked.
    pub fn guard<S>(self, stream: S) -> Revocable<S> {
        Revocable { stream, entry: self.entry }
    }
}

/// A stream that a revocation can cut.
pub struct Revocable<S> {
    stream: S,
    entry: Option<Entry>,
}

impl<S: Unpin> Revocable<S> {
    fn unless_cut<T>(
        &mut self,
        context: &mut Context<'_>,
        side: fn(&Connection) -> &AtomicWaker,
        poll: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Some(Entry { connection, .. }) = &self.entry {
            // In this order, a cut between the two steps is not missed.
            side(connection).register(context.waker());
            if connection.is_cut.load(Ordering::SeqCst) {
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, "certificate revoked")));
            }
        }
        poll(Pin::new(&mut self.stream), context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Revocable<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(context, |it| &it.reader, |stream, context| stream.poll_read(context, buffer))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Revocable<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().unless_cut(context, |it| &it.writer, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().unless_cut(
            context,
            |it| &it.writer,
            |stream, context| stream.poll_write_vectored(context, parts),
        )
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(context, |it| &it.writer, S::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_cut(context, |it| &it.writer, S::poll_shutdown)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::Authority;
    use crate::tls::certificates;

    #[tokio::test]
    async fn a_revocation_wakes_and_cuts_only_its_own_connections() {
        let (authority, revocations) = (Authority::generate("test").unwrap(), Revocations::default());
        let [jane, joe] = ["jane", "joe"].map(|user| {
            certificates(&authority.issue_client(user, None, Duration::from_hours(1)).unwrap().certificate).unwrap()
        });
        let (near, far) = tokio::io::duplex(8);
        let mut janes = revocations.admit(Some(&jane)).guard(near);
        let mut joes = revocations.admit(Some(&joe)).guard(far);
        let reading = tokio::spawn(async move { (janes.read_u8().await, janes) });
        tokio::task::yield_now().await;

        let mut list = RevocationList::default();
        list.add_user("jane", Timestamp::now());
        revocations.replace(list);
        let (read, mut janes) = reading.await.unwrap();
        assert!(read.is_err() && janes.write_u8(0).await.is_err() && joes.write_u8(0).await.is_ok());
        assert!(revocations.admit(Some(&jane)).is_revoked() && !revocations.admit(Some(&joe)).is_revoked());
        drop((janes, joes));
        assert!(revocations.0.lock().connections.is_empty());
    }
}
