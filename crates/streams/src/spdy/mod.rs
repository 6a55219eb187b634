//! SPDY/3.1 as Kubernetes uses it: the client opens streams, and says in their headers what each is for.
//!
//! There is no flow control, so a stream that is not read holds up the connection's other streams.

pub(crate) mod command;
pub(crate) mod frame;
pub(crate) mod port_forward;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::frame::{Encoder, FIN, Frame, Headers, Reader};
use crate::transport::{self, Connection};

/// Two for each forwarded connection.
const MAX_STREAMS: usize = 8192;
const QUEUED_FRAMES: usize = 8;

/// Which end of the connection this is. Its value is the parity of the ids that it chooses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Server = 0,
    Client = 1,
}

enum Outgoing {
    Open(u32, Vec<(&'static str, String)>),
    Reply(u32),
    Encoded(Vec<u8>),
}

/// Where a stream's frames go.
struct Route {
    /// `None` once the peer has finished.
    data: Option<mpsc::Sender<Bytes>>,
    reset: CancellationToken,
}

type Routes = Arc<Mutex<HashMap<u32, Route>>>;

/// Opens and accepts streams. The connection closes once this and every [`Sink`] have been dropped.
pub(crate) struct Session {
    outgoing: mpsc::Sender<Outgoing>,
    routes: Routes,
    opened: mpsc::Receiver<(u32, Headers, Source, CancellationToken)>,
    next_id: u32,
}

/// What the peer sends on a stream.
pub(crate) type Source = mpsc::Receiver<Bytes>;

pub(crate) struct Stream {
    pub source: Source,
    pub sink: Sink,
}

/// Sends on a stream. Dropping it forgets the stream, whose source then ends too.
pub(crate) struct Sink {
    id: u32,
    outgoing: mpsc::Sender<Outgoing>,
    routes: Routes,
    reset: CancellationToken,
}

/// The future moves the frames, until either end closes the connection.
pub(crate) fn connect(mut io: Box<dyn Connection>, side: Side) -> (Session, impl Future<Output = ()>) {
    let (outgoing, queued) = mpsc::channel(QUEUED_FRAMES);
    let (arrivals, opened) = mpsc::channel(QUEUED_FRAMES);
    let (routes, pings) = (Routes::default(), outgoing.downgrade());
    let session = Session { outgoing, routes: routes.clone(), opened, next_id: 1 };
    let connection = async move {
        let (reader, writer) = tokio::io::split(&mut io);
        let (reading, writing) = (read(reader, side, &routes, arrivals, pings), write(writer, queued));
        let is_finished = match side {
            // A server that has stopped listening may still have output on its way.
            Side::Client => transport::beside(reading, writing).await.is_ok(),
            Side::Server => tokio::select! {
                _ = reading => false,
                written = writing => written.is_ok(),
            },
        };
        routes.lock().drain().for_each(|(_, route)| route.reset.cancel());
        if is_finished {
            transport::linger(&mut io).await;
        }
    };
    (session, connection)
}

fn add_route(routes: &Routes, id: u32, is_finished: bool) -> (Source, CancellationToken) {
    let ((data, source), reset) = (mpsc::channel(QUEUED_FRAMES), CancellationToken::new());
    routes.lock().insert(id, Route { data: (!is_finished).then_some(data), reset: reset.clone() });
    (source, reset)
}

async fn read(
    io: impl AsyncRead + Unpin,
    side: Side,
    routes: &Routes,
    arrivals: mpsc::Sender<(u32, Headers, Source, CancellationToken)>,
    pings: mpsc::WeakSender<Outgoing>,
) -> io::Result<()> {
    // A ping can be left out when other frames are waiting to be sent.
    let ping = |id| drop(pings.upgrade().map(|outgoing| outgoing.try_send(Outgoing::Encoded(frame::ping(id)))));
    let (mut reader, mut last_opened) = (Reader::new(BufReader::new(io)), 0);
    loop {
        match reader.next().await? {
            Frame::Open { stream, headers, fin } => {
                if side == Side::Client || stream <= last_opened || routes.lock().len() >= MAX_STREAMS {
                    return Err(io::Error::other("the peer opened a stream out of turn, or too many"));
                }
                last_opened = stream;
                let (source, reset) = add_route(routes, stream, fin);
                arrivals.send((stream, headers, source, reset)).await.map_err(|_| closed())?;
            }
            Frame::Data { stream, data, fin } => {
                let queue = |route: &mut Route| if fin { route.data.take() } else { route.data.clone() };
                let queue = routes.lock().get_mut(&stream).and_then(queue);
                if let Some(queue) = queue.filter(|_| !data.is_empty()) {
                    transport::enqueue(&queue, data.into(), || ping(2 + side as u32)).await;
                }
            }
            Frame::Reset(stream) => routes.lock().remove(&stream).into_iter().for_each(|route| route.reset.cancel()),
            Frame::Ping(id) if id % 2 != side as u32 => ping(id),
            Frame::Ping(_) | Frame::Ignored => {}
        }
    }
}

async fn write(mut io: impl AsyncWrite + Unpin, mut queued: mpsc::Receiver<Outgoing>) -> io::Result<()> {
    let mut encoder = Encoder::new()?;
    while let Some(next) = queued.recv().await {
        let bytes = match next {
            Outgoing::Open(id, headers) => {
                encoder.open(id, &headers.iter().map(|(name, value)| (*name, &**value)).collect::<Vec<_>>())?
            }
            Outgoing::Reply(id) => encoder.reply(id)?,
            Outgoing::Encoded(bytes) => bytes,
        };
        io.write_all(&bytes).await?;
        if queued.is_empty() {
            io.flush().await?;
        }
    }
    Ok(())
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the connection has closed")
}

impl Session {
    pub async fn open(&mut self, headers: Vec<(&'static str, String)>) -> io::Result<Stream> {
        let id = self.next_id;
        self.next_id += 2;
        let (source, reset) = add_route(&self.routes, id, false);
        self.outgoing.send(Outgoing::Open(id, headers)).await.map_err(|_| closed())?;
        Ok(Stream { source, sink: self.sink(id, reset) })
    }

    /// The next stream that the peer opens, or `None` once the peer has gone.
    pub async fn accept(&mut self) -> Option<(Headers, Stream)> {
        let (id, headers, source, reset) = self.opened.recv().await?;
        self.outgoing.send(Outgoing::Reply(id)).await.ok()?;
        Some((headers, Stream { source, sink: self.sink(id, reset) }))
    }

    fn sink(&self, id: u32, reset: CancellationToken) -> Sink {
        Sink { id, outgoing: self.outgoing.clone(), routes: self.routes.clone(), reset }
    }
}

impl Sink {
    pub async fn send(&self, data: &[u8]) -> io::Result<()> {
        self.outgoing.send(Outgoing::Encoded(frame::data(self.id, 0, data))).await.map_err(|_| closed())
    }

    /// Ends this direction. There is nothing to end if the connection has closed.
    pub async fn finish(&self) {
        let _ = self.outgoing.send(Outgoing::Encoded(frame::data(self.id, FIN, &[]))).await;
    }

    /// Sends all of `reader`, unless the peer resets the stream first, and finishes.
    pub async fn send_all(&self, mut reader: impl AsyncRead + Unpin) {
        while let Some(Some(chunk)) = self.reset.run_until_cancelled(transport::read_chunk(&mut reader)).await
            && self.send(&chunk).await.is_ok()
        {}
        self.finish().await;
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.routes.lock().remove(&self.id);
    }
}

fn header<'a>(headers: &'a Headers, name: &str) -> Option<&'a str> {
    headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
}
