//! What WebSocket and SPDY have in common: a connection that lives beside the work that uses it.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;

/// The most that is read or held of one stream at a time.
pub(crate) const CHUNK_BYTES: usize = 32 << 10;
/// How long input that a client sent just before it left has to reach its destination.
const PARTING: Duration = Duration::from_secs(1);
/// How long a client has to read the last output, perhaps through a pager.
const LINGER: Duration = Duration::from_hours(4);
const HEARTBEAT: Duration = Duration::from_secs(5);

/// A two-way byte stream.
pub trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Connects to one of a pod's ports, or says why it cannot.
pub(crate) type Dial = Arc<dyn Fn(u16) -> BoxFuture<'static, Result<Box<dyn Connection>, String>> + Send + Sync>;

/// Runs `work` beside the `connection` that it uses, which ends once the work has let go of it or the client has gone.
pub(crate) async fn serve(connection: impl Future, work: impl Future) {
    let (mut connection, mut work) = (pin!(connection), pin!(work));
    tokio::select! {
        _ = &mut work => drop(connection.await),
        _ = &mut connection => drop(timeout(PARTING, work).await),
    }
}

/// Runs `main` to its end, and `side` for no longer than that.
pub(crate) async fn beside<T>(main: impl Future<Output = T>, side: impl Future) -> T {
    let side = async {
        side.await;
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        outcome = main => outcome,
        never = side => match never {},
    }
}

/// Waits for room in `queue`. Nothing is read from the peer meanwhile, neither its pings nor its leaving, so
/// `heartbeat` writes something now and then: that tells it that we are here, and fails once it is not.
pub(crate) async fn enqueue(queue: &mpsc::Sender<Bytes>, data: Bytes, heartbeat: impl Fn()) {
    loop {
        match timeout(HEARTBEAT, queue.reserve()).await {
            Ok(Ok(room)) => return room.send(data),
            Ok(Err(_nobody_reads)) => return,
            Err(_) => heartbeat(),
        }
    }
}

/// Waits for the peer to close first. Input that meets a closed socket resets it, which discards the output in flight.
pub(crate) async fn linger(io: &mut impl Connection) {
    if io.shutdown().await.is_ok() {
        let _ = timeout(LINGER, tokio::io::copy(io, &mut tokio::io::sink())).await;
    }
}

/// The next piece of a stream. A failure ends it.
pub(crate) async fn read_chunk(reader: &mut (impl AsyncRead + Unpin)) -> Option<Bytes> {
    let mut chunk = BytesMut::with_capacity(CHUNK_BYTES);
    reader.read_buf(&mut chunk).await.ok().filter(|read| *read > 0).map(|_| chunk.freeze())
}

/// Waits for a dialled connection to say something or to end. A CRI runtime connects only once the stream is open, so
/// its refusal is the first read's error, of a kind that no socket gives.
pub(crate) async fn late_refusal(from_pod: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let error = from_pod.fill_buf().await.err()?;
    (error.kind() == std::io::ErrorKind::Other).then(|| error.to_string())
}

/// Writes all that comes from `queue`.
pub(crate) async fn write_queue(
    mut queue: mpsc::Receiver<Bytes>,
    writer: &mut (impl AsyncWrite + Unpin),
) -> std::io::Result<()> {
    while let Some(data) = queue.recv().await {
        writer.write_all(&data).await?;
        writer.flush().await?;
    }
    Ok(())
}
