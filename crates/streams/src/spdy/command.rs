//! Serves exec and attach over SPDY, with a stream for each channel.

use std::io;
use std::time::Duration;

use super::{Session, Side, Sink, Source, header};
use crate::session::{self, Channel, Command, StatusFormat, Wanted};
use crate::transport::{self, Connection};

pub(crate) const V4: &str = "v4.channel.k8s.io";
const V3: &str = "v3.channel.k8s.io";
pub(crate) const PROTOCOLS: &[&str] = &[V4, V3, "v2.channel.k8s.io", "channel.k8s.io"];

/// The `streamType` of each of `Channel::ALL`.
pub(crate) const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
const SET_UP_LIMIT: Duration = Duration::from_secs(30);

type PerChannel<T> = [Option<T>; 5];

pub(crate) async fn serve(io: Box<dyn Connection>, protocol: &str, wanted: Wanted, command: Command) {
    let (session, connection) = super::connect(io, Side::Server);
    let work = async {
        if let Err(error) = run(session, protocol, wanted, command).await {
            tracing::debug!("a client's streams could not be set up: {error}");
        }
    };
    transport::serve(connection, work).await;
}

async fn run(mut session: Session, protocol: &str, wanted: Wanted, command: Command) -> io::Result<()> {
    let expected = [wanted.stdin, wanted.stdout, wanted.stderr, true, wanted.tty && matches!(protocol, V3 | V4)];
    let ([typed, _, _, _, sizes], sinks) = tokio::time::timeout(SET_UP_LIMIT, accept(&mut session, expected)).await??;

    let format = if protocol == V4 { StatusFormat::Json } else { StatusFormat::Text };
    let (mut stdin, resize, mut output, running) = session::start(wanted, format, command);
    let sinks = &sinks;
    let sending = async move {
        while let Some((channel, data)) = output.recv().await
            && let Some(sink) = &sinks[channel as usize]
            && sink.send(&data).await.is_ok()
        {}
        for sink in sinks.iter().flatten() {
            sink.finish().await;
        }
    };
    let typing = async move {
        let Some(mut typed) = typed else { return };
        while let Some(data) = typed.recv().await {
            stdin.deliver(&data).await;
        }
    };
    let resizing = async move {
        let Some(mut sizes) = sizes else { return };
        while let Some(data) = sizes.recv().await {
            resize.deliver(&data).await;
        }
    };
    // Some clients open a stream that they did not ask for, and wait until it is accepted.
    let surplus = async {
        while let Some((_, stream)) = session.accept().await {
            stream.sink.finish().await;
        }
    };
    transport::beside(async { tokio::join!(running, sending) }, async { tokio::join!(typing, resizing, surplus) })
        .await;
    Ok(())
}

/// Accepts streams until the `expected` ones are open.
async fn accept(session: &mut Session, expected: [bool; 5]) -> io::Result<(PerChannel<Source>, PerChannel<Sink>)> {
    let (mut sources, mut sinks) = (PerChannel::default(), PerChannel::default());
    while Channel::ALL.into_iter().any(|channel| expected[channel as usize] && sinks[channel as usize].is_none()) {
        let (headers, stream) = session.accept().await.ok_or_else(super::closed)?;
        let kind = header(&headers, "streamType");
        let index = STREAM_TYPES.iter().position(|known| kind == Some(known));
        let index = index.ok_or_else(|| io::Error::other(format!("unexpected stream type {kind:?}")))?;
        (sources[index], sinks[index]) = (Some(stream.source), Some(stream.sink));
    }
    Ok((sources, sinks))
}
